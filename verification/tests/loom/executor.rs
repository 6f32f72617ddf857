//! The executor: no wake is lost, and closing ends every wait.

#[path = "../../../os/src/executor/callers.rs"]
mod callers;
#[path = "../../../os/src/executor/interest.rs"]
mod interest;
#[path = "../../../os/src/executor/oneshot.rs"]
mod oneshot;
#[path = "../../../os/src/executor/workers.rs"]
mod workers;

mod kernel;

pub(crate) use {callers::*, interest::*, oneshot::Oneshot, workers::Workers};
use {kernel as notifier, kernel as reactor};

use crate::{bounded_model, sync::Instant};
use kvferry_hal::{BoxFuture, ErrorKind, Wait};
use loom::{future::block_on, thread};
use std::{future::pending, rc::Rc, sync::Arc};

fn spin(_: &Interest) -> bool {
    false
}

#[test]
fn oneshot_reaches_every_waiter() {
    loom::model(|| {
        let (give, answer) = Oneshot::new();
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
        let ((ask, question), (reply, answer)) = (Oneshot::new(), Oneshot::new());
        workers.spawn(async move { reply(question.get().await) });
        ask(7);
        assert_eq!(block_on(answer.get()), 7);
    });
}

#[test]
fn event_that_comes_while_its_task_is_parked_is_kept() {
    let waits: [fn() -> BoxFuture<'static, ()>; 3] = [
        || Box::pin(yield_now()),
        || Box::pin(until(Wait::readable(0))),
        || Box::pin(until_either(Wait::NOTHING, Instant::now())),
    ];
    for wait in waits {
        bounded_model(2, move || {
            let (workers, (reply, answer)) = (Workers::start(2).unwrap(), Oneshot::new());
            workers.spawn(async move {
                wait().await;
                reply(());
            });
            block_on(answer.get());
        });
    }
}

#[test]
fn busy_worker_holds_up_no_other_task() {
    bounded_model(2, || {
        let workers = Workers::start(2).unwrap();
        let ((free, freedom), (reply, answer)) = (Oneshot::new(), Oneshot::new());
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
        let (give, answer) = Oneshot::new();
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
