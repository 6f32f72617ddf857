//! The open rails of one lane, with the operations that each has, and sleeping on all at once.

use crate::{keys::KeyTable, rail::RailQueue};
use kvferry_core::rdma::rails::Rail;
use kvferry_hal::{Error, ErrorKind, Fault, FaultKind, OwnedOp, Result, Step, Wait};
use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
    eventfd::EventFd,
};
use std::{
    collections::VecDeque,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::Arc,
    time::Instant,
};

/// An operation that has not completed, and can be sent again on any rail.
pub(crate) struct PendingOp {
    pub(crate) op: OwnedOp,
    pub(crate) submitted_at: Instant,
    /// Whether it must wait for keys that were fetched after it was submitted.
    pub(crate) needs_fresh_keys: bool,
    /// Whether it was sent with such keys, which makes a refusal final.
    pub(crate) had_fresh_keys: bool,
}

pub(crate) struct OpenRails {
    all: Vec<OpenRail>,
    /// Where a poll starts. A rail that is never polled seems loaded, and would get no more work.
    turn: usize,
    /// How often in a row rails broke under their first operation. Rails that were tried together
    /// count as one.
    failure_count: u32,
    /// Edge-triggered, so that an idle rail's old event wakes us only once.
    events: Epoll,
}

struct OpenRail {
    rail: Rail,
    queue: Box<RailQueue>,
    ops: VecDeque<PendingOp>,
    has_carried: bool,
    /// The lane's failure count when this rail last went from idle to busy.
    earlier_failure_count: u32,
}

/// What a poll of the rails has found.
pub(crate) enum Polled {
    Completed(Rail, PendingOp),
    /// The rail is closed, and has let go of these operations.
    Broken(Rail, Fault, VecDeque<PendingOp>),
    Progress,
    Nothing,
}

impl OpenRails {
    /// A write to `notifier` wakes a sleeper too.
    pub(crate) fn new(notifier: &EventFd) -> Result<Self> {
        let events = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(unwatched)?;
        let rails = Self { all: Vec::new(), turn: 0, failure_count: 0, events };
        rails.watch(notifier).map(|()| rails)
    }

    fn watch(&self, source: impl AsFd) -> Result<()> {
        let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
        self.events.add(source, event).map_err(unwatched)
    }

    pub(crate) fn add(&mut self, rail: Rail, queue: Box<RailQueue>) -> Result<()> {
        // SAFETY: `queue` keeps the fd open during the call.
        self.watch(unsafe { BorrowedFd::borrow_raw(queue.event().fd) })?;
        let ops = VecDeque::new();
        self.all.push(OpenRail { rail, queue, ops, has_carried: false, earlier_failure_count: 0 });
        Ok(())
    }

    pub(crate) fn set_keys(&mut self, keys: &Arc<KeyTable>) {
        self.all.iter_mut().for_each(|open| open.queue.set_keys(keys.clone()));
    }

    /// Moves the first of `waiting` to `rail`, unless it lacks a key.
    pub(crate) fn send(
        &mut self,
        rail: Rail,
        waiting: &mut VecDeque<PendingOp>,
    ) -> Result<(), Fault> {
        let open = self.all.iter_mut().find(|open| open.rail == rail).expect("a rail that is up");
        // SAFETY: the lane's caller keeps the memory valid until the lane lets go of the operation,
        // which leaves this rail only once it has completed or the queue is dropped.
        unsafe { open.queue.submit(waiting[0].op.as_op()) }?;
        if open.ops.is_empty() {
            open.earlier_failure_count = self.failure_count;
        }
        open.ops.extend(waiting.pop_front());
        Ok(())
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.all.iter().any(|open| !open.ops.is_empty())
    }

    pub(crate) fn failure_count(&self) -> u32 {
        self.failure_count
    }

    /// If the caller `may_sleep` and this finds nothing, [`event`](Self::event) tells when to poll
    /// again.
    pub(crate) fn poll(&mut self, may_sleep: bool) -> Polled {
        let (count, turn) = (self.all.len(), self.turn);
        for at in (0..count).map(|step| (turn + step) % count) {
            let open = &mut self.all[at];
            if open.ops.is_empty() {
                continue;
            }
            let step = if may_sleep { open.queue.poll() } else { open.queue.poll_without_arming() };
            match step {
                Ok(Step::Completed(..)) => {
                    let op =
                        open.ops.pop_front().expect("a queue completes only what it was given");
                    open.has_carried = true;
                    self.turn = at + 1;
                    self.failure_count = 0;
                    return Polled::Completed(open.rail, op);
                }
                Ok(Step::Progress) => return Polled::Progress,
                Ok(Step::Blocked(_) | Step::Idle) => {}
                Err(fault) => {
                    if !open.has_carried && fault.kind == FaultKind::Disconnected {
                        self.failure_count = self.failure_count.max(open.earlier_failure_count + 1);
                    }
                    let (rail, ops) = self.all.swap_remove(at).close();
                    return Polled::Broken(rail, fault, ops);
                }
            }
        }
        Polled::Nothing
    }

    /// Closes the rails that have operations, or with `idle_too` all.
    pub(crate) fn close(&mut self, idle_too: bool) -> Vec<(Rail, VecDeque<PendingOp>)> {
        let closing = self.all.extract_if(.., |open| idle_too || !open.ops.is_empty());
        closing.map(OpenRail::close).collect()
    }

    /// Forgets the events so far. To be called before the last poll that precedes a sleep.
    pub(crate) fn drain_events(&self) {
        let mut events = [EpollEvent::empty(); 16];
        while self.events.wait(&mut events, EpollTimeout::ZERO) == Ok(events.len()) {}
    }

    pub(crate) fn event(&self) -> Wait {
        Wait::readable(self.events.0.as_raw_fd())
    }
}

impl OpenRail {
    /// On return, the NIC no longer touches the memory of the operations.
    fn close(self) -> (Rail, VecDeque<PendingOp>) {
        drop(self.queue);
        (self.rail, self.ops)
    }
}

fn unwatched(error: nix::Error) -> Error {
    Error::os(ErrorKind::Exhausted, "cannot wait for completions", error)
}
