//! The executor: no wake is lost, and closing ends every wait.

#[path = "../../../std-facade/src/runtime/answer.rs"]
mod answer;
#[path = "../../../std-facade/src/runtime/callers.rs"]
mod callers;
#[path = "../../../std-facade/src/runtime/workers.rs"]
mod workers;

mod kernel;

pub(crate) use {answer::Answer, workers::Workers};
use {callers::Callers, kernel as bell, kernel as reactor};

use crate::{ErrorKind, bounded_model};
use kvferry_hal::Wait;
use loom::{future::block_on, thread};
use std::{
    cell::Cell,
    future::{pending, poll_fn},
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

#[derive(Clone, Copy, Default)]
struct Wish {
    at_once: bool,
    event: Option<Wait>,
    deadline: Option<Instant>,
}

// No other thread runs between the store of a wish and the return of its task.
thread_local!(static WISH: Cell<Wish> = Cell::default());

fn step<F: Future + ?Sized>(task: Pin<&mut F>, waker: &Waker) -> Result<F::Output, Wish> {
    match task.poll(&mut Context::from_waker(waker)) {
        Poll::Ready(output) => Ok(output),
        Poll::Pending => Err(WISH.take()),
    }
}

fn spin(_: &Wait) -> bool {
    false
}

pub(crate) async fn sleep(_: Duration) {
    thread::yield_now();
}

#[test]
fn answer_reaches_every_waiter() {
    loom::model(|| {
        let (give, answer) = Answer::expect();
        let copy = answer.clone();
        let other = thread::spawn(move || block_on(copy.get()));
        thread::spawn(move || give(7));
        assert_eq!((block_on(answer.get()), other.join().unwrap()), (7, 7));
    });
}

#[test]
fn woken_task_runs_again() {
    bounded_model(2, || {
        let workers = Workers::start(2).unwrap();
        let ((ask, question), (reply, answer)) = (Answer::expect(), Answer::expect());
        workers.spawn(async move { reply(question.get().await) });
        ask(7);
        assert_eq!(block_on(answer.get()), 7);
    });
}

#[test]
fn wish_that_comes_true_while_its_task_is_put_away_is_kept() {
    for wish in [
        Wish { at_once: true, ..Wish::default() },
        Wish { event: Some(Wait::readable(0)), ..Wish::default() },
        Wish { deadline: Some(Instant::now()), ..Wish::default() },
    ] {
        bounded_model(2, move || {
            let (workers, (reply, answer)) = (Workers::start(2).unwrap(), Answer::expect());
            let mut wish = Some(wish);
            let suspend = poll_fn(move |_| match wish.take().map(|wish| WISH.set(wish)) {
                Some(()) => Poll::Pending,
                None => Poll::Ready(7),
            });
            workers.spawn(async move { reply(suspend.await) });
            assert_eq!(block_on(answer.get()), 7);
        });
    }
}

#[test]
fn busy_worker_holds_up_no_other_task() {
    bounded_model(2, || {
        let workers = Workers::start(2).unwrap();
        let ((free, freedom), (reply, answer)) = (Answer::expect(), Answer::expect());
        workers.spawn(async move { reply(block_on(freedom.get())) });
        workers.spawn(async move { free(7) });
        assert_eq!(block_on(answer.get()), 7);
    });
}

#[test]
fn stop_drops_even_a_task_that_comes_meanwhile() {
    bounded_model(3, || {
        let (workers, property) = (Rc::new(Workers::start(1).unwrap()), Arc::new(()));
        let (theirs, held) = (workers.clone(), property.clone());
        let spawner = thread::spawn(move || {
            theirs.spawn(async move {
                let _held = held;
                pending().await
            });
        });
        workers.stop();
        spawner.join().unwrap();
        assert_eq!(Arc::strong_count(&property), 1);
    });
}

#[test]
fn blocked_call_hears_its_waker() {
    loom::model(|| {
        let (give, answer) = Answer::expect();
        thread::spawn(move || give(Ok(7)));
        assert_eq!(Callers::new(None).unwrap().block_on(answer.get()), Ok(7));
    });
}

#[test]
fn close_ends_every_blocked_call() {
    bounded_model(3, || {
        let callers = Rc::new(Callers::new(None).unwrap());
        let calls = [callers.clone(), callers.clone()]
            .map(|callers| thread::spawn(move || callers.block_on::<()>(pending())));
        callers.close();
        for call in calls {
            assert_eq!(call.join().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
        }
    });
}
