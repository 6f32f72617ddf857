//! Clients and holders that do anything in any order. Whoever has a fencing token may use it at any
//! time, so no space may be given out while another's fencing token or value still reaches it.

use super::*;
use crate::SoftPin;
use fastrand::Rng;
use std::collections::{BTreeMap, HashMap};

const SEGMENT_LEN: u64 = 4096;
const CONNECTIONS: std::ops::Range<ConnectionId> = 1000..1006;

/// A range that an operation can reach.
#[derive(Clone, Debug)]
struct Reach {
    key: String,
    start: u64,
    len: u64,
    /// The address of the fencing token, and its value.
    fencing_token: (u64, u64),
    position: u32,
}

#[derive(Default)]
struct World {
    /// By connection: whether its operation writes, and where. An abandoned operation moves to a
    /// connection that nobody uses.
    operations: BTreeMap<ConnectionId, (bool, Vec<Reach>)>,
    /// By segment and address of the word.
    words: HashMap<(ConnectionId, u64), u64>,
    /// By start: the key and the length of what was last written there in full.
    written: BTreeMap<u64, (String, u64)>,
    holders: Vec<ConnectionId>,
    next_connection: ConnectionId,
}

impl World {
    fn holds(&self, reach: &Reach) -> bool {
        let segment = reach.start / STRIDE;
        let word = self.words.get(&(segment, reach.fencing_token.0)).copied().unwrap_or(0);
        self.holders.contains(&segment) && word == reach.fencing_token.1
    }

    fn fresh_connection(&mut self) -> ConnectionId {
        self.next_connection += 1;
        self.next_connection
    }

    fn abandon(&mut self, connection: ConnectionId) {
        let parked = self.fresh_connection() + 1_000_000;
        self.operations.remove(&connection).map(|it| self.operations.insert(parked, it));
    }

    fn begin(
        &mut self,
        connection: ConnectionId,
        is_write: bool,
        keys: &[String],
        placement: &Placement,
    ) {
        self.abandon(connection);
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
                let fencing_token = placement.holders[position as usize].fencing_token;
                let reach = Reach { key: key.clone(), start, len, fencing_token, position };
                assert!(self.holds(&reach), "{reach:?} starts with a void fencing token");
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
        self.operations.insert(connection, (is_write, reaches));
    }

    fn finish(&mut self, fixture: &mut Fixture, connection: ConnectionId, rng: &mut Rng) {
        let Some((is_write, reaches)) = self.operations.remove(&connection) else { return };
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
        _ = if is_write {
            fixture.commit(connection, &failed)
        } else {
            fixture.release(connection)
        };
        self.operations.insert(connection, (true, lingering));
        self.abandon(connection);
    }

    fn deliver(&mut self, fixture: &mut Fixture, index: usize) {
        let (connection, token_index) = fixture.revoked.swap_remove(index);
        *self.words.entry((connection, 8 * u64::from(token_index))).or_default() += 1;
        fixture.heartbeat(connection, vec![token_index]);
    }

    fn step(&mut self, fixture: &mut Fixture, rng: &mut Rng) {
        let connection = rng.u64(CONNECTIONS);
        let key = |_| format!("{}{}", ["", "g/"][rng.usize(0..2)], rng.u8(0..12));
        let keys: Vec<_> = (0..3).map(key).collect();
        let as_keys = || keys.iter().map(|key| as_key(key)).collect();
        match rng.u8(0..100) {
            0..25 => {
                let items: Vec<_> = keys.iter().map(|key| (&**key, rng.u64(1..1500))).collect();
                let options = options(|it| {
                    it.replica_count = rng.usize(1..3);
                    it.replaces = rng.bool();
                    it.is_hard_pinned = rng.u8(0..20) == 0;
                    it.soft_pin =
                        [SoftPin::Off, SoftPin::Inherited, SoftPin::On(None)][rng.usize(0..3)];
                });
                self.begin(connection, true, &keys, &fixture.reserve(connection, &items, &options));
            }
            25..40 => self.begin(
                connection,
                false,
                &keys,
                &placed(fixture.send(connection, Request::Open(as_keys()))),
            ),
            40..70 => self.finish(fixture, connection, rng),
            70..73 => drop(fixture.send(connection, Request::Exists(as_keys()))),
            73..77 => drop(
                fixture.send(connection, Request::Remove { keys: as_keys(), force: rng.bool() }),
            ),
            77..79 => {
                fixture.state.handle_close(fixture.now, connection);
                self.abandon(connection);
            }
            79..82 => fixture.wait(rng.u64(0..20)),
            82 => {
                let (at, fresh) = (rng.usize(..self.holders.len()), self.fresh_connection() + 2000);
                fixture.kill(std::mem::replace(&mut self.holders[at], fresh));
                fixture.wait(2);
                fixture.mount(fresh, SEGMENT_LEN);
            }
            _ if fixture.revoked.is_empty() => {}
            _ => {
                let index = rng.usize(..fixture.revoked.len());
                self.deliver(fixture, index);
            }
        }
        fixture.deliver();
    }
}

#[test]
fn no_space_is_shared_and_none_leaks() {
    for seed in 0..200 {
        // Shown only if the test fails.
        println!("seed {seed}");
        let (mut fixture, rng) = (Fixture::new(&[SEGMENT_LEN; 3]), &mut Rng::with_seed(seed));
        let mut world = World { holders: vec![0, 1, 2], ..World::default() };
        (0..600).for_each(|_| world.step(&mut fixture, rng));
        assert!(fixture.state.counters.evicted_count > 0);

        while !fixture.revoked.is_empty() {
            world.deliver(&mut fixture, 0);
        }
        fixture.wait(31);
        fixture.fenced();
        fixture.send(
            CLIENT,
            Request::RemoveMatching {
                pattern: None,
                force: true,
                from: Stamp::default(),
                tenant: "",
            },
        );
        let State { pool, objects, operations, .. } = &fixture.state;
        assert_eq!(
            (pool.used(), pool.replicas().len(), objects.all().len(), operations.len()),
            (0, 0, 0, 0)
        );
        assert_eq!(objects.totals(), Default::default());
    }
}
