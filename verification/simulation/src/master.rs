//! A master's process: the store's office and candidate, on simulated sockets.

use crate::{
    host::Machine,
    network::{Listener, Socket},
    tasks::{park, spawn},
    world::{Node, Pid, ms, now, world},
};
use kvferry_store::{
    Policy, Status,
    internal::{Clock, LineId, Lineage, Office, Seat, campaign},
};
use std::{cell::RefCell, collections::BTreeMap, rc::Rc, time::Duration};

pub(crate) struct Master {
    pub(crate) pid: Pid,
    office: RefCell<Office>,
    lines: RefCell<BTreeMap<LineId, Socket>>,
}

/// Closes the lines when the process dies, although the scenario still has the master.
struct Serving(Rc<Master>);

impl Master {
    pub(crate) fn start(node: Node, policy: Policy) -> Rc<Self> {
        let pid = world(|it| it.start_process(node));
        let master =
            Rc::new(Self { pid, office: Office::new(policy).into(), lines: RefCell::default() });
        let (serving, candidate) = (Serving(master.clone()), master.clone());
        spawn(pid, move || { serving }.0.serve());
        if world(|it| it.has_elections) {
            spawn(pid, move || campaign(&Machine(pid), &*candidate, &node.name()));
        } else {
            let epoch = master.fresh_epoch();
            master
                .tell(|office, now| office.begin_term(now, epoch, Lineage::Unknown, Duration::MAX));
        }
        master
    }

    pub(crate) fn status(&self) -> Status {
        self.tell(Office::status)
    }

    fn serve(&self) {
        let (listener, mut next_tick) = (Listener::open(self.pid), now());
        loop {
            for socket in listener.accept() {
                socket.post(Vec::new());
                self.lines.borrow_mut().insert(self.office.borrow_mut().open_line(), socket);
            }
            if next_tick <= now() {
                self.tell(Office::handle_time);
                next_tick = now() + ms(50);
            }
            // Threads take their turns at the office in any order.
            let mut lines: Vec<_> = self.lines.borrow().keys().copied().collect();
            world(|it| it.rng.shuffle(&mut lines));
            park(lines.into_iter().map(|line| self.drain(line)).fold(next_tick, Duration::min));
        }
    }

    /// Gives when to look at the line again.
    fn drain(&self, line: LineId) -> Duration {
        loop {
            let event = self.lines.borrow().get(&line).map_or(Err(Duration::MAX), Socket::poll);
            match event {
                Ok(Some(request)) => {
                    self.tell(|office, now| office.handle_bytes(now, line, &request))
                }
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
        let orders = self.office.borrow_mut().take_bytes();
        for (line, order) in orders {
            match order {
                Some(reply) => _ = self.lines.borrow().get(&line).map(|it| it.post(reply)),
                None => self.close(line),
            }
        }
        result
    }

    fn note_leader(&self, _: Option<String>) {}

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
