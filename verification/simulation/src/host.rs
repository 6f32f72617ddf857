//! The machine of a simulated process.

use crate::{
    disk, etcd, memory,
    network::{Socket, cross},
    tasks::{sleep, spawn},
    world::{Node, Pid, World, ms, now, world},
};
use kvferry::Direction;
use kvferry_store::{
    Error, ErrorKind, Result, Store, Tenant,
    internal::{
        Clock, Connection, DialError, HolderTransfer, Host, Lending, Memory, StoreParts, Task,
    },
};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

/// A simulated host. The flag says whether it is closed.
pub(crate) struct Machine(pub(crate) Pid, AtomicBool);

impl Machine {
    pub(crate) fn new(pid: Pid) -> Self {
        Self(pid, false.into())
    }
}

/// Tries until the master answers.
pub(crate) fn join(pid: Pid, memory: Option<Arc<dyn Memory>>) -> Store {
    let (node, has_disks) = world(|it| (it.node_of(pid), it.has_disks));
    let name = node.name();
    loop {
        let parts = StoreParts {
            host: Arc::new(Machine::new(pid)),
            background: Arc::new(Machine::new(pid)),
            master: "the master".into(),
            name: name.clone(),
            engine: name.clone(),
            address: pid.to_string(),
            is_loopback_only: false,
            timeout: ms(15_000),
            start_timeout: ms(10_000),
            tenant: Tenant::default(),
        };
        let lend = |memory| Lending { memory, disk: has_disks.then(|| disk::parts(node)) };
        match Store::assemble(parts, |_| Ok(memory.clone().map(lend))) {
            Ok(store) => return store,
            Err(_) => sleep(ms(100)),
        }
    }
}

impl Clock for Machine {
    fn now(&self) -> Duration {
        world(|it| it.clock_of(self.0))
    }

    fn sleep(&self, time: Duration) -> Result<()> {
        sleep(time);
        self.check_open()
    }

    fn close(&self) {
        self.1.store(true, Ordering::Relaxed);
    }

    fn check_open(&self) -> Result<()> {
        let killed = || Error::new(ErrorKind::Engine(kvferry::ErrorKind::Closed), "killed");
        if self.1.load(Ordering::Relaxed) || world(|it| it.processes[self.0].is_dead) {
            Err(killed())
        } else {
            Ok(())
        }
    }
}

impl Host for Machine {
    fn spawn(&self, _: &str, task: Task) -> Result<Task> {
        spawn(self.0, task);
        Ok(Box::new(|| ()))
    }

    fn has_elections(&self) -> bool {
        world(|it| it.has_elections)
    }

    fn leader(&self, timeout: Duration) -> Result<Option<String>> {
        match self.has_elections() {
            true => etcd::ask(self.0, timeout, World::leader),
            false => Ok(Some(Node::Master(0).name())),
        }
    }

    fn dial(
        &self,
        address: &str,
        timeout: Duration,
    ) -> std::result::Result<Box<dyn Connection>, DialError> {
        Ok(Box::new(Socket::dial(self.0, Node::named(address), timeout)?))
    }

    fn reaches(&self, engine: &str, timeout: Duration) -> bool {
        let node = Node::named(engine);
        cross(self.0, node, now() + timeout)
            && world(|it| it.running.get(&node).is_some_and(|&pid| !it.processes[pid].is_frozen))
    }

    unsafe fn transfer(
        &self,
        direction: Direction,
        transfers: Vec<HolderTransfer<'_>>,
        stall_timeout: Duration,
        tick: &mut dyn FnMut() -> bool,
    ) -> Result<Vec<Option<Error>>> {
        // SAFETY: our caller keeps the local ranges valid.
        unsafe {
            memory::transfer(self.0, direction, &transfers, stall_timeout.min(ms(15_000)), tick)
        }
    }
}
