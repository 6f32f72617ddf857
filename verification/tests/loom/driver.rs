//! The shipped driver, pool and executor over a mock transport: once the owner of a transfer has
//! its outcome, no lane touches its memory.

use crate::{
    Memory,
    executor::{Callers, Workers},
    mock_connector::connector,
    sync::thread,
    transfer::{Drivers, Initiator, PreparedTransfer, TransferState},
};
use kvferry_core::{
    address::{Block, Direction, LocalAddr, RemoteAddr, word},
    slice::SliceLimits,
    transfer::Timeouts,
};
use kvferry_hal::{ErrorKind, LaneLimits, OwnedOp, Recovery, TransferContext, Transport};
use kvferry_verification::{
    fault_injection::{FaultInjector, Injection},
    mock_transport::{Medium, MockTransport},
};
use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::Waker,
    time::Duration,
};

const HOUR: Duration = Duration::from_secs(3600);
const ARRIVED: u8 = 1;
const ABANDONED: u8 = 2;

/// The local memory of a read, at the addresses 0 and 1.
pub(crate) struct Payload([Memory; 2]);

// SAFETY: loom runs all its threads on one, and fails the model if two of them race for a cell.
unsafe impl Sync for Payload {}

impl Payload {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(Default::default()))
    }

    /// Each of its operations is one byte.
    pub(crate) fn transport(self: &Arc<Self>) -> MockTransport {
        let slice = SliceLimits { piece_count_max: 1, len_max: 1 };
        MockTransport::new("mock", LaneLimits { slice, op_count_max: 1 }, self.clone())
    }

    /// Its transport, of which the connect or poll at `position` meets `injection`.
    fn faulty_transport(
        self: &Arc<Self>,
        position: usize,
        injection: Injection,
    ) -> Arc<dyn Transport> {
        let count = AtomicUsize::new(0);
        let plan = move || (count.fetch_add(1, Relaxed) == position).then_some(injection);
        Arc::new(FaultInjector::new(self.transport(), Arc::new(plan)))
    }

    /// What the owner finds in its memory, as it puts that to another use.
    fn reuse(&self) -> [u8; 2] {
        self.0.each_ref().map(Memory::take)
    }
}

impl Medium for Payload {
    fn move_one(&self, ops: &[OwnedOp], _: &Waker) -> Option<usize> {
        self.0[word(ops[0].blocks[0].local.0)].set(ARRIVED);
        Some(0)
    }

    fn abandon(&self, op: OwnedOp, _: &Weak<dyn TransferContext>) {
        self.0[word(op.blocks[0].local.0)].set(ABANDONED);
    }
}

/// Runs `model` with an initiator that has one worker, and up to `driver_count` drivers
/// for a transfer.
fn with_initiator(
    driver_count: usize,
    transports: impl Fn(&Arc<Payload>) -> Vec<Arc<dyn Transport>> + Copy + Send + Sync + 'static,
    model: fn(&Initiator, &Payload),
) {
    crate::bounded_model(2, move || {
        let owner = thread::Builder::new().spawn(move || {
            let (payload, workers) = (Payload::new(), Arc::new(Workers::start(1).unwrap()));
            let drivers = Drivers::start(
                workers.clone(),
                connector(transports(&payload)),
                driver_count,
                HOUR,
            );
            let initiator = Initiator::new(drivers, Callers::new(None).unwrap(), None);
            model(&initiator, &payload);
            workers.stop();
            initiator.drivers.close();
            assert_eq!(payload.reuse(), [0, 0], "a lane touched the memory after the outcome");
        });
        owner.unwrap().join().unwrap();
    });
}

fn read() -> TransferState {
    let blocks = vec![Block { local: LocalAddr(0), remote: RemoteAddr(0), len: 2 }];
    let timeouts = Timeouts { total: HOUR, own_stall: HOUR, peer_stall: HOUR };
    let prepared = PreparedTransfer::new("peer", Direction::Read, blocks).unwrap();
    // SAFETY: a mock lane takes the addresses for positions in a `Payload`.
    unsafe { TransferState::new(prepared, false, timeouts) }
}

fn read_succeeds(initiator: &Initiator, payload: &Payload) {
    initiator.run(read(), None).unwrap();
    assert_eq!(payload.reuse(), [ARRIVED; 2]);
}

#[test]
fn caller_sees_the_bytes_of_both_drivers() {
    with_initiator(2, |payload| vec![Arc::new(payload.transport())], read_succeeds);
}

#[test]
fn fallback_moves_what_a_broken_lane_had() {
    let injection = Injection::Break(Recovery::NextTransport { is_lasting: true });
    let transports = move |payload: &Arc<Payload>| {
        vec![payload.faulty_transport(1, injection), Arc::new(payload.transport())]
    };
    with_initiator(2, transports, read_succeeds);
}

#[test]
fn failure_of_one_driver_waits_for_the_other() {
    let transports = |payload: &Arc<Payload>| {
        vec![payload.faulty_transport(2, Injection::Break(Recovery::Fail))]
    };
    with_initiator(2, transports, |initiator, payload| {
        let (outcome, bytes) = (initiator.run(read(), None), payload.reuse());
        // The fault may fall to the second driver's connect, which the transfer does not need.
        assert!(
            outcome
                .map_or_else(|it| it.kind() == ErrorKind::Unreachable, |_| bytes == [ARRIVED; 2])
        );
    });
}

#[test]
fn cancel_takes_the_memory_back_from_a_lane_that_hangs() {
    let transports = |payload: &Arc<Payload>| vec![payload.faulty_transport(2, Injection::Hang)];
    with_initiator(1, transports, |initiator, payload| {
        let transfer = initiator.spawn(read()).unwrap();
        transfer.cancel();
        assert_eq!(transfer.outcome().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
        assert_ne!(payload.reuse()[1], ARRIVED);
    });
}

#[test]
fn closing_ends_a_background_transfer() {
    with_initiator(
        2,
        |payload| vec![Arc::new(payload.transport())],
        |initiator, payload| {
            let transfer = initiator.spawn(read()).unwrap();
            initiator.drivers.workers.stop();
            let (outcome, bytes) = (transfer.outcome().unwrap(), payload.reuse());
            assert!(
                outcome.map_or_else(
                    |it| it.kind() == ErrorKind::Cancelled,
                    |()| bytes == [ARRIVED; 2]
                )
            );
        },
    );
}
