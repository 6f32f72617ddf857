//! The processes of a pool, and what befalls them.

use crate::{
    host::join,
    master::Master,
    memory::Lent,
    tasks::{kill, sleep, spawn},
    workload,
    world::{Node, ms, now, random, world},
};
use kvferry_store::Policy;
use std::{cell::RefCell, collections::BTreeSet, rc::Rc, sync::Arc, time::Duration};

pub(crate) struct Cluster {
    pub(crate) nodes: Vec<Node>,
    pub(crate) policy: Policy,
    /// The clients stop then.
    pub(crate) storm_end: Duration,
    pub(crate) masters: RefCell<Vec<Rc<Master>>>,
    /// Those that a fault has now.
    pub(crate) afflicted: RefCell<BTreeSet<Node>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    Crash,
    /// A crash of which no packet tells.
    HostLoss,
    Freeze,
    Isolation,
    /// It loses some of its links.
    Partition,
}

impl Cluster {
    pub(crate) fn start(&self, node: Node) {
        if let Node::Master(_) = node {
            return self.masters.borrow_mut().push(Master::start(node, self.policy.clone()));
        }
        let (pid, end) = (world(|it| it.start_process(node)), self.storm_end);
        let timeout = self.policy.holder_timeout;
        spawn(pid, move || {
            let memory = matches!(node, Node::Holder(_)).then(|| Arc::new(Lent::new(pid)) as _);
            let (is_latecomer, store) = (!now().is_zero(), join(pid, memory));
            // A lone master that hears only from new processes takes its pool to be new.
            let is_careful = is_latecomer && !world(|it| it.has_elections);
            let first_removal = if is_careful { now() + timeout } else { now() };
            // A removal may have to wait, so some clients make none, and keep busy meanwhile.
            let (removes, pause_max) = (node != Node::Client(0), random(|it| it.u64(50..600)));
            while matches!(node, Node::Client(_)) && now() < end {
                world(|it| it.processes[pid].is_calling = true);
                workload::call(&store, removes && first_removal <= now());
                world(|it| it.processes[pid].is_calling = false);
                sleep(ms(random(|it| it.u64(..pause_max))));
            }
            sleep(ms(1 << 30));
        });
    }

    /// The one that leads.
    pub(crate) fn leader(&self) -> Option<Rc<Master>> {
        let is_up = |master: &&Rc<Master>| {
            world(|it| !it.processes[master.pid].is_dead && !it.processes[master.pid].is_frozen)
        };
        self.masters.borrow().iter().filter(is_up).find(|it| it.status().epoch.is_some()).cloned()
    }

    /// Starts a random fault, which ends by itself.
    pub(crate) fn afflict_one(self: &Rc<Self>) {
        use Fault::{Crash, Freeze, HostLoss, Isolation, Partition};
        let leader = self.leader().map(|master| world(|it| it.node_of(master.pid)));
        let (node, fault, time) = random(|rng| {
            let node = leader
                .filter(|_| rng.u8(..3) == 0)
                .unwrap_or(self.nodes[rng.usize(..self.nodes.len())]);
            let faults = match node {
                Node::Etcd => &[Isolation, Partition][..],
                Node::Master(_) => &[Crash, Crash, Crash, HostLoss, Freeze, Isolation, Partition],
                _ => &[Crash, HostLoss, Freeze, Freeze, Isolation, Partition],
            };
            let time_max = [100, 1000, 5000, 16_000][rng.usize(..4)];
            (node, faults[rng.usize(..faults.len())], ms(rng.u64(..time_max)))
        });
        self.afflict(node, fault, time);
    }

    pub(crate) fn afflict(self: &Rc<Self>, node: Node, fault: Fault, time: Duration) {
        if !self.afflicted.borrow_mut().insert(node) {
            return;
        }
        world(|it| {
            it.checker.faults.push(format!("{:.3?}: {fault:?} of {node:?} for {time:?}", it.now))
        });
        let is_cut = |_: &&Node| match fault {
            Fault::HostLoss | Fault::Isolation => true,
            Fault::Partition => random(|it| it.bool()),
            Fault::Crash | Fault::Freeze => false,
        };
        let mut cuts: Vec<_> =
            self.nodes.iter().filter(is_cut).map(|&it| [it.min(node), it.max(node)]).collect();
        world(|it| cuts.retain(|&cut| it.network.cuts.insert(cut)));
        let (pid, dies) = (
            world(|it| it.running.get(&node).copied()),
            matches!(fault, Fault::Crash | Fault::HostLoss),
        );
        match pid {
            Some(pid) if dies => kill(pid),
            Some(pid) if fault == Fault::Freeze => world(|it| it.processes[pid].is_frozen = true),
            _ => {}
        }
        let cluster = self.clone();
        spawn(0, move || {
            sleep(time);
            world(|it| it.network.cuts.retain(|cut| !cuts.contains(cut)));
            pid.into_iter().for_each(|pid| world(|it| it.thaw(pid)));
            dies.then(|| cluster.start(node));
            cluster.afflicted.borrow_mut().remove(&node);
        });
    }
}
