//! Work on a device's threads, against its owner and against other peers' writes.

#[path = "../../../std-facade/src/device/device control channel/office.rs"]
mod office;
#[path = "../../../std-facade/src/device/pending.rs"]
mod pending;
#[path = "../../../std-facade/src/device/writes.rs"]
mod writes;

use crate::{ErrorKind, Memory, Result, Span};
use kvferry_hal::DeviceCopy;
use loom::{future::block_on, thread};
use pending::Pending;
use std::{future::poll_fn, rc::Rc, sync::Arc, task::Poll};
use writes::Writes;

/// Has no driver.
#[derive(Default)]
pub(crate) struct Devices {
    pub(crate) office: office::Office,
}

impl Devices {
    pub(crate) fn pin(&self, _: u32, _: Span) -> Result<Option<()>> {
        Ok(None)
    }

    /// Returns once a device's regions have changed `count` times, as a device control channel would see it.
    pub(crate) async fn await_changes(&self, count: u64) {
        let watch =
            poll_fn(|context| Poll::Ready(self.office.watch(context.waker().clone()))).await;
        let look =
            || if self.office.change_count() < count { Poll::Pending } else { Poll::Ready(()) };
        poll_fn(|_| look()).await;
        self.office.unwatch(watch);
    }
}

mod lent {
    pub(super) struct Lent;
}

mod wire {
    pub(super) struct Wire;

    impl Wire {
        pub(super) fn stop_sending(&self) {}

        pub(super) fn has_ended(&self) -> bool {
            true
        }
    }
}

fn start_copy(memory: &Rc<Memory>) -> Pending<()> {
    let (memory, (promise, pending)) = (memory.clone(), Pending::new());
    thread::spawn(move || {
        if promise.start() {
            memory.set(1);
            promise.keep(Ok(()));
        }
    });
    pending
}

#[test]
fn settled_copy_touches_nothing() {
    loom::model(|| {
        let memory = Rc::default();
        start_copy(&memory).settle();
        memory.set(2);
    });
}

#[test]
fn result_comes_with_the_bytes() {
    for wait in [Pending::wait, |pending| block_on(Pending::get(pending))] {
        loom::model(move || {
            let memory = Rc::default();
            assert_eq!((wait(start_copy(&memory)), memory.get()), (Ok(()), 1));
        });
    }
}

#[test]
fn work_that_is_dropped_fails_its_waiter() {
    loom::model(|| {
        let (promise, pending) = Pending::<()>::new();
        thread::spawn(move || drop(promise));
        assert_eq!(block_on(pending.get()).unwrap_err().kind(), ErrorKind::Cancelled);
    });
}

/// One slow copy and two retries. Each stores its own number, so the order shows.
#[test]
fn writes_to_the_same_bytes_land_in_order_of_arrival() {
    crate::bounded_model(3, || {
        let (writes, bytes) =
            (Arc::<Writes>::default(), Rc::new([(); 3].map(|()| Memory::default())));
        let writers = [(1, 0..3), (2, 0..2), (3, 1..2)].map(|(number, range)| {
            let range: std::ops::Range<usize> = range;
            let copy = DeviceCopy { from: 0, to: range.start as u64, len: range.len() as u64 };
            let (turn, bytes) = (writes.take_turn(&[copy]), bytes.clone());
            thread::spawn(move || {
                turn.wait();
                bytes[range].iter().for_each(|byte| byte.set(number));
            })
        });
        writers.into_iter().for_each(|writer| writer.join().unwrap());
        assert_eq!(bytes.each_ref().map(Memory::get), [2, 3, 1]);
    });
}
