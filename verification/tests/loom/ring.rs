//! The two ends of a ring: slots pass between them in order, no wake is lost, and a write that was
//! given up does not land later.

use crate::{
    Memory, bounded_model,
    ring_header::{End, RingHeader},
};
use loom::{
    sync::{Notify, atomic::Ordering::Relaxed},
    thread,
};
use std::{array, rc::Rc};

fn header<const SLOT_COUNT: usize>() -> RingHeader<SLOT_COUNT> {
    let (initiator, target, write_state) = Default::default();
    RingHeader { initiator, target, statuses: array::from_fn(|_| Default::default()), write_state }
}

/// `socket` stands for the end's socket. A wake that is lost shows as a deadlock.
fn await_change(ours: &End, theirs: &End, seen: u32, socket: &Notify) {
    while theirs.count() == seen && ours.may_sleep(theirs, seen) {
        socket.wait();
    }
}

/// Three requests pass through two slots, so one slot is used again.
#[test]
fn each_end_has_a_slot_alone_and_is_woken_for_it() {
    bounded_model(2, || {
        let sockets = [Notify::new(), Notify::new()];
        let shared = Rc::new((header::<2>(), <[Memory; 2]>::default(), sockets));
        let theirs = shared.clone();
        let target = thread::spawn(move || {
            let (header, slots, [initiators_socket, socket]) = &*theirs;
            for number in 0..3u8 {
                let slot = usize::from(number % 2);
                await_change(&header.target, &header.initiator, number.into(), socket);
                assert_eq!(slots[slot].replace(number + 100), number + 1);
                header.statuses[slot].store((number + 10).into(), Relaxed);
                if header.target.publish((number + 1).into(), &header.initiator) {
                    initiators_socket.notify();
                }
            }
        });
        let (header, slots, [socket, targets_socket]) = &*shared;
        let submit = |number: u8| {
            slots[usize::from(number % 2)].set(number + 1);
            if header.initiator.publish((number + 1).into(), &header.target) {
                targets_socket.notify();
            }
        };
        let complete = |number: u8| {
            let slot = usize::from(number % 2);
            await_change(&header.initiator, &header.target, number.into(), socket);
            assert_eq!(header.statuses[slot].load(Relaxed), u64::from(number) + 10);
            assert_eq!(slots[slot].get(), number + 100);
        };
        submit(0);
        submit(1);
        complete(0);
        submit(2);
        complete(1);
        complete(2);
        target.join().unwrap();
    });
}

#[test]
fn no_write_lands_once_its_abort_has_found_it_stopped() {
    loom::model(|| {
        let shared = Rc::new((header::<1>(), Memory::new(0)));
        let theirs = shared.clone();
        let target = thread::spawn(move || {
            let copies = [1u8, 2].map(|byte| theirs.0.unless_aborted(|| theirs.1.set(byte)));
            copies.into_iter().flatten().filter(|&((), was_counted)| was_counted).count()
        });
        let (header, byte) = &*shared;
        let was_stopped = header.abort(true);
        let is_stopped = was_stopped || header.abort(false);
        if is_stopped {
            byte.set(u8::MAX);
        }
        // The two ends agree on whether a copy was abandoned, since one counts it and one uncounts it.
        assert_eq!(target.join().unwrap(), usize::from(!was_stopped));
        assert_eq!(byte.get() == u8::MAX, is_stopped);
    });
}
