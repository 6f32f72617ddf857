//! The master's decisions, on a virtual clock.

mod drain;
mod eviction;
mod hits;
mod holders;
mod random;
mod recovery;
mod semantics;

use super::{Inheritance, LineId, Order, Policy, State, Time, later};
use crate::{
    host::Storage,
    protocol::{
        Admission, Beat, Item, Key, Mount, Note, Outcome, Past, Place, Placement, Presence,
        PutOptions, Refusal, Reply, Request, Stamp, notes_in,
    },
};
use std::{cell::RefCell, collections::BTreeMap, time::Duration};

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
    disk: Disk,
    /// Whether the state's saves wait.
    is_disk_stuck: bool,
    /// The orders that no holder has taken.
    mail: Vec<(LineId, Order)>,
}

#[derive(Clone, Default)]
struct Disk(RefCell<BTreeMap<String, Vec<u8>>>);

impl Storage for Disk {
    fn read(&self, name: &str) -> crate::Result<Option<Vec<u8>>> {
        Ok(self.0.borrow().get(name).cloned())
    }

    fn write(&self, name: &str, blob: Option<&[u8]>) -> crate::Result<()> {
        self.0.borrow_mut().remove(name);
        self.0.borrow_mut().extend(blob.map(|blob| (name.into(), blob.into())));
        Ok(())
    }
}

impl Rig {
    fn new(segment_lens: &[u64]) -> Self {
        Self::with(Policy::default(), segment_lens)
    }

    fn with(policy: Policy, segment_lens: &[u64]) -> Self {
        let mut rig = Self::around(State::new(policy, Inheritance::none(1)));
        (0..).zip(segment_lens).for_each(|(line, &len)| rig.mount(line, len));
        rig
    }

    fn around(state: State) -> Self {
        Self { state, ..Self::default() }
    }

    fn mount(&mut self, line: LineId, len: u64) {
        self.mount_with(line, len, None);
    }

    fn mount_with(&mut self, line: LineId, len: u64, past: Option<Past>) -> Admission {
        let (name, engine, start) = (format!("host-{line}:1"), line.to_string(), line * STRIDE);
        let mount =
            Mount { address: name.clone(), name, engine, start, len, past, ..Mount::default() };
        self.page_counts.insert(line, 0);
        let reply = self.send(line, Request::Mount(mount));
        let Some(Reply::Mounted(admission)) = reply else { panic!("{reply:?}") };
        self.send(line, Request::Ping);
        admission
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
        self.send(CLIENT, Request::Remove { keys: vec![wire(key)], force: true })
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
        while let Some(orders) = self.next_orders() {
            for (line, order) in orders {
                match (order, self.page_counts.get_mut(&line)) {
                    (Order::Send(Reply::Page(page)), Some(_)) if page.notes.is_empty() => {}
                    (Order::Send(Reply::Page(page)), Some(count)) => {
                        *count += 1;
                        for note in notes_in(&page.notes) {
                            if let Note::Revoke(slot) = note.unwrap() {
                                self.revoked.push((line, slot));
                            }
                        }
                        self.beat(line, Vec::new());
                    }
                    (order, _) => self.mail.push((line, order)),
                }
            }
        }
    }

    fn next_orders(&mut self) -> Option<Vec<(LineId, Order)>> {
        while !self.is_disk_stuck
            && let Some(save) = self.state.take_save()
        {
            self.state.handle_save(save.perform(&self.disk));
        }
        Some(self.state.take_orders()).filter(|it| !it.is_empty())
    }

    /// The holder's line closes, and its port refuses connections.
    fn kill(&mut self, line: LineId) {
        self.page_counts.remove(&line);
        self.state.handle_close(self.now, line);
        self.state.take_probes().iter().for_each(|probe| self.state.handle_refusal(probe));
    }

    fn beat(&mut self, line: LineId, cut_off: Vec<u32>) {
        let Some(&page_count) = self.page_counts.get(&line) else { return };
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
        placed(self.ask_for_room(line, items, options))
    }

    fn ask_for_room(
        &mut self,
        line: LineId,
        items: &[(&str, u64)],
        options: &PutOptions,
    ) -> Option<Reply> {
        let items = items.iter().map(|&(key, len)| {
            let group = key.split_once('/').map_or("", |it| it.0);
            Item { key: wire(key), len, group: wire(group) }
        });
        let (items, options) = (items.collect(), options.clone());
        self.send(
            line,
            Request::Reserve { items, options, writer: "host-1:7", shunned: Vec::new() },
        )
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
        placed(self.send(line, Request::Open(vec![wire(key)])))
    }

    fn exists(&mut self, key: &str) -> bool {
        self.look_up(key) == Some(Reply::Found(vec![Presence::Leased]))
    }

    fn look_up(&mut self, key: &str) -> Option<Reply> {
        self.send(CLIENT, Request::Exists(vec![wire(key)]))
    }

    /// The lines of the segments that have `key`. This counts as no use of it.
    fn places(&self, key: &str) -> Vec<LineId> {
        let placement = self.state.locate(&[wire(key)]);
        let replicas = placement.objects.iter().flatten().flat_map(|object| object.places());
        replicas.map(|replica| replica.1.start() / STRIDE).collect()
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

fn wire(key: &str) -> Key<'_> {
    key.as_bytes().into()
}

fn on(line: LineId) -> PutOptions {
    options(|it| it.preferred_segments = vec![format!("host-{line}:1")])
}

fn pinned() -> PutOptions {
    options(|it| it.is_hard_pinned = true)
}

fn unavailable() -> Option<Reply> {
    Some(Reply::Found(vec![Presence::Unavailable]))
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
