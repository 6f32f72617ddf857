//! Work on a device's threads, against its owner and against other peers' writes.

#[path = "../../../staging/src/changes.rs"]
mod changes;
#[path = "../../../os/src/pending.rs"]
mod pending;
#[path = "../../../staging/src/write_order.rs"]
mod write_order;

use crate::Memory;
use changes::Changes;
use kvferry_hal::{DeviceCopy, ErrorKind};
use loom::{future::block_on, thread};
use pending::Pending;
use std::{future::poll_fn, rc::Rc, sync::Arc, task::Poll};
use write_order::WriteOrder;

fn start_copy(memory: &Rc<Memory>) -> Pending<()> {
    let (memory, (completer, pending)) = (memory.clone(), Pending::new());
    thread::spawn(move || {
        if completer.start() {
            memory.set(1);
            completer.complete(Ok(()));
        }
    });
    pending
}

#[test]
fn cancelled_copy_touches_nothing() {
    loom::model(|| {
        let memory = Rc::default();
        start_copy(&memory).cancel_and_wait();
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
        let (completer, pending) = Pending::<()>::new();
        thread::spawn(move || drop(completer));
        assert_eq!(block_on(pending.get()).unwrap_err().kind(), ErrorKind::Cancelled);
    });
}

/// One slow copy and two retries. Each stores its own number, so the order shows.
#[test]
fn writes_to_the_same_bytes_land_in_order_of_arrival() {
    crate::bounded_model(3, || {
        let (writes, bytes) =
            (Arc::<WriteOrder>::default(), Rc::new([(); 3].map(|()| Memory::default())));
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

#[test]
fn control_channel_hears_of_each_change_to_device_memory() {
    loom::model(|| {
        let changes = Rc::<Changes>::default();
        let theirs = changes.clone();
        thread::spawn(move || (0..2).for_each(|_| theirs.announce()));
        let mut watch = None;
        block_on(poll_fn(|context| {
            watch.get_or_insert_with(|| changes.watch(context.waker().clone()));
            if changes.count() < 2 { Poll::Pending } else { Poll::Ready(()) }
        }));
    });
}
