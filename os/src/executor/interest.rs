//! What a suspended task waits for, and the futures that say so.

use crate::sync::Instant;
use kvferry_hal::{Error, Result, Wait};
use std::{
    cell::{Cell, RefCell},
    future::{pending, poll_fn},
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
    time::Duration,
};

/// A task that waits on more fds than this is polled every `OVERFLOW_PERIOD`.
pub(super) const EVENT_COUNT_MAX: usize = 4;
const OVERFLOW_PERIOD: Duration = Duration::from_millis(1);

/// When a suspended task is to run again, unless its waker is called first.
#[derive(Clone, Copy)]
pub(super) struct Interest {
    pub(super) at_once: bool,
    pub(super) deadline: Option<Instant>,
    events: [Wait; EVENT_COUNT_MAX],
    event_count: usize,
}

thread_local!(static INTEREST: RefCell<Interest> = const { RefCell::new(Interest::NONE) });
thread_local! {
    /// Whether the executor has no better use for this thread than to let its task spin.
    pub(super) static MAY_SPIN: Cell<bool> = const { Cell::new(false) };
}

impl Interest {
    const NONE: Self =
        Self { at_once: false, deadline: None, events: [Wait::NOTHING; _], event_count: 0 };

    /// One fd may be in several of them.
    pub(super) fn events(&self) -> &[Wait] {
        &self.events[..self.event_count]
    }

    pub(super) fn add_deadline(&mut self, deadline: Instant) {
        self.deadline = Some(self.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    fn add_event(&mut self, event: Wait) {
        match self.events.get_mut(self.event_count) {
            Some(place) => {
                *place = event;
                self.event_count += 1;
            }
            None => self.add_deadline(Instant::now() + OVERFLOW_PERIOD),
        }
    }

    fn remove_event(&mut self, event: Wait) {
        if let Some(at) = self.events().iter().position(|&other| other == event) {
            self.event_count -= 1;
            self.events.swap(at, self.event_count);
        }
    }
}

/// Runs `task` until it ends, or until it suspends, which gives its interest.
pub(super) fn step<F: Future + ?Sized>(
    task: Pin<&mut F>,
    waker: &Waker,
) -> Result<F::Output, Interest> {
    INTEREST.set(Interest::NONE);
    match task.poll(&mut Context::from_waker(waker)) {
        Poll::Ready(output) => Ok(output),
        Poll::Pending => Err(INTEREST.replace(Interest::NONE)),
    }
}

/// Suspends the task once, after `note` has added to its interest.
async fn suspend(note: impl FnOnce(&mut Interest)) {
    let mut note = Some(note);
    poll_fn(|_| match note.take() {
        Some(note) => {
            INTEREST.with_borrow_mut(note);
            Poll::Pending
        }
        None => Poll::Ready(()),
    })
    .await;
}

/// Suspends until `event`. The task must own the event's fd.
pub async fn until(event: Wait) {
    /// The loser of a `select` is dropped in the step that polled it, and may close its fd.
    /// That number could be another task's by the time that the executor watches it.
    struct Withdrawal(Wait);
    impl Drop for Withdrawal {
        fn drop(&mut self) {
            INTEREST.with_borrow_mut(|interest| interest.remove_event(self.0));
        }
    }

    if event == Wait::NOTHING {
        return suspend(|_| ()).await;
    }
    let withdrawal = Withdrawal(event);
    suspend(|interest| interest.add_event(event)).await;
    // This step has not added the event, and another future may have added an equal one.
    std::mem::forget(withdrawal);
}

/// Suspends until `event` or `deadline`.
pub async fn until_either(event: Wait, deadline: Instant) {
    INTEREST.with_borrow_mut(|interest| interest.add_deadline(deadline));
    until(event).await;
}

/// The waker of the task that asks.
pub async fn waker() -> Waker {
    poll_fn(|context| Poll::Ready(context.waker().clone())).await
}

/// Lets deadlines, cancellation and other tasks have their turn.
pub async fn yield_now() {
    suspend(|interest| interest.at_once = true).await;
}

/// Suspends for `time`.
pub async fn sleep(time: Duration) {
    within(time, pending::<()>()).await;
}

/// The output of `work`, unless it takes longer than `timeout`.
pub async fn within<T>(timeout: Duration, work: impl Future<Output = T>) -> Option<T> {
    let deadline = Instant::now() + timeout;
    as_long_as(deadline, |_| Instant::now() < deadline, work).await
}

/// The result of `work`, or an error if it takes longer than `timeout`.
pub async fn try_within<T>(timeout: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    within(timeout, work).await.unwrap_or_else(|| Err(Error::timed_out(timeout)))
}

/// The output of `work`, unless `goes_on` turns false first. That is asked before each step of the
/// work, at `deadline`, and when the waker that it was given is called.
pub async fn as_long_as<T>(
    deadline: Instant,
    mut goes_on: impl FnMut(&Waker) -> bool,
    work: impl Future<Output = T>,
) -> Option<T> {
    with_moving_deadline(|waker| goes_on(waker).then_some(deadline), work).await
}

/// As [`as_long_as`], where `goes_on` gives the next deadline in place of true.
pub async fn with_moving_deadline<T>(
    mut goes_on: impl FnMut(&Waker) -> Option<Instant>,
    work: impl Future<Output = T>,
) -> Option<T> {
    let mut work = pin!(work);
    poll_fn(|context| {
        let Some(deadline) = goes_on(context.waker()) else { return Poll::Ready(None) };
        let poll = work.as_mut().poll(context);
        if poll.is_pending() {
            INTEREST.with_borrow_mut(|interest| interest.add_deadline(deadline));
        }
        poll.map(Some)
    })
    .await
}
