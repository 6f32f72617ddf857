//! A value that another thread or task sends once, for any number of tasks that may stop waiting.

use crate::sync::{Mutex, Unpoisoned};
use std::{
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Poll, Waker},
};

/// The receiving end.
#[derive(Clone)]
pub struct Oneshot<T>(Arc<Mutex<State<T>>>);

enum State<T> {
    Awaited(Vec<Waker>),
    Sent(T),
}

impl<T: Clone> Oneshot<T> {
    /// The function that sends the value, and the receiving end.
    pub fn new() -> (impl FnOnce(T), Self) {
        let shared = Arc::new(Mutex::new(State::Awaited(Vec::new())));
        let receiver = Self(shared.clone());
        let send = move |value| {
            let earlier = mem::replace(&mut *shared.lock().unpoisoned(), State::Sent(value));
            if let State::Awaited(waiters) = earlier {
                waiters.into_iter().for_each(Waker::wake);
            }
        };
        (send, receiver)
    }

    /// Whether the value has come.
    pub fn is_sent(&self) -> bool {
        matches!(*self.0.lock().unpoisoned(), State::Sent(_))
    }

    /// The value, if it has come. If not, `waker` is called when it does.
    pub fn poll(&self, waker: &Waker) -> Poll<T> {
        match &mut *self.0.lock().unpoisoned() {
            State::Sent(value) => return Poll::Ready(value.clone()),
            State::Awaited(waiters) if waiters.iter().any(|waiter| waiter.will_wake(waker)) => {}
            State::Awaited(waiters) => waiters.push(waker.clone()),
        }
        Poll::Pending
    }

    /// Waits for the value.
    pub async fn get(&self) -> T {
        poll_fn(|context| self.poll(context.waker())).await
    }
}
