//! The machine of a simulated process.

use crate::{
    etcd, memory,
    network::{Socket, cross},
    tasks::{sleep, spawn},
    world::{Node, Pid, World, ms, now, world},
};
use kvferry::Direction;
use kvferry_store::{
    Error, ErrorKind, Result, Store,
    internal::{Clock, Connection, DialError, HolderTransfer, Host, Memory, StoreParts, Task},
};
use std::{sync::Arc, time::Duration};

/// A simulated host. Nothing closes it but the death of its process.
pub(crate) struct Machine(pub(crate) Pid);

/// Tries until the master answers.
pub(crate) fn join(pid: Pid, memory: Option<Arc<dyn Memory>>) -> Store {
    let name = world(|it| it.node_of(pid).name());
    loop {
        let parts = StoreParts {
            host: Arc::new(Machine(pid)),
            background: Arc::new(Machine(pid)),
            master: "the master".into(),
            name: name.clone(),
            engine: name.clone(),
            address: pid.to_string(),
            is_loopback_only: false,
            timeout: ms(15_000),
        };
        match Store::assemble(parts, || Ok(memory.clone())) {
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
        Ok(())
    }

    fn close(&self) {}

    fn check_open(&self) -> Result<()> {
        let killed = || Error::new(ErrorKind::Engine(kvferry::ErrorKind::Closed), "killed");
        if world(|it| it.processes[self.0].is_dead) { Err(killed()) } else { Ok(()) }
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
