//! A master's process: the store's core and its election, on simulated sockets.

use crate::{
    host::Machine,
    network::{Listener, Socket, cross},
    state::Disk,
    tasks::{TaskId, park, spawn},
    world::{Node, Pid, ms, now, world},
};
use kvferry_store::{
    Policy, Status,
    internal::{
        Clock, ConnectionId, CoreAccess, InitialState, MasterCore, Probe, campaign, save_once,
    },
};
use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

/// The first bytes of a `Mount` request.
const MOUNT: &[u8] = &[0x82, 9];

pub(crate) struct Master {
    pub(crate) pid: Pid,
    core: RefCell<MasterCore>,
    connections: RefCell<BTreeMap<ConnectionId, Socket>>,
    /// The task that saves its state.
    saver: Cell<Option<TaskId>>,
}

/// Closes the connections when the process dies, although the scenario still has the master.
struct Serving(Rc<Master>);

impl Master {
    pub(crate) fn start(node: Node, policy: Policy) -> Rc<Self> {
        let pid = world(|it| it.start_process(node));
        let master = Rc::new(Self {
            pid,
            core: MasterCore::new(policy).into(),
            connections: RefCell::default(),
            saver: None.into(),
        });
        let saver = master.clone();
        master.saver.set(Some(if world(|it| it.has_elections) {
            master.listen();
            spawn(pid, move || campaign(&Machine::new(pid), &*saver, &node.name()))
        } else {
            spawn(pid, move || saver.lead_alone())
        }));
        master
    }

    pub(crate) fn status(&self) -> Status {
        self.with_core(MasterCore::status)
    }

    /// Leads without etcd. The master listens once it has its state.
    fn lead_alone(self: Rc<Self>) {
        let initial = loop {
            if let Ok(initial) = InitialState::restore(&Disk, self.fresh_epoch()) {
                break initial;
            }
        };
        self.with_core(|core, now| core.begin_term(now, initial, Duration::MAX));
        self.set_leader(Some(world(|it| it.node_of(self.pid).name())));
        self.listen();
        loop {
            if !save_once(&*self, &Disk) {
                park(Duration::MAX);
            }
        }
    }

    fn listen(self: &Rc<Self>) {
        let serving = Serving(self.clone());
        spawn(self.pid, move || { serving }.0.serve());
    }

    /// A holder's address is the number of its process.
    fn send_probe(&self, probe: &Probe) {
        let holder: Pid = probe.address.parse().unwrap();
        let (node, deadline) = (world(|it| it.node_of(holder)), now() + ms(1000));
        let is_refused =
            cross(self.pid, node, deadline) && world(|it| it.processes[holder].is_dead);
        if is_refused && cross(self.pid, node, deadline) {
            self.with_core(|core, now| core.handle_refusal(now, probe));
        }
    }

    /// Tells the checker whose replica index the master says that it has dropped.
    fn handle(&self, connection: ConnectionId, request: &[u8]) {
        let dropped =
            || request.starts_with(MOUNT).then(|| self.status().counters.losses.unverified);
        let (before, peer) =
            (dropped(), self.connections.borrow().get(&connection).map(Socket::peer));
        self.with_core(|core, now| core.handle_bytes(now, connection, request));
        if let Some(peer) = peer.filter(|_| dropped() > before) {
            world(|it| it.durability.dropped_at.insert(peer, it.now));
            world(|it| it.count("dropped replica index", 1));
        }
    }

    fn serve(self: &Rc<Self>) {
        let (listener, mut next_tick, mut busy) = (Listener::open(self.pid), now(), Vec::new());
        loop {
            for socket in listener.accept() {
                socket.post(Vec::new());
                self.connections
                    .borrow_mut()
                    .insert(self.core.borrow_mut().open_connection(), socket);
            }
            if next_tick <= now() {
                self.with_core(MasterCore::handle_time);
                for probe in self.with_core(MasterCore::take_probes) {
                    let master = self.clone();
                    spawn(self.pid, move || master.send_probe(&probe));
                }
                next_tick = now() + ms(50);
            }
            // Threads take their turns at the core in any order.
            world(|world| {
                let connections = self.connections.borrow();
                busy.extend(connections.iter().filter(|it| !it.1.is_quiet(world)).map(|it| *it.0));
                world.rng.shuffle(&mut busy);
            });
            park(
                busy.drain(..)
                    .map(|connection| self.drain(connection))
                    .fold(next_tick, Duration::min),
            );
        }
    }

    /// Returns when to look at the connection again.
    fn drain(&self, connection: ConnectionId) -> Duration {
        loop {
            let event =
                self.connections.borrow().get(&connection).map_or(Err(Duration::MAX), Socket::poll);
            match event {
                Ok(Some(request)) => self.handle(connection, &request),
                Ok(None) => self.close(connection),
                Err(next) => return next,
            }
        }
    }

    fn close(&self, connection: ConnectionId) {
        if self.connections.borrow_mut().remove(&connection).is_some() {
            self.with_core(|core, now| core.handle_close(now, connection));
        }
    }
}

impl CoreAccess for Master {
    fn with_core<T>(&self, change: impl FnOnce(&mut MasterCore, Duration) -> T) -> T {
        let result = change(&mut self.core.borrow_mut(), Machine::new(self.pid).now());
        if let Some(saver) = self.saver.get().filter(|_| self.core.borrow().wants_save()) {
            world(|it| it.scheduler.wake(saver, it.now));
        }
        let actions = self.core.borrow_mut().take_bytes();
        for (connection, action) in actions {
            match action {
                Some(reply) => {
                    _ = self.connections.borrow().get(&connection).map(|it| it.post(reply))
                }
                None => self.close(connection),
            }
        }
        result
    }

    fn set_leader(&self, address: Option<String>) {
        world(|it| {
            if address == Some(it.node_of(self.pid).name()) {
                it.durability.term_began_at = it.now;
            }
        });
    }

    /// The wall clocks of the masters differ by seconds.
    fn fresh_epoch(&self) -> u64 {
        world(|it| u64::try_from(it.now.as_micros()).unwrap() + it.rng.u64(..5_000_000))
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.0.connections.take();
    }
}
