//! A result that another thread will have, for tasks that may stop waiting.

use crate::sync::{Mutex, Unpoisoned};
use std::{
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Poll, Waker},
};

#[derive(Clone)]
pub(crate) struct Answer<T>(Arc<Mutex<State<T>>>);

enum State<T> {
    Awaited(Vec<Waker>),
    Given(T),
}

impl<T: Clone> Answer<T> {
    /// The function that gives the answer, and the answer to wait for.
    pub(crate) fn expect() -> (impl FnOnce(T), Self) {
        let shared = Arc::new(Mutex::new(State::Awaited(Vec::new())));
        let answer = Self(shared.clone());
        let give = move |value| {
            let earlier = mem::replace(&mut *shared.lock().unpoisoned(), State::Given(value));
            if let State::Awaited(waiters) = earlier {
                waiters.into_iter().for_each(Waker::wake);
            }
        };
        (give, answer)
    }

    pub(crate) fn is_given(&self) -> bool {
        matches!(*self.0.lock().unpoisoned(), State::Given(_))
    }

    pub(crate) fn poll(&self, waker: &Waker) -> Poll<T> {
        match &mut *self.0.lock().unpoisoned() {
            State::Given(value) => return Poll::Ready(value.clone()),
            State::Awaited(waiters) if waiters.iter().any(|waiter| waiter.will_wake(waker)) => {}
            State::Awaited(waiters) => waiters.push(waker.clone()),
        }
        Poll::Pending
    }

    pub(crate) async fn get(&self) -> T {
        poll_fn(|context| self.poll(context.waker())).await
    }
}
