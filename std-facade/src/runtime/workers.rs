//! The engine's own threads, which serve peers and carry asynchronous transfers.
//!
//! They all sleep on one epoll set, so the thread that is woken for a socket also serves it.

use super::{Wish, descriptor, spin, step};
use crate::sync::{Mutex, Unpoisoned};
use kvferry_core::slots::{Id, Slot, Slots};
use kvferry_hal::Wait;
use nix::{
    errno::Errno,
    sys::{
        epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
        eventfd::{EfdFlags, EventFd},
        timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags},
    },
};
use std::{
    collections::{BTreeSet, VecDeque},
    io, mem,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    task::{Wake, Waker},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// How long a task keeps its thread when no other thread is free.
const QUANTUM: Duration = Duration::from_millis(1);
/// Epoll keys that are no task's id.
const BELL: u64 = 0;
const TIMER: u64 = 1 << 32;

pub(crate) struct Workers {
    shared: Arc<Shared>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

struct Shared {
    epoll: Epoll,
    /// Each ring wakes one sleeping thread.
    bell: EventFd,
    timer: TimerFd,
    state: Mutex<State>,
    /// Set while `state` is locked, so that no task is added behind the back of `stop`.
    is_stopped: AtomicBool,
    thread_count: usize,
    busy_count: AtomicUsize,
}

#[derive(Default)]
struct State {
    entries: Slots<Entry, Vec<Slot<Entry>>>,
    ready: VecDeque<Id>,
    deadlines: BTreeSet<(Instant, Id)>,
    /// When `timer` will fire.
    alarm: Option<Instant>,
}

#[derive(Default)]
struct Entry {
    /// Taken out while a thread runs it.
    task: Option<Task>,
    is_woken: bool,
    deadline: Option<Instant>,
}

struct Task {
    future: Pin<Box<dyn Future<Output = ()> + Send>>,
    waker: Waker,
}

impl Workers {
    pub(crate) fn start(thread_count: usize) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            bell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            timer: TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?,
            state: Mutex::default(),
            is_stopped: AtomicBool::new(false),
            thread_count,
            busy_count: AtomicUsize::new(0),
        });
        // Edge-triggered, so that neither has to be read.
        let edge = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
        shared.epoll.add(&shared.bell, EpollEvent::new(edge, BELL))?;
        shared.epoll.add(&shared.timer, EpollEvent::new(edge, TIMER))?;
        let workers = Self { shared, threads: Mutex::default() };
        for index in 0..thread_count {
            let shared = workers.shared.clone();
            let thread = thread::Builder::new().name(format!("kvferry-{index}"));
            workers.threads.lock().unpoisoned().push(thread.spawn(move || shared.work())?);
        }
        Ok(workers)
    }

    /// Runs `future` in the background, or drops it if the workers have stopped.
    pub(crate) fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        let future = Box::pin(future);
        let mut state = self.shared.state.lock().unpoisoned();
        if !self.shared.is_stopped.load(Ordering::Relaxed)
            && let Ok(id) = state.entries.insert(Entry::default())
            && let Some(entry) = state.entries.get_mut(id)
        {
            let waker = Arc::new(TaskWaker { shared: Arc::downgrade(&self.shared), id }).into();
            entry.task = Some(Task { future, waker });
            state.wake(id);
            drop(state);
            self.shared.ring();
        }
    }

    /// Ends the threads and drops every task.
    pub(crate) fn stop(&self) {
        // Held throughout, so that a second caller also returns only once all is over.
        let mut threads = self.threads.lock().unpoisoned();
        let state = self.shared.state.lock().unpoisoned();
        self.shared.is_stopped.store(true, Ordering::Relaxed);
        drop(state);
        self.shared.ring();
        // A user's waker runs on a worker, and may drop the engine there.
        for thread in threads.drain(..).filter(|t| t.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
        let tasks = mem::take(&mut *self.shared.state.lock().unpoisoned());
        drop(threads);
        drop(tasks);
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    fn work(&self) {
        let mut timeout = EpollTimeout::NONE;
        while !self.is_stopped.load(Ordering::Relaxed) {
            timeout = match self.next_task(timeout) {
                Some((id, task)) => self.run(id, task),
                None => EpollTimeout::NONE,
            };
        }
        self.ring();
    }

    fn next_task(&self, timeout: EpollTimeout) -> Option<(Id, Task)> {
        let mut events = [EpollEvent::empty(); 32];
        let event_count = self.epoll.wait(&mut events, timeout).unwrap_or(0);
        let mut state = self.state.lock().unpoisoned();
        for event in &events[..event_count] {
            match event.data() {
                BELL => {}
                TIMER => self.handle_alarm(&mut state),
                id => _ = state.wake(Id::from_bits(id)),
            }
        }
        let next = state.take_ready();
        let has_more = !state.ready.is_empty();
        drop(state);
        if has_more {
            self.ring();
        }
        next
    }

    /// Gives `task` its turn, and returns how long this thread may then sleep.
    fn run(&self, id: Id, mut task: Task) -> EpollTimeout {
        self.busy_count.fetch_add(1, Ordering::Relaxed);
        let wish = catch_unwind(AssertUnwindSafe(|| self.run_until_blocked(&mut task)));
        self.busy_count.fetch_sub(1, Ordering::Relaxed);
        let Ok(Some(mut wish)) = wish else {
            self.state.lock().unpoisoned().entries.remove(id);
            return EpollTimeout::NONE;
        };
        if wish.event.is_some_and(|event| self.watch(id, event).is_err()) {
            // The kernel is short of memory, so the task has to poll.
            wish.deadline = Some(Instant::now() + QUANTUM);
        }
        let mut task = Some(task);
        let mut state = self.state.lock().unpoisoned();
        let is_ready = state.park(id, &mut task, wish);
        self.set_alarm(&mut state);
        if is_ready { EpollTimeout::ZERO } else { EpollTimeout::NONE }
    }

    /// What the task waits for, or `None` if it has ended.
    fn run_until_blocked(&self, task: &mut Task) -> Option<Wish> {
        let turn_end = Instant::now() + QUANTUM;
        loop {
            let wish = step(task.future.as_mut(), &task.waker).err()?;
            let busy_count = self.busy_count.load(Ordering::Relaxed);
            let keeps_thread = !self.is_stopped.load(Ordering::Relaxed)
                && (busy_count < self.thread_count || Instant::now() < turn_end);
            let can_go_on =
                || wish.at_once || busy_count == 1 && wish.event.as_ref().is_some_and(spin);
            if !(keeps_thread && can_go_on()) {
                return Some(wish);
            }
        }
    }

    fn watch(&self, id: Id, event: Wait) -> nix::Result<()> {
        let mut flags = EpollFlags::EPOLLONESHOT;
        flags.set(EpollFlags::EPOLLIN, event.readable);
        flags.set(EpollFlags::EPOLLOUT, event.writable);
        let mut interest = EpollEvent::new(flags, id.to_bits());
        match self.epoll.modify(descriptor(&event), &mut interest) {
            Err(Errno::ENOENT) => self.epoll.add(descriptor(&event), interest),
            result => result,
        }
    }

    fn handle_alarm(&self, state: &mut State) {
        let now = Instant::now();
        while let Some(&(_, id)) = state.deadlines.first().filter(|(deadline, _)| *deadline <= now)
        {
            state.deadlines.pop_first();
            state.wake(id);
        }
        state.alarm = None;
        self.set_alarm(state);
    }

    /// The alarm is only ever brought forward, so most waits cost no system call here.
    fn set_alarm(&self, state: &mut State) {
        if let Some(&(first, _)) = state.deadlines.first()
            && state.alarm.is_none_or(|alarm| first < alarm)
        {
            // A time of zero would disarm the timer.
            let time = first.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
            let result =
                self.timer.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty());
            state.alarm = result.is_ok().then_some(first);
        }
    }

    fn ring(&self) {
        // This fails only after 2^64 rings.
        let _ = self.bell.write(1);
    }
}

impl State {
    /// True if that put the task in the queue. One that is running is queued when it parks.
    fn wake(&mut self, id: Id) -> bool {
        let Some(entry) = self.entries.get_mut(id) else { return false };
        let is_queued = !mem::replace(&mut entry.is_woken, true) && entry.task.is_some();
        if is_queued {
            self.ready.push_back(id);
        }
        is_queued
    }

    fn take_ready(&mut self) -> Option<(Id, Task)> {
        let id = self.ready.pop_front()?;
        let entry = mem::take(self.entries.get_mut(id)?);
        if let Some(deadline) = entry.deadline {
            self.deadlines.remove(&(deadline, id));
        }
        Some((id, entry.task?))
    }

    /// True if the task is ready again. After `stop` it is left in `task`, to be dropped unlocked.
    fn park(&mut self, id: Id, task: &mut Option<Task>, wish: Wish) -> bool {
        let Some(entry) = self.entries.get_mut(id) else { return false };
        entry.task = task.take();
        entry.is_woken |= wish.at_once;
        if entry.is_woken {
            self.ready.push_back(id);
        } else if let Some(deadline) = wish.deadline {
            entry.deadline = Some(deadline);
            self.deadlines.insert((deadline, id));
        }
        entry.is_woken
    }
}

struct TaskWaker {
    shared: Weak<Shared>,
    id: Id,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        if let Some(shared) = self.shared.upgrade() {
            let is_queued = shared.state.lock().unpoisoned().wake(self.id);
            if is_queued {
                shared.ring();
            }
        }
    }
}
