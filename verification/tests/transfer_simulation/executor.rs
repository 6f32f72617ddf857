//! Stands in for the engine's executor. It runs the tasks that are ready in a random order,
//! and when none is, moves the clock to the next deadline. A wake that is lost therefore shows
//! as a late outcome.

#[path = "../../../os/src/executor/interest.rs"]
mod interest;

pub(crate) use interest::*;

use crate::sync::Instant;
use kvferry_hal::{Error, ErrorKind, Result};
use kvferry_verification::clock::advance_to;
use std::{
    cell::RefCell,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Wake,
    time::Duration,
};

pub(crate) const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

pub(crate) type Tick<'a> = &'a mut dyn FnMut() -> bool;

pub(crate) type Detach<'a> = &'a dyn Fn(&mut (dyn FnMut() + Send));

pub(crate) struct Workers;
pub(crate) struct Callers;

struct Task {
    future: Pin<Box<dyn Future<Output = ()>>>,
    is_woken: Arc<Flag>,
    deadline: Option<Instant>,
}

#[derive(Default)]
struct Flag(AtomicBool);

thread_local!(static TASKS: RefCell<Vec<Task>> = RefCell::default());

pub(crate) fn interrupted() -> Error {
    Error::new(ErrorKind::Cancelled, "interrupted")
}

pub(crate) fn run_detached<T>(_: Detach<'_>, work: impl FnOnce() -> T) -> T {
    work()
}

/// Runs the workers until `is_done`, or until the clock shows `end`.
pub(crate) fn run_until(end: Instant, mut is_done: impl FnMut() -> bool) {
    while !is_done() {
        if let Some(task) = take_ready_task() {
            task.run();
        } else if Instant::now() < end {
            let next =
                TASKS.with_borrow(|tasks| tasks.iter().filter_map(|task| task.deadline).min());
            advance_to(next.map_or(end, |next| next.min(end)));
        } else {
            return;
        }
    }
}

fn take_ready_task() -> Option<Task> {
    TASKS.with_borrow_mut(|tasks| {
        let ready: Vec<_> = (0..tasks.len()).filter(|&at| tasks[at].is_ready()).collect();
        fastrand::choice(ready).map(|at| tasks.swap_remove(at))
    })
}

impl Task {
    fn is_ready(&self) -> bool {
        self.is_woken.0.load(Relaxed) || self.deadline.is_some_and(|time| time <= Instant::now())
    }

    fn run(mut self) {
        self.is_woken.0.store(false, Relaxed);
        if let Err(interest) = step(self.future.as_mut(), &self.is_woken.clone().into()) {
            self.deadline = due_time(&interest);
            TASKS.with_borrow_mut(|tasks| tasks.push(self));
        }
    }
}

fn due_time(interest: &Interest) -> Option<Instant> {
    if interest.at_once { Some(Instant::now()) } else { interest.deadline }
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl Workers {
    pub(crate) fn spawn(&self, future: impl Future<Output = ()> + 'static) {
        let task = Task {
            future: Box::pin(future),
            is_woken: Arc::default(),
            deadline: Some(Instant::now()),
        };
        TASKS.with_borrow_mut(|tasks| tasks.push(task));
    }

    /// Drops every task, and those that are spawned as they go.
    pub(crate) fn stop(&self) {
        while let Some(task) = TASKS.with_borrow_mut(Vec::pop) {
            drop(task);
        }
    }
}

impl Callers {
    pub(crate) fn block_on_briefly<T>(
        &self,
        task: impl Future<Output = Result<T>>,
        _: Detach<'_>,
    ) -> Result<T> {
        self.block_on_with(task, None)
    }

    pub(crate) fn block_on_with<T>(
        &self,
        task: impl Future<Output = Result<T>>,
        mut tick: Option<Tick<'_>>,
    ) -> Result<T> {
        let (mut task, is_woken) = (pin!(task), Arc::<Flag>::default());
        loop {
            let interest = match step(task.as_mut(), &is_woken.clone().into()) {
                Ok(result) => return result,
                Err(interest) => interest,
            };
            let next_tick = Instant::now() + INTERRUPT_PERIOD;
            let end = due_time(&interest).map_or(next_tick, |time| time.min(next_tick));
            run_until(end, || is_woken.0.swap(false, Relaxed));
            if tick.as_mut().is_some_and(|goes_on| !goes_on()) {
                return Err(interrupted());
            }
        }
    }
}
