//! Running a task on the thread of a blocking call, which saves two thread switches.

use super::{MAY_SPIN, notifier::Notifier, spin, step};
use crate::{
    process::Owner,
    sync::{AtomicBool, AtomicUsize, Instant, Mutex, Ordering, Unpoisoned},
};
use kvferry_hal::{Error, ErrorKind, Result};
use std::{
    pin::pin,
    sync::Arc,
    task::{Wake, Waker},
    time::Duration,
};

/// How often a blocking call asks its interrupt hook.
pub const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);
/// The most steps that a call takes before it detaches.
const ATTACHED_STEP_COUNT_MAX: usize = 8;
const SPARE_NOTIFIER_COUNT_MAX: usize = 64;

/// Work for a blocking call to do now and then. It gives false to cancel the call.
pub type Tick<'a> = &'a mut dyn FnMut() -> bool;

/// Runs the rest of a call that has turned out to be slow. A binding lets go of its interpreter's
/// lock around it.
pub type Detach<'a> = &'a dyn Fn(&mut (dyn FnMut() + Send));

/// The error of a call that its interrupt hook has cancelled.
pub fn interrupted() -> Error {
    Error::new(ErrorKind::Cancelled, "interrupted")
}

/// Runs `work` inside `detach`.
pub fn run_detached<T: Send>(detach: Detach<'_>, work: impl FnOnce() -> T + Send) -> T {
    let (mut work, mut result) = (Some(work), None);
    detach(&mut || result = work.take().map(|work| work()));
    result.expect("a `Detach` runs what it is given once")
}

/// The threads that run tasks in blocking calls.
pub struct Callers {
    interrupt: Option<fn() -> bool>,
    owner: Owner,
    /// Kept here and not by each thread, since a forked child would share its thread's notifier.
    spare_notifiers: Mutex<Vec<Arc<Notifier>>>,
    active_count: AtomicUsize,
    is_closed: AtomicBool,
    /// Woken for good once `is_closed` is set.
    closing_notifier: Arc<Notifier>,
}

impl Callers {
    /// A call is cancelled when `interrupt` gives true.
    pub fn new(interrupt: Option<fn() -> bool>) -> Result<Self> {
        Ok(Self {
            interrupt,
            owner: Owner::this_process(),
            spare_notifiers: Mutex::default(),
            active_count: AtomicUsize::new(0),
            is_closed: AtomicBool::new(false),
            closing_notifier: Notifier::new()?,
        })
    }

    /// Ends the calls under way, without waiting for them.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        self.closing_notifier.wake_by_ref();
    }

    /// Whether `close` was called.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    /// Runs `task` to its end, or drops it when the caller is interrupted or we close.
    pub fn block_on<T>(&self, task: impl Future<Output = Result<T>>) -> Result<T> {
        self.block_on_with(task, None)
    }

    /// As [`block_on`](Self::block_on), where `tick` is called as often as the interrupt hook.
    pub fn block_on_with<T>(
        &self,
        task: impl Future<Output = Result<T>>,
        tick: Option<Tick<'_>>,
    ) -> Result<T> {
        self.with_notifier(|notifier| self.run(task, notifier, tick))
    }

    /// As [`block_on`](Self::block_on), for a task that seldom has to sleep. Once it has to, the
    /// rest of it runs inside `detach`.
    pub fn block_on_briefly<T: Send>(
        &self,
        task: impl Future<Output = Result<T>> + Send,
        detach: Detach<'_>,
    ) -> Result<T> {
        self.with_notifier(|notifier| {
            let (mut task, waker) = (Box::pin(task), Waker::from(notifier.clone()));
            MAY_SPIN.set(true);
            for _ in 0..ATTACHED_STEP_COUNT_MAX {
                match step(task.as_mut(), &waker) {
                    Ok(result) => return result,
                    Err(interest) if interest.at_once => {}
                    Err(_) => break,
                }
            }
            run_detached(detach, || self.run(task, notifier, None))
        })
    }

    fn with_notifier<T>(&self, call: impl FnOnce(&Arc<Notifier>) -> Result<T>) -> Result<T> {
        let spare = self.spare_notifiers.lock().unpoisoned().pop();
        let notifier = spare.map_or_else(Notifier::new, Ok)?;
        self.active_count.fetch_add(1, Ordering::Relaxed);
        let result = call(&notifier);
        self.active_count.fetch_sub(1, Ordering::Relaxed);
        let mut spare_notifiers = self.spare_notifiers.lock().unpoisoned();
        if spare_notifiers.len() < SPARE_NOTIFIER_COUNT_MAX {
            spare_notifiers.push(notifier);
        }
        result
    }

    fn run<T>(
        &self,
        task: impl Future<Output = Result<T>>,
        notifier: &Arc<Notifier>,
        mut tick: Option<Tick<'_>>,
    ) -> Result<T> {
        let (mut task, waker) = (pin!(task), Waker::from(notifier.clone()));
        let is_checked = self.interrupt.is_some() || tick.is_some();
        let mut next_check = is_checked.then(|| Instant::now() + INTERRUPT_PERIOD);
        loop {
            if self.is_closed() {
                return Err(Error::new(ErrorKind::Cancelled, "the engine was closed"));
            }
            let is_alone = self.active_count.load(Ordering::Relaxed) == 1;
            MAY_SPIN.set(is_alone);
            let mut interest = match step(task.as_mut(), &waker) {
                Ok(result) => return result,
                Err(interest) => interest,
            };
            if !(interest.at_once || is_alone && spin(&interest)) {
                if let Some(time) = next_check {
                    interest.add_deadline(time);
                }
                notifier.sleep(&self.closing_notifier, &interest);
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
