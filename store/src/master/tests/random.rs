//! Clients and holders that do anything in any order. Whoever has a permit may use it at any time,
//! so no room may be given out while another's permit or value still reaches it.

use super::*;
use crate::SoftPin;
use fastrand::Rng;
use std::collections::{BTreeMap, HashMap};

const SEGMENT_LEN: u64 = 4096;
const LINES: std::ops::Range<LineId> = 1000..1006;

/// A range that an operation can reach.
#[derive(Clone, Debug)]
struct Reach {
    key: String,
    start: u64,
    len: u64,
    /// The address of its word, and its value.
    permit: (u64, u64),
    position: u32,
}

#[derive(Default)]
struct World {
    /// By line: whether it writes, and where. An abandoned one moves to a line that nobody uses.
    operations: BTreeMap<LineId, (bool, Vec<Reach>)>,
    /// By segment and address of the word.
    words: HashMap<(LineId, u64), u64>,
    /// By start: the key and the length of what was last written there in full.
    written: BTreeMap<u64, (String, u64)>,
    holders: Vec<LineId>,
    next_line: LineId,
}

impl World {
    fn holds(&self, reach: &Reach) -> bool {
        let segment = reach.start / STRIDE;
        let word = self.words.get(&(segment, reach.permit.0)).copied().unwrap_or(0);
        self.holders.contains(&segment) && word == reach.permit.1
    }

    fn fresh_line(&mut self) -> LineId {
        self.next_line += 1;
        self.next_line
    }

    fn abandon(&mut self, line: LineId) {
        let parked = self.fresh_line() + 1_000_000;
        self.operations.remove(&line).map(|it| self.operations.insert(parked, it));
    }

    fn begin(&mut self, line: LineId, is_write: bool, keys: &[String], placement: &Placement) {
        self.abandon(line);
        let mut reaches = Vec::new();
        for (key, object) in keys.iter().zip(&placement.objects) {
            let mut ranges = Vec::new();
            for object in object.iter() {
                for (position, place) in object.places() {
                    place.visit(0, object.len, |start, len| {
                        ranges.push((position.try_into().unwrap(), start, len))
                    });
                }
            }
            for (position, start, len) in ranges {
                let permit = placement.holders[position as usize].permit;
                let reach = Reach { key: key.clone(), start, len, permit, position };
                assert!(self.holds(&reach), "{reach:?} starts with a void permit");
                let overlaps = |at: u64, other_len: u64| at < start + len && start < at + other_len;
                for (writes, others) in self.operations.values() {
                    let clash =
                        others.iter().find(|it| self.holds(it) && overlaps(it.start, it.len));
                    assert!(!(is_write || *writes) || clash.is_none(), "{reach:?} and {clash:?}");
                }
                match is_write {
                    true => self.written.retain(|&at, it| !overlaps(at, it.1)),
                    false => assert_eq!(self.written.get(&start), Some(&(key.clone(), len))),
                }
                reaches.push(reach);
            }
        }
        self.operations.insert(line, (is_write, reaches));
    }

    fn finish(&mut self, rig: &mut Rig, line: LineId, rng: &mut Rng) {
        let Some((is_write, reaches)) = self.operations.remove(&line) else { return };
        let (mut failed, mut lingering) = (Vec::new(), Vec::new());
        let unlucky = rng.u32(0..8);
        for reach in reaches.into_iter().filter(|_| is_write) {
            if self.holds(&reach) && reach.position != unlucky {
                self.written.insert(reach.start, (reach.key, reach.len));
            } else {
                failed.push(reach.position);
                lingering.push(reach);
            }
        }
        _ = if is_write { rig.commit(line, &failed) } else { rig.release(line) };
        self.operations.insert(line, (true, lingering));
        self.abandon(line);
    }

    fn deliver(&mut self, rig: &mut Rig, index: usize) {
        let (line, slot) = rig.revoked.swap_remove(index);
        *self.words.entry((line, 8 * u64::from(slot))).or_default() += 1;
        rig.beat(line, vec![slot]);
    }

    fn step(&mut self, rig: &mut Rig, rng: &mut Rng) {
        let line = rng.u64(LINES);
        let key = |_| format!("{}{}", ["", "g/"][rng.usize(0..2)], rng.u8(0..12));
        let keys: Vec<_> = (0..3).map(key).collect();
        let wire_keys = || keys.iter().map(|key| wire(key)).collect();
        match rng.u8(0..100) {
            0..25 => {
                let items: Vec<_> = keys.iter().map(|key| (&**key, rng.u64(1..1500))).collect();
                let options = options(|it| {
                    (it.replica_count, it.replaces) = (rng.usize(1..3), rng.bool());
                    it.is_hard_pinned = rng.u8(0..20) == 0;
                    it.soft_pin =
                        [SoftPin::Off, SoftPin::Inherited, SoftPin::On(None)][rng.usize(0..3)];
                });
                self.begin(line, true, &keys, &rig.reserve(line, &items, &options));
            }
            25..40 => {
                self.begin(line, false, &keys, &placed(rig.send(line, Request::Open(wire_keys()))))
            }
            40..70 => self.finish(rig, line, rng),
            70..73 => drop(rig.send(line, Request::Exists(wire_keys()))),
            73..77 => {
                drop(rig.send(line, Request::Remove { keys: wire_keys(), force: rng.bool() }))
            }
            77..79 => {
                rig.state.handle_close(rig.now, line);
                self.abandon(line);
            }
            79..82 => rig.wait(rng.u64(0..20)),
            82 => {
                let (at, fresh) = (rng.usize(..self.holders.len()), self.fresh_line() + 2000);
                rig.kill(std::mem::replace(&mut self.holders[at], fresh));
                rig.wait(2);
                rig.mount(fresh, SEGMENT_LEN);
            }
            _ if rig.revoked.is_empty() => {}
            _ => {
                let index = rng.usize(..rig.revoked.len());
                self.deliver(rig, index);
            }
        }
        rig.deliver();
    }
}

#[test]
fn no_room_is_shared_and_none_leaks() {
    for seed in 0..200 {
        // Shown only if the test fails.
        println!("seed {seed}");
        let (mut rig, rng) = (Rig::new(&[SEGMENT_LEN; 3]), &mut Rng::with_seed(seed));
        let mut world = World { holders: vec![0, 1, 2], ..World::default() };
        (0..600).for_each(|_| world.step(&mut rig, rng));
        assert!(rig.state.counters.evicted_count > 0);

        while !rig.revoked.is_empty() {
            world.deliver(&mut rig, 0);
        }
        rig.wait(31);
        rig.cut_off();
        rig.send(CLIENT, Request::Sweep { pattern: None, force: true, from: Stamp::default() });
        let State { pool, objects, operations, keeping, .. } = &rig.state;
        assert_eq!(
            (pool.used(), pool.replicas.len(), objects.all.len(), operations.len()),
            (0, 0, 0, 0)
        );
        assert_eq!(keeping.totals, Default::default());
    }
}
