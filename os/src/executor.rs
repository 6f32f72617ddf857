//! Just enough of an executor to write each protocol once, as an `async fn`, and run it either on
//! the caller's own thread ([`Callers`]) or in the background ([`Workers`]).
//!
//! As a task suspends, its futures note the fds and the deadline that they wait for in a
//! thread-local `Interest`. So nothing is registered anywhere, and dropping a task is all it takes
//! to cancel it. Any wait may end early: tasks check their condition in a loop.

mod callers;
mod interest;
mod notifier;
mod oneshot;
mod reactor;
mod workers;

pub use callers::{Callers, Detach, INTERRUPT_PERIOD, Tick, interrupted, run_detached};
pub use interest::{
    as_long_as, sleep, try_within, until, until_either, waker, with_moving_deadline, within,
    yield_now,
};
pub use oneshot::Oneshot;
pub use workers::Workers;

use crate::panic::spawn;
use interest::{Interest, MAY_SPIN, step};
use kvferry_hal::{Error, ErrorKind, Result, Wait};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::{
    os::fd::BorrowedFd,
    sync::mpsc,
    time::{Duration, Instant},
};

/// Waking a thread costs as much as a small transfer, so a lone task polls this long before it
/// sleeps.
pub const SPIN: Duration = Duration::from_micros(50);

/// Runs a call that blocks and cannot be interrupted on a thread of its own, so that the task can
/// still be dropped.
pub async fn spawn_blocking<T: Send + 'static>(
    thread_name: &str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (announce, done) = Oneshot::new();
    let (sender, result) = mpsc::channel();
    let thread = spawn(thread_name, move || {
        let _ = sender.send(work());
        announce(());
    });
    thread.map_err(|error| Error::os(ErrorKind::Exhausted, "no thread to spare", error))?;
    done.get().await;
    result.recv().expect("the result was sent before it was announced")
}

/// An fd of a suspended task, for the executor that holds that task.
fn borrowed_fd(event: &Wait) -> BorrowedFd<'_> {
    // SAFETY: the task owns the fd, and is neither polled nor dropped while its executor
    // acts on its interest.
    unsafe { BorrowedFd::borrow_raw(event.fd) }
}

fn poll_fd(event: &Wait) -> PollFd<'_> {
    let mut flags = PollFlags::empty();
    flags.set(PollFlags::POLLIN, event.readable);
    flags.set(PollFlags::POLLOUT, event.writable);
    PollFd::new(borrowed_fd(event), flags)
}

/// Whether `is_ready`, which reads shared memory, turns true within [`SPIN`]. It is asked only once
/// if the executor has other work for this thread.
pub fn spin_until(is_ready: impl Fn() -> bool) -> bool {
    /// About a microsecond's worth.
    const PAUSES_PER_YIELD: usize = 64;
    let has_turned = || {
        (0..PAUSES_PER_YIELD).any(|_| {
            std::hint::spin_loop();
            is_ready()
        })
    };
    if is_ready() || !MAY_SPIN.get() || has_turned() {
        return is_ready();
    }
    let start = Instant::now();
    while !has_turned() {
        if start.elapsed() > SPIN {
            return false;
        }
        // The thread that we wait for may need this very core.
        std::thread::yield_now();
    }
    true
}

/// Whether one of the interest's events happens within [`SPIN`].
fn spin(interest: &Interest) -> bool {
    let (events, start) = (interest.events(), Instant::now());
    let has_happened = |event| poll(&mut [poll_fd(event)], PollTimeout::ZERO) == Ok(1);
    while !events.iter().any(has_happened) {
        if events.is_empty() || start.elapsed() > SPIN {
            return false;
        }
        // The thread that we wait for may need this very core.
        std::thread::yield_now();
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{
        future::poll_fn,
        io::{Read, Write},
        os::{fd::AsRawFd, unix::net::UnixStream},
        pin::Pin,
        task::Poll,
        thread,
    };

    /// The position of the first of `sockets` that has a byte.
    async fn select(sockets: Vec<UnixStream>) -> usize {
        let read = async |mut socket: UnixStream| {
            socket.set_nonblocking(true).unwrap();
            while socket.read(&mut [0]).is_err() {
                until(Wait::readable(socket.as_raw_fd())).await;
            }
        };
        let mut reads: Vec<Pin<Box<_>>> =
            sockets.into_iter().map(|it| Box::pin(read(it))).collect();
        poll_fn(|context| {
            let ready = reads.iter_mut().position(|read| read.as_mut().poll(context).is_ready());
            ready.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Nine fds are more than an interest holds.
    #[test]
    fn task_is_woken_by_any_of_its_fds() {
        let (workers, callers) = (Workers::start(1).unwrap(), Callers::new(None).unwrap());
        for (count, chosen) in [(2, 0), (2, 1), (4, 2), (9, 0), (9, 8)] {
            for is_background in [false, true] {
                let (ours, theirs): (Vec<_>, Vec<_>) =
                    (0..count).map(|_| UnixStream::pair().unwrap()).unzip();
                let writer = thread::spawn(move || {
                    thread::sleep(Duration::from_millis(20));
                    (&theirs[chosen]).write_all(&[1]).map(|()| theirs)
                });
                let (send, selected) = Oneshot::new();
                let task = async move { send(within(Duration::from_secs(30), select(ours)).await) };
                let wait = async {
                    if is_background {
                        workers.spawn(task)
                    } else {
                        task.await
                    }
                    Ok(selected.get().await)
                };
                assert_eq!(callers.block_on(wait), Ok(Some(chosen)));
                writer.join().unwrap().unwrap();
            }
        }
    }
}
