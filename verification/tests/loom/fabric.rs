//! The news of an RDMA link, which it looks for without a lock.

#[path = "../../../std-facade/src/fabric/mailbox.rs"]
mod mailbox;

use crate::{LocalAddr, Result, Span, runtime::Answer};
use loom::{future::block_on, thread};
use mailbox::Mailbox;
use std::rc::Rc;

/// Has no NIC.
pub(crate) struct Fabric;

impl Fabric {
    /// So that an arena is small.
    pub(crate) fn is_on(&self) -> bool {
        true
    }

    pub(crate) fn pin(&self, _: Span) -> Result<Option<()>> {
        Ok(None)
    }

    pub(crate) fn expose(&self, (): ()) {}

    pub(crate) fn remove(&self, _: LocalAddr) {}
}

#[test]
fn whoever_has_heard_the_bell_finds_the_news() {
    crate::bounded_model(3, || {
        let (mailbox, mut taken) = (Rc::new(Mailbox::new()), Vec::new());
        let bells = [0, 1].map(|item| {
            let (mailbox, (ring, bell)) = (mailbox.clone(), Answer::expect());
            thread::spawn(move || mailbox.post(item, || ring(item)));
            bell
        });
        for bell in bells {
            let item = block_on(bell.get());
            taken.extend(mailbox.take());
            assert!(taken.contains(&item));
        }
        assert_eq!(taken.len(), 2);
    });
}
