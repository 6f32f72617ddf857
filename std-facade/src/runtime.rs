//! Just enough of an executor to write each protocol once, as an `async fn`, and run it either on
//! the caller's own thread ([`Callers`]) or in the background ([`Workers`]).
//!
//! A task waits for at most one descriptor and one deadline, which it leaves in a thread-local
//! [`Wish`] as it suspends. So nothing is registered anywhere, and dropping a task is all it takes
//! to cancel it. Any wait may end early: tasks check their condition in a loop.

mod answer;
mod aside;
mod bell;
mod callers;
pub(crate) mod net;
mod reactor;
mod workers;

pub(crate) use answer::Answer;
pub(crate) use aside::aside;
pub use callers::Callers;
pub(crate) use callers::{INTERRUPT_PERIOD, Tick, interrupted};
pub(crate) use workers::Workers;

use kvferry_hal::Wait;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::{
    cell::Cell,
    future::poll_fn,
    os::fd::BorrowedFd,
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

/// Waking a thread costs as much as a small transfer, so a lone task polls this long before it
/// sleeps.
pub(crate) const SPIN: Duration = Duration::from_micros(50);

/// When a suspended task wants to run again, unless its waker is called first.
#[derive(Clone, Copy)]
struct Wish {
    at_once: bool,
    event: Option<Wait>,
    deadline: Option<Instant>,
}

impl Wish {
    const NONE: Self = Self { at_once: false, event: None, deadline: None };
}

thread_local!(static WISH: Cell<Wish> = const { Cell::new(Wish::NONE) });

/// Runs `task` until it suspends, which gives its wish, or ends.
fn step<F: Future + ?Sized>(task: Pin<&mut F>, waker: &Waker) -> Result<F::Output, Wish> {
    WISH.set(Wish::NONE);
    match task.poll(&mut Context::from_waker(waker)) {
        Poll::Ready(output) => Ok(output),
        Poll::Pending => Err(WISH.get()),
    }
}

async fn suspend(wish: Wish) {
    let mut wish = Some(wish);
    poll_fn(|_| {
        let Some(wish) = wish.take() else { return Poll::Ready(()) };
        WISH.set(wish);
        Poll::Pending
    })
    .await;
}

/// Suspends until `event`. The task must own its descriptor.
pub(crate) async fn until(event: Wait) {
    suspend(Wish { event: Some(event).filter(|&it| it != Wait::NOTHING), ..Wish::NONE }).await;
}

/// Suspends until `event` or `deadline`.
pub(crate) async fn until_either(event: Wait, deadline: Instant) {
    let event = Some(event).filter(|&it| it != Wait::NOTHING);
    suspend(Wish { event, deadline: Some(deadline), at_once: false }).await;
}

/// What wakes the task that asks.
pub(crate) async fn waker() -> Waker {
    poll_fn(|context| Poll::Ready(context.waker().clone())).await
}

/// Lets deadlines, cancellation and other tasks have their turn.
pub(crate) async fn yield_now() {
    suspend(Wish { at_once: true, ..Wish::NONE }).await;
}

/// Suspends for `time`.
pub async fn sleep(time: Duration) {
    within(time, std::future::pending::<()>()).await;
}

/// The output of `work`, unless it takes longer than `timeout`.
pub async fn within<T>(timeout: Duration, work: impl Future<Output = T>) -> Option<T> {
    let deadline = Instant::now() + timeout;
    as_long_as(deadline, |_| Instant::now() < deadline, work).await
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
pub(crate) async fn with_moving_deadline<T>(
    mut goes_on: impl FnMut(&Waker) -> Option<Instant>,
    work: impl Future<Output = T>,
) -> Option<T> {
    let mut work = pin!(work);
    poll_fn(|context| {
        let Some(deadline) = goes_on(context.waker()) else { return Poll::Ready(None) };
        let poll = work.as_mut().poll(context);
        let wish = WISH.get();
        WISH.set(Wish {
            deadline: Some(wish.deadline.map_or(deadline, |d| d.min(deadline))),
            ..wish
        });
        poll.map(Some)
    })
    .await
}

/// The descriptor of a suspended task, for the executor that holds that task.
fn descriptor(event: &Wait) -> BorrowedFd<'_> {
    // SAFETY: the task owns the descriptor, and is neither polled nor dropped while its executor
    // acts on its wish.
    unsafe { BorrowedFd::borrow_raw(event.handle) }
}

fn poll_fd(event: &Wait) -> PollFd<'_> {
    let mut flags = PollFlags::empty();
    flags.set(PollFlags::POLLIN, event.readable);
    flags.set(PollFlags::POLLOUT, event.writable);
    PollFd::new(descriptor(event), flags)
}

/// Whether `event` happens within [`SPIN`].
fn spin(event: &Wait) -> bool {
    let start = Instant::now();
    while poll(&mut [poll_fd(event)], PollTimeout::ZERO) != Ok(1) {
        if start.elapsed() > SPIN {
            return false;
        }
        // The thread that we wait for may need this very core.
        std::thread::yield_now();
    }
    true
}
