//! The master's decisions, on a virtual clock.

mod eviction;
mod hits;
mod holders;
mod random;
mod recovery;
mod semantics;

use super::{LineId, Lineage, Order, Policy, State, Time, later};
use crate::protocol::{
    Beat, Item, Mount, Note, Outcome, Past, Placement, PutOptions, Refusal, Reply, Request, Stamp,
};
use serde_bytes::Bytes;
use std::{collections::BTreeMap, time::Duration};

const CLIENT: LineId = 1000;
const MIB: u64 = 1 << 20;
/// Segment `n` is on line `n`, is called `host-n:1`, and starts at `n` times this.
const STRIDE: u64 = 1 << 40;

#[derive(Default)]
struct Rig {
    state: State,
    now: Time,
    /// For each holder that answers, how many pages it has recorded.
    page_counts: BTreeMap<LineId, u64>,
    /// What they were told to revoke, and have not.
    revoked: Vec<(LineId, u32)>,
    /// Those that were told that they are enrolled.
    enrolled: Vec<LineId>,
    /// The orders that no holder has taken.
    mail: Vec<(LineId, Order)>,
}

impl Rig {
    fn new(segment_lens: &[u64]) -> Self {
        Self::with(Policy::default(), segment_lens)
    }

    fn with(policy: Policy, segment_lens: &[u64]) -> Self {
        let mut rig = Self::around(State::new(policy, 1, Lineage::First));
        (0..).zip(segment_lens).for_each(|(line, &len)| rig.mount(line, len));
        rig
    }

    fn around(state: State) -> Self {
        Self { state, ..Self::default() }
    }

    fn mount(&mut self, line: LineId, len: u64) {
        self.mount_with(line, len, None);
    }

    /// Gives the holder's name as a member.
    fn mount_with(&mut self, line: LineId, len: u64, past: Option<Past>) -> Stamp {
        let (name, engine, start) = (format!("host-{line}:1"), line.to_string(), line * STRIDE);
        let mount = Mount { name, engine, start, len, table_start: 0, permit_value: 0, past };
        self.page_counts.insert(line, 0);
        let reply = self.send(line, Request::Mount(mount));
        let Some(Reply::Mounted(admission)) = reply else { panic!("{reply:?}") };
        admission.member
    }

    /// The holder answers nothing until the result is given to `thaw`.
    fn freeze(&mut self, line: LineId) -> (LineId, u64) {
        self.page_counts.remove_entry(&line).unwrap()
    }

    fn thaw(&mut self, (line, page_count): (LineId, u64)) {
        self.page_counts.insert(line, page_count);
        self.state.orders.extend(self.mail.extract_if(.., |it| it.0 == line));
        self.deliver();
        self.beat(line, Vec::new());
    }

    fn remove(&mut self, key: &str) -> Option<Reply> {
        let (keys, first_epoch) = (vec![Bytes::new(key.as_bytes())], self.state.stamp.epoch);
        self.send(CLIENT, Request::Remove { keys, force: true, first_epoch })
    }

    /// Gives the reply, once the holders that answer have done so.
    fn send(&mut self, line: LineId, request: Request<'_>) -> Option<Reply> {
        self.now += 1000;
        let reply = self.state.handle(self.now, line, request);
        self.deliver();
        reply.or_else(|| self.late_reply(line))
    }

    fn late_reply(&mut self, line: LineId) -> Option<Reply> {
        let is_it = |it: &mut (_, Order)| it.0 == line && !self.page_counts.contains_key(&line);
        match self.mail.extract_if(.., is_it).last()?.1 {
            Order::Send(reply) => Some(reply).filter(|it| *it != Reply::Waiting),
            Order::Close => None,
        }
    }

    fn deliver(&mut self) {
        while let Some(orders) = Some(self.state.take_orders()).filter(|it| !it.is_empty()) {
            for (line, order) in orders {
                match (order, self.page_counts.get_mut(&line)) {
                    (Order::Send(Reply::Page(page)), Some(_)) if page.notes.is_empty() => {}
                    (Order::Send(Reply::Page(page)), Some(count)) => {
                        *count += 1;
                        notes(&page.notes).for_each(|note| match note {
                            Note::Revoke(slot) => self.revoked.push((line, slot)),
                            Note::Enrolled => self.enrolled.push(line),
                            _ => {}
                        });
                        self.beat(line, Vec::new());
                    }
                    (order, _) => self.mail.push((line, order)),
                }
            }
        }
    }

    fn beat(&mut self, line: LineId, cut_off: Vec<u32>) {
        let page_count = self.page_counts[&line];
        self.state.handle(
            self.now,
            line,
            Request::Beat(Beat { page_count, cut_off, ..Beat::default() }),
        );
    }

    fn commit(&mut self, line: LineId, failed: &[u32]) -> Option<Reply> {
        self.send(line, Request::Commit { failed: failed.into() })
    }

    fn release(&mut self, line: LineId) -> Option<Reply> {
        self.send(line, Request::Release { failed: Vec::new() })
    }

    fn wait(&mut self, seconds: u64) {
        self.pass(Duration::from_secs(seconds));
    }

    fn pass(&mut self, time: Duration) {
        self.now = later(self.now, time);
        self.page_counts.clone().into_keys().for_each(|line| self.beat(line, Vec::new()));
        while self.state.handle_time(self.now) {}
        self.deliver();
    }

    /// A key's group is what stands before its slash.
    fn reserve(&mut self, line: LineId, items: &[(&str, u64)], options: &PutOptions) -> Placement {
        let items = items.iter().map(|&(key, len)| {
            let group = key.split_once('/').map_or("", |it| it.0);
            Item { key: Bytes::new(key.as_bytes()), len, group: Bytes::new(group.as_bytes()) }
        });
        let (items, options) = (items.collect(), options.clone());
        placed(self.send(
            line,
            Request::Reserve {
                items,
                options,
                writer: "host-1:7",
                shunned: Vec::new(),
                first_epoch: self.state.stamp.epoch,
            },
        ))
    }

    fn put_with(&mut self, key: &str, len: u64, options: &PutOptions) -> Outcome<()> {
        let placement = self.reserve(CLIENT, &[(key, len)], options);
        if placement.has_bytes_to_move() {
            let reply = self.commit(CLIENT, &[]);
            assert_eq!(reply, success());
        }
        placement.objects[0].as_ref().map(drop).map_err(Refusal::clone)
    }

    fn put(&mut self, key: &str, len: u64) -> Outcome<()> {
        self.put_with(key, len, &PutOptions::default())
    }

    fn open(&mut self, line: LineId, key: &str) -> Placement {
        placed(self.send(line, Request::Open(vec![Bytes::new(key.as_bytes())])))
    }

    fn exists(&mut self, key: &str) -> bool {
        let reply = self.send(CLIENT, Request::Exists(vec![Bytes::new(key.as_bytes())]));
        reply == Some(Reply::Found(vec![true]))
    }

    /// The lines of the segments that have `key`. This counts as no use of it.
    fn places(&self, key: &str) -> Vec<LineId> {
        let placement = self.state.locate(&[Bytes::new(key.as_bytes())]);
        let replicas = placement.objects.iter().flatten().flat_map(|object| &object.replicas);
        replicas.map(|replica| replica.1 / STRIDE).collect()
    }

    fn keys(&self) -> Vec<String> {
        let mut keys: Vec<_> =
            self.state.keys().map(|it| String::from_utf8_lossy(it).into()).collect();
        keys.sort();
        keys
    }

    /// Every holder obeys.
    fn cut_off(&mut self) {
        for (line, slot) in std::mem::take(&mut self.revoked) {
            self.beat(line, vec![slot]);
        }
    }
}

fn notes(mut bytes: &[u8]) -> impl Iterator<Item = Note<'_>> {
    std::iter::from_fn(move || {
        let note;
        (note, bytes) = postcard::take_from_bytes(bytes).ok()?;
        Some(note)
    })
}

fn placed(reply: Option<Reply>) -> Placement {
    let Some(Reply::Placed(placement)) = reply else { panic!("{reply:?}") };
    placement
}

fn success() -> Option<Reply> {
    Some(Reply::Outcomes(vec![Ok(())]))
}

fn options(change: impl FnOnce(&mut PutOptions)) -> PutOptions {
    let mut options = PutOptions::default();
    change(&mut options);
    options
}
