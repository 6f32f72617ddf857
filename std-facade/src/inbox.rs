//! The notifications that wait for the application.

use kvferry_os::sync::{Mutex, Unpoisoned};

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
}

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
        has_room
    }

    pub(crate) fn take(&self) -> Vec<Notification> {
        std::mem::take(&mut *self.0.lock().unpoisoned()).notifications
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
