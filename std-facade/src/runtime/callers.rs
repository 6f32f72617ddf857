//! Running a task on the thread of a blocking call, which saves two thread switches.

use super::{Wish, bell::Bell, spin, step};
use crate::{
    Error, ErrorKind, Result,
    owner::Owner,
    sync::{AtomicBool, AtomicUsize, Mutex, Ordering, Unpoisoned},
};
use std::{
    pin::pin,
    sync::Arc,
    task::{Wake, Waker},
    time::{Duration, Instant},
};

pub(crate) const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);
const SPARE_BELL_COUNT_MAX: usize = 64;

/// Work for a blocking call to do now and then. It gives false to cancel the call.
pub(crate) type Tick<'a> = &'a mut dyn FnMut() -> bool;

pub(crate) fn interrupted() -> Error {
    Error::new(ErrorKind::Cancelled, "interrupted")
}

/// The threads that run tasks in blocking calls.
pub struct Callers {
    interrupt: Option<fn() -> bool>,
    owner: Owner,
    /// Kept here and not by each thread, since a forked child would share its thread's bell.
    spare_bells: Mutex<Vec<Arc<Bell>>>,
    active_count: AtomicUsize,
    is_closed: AtomicBool,
    /// Rings for good once `is_closed` is set.
    closing_bell: Arc<Bell>,
}

impl Callers {
    /// `interrupt` is as in [`Config`](crate::Config).
    pub fn new(interrupt: Option<fn() -> bool>) -> Result<Self> {
        Ok(Self {
            interrupt,
            owner: Owner::this_process(),
            spare_bells: Mutex::default(),
            active_count: AtomicUsize::new(0),
            is_closed: AtomicBool::new(false),
            closing_bell: Bell::new()?,
        })
    }

    /// Ends the calls under way, without waiting for them.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        self.closing_bell.wake_by_ref();
    }

    /// Whether `close` was called.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    /// Runs `task` to its end, or drops it when the caller is interrupted or we close.
    pub fn block_on<T>(&self, task: impl Future<Output = Result<T>>) -> Result<T> {
        self.block_on_with(task, None)
    }

    /// The same, where `tick` is called as often as the interrupt hook.
    pub(crate) fn block_on_with<T>(
        &self,
        task: impl Future<Output = Result<T>>,
        tick: Option<Tick<'_>>,
    ) -> Result<T> {
        let spare = self.spare_bells.lock().unpoisoned().pop();
        let bell = spare.map_or_else(Bell::new, Ok)?;
        self.active_count.fetch_add(1, Ordering::Relaxed);
        let result = self.run(task, &bell, tick);
        self.active_count.fetch_sub(1, Ordering::Relaxed);
        let mut spare_bells = self.spare_bells.lock().unpoisoned();
        if spare_bells.len() < SPARE_BELL_COUNT_MAX {
            spare_bells.push(bell);
        }
        result
    }

    fn run<T>(
        &self,
        task: impl Future<Output = Result<T>>,
        bell: &Arc<Bell>,
        mut tick: Option<Tick<'_>>,
    ) -> Result<T> {
        let (mut task, waker) = (pin!(task), Waker::from(bell.clone()));
        let is_checked = self.interrupt.is_some() || tick.is_some();
        let mut next_check = is_checked.then(|| Instant::now() + INTERRUPT_PERIOD);
        loop {
            if self.is_closed() {
                return Err(Error::new(ErrorKind::Cancelled, "the engine was closed"));
            }
            let wish = match step(task.as_mut(), &waker) {
                Ok(result) => return result,
                Err(wish) => wish,
            };
            let is_alone = self.active_count.load(Ordering::Relaxed) == 1;
            if !(wish.at_once || is_alone && wish.event.as_ref().is_some_and(spin)) {
                let deadline = wish.deadline.into_iter().chain(next_check).min();
                bell.sleep(&self.closing_bell, Wish { deadline, ..wish });
            }
            if next_check.is_some_and(|time| time <= Instant::now()) {
                if self.interrupt.is_some_and(|is_interrupted| is_interrupted()) {
                    return Err(interrupted());
                }
                // The hook may have forked.
                self.owner.check()?;
                if tick.as_mut().is_some_and(|goes_on| !goes_on()) {
                    return Err(interrupted());
                }
                next_check = Some(Instant::now() + INTERRUPT_PERIOD);
            }
        }
    }
}
