//! Running tasks in the background: those that serve peers, and asynchronous transfers.

use super::{
    Interest, MAY_SPIN,
    reactor::{Event, Reactor},
    spin, step,
};
use crate::sync::{
    AtomicBool, AtomicUsize, Instant, Mutex, Ordering, Unpoisoned, is_this_thread,
    thread::{self, JoinHandle},
};
use crate::{panic::AbortOnPanic, process::Owner};
use kvferry_core::slots::{Id, Slot, Slots};
use std::{
    collections::{BTreeSet, VecDeque},
    io, mem,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Wake, Waker},
    time::Duration,
};

/// How long a task keeps its thread when no other thread is free.
const QUANTUM: Duration = Duration::from_millis(1);

/// Threads that run tasks until they are stopped.
pub struct Workers {
    owner: Owner,
    shared: Arc<Shared>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

struct Shared {
    reactor: Reactor,
    state: Mutex<State>,
    /// Set while `state` is locked, so that `stop` misses no task.
    is_stopped: AtomicBool,
    thread_count: usize,
    busy_count: AtomicUsize,
}

#[derive(Default)]
struct State {
    entries: Slots<Entry, Vec<Slot<Entry>>>,
    ready: VecDeque<Id>,
    deadlines: BTreeSet<(Instant, Id)>,
    /// When the reactor's alarm goes off.
    alarm: Option<Instant>,
}

#[derive(Default)]
struct Entry {
    /// `None` while a thread runs the task.
    task: Option<Task>,
    is_woken: bool,
    deadline: Option<Instant>,
}

struct Task {
    future: Pin<Box<dyn Future<Output = ()> + Send>>,
    waker: Waker,
}

impl Workers {
    /// Starts `thread_count` threads.
    pub fn start(thread_count: usize) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            reactor: Reactor::new()?,
            state: Mutex::default(),
            is_stopped: AtomicBool::new(false),
            thread_count,
            busy_count: AtomicUsize::new(0),
        });
        let workers = Self { owner: Owner::this_process(), shared, threads: Mutex::default() };
        for index in 0..thread_count {
            let shared = workers.shared.clone();
            let thread = thread::Builder::new().name(format!("kvferry-{index}"));
            workers.threads.lock().unpoisoned().push(thread.spawn(move || shared.work())?);
        }
        Ok(workers)
    }

    /// False in a forked child, which has none of the threads and must not call the other methods.
    pub fn are_ours(&self) -> bool {
        self.owner.check().is_ok()
    }

    /// Runs `future` in the background, or drops it if the workers have stopped.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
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
            self.shared.reactor.notify();
        }
    }

    /// Ends the threads and drops every task.
    pub fn stop(&self) {
        // Held throughout, so that a second caller also returns only once all is over.
        let mut threads = self.threads.lock().unpoisoned();
        let state = self.shared.state.lock().unpoisoned();
        self.shared.is_stopped.store(true, Ordering::Relaxed);
        drop(state);
        self.shared.reactor.notify();
        // A user's waker runs on a worker, and may drop the engine there.
        for thread in threads.drain(..).filter(|thread| !is_this_thread(thread)) {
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
        let _abort = AbortOnPanic;
        let mut may_sleep = true;
        while !self.is_stopped.load(Ordering::Relaxed) {
            may_sleep = self.next_task(may_sleep).is_none_or(|(id, task)| self.run(id, task));
        }
        self.reactor.notify();
    }

    fn next_task(&self, may_sleep: bool) -> Option<(Id, Task)> {
        let events = self.reactor.wait(may_sleep);
        let mut state = self.state.lock().unpoisoned();
        for event in events {
            match event {
                Event::Alarm => self.handle_alarm(&mut state),
                Event::Ready(id) => _ = state.wake(id),
            }
        }
        let next = state.take_ready();
        let has_more = !state.ready.is_empty();
        drop(state);
        if has_more {
            self.reactor.notify();
        }
        next
    }

    /// Gives `task` its turn, and returns whether this thread may then sleep.
    fn run(&self, id: Id, mut task: Task) -> bool {
        self.busy_count.fetch_add(1, Ordering::Relaxed);
        let interest = self.run_until_blocked(&mut task);
        self.busy_count.fetch_sub(1, Ordering::Relaxed);
        let Some(mut interest) = interest else {
            self.state.lock().unpoisoned().entries.remove(id);
            return true;
        };
        if self.reactor.watch(id, interest.events()).is_err() {
            // The kernel is short of memory, so the task has to poll.
            interest.add_deadline(Instant::now() + QUANTUM);
        }
        let mut task = Some(task);
        let mut state = self.state.lock().unpoisoned();
        let is_ready = state.park(id, &mut task, interest);
        self.set_alarm(&mut state);
        !is_ready
    }

    /// What the task waits for, or `None` if it has ended.
    fn run_until_blocked(&self, task: &mut Task) -> Option<Interest> {
        let turn_end = Instant::now() + QUANTUM;
        loop {
            let busy_count = self.busy_count.load(Ordering::Relaxed);
            MAY_SPIN.set(busy_count < self.thread_count);
            let interest = step(task.future.as_mut(), &task.waker).err()?;
            let keeps_thread = !self.is_stopped.load(Ordering::Relaxed)
                && (busy_count < self.thread_count || Instant::now() < turn_end);
            let can_go_on = || interest.at_once || busy_count == 1 && spin(&interest);
            if !(keeps_thread && can_go_on()) {
                return Some(interest);
            }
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
            let result = self.reactor.set_alarm(first.saturating_duration_since(Instant::now()));
            state.alarm = result.is_ok().then_some(first);
        }
    }
}

impl State {
    /// True if the wake has queued the task. A task that is running is queued when it parks.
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
    fn park(&mut self, id: Id, task: &mut Option<Task>, interest: Interest) -> bool {
        let Some(entry) = self.entries.get_mut(id) else { return false };
        entry.task = task.take();
        entry.is_woken |= interest.at_once;
        if entry.is_woken {
            self.ready.push_back(id);
        } else if let Some(deadline) = interest.deadline {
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
                shared.reactor.notify();
            }
        }
    }
}
