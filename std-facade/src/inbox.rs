//! The notifications that wait for the application.

use kvferry_os::sync::{Mutex, MutexGuard, Unpoisoned};
use std::{
    collections::BTreeMap,
    future::poll_fn,
    mem,
    task::{Poll, Waker},
};

const COUNT_MAX: usize = 65_536;
const TEXT_LEN_MAX: usize = 128 << 20;

/// A message from a peer's application.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// What the sender called it.
    pub name: String,
    /// Its text.
    pub message: String,
}

#[derive(Default)]
pub(crate) struct Inbox(Mutex<Queue>);

#[derive(Default)]
struct Queue {
    notifications: Vec<Notification>,
    text_len: usize,
    is_closed: bool,
    /// By a number that each waiter takes from `waiter_count`.
    waiters: BTreeMap<u64, Waker>,
    waiter_count: u64,
}

/// Takes its waker out of the inbox when its wait is given up.
struct Waiter<'a>(&'a Inbox, u64);

impl Inbox {
    /// False if there is no room. The sender is told, so nothing is lost silently.
    pub(crate) fn push(&self, notification: Notification) -> bool {
        let mut queue = self.0.lock().unpoisoned();
        let text_len = queue.text_len + notification.name.len() + notification.message.len();
        let has_room = queue.notifications.len() < COUNT_MAX && text_len <= TEXT_LEN_MAX;
        if has_room {
            queue.notifications.push(notification);
            queue.text_len = text_len;
        }
        wake_all(queue);
        has_room
    }

    pub(crate) fn take(&self) -> Vec<Notification> {
        let mut queue = self.0.lock().unpoisoned();
        queue.text_len = 0;
        mem::take(&mut queue.notifications)
    }

    /// Waits until there is a notification, or the inbox is closed.
    pub(crate) async fn filled(&self) {
        let waiter = {
            let mut queue = self.0.lock().unpoisoned();
            queue.waiter_count += 1;
            Waiter(self, queue.waiter_count)
        };
        poll_fn(|context| {
            let mut queue = self.0.lock().unpoisoned();
            if queue.is_closed || !queue.notifications.is_empty() {
                return Poll::Ready(());
            }
            queue.waiters.insert(waiter.1, context.waker().clone());
            Poll::Pending
        })
        .await;
    }

    /// Ends every wait, now and later.
    pub(crate) fn close(&self) {
        let mut queue = self.0.lock().unpoisoned();
        queue.is_closed = true;
        wake_all(queue);
    }
}

/// A waker is the user's code and may call back, so the lock is let go first.
fn wake_all(mut queue: MutexGuard<'_, Queue>) {
    let waiters = mem::take(&mut queue.waiters);
    drop(queue);
    waiters.into_values().for_each(Waker::wake);
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.0.lock().unpoisoned().waiters.remove(&self.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_inbox_refuses_until_it_is_read() {
        let inbox = Inbox::default();
        let push = || inbox.push(Notification { name: String::new(), message: String::new() });
        assert!((0..COUNT_MAX).all(|_| push()));
        assert!(!push());
        assert_eq!(inbox.take().len(), COUNT_MAX);
        assert!(push());
    }
}
