//! The epoll set on which all workers sleep, so the thread that a socket wakes also serves it.

use super::borrowed_fd;
use kvferry_core::slots::Id;
use kvferry_hal::Wait;
use nix::{
    errno::Errno,
    sys::{
        epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
        eventfd::{EfdFlags, EventFd},
        timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags},
    },
};
use std::{io, time::Duration};

/// Keys that are no task's id.
const NOTIFIER: u64 = 0;
const TIMER: u64 = 1 << 32;

pub(super) struct Reactor {
    epoll: Epoll,
    notifier: EventFd,
    timer: TimerFd,
}

pub(super) enum Event {
    Alarm,
    /// What this task waits for has happened.
    Ready(Id),
}

impl Reactor {
    pub(super) fn new() -> io::Result<Self> {
        let reactor = Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            notifier: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            timer: TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?,
        };
        // Edge-triggered, so that neither the notifier nor the timer has to be read.
        let edge = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
        reactor.epoll.add(&reactor.notifier, EpollEvent::new(edge, NOTIFIER))?;
        reactor.epoll.add(&reactor.timer, EpollEvent::new(edge, TIMER))?;
        Ok(reactor)
    }

    pub(super) fn wait(&self, may_sleep: bool) -> impl Iterator<Item = Event> {
        let mut events = [EpollEvent::empty(); 32];
        let timeout = if may_sleep { EpollTimeout::NONE } else { EpollTimeout::ZERO };
        let count = self.epoll.wait(&mut events, timeout).unwrap_or(0);
        events.into_iter().take(count).filter_map(|event| match event.data() {
            NOTIFIER => None,
            TIMER => Some(Event::Alarm),
            id => Some(Event::Ready(Id::from_bits(id))),
        })
    }

    /// Ends one wait, now or later. Calls that no thread has seen yet count as one.
    pub(super) fn notify(&self) {
        // This fails only after 2^64 calls.
        let _ = self.notifier.write(1);
    }

    /// Each fd wakes the task once. One that the task no longer waits on may still do so.
    pub(super) fn watch(&self, id: Id, events: &[Wait]) -> io::Result<()> {
        for event in events {
            // epoll has one entry for an fd, which must cover all of its events.
            let mut same = events.iter().filter(|other| other.fd == event.fd);
            let mut flags = EpollFlags::EPOLLONESHOT;
            flags.set(EpollFlags::EPOLLIN, same.clone().any(|other| other.readable));
            flags.set(EpollFlags::EPOLLOUT, same.any(|other| other.writable));
            let mut entry = EpollEvent::new(flags, id.to_bits());
            match self.epoll.modify(borrowed_fd(event), &mut entry) {
                Err(Errno::ENOENT) => self.epoll.add(borrowed_fd(event), entry)?,
                result => result?,
            }
        }
        Ok(())
    }

    /// Replaces any earlier alarm.
    pub(super) fn set_alarm(&self, time: Duration) -> io::Result<()> {
        // A time of zero would disarm the timer.
        let time = time.max(Duration::from_nanos(1));
        Ok(self.timer.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty())?)
    }
}
