//! One run: transfers to two peers, blocking and in the background, some of them cancelled.
//!
//! It checks that success means every byte has arrived, that no byte moves after an outcome, that
//! each outcome comes in time, and that faults which a fallback can mend fail no transfer.

use crate::{
    executor::{self, Callers, INTERRUPT_PERIOD, Workers},
    mock_connector::connector,
    network::{LATE_WRITE_TIME_MAX, Network},
    sync::Instant,
    transfer::{Drivers, Initiator, PreparedTransfer, TransferState},
};
use kvferry_core::{
    address::{Block, Direction},
    slice::SliceLimits,
    transfer::Timeouts,
};
use kvferry_hal::{ErrorKind, LaneLimits, Path, Recovery, Result, Transport};
use kvferry_verification::{
    fault_injection::{FaultInjector, Injection},
    mock_transport::MockTransport,
};
use std::{cell::RefCell, rc::Rc, sync::Arc, time::Duration};

const STALL: Duration = Duration::from_secs(2);
const TIMEOUTS: Timeouts =
    Timeouts { total: Duration::from_secs(20), own_stall: STALL, peer_stall: STALL };
const NAMES: [&str; 3] = ["best", "middle", "last"];

struct Run {
    network: Network,
    /// Whether every fault is one that a fallback mends.
    is_mendable: bool,
    events: RefCell<Vec<&'static str>>,
}

/// What the owner of a transfer knows.
struct Owner {
    blocks: Vec<Block>,
    start: Instant,
    /// How long it waits before it cancels, if it does.
    cancel_after: Option<Duration>,
}

/// Gives what happened, and panics if a promise was broken.
pub(crate) fn run(seed: u64) -> Vec<&'static str> {
    fastrand::seed(seed);
    let run = Rc::new(Run {
        network: Network::default(),
        is_mendable: fastrand::bool(),
        events: RefCell::default(),
    });
    let connector = connector(NAMES.map(|name| run.transport(name)).into());
    let drivers = Drivers::start(Arc::new(Workers), connector, fastrand::usize(1..=4), STALL);
    let initiator = Initiator::new(drivers, Callers, None);
    // Enough to use up a peer's connections.
    let transfer_count = fastrand::usize(1..50);
    for _ in 0..transfer_count {
        if fastrand::u8(..20) == 0 { run.block(&initiator) } else { run.spawn(&initiator) }
    }
    executor::run_until(Instant::now() + 2 * TIMEOUTS.total, || false);
    assert_eq!(run.events.borrow().len(), transfer_count, "a transfer has no outcome");
    Workers.stop();
    initiator.drivers.close();
    let mut events = run.events.take();
    events.extend((0..run.network.late_write_count()).map(|_| "late write"));
    events
}

impl Run {
    fn transport(&self, name: &'static str) -> Arc<dyn Transport> {
        let slice =
            SliceLimits { piece_count_max: fastrand::usize(1..6), len_max: fastrand::u64(1..40) };
        let limits = LaneLimits { slice, op_count_max: fastrand::usize(1..6) };
        let [for_now, for_good] =
            [false, true].map(|is_lasting| Recovery::NextTransport { is_lasting });
        let mut injections = Vec::new();
        if name != "last" || !self.is_mendable {
            injections.extend([for_now, for_good].map(Injection::Break));
            injections.extend([for_now, for_good].map(Injection::LostCompletions));
        }
        if !self.is_mendable {
            injections.extend([Recovery::Retry, Recovery::Fail].map(Injection::Break));
            injections.extend([Recovery::Retry, Recovery::Fail].map(Injection::LostCompletions));
            injections.push(Injection::Hang);
        }
        let rarity = fastrand::u32(5..100);
        let plan =
            move || fastrand::choice(&injections).copied().filter(|_| fastrand::u32(..rarity) == 0);
        let transport = MockTransport::new(name, limits, Arc::new(self.network.clone()));
        Arc::new(FaultInjector::new(transport, Arc::new(plan)))
    }

    fn prepare(&self) -> (TransferState, Owner) {
        let block = |_| self.network.new_block(fastrand::u64(..30));
        let blocks: Vec<_> = (0..fastrand::usize(1..8)).map(block).collect();
        let peer = if fastrand::u8(..4) == 0 { "quiet" } else { "busy" };
        let direction = if fastrand::bool() { Direction::Read } else { Direction::Write };
        let mut prepared = PreparedTransfer::new(peer, direction, blocks.clone()).unwrap();
        if fastrand::u8(..4) == 0 {
            prepared = prepared.with_notification("", "");
        }
        // SAFETY: a mock lane takes the addresses for positions in the network's list of bytes.
        let state = unsafe { TransferState::new(prepared, false, TIMEOUTS) };
        let cancel_after =
            (fastrand::u8(..5) == 0).then(|| Duration::from_millis(fastrand::u64(..30)));
        (state, Owner { blocks, start: Instant::now(), cancel_after })
    }

    fn block(&self, initiator: &Initiator) {
        let (state, owner) = self.prepare();
        let mut goes_on = || owner.cancel_after.is_none_or(|time| owner.start.elapsed() < time);
        self.check(&owner, initiator.run(state, Some(&mut goes_on)));
    }

    fn spawn(self: &Rc<Self>, initiator: &Initiator) {
        let (run, (state, owner)) = (self.clone(), self.prepare());
        let transfer = initiator.spawn(state).unwrap();
        if let Some(time) = owner.cancel_after {
            executor::run_until(owner.start + time, || transfer.outcome().is_some());
            transfer.cancel();
            return run.check(&owner, transfer.outcome().unwrap().map(|()| transfer.path()));
        }
        Workers
            .spawn(async move { run.check(&owner, (&transfer).await.map(|()| transfer.path())) });
    }

    fn check(&self, owner: &Owner, outcome: Result<Option<Path>>) {
        let (has_arrived, time) = (self.network.take_back(&owner.blocks), owner.start.elapsed());
        let limit = owner.cancel_after.map_or(TIMEOUTS.total, |time| time + 2 * INTERRUPT_PERIOD);
        assert!(time <= limit + LATE_WRITE_TIME_MAX, "the outcome took {time:?}");
        assert!(has_arrived || outcome.is_err(), "a transfer succeeded with bytes missing");
        let event = match outcome.as_ref().map_err(|error| error.kind()) {
            Ok(None | Some(Path::Other("best"))) => "succeeded",
            Ok(_) => "fell back",
            Err(ErrorKind::Cancelled) if owner.cancel_after.is_some() => "cancelled",
            Err(_) if self.is_mendable => panic!("no fallback mended {outcome:?}"),
            Err(ErrorKind::TimedOut) if time >= STALL => "timed out",
            Err(ErrorKind::Unreachable | ErrorKind::Unsupported) => "failed",
            Err(_) => panic!("nothing explains {outcome:?} after {time:?}"),
        };
        self.events.borrow_mut().push(event);
    }
}
