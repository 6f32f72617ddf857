//! A master's process: the store's office and candidate, on simulated sockets.

use crate::{
    disk::Disk,
    host::Machine,
    network::{Listener, Socket, cross},
    tasks::{TaskId, park, spawn},
    world::{Node, Pid, ms, now, world},
};
use kvferry_store::{
    Policy, Status,
    internal::{Clock, Inheritance, LineId, Office, Probe, Seat, campaign, save_once},
};
use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

/// How that request begins.
const MOUNT: &[u8] = &[0x82, 9];

pub(crate) struct Master {
    pub(crate) pid: Pid,
    office: RefCell<Office>,
    lines: RefCell<BTreeMap<LineId, Socket>>,
    /// The task that saves its state.
    saver: Cell<Option<TaskId>>,
}

/// Closes the lines when the process dies, although the scenario still has the master.
struct Serving(Rc<Master>);

impl Master {
    pub(crate) fn start(node: Node, policy: Policy) -> Rc<Self> {
        let pid = world(|it| it.start_process(node));
        let master = Rc::new(Self {
            pid,
            office: Office::new(policy).into(),
            lines: RefCell::default(),
            saver: None.into(),
        });
        let saver = master.clone();
        master.saver.set(Some(if world(|it| it.has_elections) {
            master.listen();
            spawn(pid, move || campaign(&Machine(pid), &*saver, &node.name()))
        } else {
            spawn(pid, move || saver.lead_alone())
        }));
        master
    }

    pub(crate) fn status(&self) -> Status {
        self.tell(Office::status)
    }

    /// It listens once it has its state.
    fn lead_alone(self: Rc<Self>) {
        let inheritance = loop {
            if let Ok(inheritance) = Inheritance::take_over(&Disk, self.fresh_epoch()) {
                break inheritance;
            }
        };
        self.tell(|office, now| office.begin_term(now, inheritance, Duration::MAX));
        self.note_leader(Some(world(|it| it.node_of(self.pid).name())));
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
            self.tell(|office, now| office.handle_refusal(now, probe));
        }
    }

    /// Tells the checker whose ledger the master says that it has dropped.
    fn handle(&self, line: LineId, request: &[u8]) {
        let dropped =
            || request.starts_with(MOUNT).then(|| self.status().counters.losses.unverified);
        let (before, peer) = (dropped(), self.lines.borrow().get(&line).map(Socket::peer));
        self.tell(|office, now| office.handle_bytes(now, line, request));
        if let Some(peer) = peer.filter(|_| dropped() > before) {
            world(|it| it.debts.dropped_at.insert(peer, it.now));
            world(|it| it.count("dropped ledger", 1));
        }
    }

    fn serve(self: &Rc<Self>) {
        let (listener, mut next_tick, mut busy) = (Listener::open(self.pid), now(), Vec::new());
        loop {
            for socket in listener.accept() {
                socket.post(Vec::new());
                self.lines.borrow_mut().insert(self.office.borrow_mut().open_line(), socket);
            }
            if next_tick <= now() {
                self.tell(Office::handle_time);
                for probe in self.tell(Office::take_probes) {
                    let master = self.clone();
                    spawn(self.pid, move || master.send_probe(&probe));
                }
                next_tick = now() + ms(50);
            }
            // Threads take their turns at the office in any order.
            world(|world| {
                let lines = self.lines.borrow();
                busy.extend(lines.iter().filter(|it| !it.1.is_quiet(world)).map(|it| *it.0));
                world.rng.shuffle(&mut busy);
            });
            park(busy.drain(..).map(|line| self.drain(line)).fold(next_tick, Duration::min));
        }
    }

    /// Gives when to look at the line again.
    fn drain(&self, line: LineId) -> Duration {
        loop {
            let event = self.lines.borrow().get(&line).map_or(Err(Duration::MAX), Socket::poll);
            match event {
                Ok(Some(request)) => self.handle(line, &request),
                Ok(None) => self.close(line),
                Err(next) => return next,
            }
        }
    }

    fn close(&self, line: LineId) {
        if self.lines.borrow_mut().remove(&line).is_some() {
            self.tell(|office, now| office.handle_close(now, line));
        }
    }
}

impl Seat for Master {
    fn tell<T>(&self, change: impl FnOnce(&mut Office, Duration) -> T) -> T {
        let result = change(&mut self.office.borrow_mut(), Machine(self.pid).now());
        if let Some(saver) = self.saver.get().filter(|_| self.office.borrow().wants_save()) {
            world(|it| it.scheduler.wake(saver, it.now));
        }
        let orders = self.office.borrow_mut().take_bytes();
        for (line, order) in orders {
            match order {
                Some(reply) => _ = self.lines.borrow().get(&line).map(|it| it.post(reply)),
                None => self.close(line),
            }
        }
        result
    }

    fn note_leader(&self, address: Option<String>) {
        world(|it| {
            if address == Some(it.node_of(self.pid).name()) {
                it.debts.term_began_at = it.now;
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
        self.0.lines.take();
    }
}
