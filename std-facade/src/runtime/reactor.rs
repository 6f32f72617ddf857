//! The epoll set on which all workers sleep, so the thread that is woken for a socket also serves it.

use super::descriptor;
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
const BELL: u64 = 0;
const TIMER: u64 = 1 << 32;

pub(super) struct Reactor {
    epoll: Epoll,
    bell: EventFd,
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
            bell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            timer: TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?,
        };
        // Edge-triggered, so that neither has to be read.
        let edge = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
        reactor.epoll.add(&reactor.bell, EpollEvent::new(edge, BELL))?;
        reactor.epoll.add(&reactor.timer, EpollEvent::new(edge, TIMER))?;
        Ok(reactor)
    }

    pub(super) fn wait(&self, may_sleep: bool) -> impl Iterator<Item = Event> {
        let mut events = [EpollEvent::empty(); 32];
        let timeout = if may_sleep { EpollTimeout::NONE } else { EpollTimeout::ZERO };
        let count = self.epoll.wait(&mut events, timeout).unwrap_or(0);
        events.into_iter().take(count).filter_map(|event| match event.data() {
            BELL => None,
            TIMER => Some(Event::Alarm),
            id => Some(Event::Ready(Id::from_bits(id))),
        })
    }

    /// Ends one wait, now or later. Rings that no thread has heard yet count as one.
    pub(super) fn ring(&self) {
        // This fails only after 2^64 rings.
        let _ = self.bell.write(1);
    }

    pub(super) fn watch(&self, id: Id, event: Wait) -> io::Result<()> {
        let mut flags = EpollFlags::EPOLLONESHOT;
        flags.set(EpollFlags::EPOLLIN, event.readable);
        flags.set(EpollFlags::EPOLLOUT, event.writable);
        let mut interest = EpollEvent::new(flags, id.to_bits());
        Ok(match self.epoll.modify(descriptor(&event), &mut interest) {
            Err(Errno::ENOENT) => self.epoll.add(descriptor(&event), interest),
            result => result,
        }?)
    }

    /// In place of any earlier alarm.
    pub(super) fn set_alarm(&self, time: Duration) -> io::Result<()> {
        // A time of zero would disarm the timer.
        let time = time.max(Duration::from_nanos(1));
        Ok(self.timer.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty())?)
    }
}
