//! The master's decisions, on a virtual clock.

mod eviction;
mod hits;
mod random;
mod semantics;

use super::{LineId, Order, Policy, State, Time, later};
use crate::protocol::{Item, Mount, Outcome, Placement, PutOptions, Refusal, Reply, Request};
use serde_bytes::Bytes;
use std::time::Duration;

const CLIENT: LineId = 1000;
const MIB: u64 = 1 << 20;
/// Segment `n` is on line `n`, is called `host-n:1`, and starts at `n` times this.
const STRIDE: u64 = 1 << 40;

struct Rig {
    state: State,
    now: Time,
}

impl Rig {
    fn new(segment_lens: &[u64]) -> Self {
        Self::with(Policy::default(), segment_lens)
    }

    fn with(policy: Policy, segment_lens: &[u64]) -> Self {
        let policy = Policy { holder_timeout: Duration::MAX, ..policy };
        let mut rig = Self { state: State::new(policy), now: 0 };
        (0..).zip(segment_lens).for_each(|(line, &len)| rig.mount(line, len));
        rig
    }

    fn mount(&mut self, line: LineId, len: u64) {
        let (name, engine, start) = (format!("host-{line}:1"), line.to_string(), line * STRIDE);
        let mount = Mount { name, engine, start, len, table_start: 0, permit_value: 0 };
        assert!(matches!(self.send(line, Request::Mount(mount)), Some(Reply::Mounted(_))));
    }

    fn send(&mut self, line: LineId, request: Request<'_>) -> Option<Reply> {
        self.now += 1000;
        self.state.handle(self.now, line, request)
    }

    fn wait(&mut self, seconds: u64) {
        self.now = later(self.now, Duration::from_secs(seconds));
        while self.state.handle_time(self.now) {}
    }

    /// A key's group is what stands before its slash.
    fn reserve(&mut self, line: LineId, items: &[(&str, u64)], options: &PutOptions) -> Placement {
        let items = items.iter().map(|&(key, len)| {
            let group = key.split_once('/').map_or("", |it| it.0);
            Item { key: Bytes::new(key.as_bytes()), len, group: Bytes::new(group.as_bytes()) }
        });
        let (items, options) = (items.collect(), options.clone());
        placed(self.send(line, Request::Reserve { items, options, writer: "host-1:7" }))
    }

    fn put_with(&mut self, key: &str, len: u64, options: &PutOptions) -> Outcome<()> {
        let placement = self.reserve(CLIENT, &[(key, len)], options);
        if placement.has_bytes_to_move() {
            let reply = self.send(CLIENT, Request::Commit { failed: Vec::new() });
            assert_eq!(reply, Some(Reply::Outcomes(vec![Ok(())])));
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
        for (line, order) in self.state.take_orders() {
            let Order::Send(Reply::Revoke(cut_off)) = order else { panic!("{order:?}") };
            self.send(line, Request::Beat { cut_off });
        }
    }
}

fn placed(reply: Option<Reply>) -> Placement {
    let Some(Reply::Placed(placement)) = reply else { panic!("{reply:?}") };
    placement
}

fn options(change: impl FnOnce(&mut PutOptions)) -> PutOptions {
    let mut options = PutOptions::default();
    change(&mut options);
    options
}
