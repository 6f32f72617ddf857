//! The master's decisions, on a virtual clock.

mod drain;
mod eviction;
mod hits;
mod holders;
mod random;
mod recovery;
mod semantics;

use super::State;
use crate::master::{Action, ConnectionId, InitialState, Policy, Time, later};
use crate::{
    host::Storage,
    protocol::{
        Heartbeat, Item, Key, LogRecord, Mount, MountGrant, Outcome, Place, Placement, Presence,
        PreviousMount, PutOptions, Refusal, Reply, Request, Stamp, records_in,
    },
};
use std::{cell::RefCell, collections::BTreeMap, time::Duration};

const CLIENT: ConnectionId = 1000;
const MIB: u64 = 1 << 20;
/// Segment `n` is on connection `n`, is called `host-n:1`, and starts at `n` times this.
const STRIDE: u64 = 1 << 40;

#[derive(Default)]
struct Fixture {
    state: State,
    now: Time,
    /// For each holder that answers, how many log batches it has applied.
    batch_counts: BTreeMap<ConnectionId, u64>,
    /// The token indexes that holders were told to revoke, and have not.
    revoked: Vec<(ConnectionId, u32)>,
    disk: Disk,
    /// Whether the state's saves wait.
    is_disk_stuck: bool,
    /// The actions that no holder has taken.
    undelivered: Vec<(ConnectionId, Action)>,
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

impl Fixture {
    fn new(segment_lens: &[u64]) -> Self {
        Self::with(Policy::default(), segment_lens)
    }

    fn with(policy: Policy, segment_lens: &[u64]) -> Self {
        let mut fixture = Self::around(State::new(policy, InitialState::none(1)));
        (0..).zip(segment_lens).for_each(|(connection, &len)| fixture.mount(connection, len));
        fixture
    }

    fn around(state: State) -> Self {
        Self { state, ..Self::default() }
    }

    fn mount(&mut self, connection: ConnectionId, len: u64) {
        self.mount_with(connection, len, None);
    }

    fn mount_with(
        &mut self,
        connection: ConnectionId,
        len: u64,
        previous: Option<PreviousMount>,
    ) -> MountGrant {
        let (name, engine, start) =
            (format!("host-{connection}:1"), connection.to_string(), connection * STRIDE);
        let mount =
            Mount { address: name.clone(), name, engine, start, len, previous, ..Mount::default() };
        self.batch_counts.insert(connection, 0);
        let reply = self.send(connection, Request::Mount(mount));
        let Some(Reply::Mounted(grant)) = reply else { panic!("{reply:?}") };
        self.send(connection, Request::Ping);
        grant
    }

    /// The holder answers nothing until the result is given to `thaw`.
    fn freeze(&mut self, connection: ConnectionId) -> (ConnectionId, u64) {
        self.batch_counts.remove_entry(&connection).unwrap()
    }

    fn thaw(&mut self, (connection, batch_count): (ConnectionId, u64)) {
        self.batch_counts.insert(connection, batch_count);
        self.state.actions.extend(self.undelivered.extract_if(.., |it| it.0 == connection));
        self.deliver();
        self.heartbeat(connection, Vec::new());
    }

    fn remove(&mut self, key: &str) -> Option<Reply> {
        self.send(CLIENT, Request::Remove { keys: vec![as_key(key)], force: true })
    }

    /// Returns the reply, once the holders that answer have done so.
    fn send(&mut self, connection: ConnectionId, request: Request<'_>) -> Option<Reply> {
        self.now += 1000;
        let reply = self.state.handle(self.now, connection, request);
        self.deliver();
        reply.or_else(|| self.late_reply(connection))
    }

    fn late_reply(&mut self, connection: ConnectionId) -> Option<Reply> {
        let is_it = |it: &mut (_, Action)| {
            it.0 == connection && !self.batch_counts.contains_key(&connection)
        };
        match self.undelivered.extract_if(.., is_it).last()?.1 {
            Action::Send(reply) => Some(reply).filter(|it| *it != Reply::Waiting),
            Action::Close => None,
        }
    }

    fn deliver(&mut self) {
        while let Some(actions) = self.next_actions() {
            for (connection, action) in actions {
                match (action, self.batch_counts.get_mut(&connection)) {
                    (Action::Send(Reply::LogBatch(batch)), Some(_)) if batch.records.is_empty() => {
                    }
                    (Action::Send(Reply::LogBatch(batch)), Some(count)) => {
                        *count += 1;
                        for record in records_in(&batch.records) {
                            if let LogRecord::Revoke(token_index) = record.unwrap() {
                                self.revoked.push((connection, token_index));
                            }
                        }
                        self.heartbeat(connection, Vec::new());
                    }
                    (action, _) => self.undelivered.push((connection, action)),
                }
            }
        }
    }

    fn next_actions(&mut self) -> Option<Vec<(ConnectionId, Action)>> {
        while !self.is_disk_stuck
            && let Some(save) = self.state.take_save()
        {
            self.state.handle_save(save.perform(&self.disk));
        }
        Some(self.state.take_actions()).filter(|it| !it.is_empty())
    }

    /// The holder's connection closes, and its port refuses connections.
    fn kill(&mut self, connection: ConnectionId) {
        self.batch_counts.remove(&connection);
        self.state.handle_close(self.now, connection);
        self.state.take_probes().iter().for_each(|probe| self.state.handle_refusal(probe));
    }

    fn heartbeat(&mut self, connection: ConnectionId, fenced: Vec<u32>) {
        let Some(&batch_count) = self.batch_counts.get(&connection) else { return };
        self.state.handle(
            self.now,
            connection,
            Request::Heartbeat(Heartbeat { batch_count, fenced, ..Heartbeat::default() }),
        );
    }

    fn commit(&mut self, connection: ConnectionId, failed: &[u32]) -> Option<Reply> {
        self.send(connection, Request::Commit { failed: failed.into() })
    }

    fn release(&mut self, connection: ConnectionId) -> Option<Reply> {
        self.send(connection, Request::Release { failed: Vec::new() })
    }

    fn wait(&mut self, seconds: u64) {
        self.pass(Duration::from_secs(seconds));
    }

    fn pass(&mut self, time: Duration) {
        self.now = later(self.now, time);
        self.batch_counts
            .clone()
            .into_keys()
            .for_each(|connection| self.heartbeat(connection, Vec::new()));
        while self.state.handle_time(self.now) {}
        self.deliver();
    }

    /// A key's group is what stands before its slash.
    fn reserve(
        &mut self,
        connection: ConnectionId,
        items: &[(&str, u64)],
        options: &PutOptions,
    ) -> Placement {
        placed(self.ask_for_space(connection, items, options))
    }

    fn ask_for_space(
        &mut self,
        connection: ConnectionId,
        items: &[(&str, u64)],
        options: &PutOptions,
    ) -> Option<Reply> {
        let items = items.iter().map(|&(key, len)| {
            let group = key.split_once('/').map_or("", |it| it.0);
            Item { key: as_key(key), len, group: as_key(group) }
        });
        let (items, options) = (items.collect(), options.clone());
        self.send(
            connection,
            Request::Reserve {
                items,
                options,
                writer: "host-1:7",
                avoided: Vec::new(),
                waits_for_disks: true,
                is_session: false,
            },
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

    fn open(&mut self, connection: ConnectionId, key: &str) -> Placement {
        placed(self.send(connection, Request::Open(vec![as_key(key)])))
    }

    fn exists(&mut self, key: &str) -> bool {
        self.look_up(key) == Some(Reply::Found(vec![Presence::Found]))
    }

    fn look_up(&mut self, key: &str) -> Option<Reply> {
        self.send(CLIENT, Request::Exists(vec![as_key(key)]))
    }

    /// The connections of the segments that have `key`. Asking counts as no use of the key.
    fn places(&self, key: &str) -> Vec<ConnectionId> {
        let placement = self.state.locate(&[as_key(key)]);
        let replicas = placement.objects.iter().flatten().flat_map(|object| object.places());
        replicas.map(|replica| replica.1.start() / STRIDE).collect()
    }

    fn keys(&self) -> Vec<String> {
        let mut keys: Vec<_> = (0..crate::master::SHARD_COUNT)
            .flat_map(|it| self.state.keys_in(it))
            .map(|it| String::from_utf8_lossy(it).into())
            .collect();
        keys.sort();
        keys
    }

    /// Every holder fences what it was told to revoke.
    fn fenced(&mut self) {
        for (connection, token_index) in std::mem::take(&mut self.revoked) {
            self.heartbeat(connection, vec![token_index]);
        }
    }
}

fn as_key(key: &str) -> Key<'_> {
    key.as_bytes().into()
}

fn on(connection: ConnectionId) -> PutOptions {
    options(|it| it.preferred_segments = vec![format!("host-{connection}:1")])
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
