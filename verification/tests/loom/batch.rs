//! A batch's completion against its drivers, its deadline and its owner.

#[path = "../../../std-facade/src/transfer/completion.rs"]
mod shipped;

use crate::Memory;
use kvferry_core::{
    address::{Block, LocalAddr, RemoteAddr},
    batch::{Batch, Failure, OpId},
    slice::SliceLimits,
};
use kvferry_hal::Path;
use loom::{future::block_on, thread};
use shipped::{Completion, Outcome};
use std::{
    future::poll_fn,
    rc::Rc,
    task::{Poll, Waker},
    time::Duration,
};

const BLOCKS: &[Block] = &[Block { local: LocalAddr(0), remote: RemoteAddr(0), len: 2 }];
const ONE_BYTE: SliceLimits = SliceLimits { piece_count_max: 1, len_max: 1 };
const DEADLINE: Duration = Duration::from_secs(1);

struct Job {
    completion: Completion<char>,
    bytes: [Memory; 2],
}

impl Job {
    fn new() -> Rc<Self> {
        let completion = Completion::new(Batch::new(BLOCKS, DEADLINE));
        Rc::new(Self { completion, bytes: Default::default() })
    }

    fn spawn(self: &Rc<Self>, work: fn(&Job)) {
        let job = self.clone();
        thread::spawn(move || work(&job));
    }

    /// Claims a slice and fills its byte.
    fn fill(&self) -> Option<OpId> {
        let (op_id, slice) = self.completion.claim(BLOCKS, ONE_BYTE)?;
        for piece in slice.pieces(BLOCKS) {
            self.bytes[usize::try_from(piece.local.0).unwrap()].set(1);
        }
        Some(op_id)
    }

    fn move_one(&self) {
        self.fill()
            .into_iter()
            .for_each(|op_id| _ = self.completion.complete(Path::Tcp, Some(op_id)));
    }

    /// Loom's timed wait never times out, so a lost wake-up shows as a deadlock.
    fn wait(&self) -> Outcome<char> {
        self.completion.wait(DEADLINE).expect("a sleeper is woken only for an outcome")
    }

    /// What the owner finds in its memory, as it puts that to another use.
    fn reuse(&self) -> [u8; 2] {
        self.bytes.each_ref().map(Memory::take)
    }
}

#[test]
fn sleeper_sees_the_bytes_of_every_driver() {
    loom::model(|| {
        let job = Job::new();
        job.spawn(Job::move_one);
        job.spawn(Job::move_one);
        assert_eq!((job.wait(), job.reuse()), (Ok(()), [1, 1]));
    });
}

#[test]
fn awaiting_task_is_woken_after_the_last_driver() {
    loom::model(|| {
        let job = Job::new();
        job.spawn(Job::move_one);
        job.spawn(Job::move_one);
        let outcome = block_on(poll_fn(|context| {
            job.completion.outcome(Some(context.waker())).map_or(Poll::Pending, Poll::Ready)
        }));
        assert_eq!((outcome, job.reuse()), (Ok(()), [1, 1]));
    });
}

#[test]
fn cancel_ends_in_one_outcome_with_the_memory_free() {
    loom::model(|| {
        let job = Job::new();
        job.spawn(Job::move_one);
        job.spawn(Job::move_one);
        job.completion.stop(Failure::Cancelled);
        let (outcome, bytes) = (job.wait(), job.reuse());
        assert!(outcome == Err(Failure::Cancelled) || (&outcome, bytes) == (&Ok(()), [1, 1]));
        assert_eq!(job.completion.outcome(None), Some(outcome));
    });
}

#[test]
fn failure_or_deadline_wakes_a_driver_whose_peer_is_silent() {
    let fail: fn(&Job) = |job| job.completion.stop(Failure::Error('x'));
    let expire: fn(&Job) = |job| assert!(!job.completion.is_running(DEADLINE, Waker::noop()));
    for (end, failure) in [(fail, Failure::Error('x')), (expire, Failure::TimedOut)] {
        loom::model(move || {
            let job = Job::new();
            job.spawn(|job| {
                let Some(op_id) = job.fill() else { return };
                block_on(poll_fn(|context| {
                    let is_running = job.completion.is_running(Duration::ZERO, context.waker());
                    if is_running { Poll::Pending } else { Poll::Ready(()) }
                }));
                job.bytes[0].set(2);
                job.completion.abandon(op_id);
            });
            job.spawn(end);
            assert_eq!(job.wait(), Err(failure.clone()));
            assert!(matches!(job.reuse(), [0 | 2, 0]));
        });
    }
}

#[test]
fn held_outcome_comes_only_after_the_release() {
    loom::model(|| {
        let job = Job::new();
        let (op_id, _) = job.completion.claim(BLOCKS, ONE_BYTE).unwrap();
        assert!(job.completion.hold());
        job.spawn(|job| {
            job.bytes[0].set(1);
            job.completion.release();
        });
        job.completion.abandon(op_id);
        while job.completion.wait(DEADLINE).is_none() {}
        assert_eq!((job.bytes[0].get(), job.completion.hold()), (1, false));
    });
}
