//! Connections. Each keeps its order, and messages on different ones overtake each other.

use crate::{
    tasks::{TaskId, park},
    world::{Node, Pid, World, failure, now, world},
};
use kvferry::ErrorKind::{TimedOut, Unreachable};
use kvferry_store::{
    Result,
    internal::{Connection, DialError},
};
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

/// How often a packet is sent again across a link that is cut.
const RESEND_PERIOD: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct Network {
    /// The links that are cut, each from one node to another.
    pub(crate) cuts: BTreeSet<[Node; 2]>,
    /// How long a holder's link takes for a byte of payload.
    pub(crate) byte_time: Duration,
    /// Until when each holder's link is busy.
    busy_until: BTreeMap<Node, Duration>,
    /// The longest delay of an unlucky message.
    pub(crate) delay_max: Duration,
    /// The two ends of a connection differ in the last bit of their positions.
    ends: Vec<End>,
    /// For each listening process, the task that accepts, and the connections that wait for it.
    listeners: BTreeMap<Pid, (TaskId, Vec<usize>)>,
}

struct End {
    pid: Pid,
    /// Messages, each with the time when it arrives. `None` stands for the closing of the other
    /// end.
    incoming: VecDeque<(Duration, Option<Vec<u8>>)>,
    reader: Option<TaskId>,
    delivery_timeout: Option<Duration>,
}

pub(crate) struct Socket {
    end: usize,
    message: Vec<u8>,
}

impl World {
    /// Whether packets pass both ways.
    pub(crate) fn reaches(&self, from: Node, to: Node) -> bool {
        !self.network.cuts.contains(&[from, to]) && !self.network.cuts.contains(&[to, from])
    }

    /// Returns when `len` bytes have crossed the holder's link, behind what is there already.
    pub(crate) fn send_payload(&mut self, holder: Node, len: u64) -> Duration {
        let (time, delay) = (self.network.byte_time.mul_f64(len as f64), self.delay());
        let end = self.network.busy_until.entry(holder).or_default();
        *end = self.now.max(*end) + time;
        *end + delay
    }

    /// Breaks every connection of `node`, with whatever is on its way.
    pub(crate) fn reset_connections(&mut self, node: Node) {
        for at in 0..self.network.ends.len() {
            if [at, at ^ 1].iter().any(|&it| self.node_of(self.network.ends[it].pid) == node) {
                self.network.ends[at].incoming.clear();
                self.post(at ^ 1, None);
            }
        }
    }

    pub(crate) fn delay(&mut self) -> Duration {
        let usual = Duration::from_micros(self.rng.u64(50..1000));
        match self.rng.u8(..10) {
            0 => usual + self.network.delay_max.mul_f64(self.rng.f64().powi(3)),
            _ => usual,
        }
    }

    fn post(&mut self, from: usize, message: Option<Vec<u8>>) {
        let arrival = self.now + self.delay();
        let end = &mut self.network.ends[from ^ 1];
        end.incoming.push_back((arrival, message));
        if let Some(task) = end.reader {
            self.scheduler.wake(task, arrival);
        }
    }

    /// Whether packets come to `end`.
    fn is_linked(&self, end: usize) -> bool {
        let way = || [end ^ 1, end].map(|it| self.node_of(self.network.ends[it].pid));
        self.network.cuts.is_empty() || !self.network.cuts.contains(&way())
    }

    /// Whether nothing is on its way to or from `end`, and its reader would be woken if that
    /// changed.
    fn is_quiet(&self, end: usize) -> bool {
        let ends = &self.network.ends;
        ends[end].reader.is_some() && [end, end ^ 1].iter().all(|&it| ends[it].incoming.is_empty())
    }

    /// The next message, or when to look again.
    fn fetch(&mut self, at: usize) -> std::result::Result<Option<Vec<u8>>, Duration> {
        self.network.ends[at].reader = Some(self.scheduler.current);
        if self.is_quiet(at) {
            return Err(Duration::MAX);
        }
        let (is_linked, can_send) = (self.is_linked(at), self.is_linked(at ^ 1));
        let first_stuck = self.network.ends[at ^ 1].incoming.front().map(|it| it.0);
        let end = &mut self.network.ends[at];
        let limit = first_stuck.zip(end.delivery_timeout).map(|(since, timeout)| since + timeout);
        match end.incoming.front() {
            _ if !can_send && limit.is_some_and(|limit| limit < self.now) => Ok(None),
            None => Err(Duration::MAX),
            Some(_) if !is_linked => Err(self.now + RESEND_PERIOD),
            Some(&(arrival, _)) if arrival > self.now => Err(arrival),
            Some((_, None)) => Ok(None),
            Some(_) => Ok(end.incoming.pop_front().and_then(|it| it.1)),
        }
    }
}

impl Socket {
    /// Waits for the master's greeting, as a real client does.
    pub(crate) fn dial(
        pid: Pid,
        to: Node,
        timeout: Duration,
    ) -> std::result::Result<Self, DialError> {
        let silent =
            || DialError { error: failure(TimedOut, "it is silent"), has_no_master: false };
        let deadline = now() + timeout;
        if !cross(pid, to, deadline) {
            return Err(silent());
        }
        let Some(mut socket) = world(|it| Self::connect(it, pid, to)) else {
            let refused = DialError { error: failure(Unreachable, "refused"), has_no_master: true };
            return Err(if cross(pid, to, deadline) { refused } else { silent() });
        };
        match socket.receive(deadline.saturating_sub(now())) {
            Ok(Some(_)) => Ok(socket),
            Ok(None) => Err(silent()),
            Err(error) => Err(DialError { error, has_no_master: false }),
        }
    }

    fn connect(world: &mut World, pid: Pid, to: Node) -> Option<Self> {
        let (server, end) = (*world.running.get(&to)?, world.network.ends.len());
        let (task, backlog) = world.network.listeners.get_mut(&server)?;
        backlog.push(end + 1);
        world.scheduler.wake(*task, world.now);
        let open =
            |pid| End { pid, incoming: VecDeque::new(), reader: None, delivery_timeout: None };
        world.network.ends.extend([pid, server].map(open));
        Some(Self { end, message: Vec::new() })
    }

    /// The next message, nothing once the connection has closed, or else when to look again.
    pub(crate) fn poll(&self) -> std::result::Result<Option<Vec<u8>>, Duration> {
        world(|it| it.fetch(self.end))
    }

    /// Whether `poll` would find nothing.
    pub(crate) fn is_quiet(&self, world: &World) -> bool {
        world.is_quiet(self.end)
    }

    /// The process at the other end.
    pub(crate) fn peer(&self) -> Pid {
        world(|it| it.network.ends[self.end ^ 1].pid)
    }

    pub(crate) fn post(&self, message: Vec<u8>) {
        world(|it| {
            if !it.processes[it.network.ends[self.end].pid].is_dead {
                it.post(self.end, Some(message));
            }
        });
    }
}

/// Takes a packet from `pid` to `node` or back. Fails at `deadline`.
pub(crate) fn cross(pid: Pid, node: Node, deadline: Duration) -> bool {
    let mut arrival = now() + world(World::delay);
    loop {
        while now() < arrival.min(deadline) {
            park(arrival.min(deadline));
        }
        if deadline < arrival || world(|it| it.reaches(it.node_of(pid), node)) {
            return arrival <= deadline;
        }
        arrival = now() + RESEND_PERIOD;
    }
}

impl Connection for Socket {
    fn send(&mut self, encode: &dyn Fn(Vec<u8>) -> Vec<u8>, _: Duration) -> Result<()> {
        self.post(encode(Vec::new()));
        Ok(())
    }

    fn receive(&mut self, timeout: Duration) -> Result<Option<&[u8]>> {
        let deadline = now() + timeout;
        loop {
            match self.poll() {
                Ok(message) => {
                    self.message = message.ok_or(failure(Unreachable, "the connection closed"))?;
                    return Ok(Some(&self.message));
                }
                Err(_) if deadline <= now() => return Ok(None),
                Err(next) => park(next.min(deadline)),
            }
        }
    }

    fn expect_delivery_within(&self, timeout: Duration) -> Result<()> {
        world(|it| it.network.ends[self.end].delivery_timeout = Some(timeout));
        Ok(())
    }

    fn finish(self: Box<Self>, encode: &dyn Fn(Vec<u8>) -> Vec<u8>) {
        self.post(encode(Vec::new()));
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        world(|it| it.post(self.end, None));
    }
}

/// A master's port.
pub(crate) struct Listener(Pid);

impl Listener {
    pub(crate) fn open(pid: Pid) -> Self {
        world(|it| it.network.listeners.insert(pid, (it.scheduler.current, Vec::new())));
        Self(pid)
    }

    pub(crate) fn accept(&self) -> Vec<Socket> {
        let backlog = world(|it| it.network.listeners.get_mut(&self.0).map(|it| it.1.split_off(0)));
        backlog.into_iter().flatten().map(|end| Socket { end, message: Vec::new() }).collect()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        drop(self.accept());
        world(|it| it.network.listeners.remove(&self.0));
    }
}
