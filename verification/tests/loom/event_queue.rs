//! The events of an RDMA lane, which it looks for without a lock.

#[path = "../../../hal-rdma/src/event_queue.rs"]
mod shipped;

use crate::executor::Oneshot;
use loom::{future::block_on, thread};
use shipped::EventQueue;
use std::rc::Rc;

#[test]
fn whoever_was_notified_finds_the_event() {
    crate::bounded_model(3, || {
        let (queue, mut taken) = (Rc::new(EventQueue::new()), Vec::new());
        let notifications = [0, 1].map(|item| {
            let (queue, (notify, notification)) = (queue.clone(), Oneshot::new());
            thread::spawn(move || queue.post(item, || notify(item)));
            notification
        });
        for notification in notifications {
            let item = block_on(notification.get());
            taken.extend(queue.take());
            assert!(taken.contains(&item));
        }
        assert_eq!(taken.len(), 2);
    });
}
