//! The processes of a pool, and the faults that are injected into them.

use crate::{
    durability,
    host::join,
    master::Master,
    memory::SegmentMemory,
    tasks::{kill, sleep, spawn},
    workload,
    world::{Node, ms, now, random, world},
};
use kvferry_store::Policy;
use std::{cell::RefCell, collections::BTreeSet, rc::Rc, sync::Arc, time::Duration};

pub(crate) const OUTAGE_MAX_MS: u64 = 200_000;

pub(crate) struct Cluster {
    pub(crate) nodes: Vec<Node>,
    pub(crate) policy: Policy,
    pub(crate) loses_state: bool,
    /// When the clients stop.
    pub(crate) fault_phase_end: Duration,
    pub(crate) masters: RefCell<Vec<Rc<Master>>>,
    /// The nodes that have a fault now.
    pub(crate) faulty: RefCell<BTreeSet<Node>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    Crash,
    /// A crash of which no packet tells, with a power cut.
    HostLoss,
    Freeze,
    Isolation,
    /// The node loses some of its links.
    Partition,
    /// The node loses some of its links in one direction.
    OneWayCut,
    /// The node's connections break.
    Reset,
    /// The next master finds no state. If this hits a master, that crashes too.
    StateLoss,
    /// A holder drains its segment, ends, and is started again.
    Restart,
}

impl Cluster {
    pub(crate) fn start(&self, node: Node) {
        if let Node::Master(_) = node {
            return self.masters.borrow_mut().push(Master::start(node, self.policy.clone()));
        }
        let (pid, end) = (world(|it| it.start_process(node)), self.fault_phase_end);
        spawn(pid, move || {
            let memory =
                matches!(node, Node::Holder(_)).then(|| Arc::new(SegmentMemory::new(pid)) as _);
            let (store, mut own_keys) = (join(pid, memory), Vec::new());
            // A removal may have to wait, so some clients make none, and keep busy meanwhile.
            let (removes, pause_max) = (node != Node::Client(0), random(|it| it.u64(50..600)));
            while matches!(node, Node::Client(_)) && now() < end {
                world(|it| it.processes[pid].is_calling = true);
                match random(|it| it.u8(..8)) {
                    0 => durability::call(&store, &mut own_keys),
                    _ => workload::call(&store, removes),
                }
                world(|it| it.processes[pid].is_calling = false);
                sleep(ms(random(|it| it.u64(..pause_max))));
            }
            while now() < end + ms(1000) && !world(|it| it.processes[pid].is_stopping) {
                sleep(ms(500));
            }
            if world(|it| it.processes[pid].is_stopping) && store.drain() == Ok(0) {
                world(|it| it.record_drained(pid));
            }
            world(|it| it.processes[pid].is_stopping = false);
            sleep(ms(1 << 30));
        });
    }

    /// The master that leads.
    pub(crate) fn leader(&self) -> Option<Rc<Master>> {
        let is_up = |master: &&Rc<Master>| {
            world(|it| !it.processes[master.pid].is_dead && !it.processes[master.pid].is_frozen)
        };
        self.masters.borrow().iter().filter(is_up).find(|it| it.status().epoch.is_some()).cloned()
    }

    /// Starts a random fault, which ends by itself.
    pub(crate) fn inject_random(self: &Rc<Self>) {
        use Fault::*;
        let leader = self.leader().map(|master| world(|it| it.node_of(master.pid)));
        let has_disks = world(|it| it.has_disks);
        let (node, fault, time) = random(|rng| {
            let node = leader
                .filter(|_| rng.u8(..3) == 0)
                .unwrap_or(self.nodes[rng.usize(..self.nodes.len())]);
            let faults = match node {
                Node::Etcd => &[][..],
                Node::Master(_) => &[Crash, Crash, Crash, HostLoss, Freeze, Reset],
                Node::Holder(_) if has_disks => {
                    &[Crash, HostLoss, HostLoss, Freeze, Reset, Restart]
                }
                Node::Holder(_) => &[Crash, HostLoss, Freeze, Freeze, Reset, Restart],
                _ => &[Crash, HostLoss, Freeze, Freeze, Reset],
            };
            let has_state = self.loses_state && matches!(node, Node::Etcd | Node::Master(_));
            let more: &[_] = if has_state { &[StateLoss, StateLoss] } else { &[] };
            let faults = [faults, &[Isolation, Partition, OneWayCut], more].concat();
            let time_max = [100, 1000, 5000, 16_000][rng.usize(..4)];
            let time_max = if rng.u8(..50) == 0 { OUTAGE_MAX_MS } else { time_max };
            (node, faults[rng.usize(..faults.len())], ms(rng.u64(..time_max)))
        });
        self.inject(node, fault, time);
    }

    /// Damages the disk of each holder, which the holder finds when it loads or starts.
    pub(crate) fn damage_disks(&self) {
        self.nodes.iter().for_each(|&node| world(|it| it.damage_disk(node)));
    }

    pub(crate) fn inject(self: &Rc<Self>, node: Node, fault: Fault, time: Duration) {
        if !self.faulty.borrow_mut().insert(node) {
            return;
        }
        world(|it| {
            it.checker.faults.push(format!("{:.3?}: {fault:?} of {node:?} for {time:?}", it.now))
        });
        let ways = |&other: &Node| match fault {
            Fault::HostLoss | Fault::Isolation => vec![[node, other], [other, node]],
            Fault::Partition if random(|it| it.bool()) => vec![[node, other], [other, node]],
            Fault::OneWayCut => {
                random(|it| it.choice([[node, other], [other, node], [Node::Outside; 2]]))
                    .into_iter()
                    .collect()
            }
            _ => Vec::new(),
        };
        let mut cuts: Vec<_> = self.nodes.iter().flat_map(ways).collect();
        world(|it| cuts.retain(|&cut| cut != [Node::Outside; 2] && it.network.cuts.insert(cut)));
        let pid = world(|it| it.running.get(&node).copied());
        let dies =
            pid.is_some() && matches!(fault, Fault::Crash | Fault::HostLoss | Fault::StateLoss);
        if dies && let Some(pid) = pid {
            durability::record_disk_of(pid);
            kill(pid);
        }
        world(|it| match (fault, pid) {
            (Fault::HostLoss, _) => it.cut_power(node),
            (Fault::Freeze, Some(pid)) => it.processes[pid].is_frozen = true,
            (Fault::Restart, Some(pid)) => it.processes[pid].is_stopping = true,
            (Fault::Reset, _) => it.reset_connections(node),
            (Fault::StateLoss, _) => {
                it.loses_state = true;
                it.durability.was_state_lost = true;
            }
            _ => {}
        });
        let cluster = self.clone();
        spawn(0, move || {
            if let Some(pid) = pid.filter(|_| fault == Fault::Restart) {
                // Kubernetes too kills a process 30 s after it has asked it to end.
                let deadline = now() + ms(30_000);
                while world(|it| it.processes[pid].is_stopping) && now() < deadline {
                    sleep(ms(100));
                }
                durability::record_disk_of(pid);
                kill(pid);
            }
            sleep(time);
            world(|it| it.network.cuts.retain(|cut| !cuts.contains(cut)));
            if let Some(pid) = pid {
                world(|it| it.thaw(pid));
            }
            if dies || fault == Fault::Restart {
                cluster.start(node);
            }
            cluster.faulty.borrow_mut().remove(&node);
        });
    }
}
