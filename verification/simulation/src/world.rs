//! All that is simulated. One thread has one world.

use crate::{
    checker::Checker, disk::Contents, durability::Durability, etcd::Etcd, memory::Segment,
    network::Network, state::Blobs, tasks::Scheduler,
};
use fastrand::Rng;
use kvferry_store::{Error, ErrorKind};
use std::{cell::RefCell, collections::BTreeMap, time::Duration};

/// A machine. It runs one process at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Node {
    /// The node of the scenario, and of packets whose senders are gone. No fault touches it.
    Outside,
    Etcd,
    Master(u8),
    Holder(u8),
    Client(u8),
}

pub(crate) type Pid = usize;

pub(crate) struct Process {
    pub(crate) node: Node,
    pub(crate) is_dead: bool,
    pub(crate) is_frozen: bool,
    /// Whether the process is a client in the middle of a call.
    pub(crate) is_calling: bool,
    /// Whether the process is a holder that is to drain its segment.
    pub(crate) is_stopping: bool,
    /// How many ticks the process's clock makes in 65,536 true ones.
    pub(crate) clock_rate: u64,
}

#[derive(Default)]
pub(crate) struct World {
    pub(crate) rng: Rng,
    pub(crate) now: Duration,
    pub(crate) has_elections: bool,
    /// Whether clients copy to and from the holders' memory themselves.
    pub(crate) shares_memory: bool,
    pub(crate) processes: Vec<Process>,
    pub(crate) running: BTreeMap<Node, Pid>,
    pub(crate) segments: BTreeMap<Pid, Segment>,
    /// Whether the holders have disks, and whether those fail now and then.
    pub(crate) has_disks: bool,
    pub(crate) disks_fail: bool,
    /// Each holder's data file and index file.
    pub(crate) disks: BTreeMap<Node, [Contents; 2]>,
    pub(crate) scheduler: Scheduler,
    pub(crate) network: Network,
    pub(crate) etcd: Etcd,
    /// The masters' state: in etcd, or on the lone master's disk.
    pub(crate) state: Blobs,
    /// Whether the state is gone when it is next read.
    pub(crate) loses_state: bool,
    pub(crate) checker: Checker,
    pub(crate) durability: Durability,
}

thread_local!(static WORLD: RefCell<World> = RefCell::default());

/// Runs `look` on this thread's world. `look` must not wait.
pub(crate) fn world<T>(look: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(look)
}

pub(crate) fn now() -> Duration {
    world(|it| it.now)
}

pub(crate) fn random<T>(draw: impl FnOnce(&mut Rng) -> T) -> T {
    world(|it| draw(&mut it.rng))
}

pub(crate) fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(crate) fn failure(kind: kvferry::ErrorKind, cause: &'static str) -> Error {
    Error::new(ErrorKind::Master(kind), cause)
}

impl World {
    pub(crate) fn start_process(&mut self, node: Node) -> Pid {
        let clock_rate = self.rng.u64(64_881..66_191);
        self.processes.push(Process {
            node,
            is_dead: false,
            is_frozen: false,
            is_calling: false,
            is_stopping: false,
            clock_rate,
        });
        self.running.insert(node, self.processes.len() - 1);
        self.processes.len() - 1
    }

    pub(crate) fn clock_of(&self, pid: Pid) -> Duration {
        let nanos = u64::try_from(self.now.as_nanos()).expect("a seed takes minutes");
        Duration::from_nanos((nanos * self.processes[pid].clock_rate) >> 16) + ms(1000 * pid as u64)
    }

    pub(crate) fn node_of(&self, pid: Pid) -> Node {
        self.processes[pid].node
    }
}

impl Node {
    pub(crate) fn name(self) -> String {
        match self {
            Self::Master(number) => format!("m{number}"),
            Self::Holder(number) => format!("h{number}"),
            other => format!("{other:?}"),
        }
    }

    /// The master or holder that is called `name`.
    pub(crate) fn named(name: &str) -> Self {
        let kind = if name.starts_with('m') { Self::Master } else { Self::Holder };
        kind(name[1..].parse().expect("the store passes names on as they are"))
    }
}
