//! A result that another thread will have, for one task that may stop waiting.

use crate::sync::{Mutex, Unpoisoned};
use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
};

pub(crate) struct Answer<T>(Arc<Mutex<(Option<T>, Option<Waker>)>>);

impl<T> Answer<T> {
    /// The function that gives the answer, and the answer to wait for.
    pub(crate) fn expect() -> (impl FnOnce(T), Self) {
        let shared = Arc::new(Mutex::new((None, None)));
        let answer = Self(shared.clone());
        let give = move |value| {
            let (_, waker) =
                std::mem::replace(&mut *shared.lock().unpoisoned(), (Some(value), None));
            waker.into_iter().for_each(Waker::wake);
        };
        (give, answer)
    }

    /// If it is not, `waker` is called when it is.
    pub(crate) fn is_given(&self, waker: &Waker) -> bool {
        let (value, waiter) = &mut *self.0.lock().unpoisoned();
        *waiter = Some(waker.clone());
        value.is_some()
    }

    pub(crate) async fn given(&self) {
        poll_fn(
            |context| if self.is_given(context.waker()) { Poll::Ready(()) } else { Poll::Pending },
        )
        .await;
    }

    pub(crate) async fn take(self) -> T {
        loop {
            self.given().await;
            if let Some(value) = self.0.lock().unpoisoned().0.take() {
                return value;
            }
        }
    }
}
