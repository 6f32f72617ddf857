//! All rails to one peer, as one lane. It stripes operations over them, sends again what a broken
//! rail had, and with none left hands the operations to the next transport.
//!
//! Rails open as they are needed. Each operation takes the least loaded of the preferred rails, and
//! the least loaded queue pair of that. There its adjacent blocks are merged, and its requests are
//! posted with one doorbell and one completion.

use crate::{
    Shared,
    control::{ControlTasks, Event},
    descriptor::{PeerKeys, restarted},
    open_rails::{OpenRails, PendingOp, Polled},
    rail,
};
use kvferry_core::{
    address::{Block, Direction},
    rdma::{
        Affinity,
        rails::{Choice, Rail, Rails},
    },
};
use kvferry_hal::{
    Control, Error, ErrorKind, Fault, FaultKind, Lane, LaneError, LaneLimits, Op, Path, Peer,
    Recovery, Reply, Result, Step, TransferContext,
};
use kvferry_os::{
    executor::{self, Oneshot, SPIN},
    grant::hold_until,
};
use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, Weak, atomic::Ordering},
    task::Waker,
    time::{Duration, Instant},
};

/// One core posts this many blocks in about 1 ms, and a NIC takes longer for them.
const SHARE_BLOCK_COUNT_MIN: u64 = 32_768;
const SHARE_LEN_MIN: u64 = 1 << 30;
/// Queue pairs are slow to make, and cheap to keep.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long an abandoned write's packets may take to land, if the peer cannot be told to drop them.
const PACKET_LIFETIME: Duration = Duration::from_millis(250);
/// Once a rail has failed, an operation waits this long for another before it takes a fallback.
const STALL_MAX: Duration = Duration::from_secs(2);
/// After this many rails in a row have opened and then carried nothing, the lane backs off. A path
/// whose MTU is too small passes the empty write that opens a rail, and no payload.
const FAILURE_COUNT_MAX: u32 = 3;
const BACK_OFF_TIME: Duration = Duration::from_secs(60);

pub(crate) struct RdmaLane {
    shared: Arc<Shared>,
    peer_name: String,
    control: Arc<dyn Control>,
    tasks: Arc<ControlTasks>,
    known: PeerKeys,
    is_fetching_keys: bool,
    /// Which rail to take, to open or to back off from.
    rails: Rails,
    open: OpenRails,
    /// The operations that are on no rail, the next one first.
    waiting: VecDeque<PendingOp>,
    spare_lists: Vec<Vec<Block>>,
    transfer: Option<Weak<dyn TransferContext>>,
    opened_at: Instant,
    /// When an operation was last sent or completed.
    active_at: Instant,
    /// Since when an operation has waited for a rail to open.
    stalled_at: Option<Instant>,
    backed_off_at: Option<Instant>,
    /// How many broken rails the peer is being told of.
    disconnecting_count: usize,
    /// Whether the peer has confirmed each disconnect. Kept until `disconnecting_count` is zero.
    disconnects: Vec<Oneshot<bool>>,
    /// Why a rail last failed.
    last_loss: Option<Error>,
    /// Whether the last operations went to a fallback. Later ones then do not wait for a rail.
    has_fallen_back: bool,
    /// Whether an operation has completed since the lane was idle.
    has_delivered: bool,
    is_spent: bool,
}

/// Returns once the rails that the first regions need are up, or have failed.
pub(crate) async fn open(shared: &Arc<Shared>, peer: &Peer) -> Result<Box<RdmaLane>> {
    let known = PeerKeys::fetch(&*peer.control, &peer.descriptor, None).await?;
    let same_name = |nic: usize| {
        let name = shared.nics.get(nic).map(|nic| &nic.name);
        known.peer.nics.iter().position(|theirs| Some(&theirs.0) == name)
    };
    let first_start = shared.memory.keyed_regions(0, 1).pop().map_or(0, |it| it.span.start);
    let usual = (local_affinity(shared, first_start), known.usual_affinity);
    let tasks = ControlTasks::new(shared, &known.peer)?;
    let mut lane = Box::new(RdmaLane {
        shared: shared.clone(),
        peer_name: peer.name.clone(),
        control: peer.control.clone(),
        open: OpenRails::new(&tasks.notifier)?,
        tasks,
        rails: Rails::new(same_name, shared.engine.instance.to_le_bytes()[0]),
        known,
        is_fetching_keys: false,
        waiting: VecDeque::new(),
        spare_lists: Vec::new(),
        transfer: None,
        opened_at: Instant::now(),
        active_at: Instant::now(),
        stalled_at: None,
        backed_off_at: None,
        disconnecting_count: 0,
        disconnects: Vec::new(),
        last_loss: None,
        has_fallen_back: false,
        has_delivered: false,
        is_spent: false,
    });
    loop {
        lane.open.drain_events();
        lane.handle_events()?;
        match lane.choose(usual) {
            Choice::Wait => executor::until(lane.open.event()).await,
            Choice::NoneLeft if !lane.has_fallback() => return Err(lane.no_rail_left()),
            Choice::Take(_) | Choice::NoneLeft => return Ok(lane),
        }
    }
}

/// The NICs that suit the memory at `address`. Memory without a key gets any NIC, and fails when it
/// is submitted to a rail.
fn local_affinity(shared: &Shared, address: u64) -> Affinity {
    let found = shared.memory.with_keys(|keys| keys.find(address).map(|it| it.affinity));
    found.unwrap_or(Affinity::any(shared.nics.len()))
}

impl RdmaLane {
    fn step(&mut self) -> Result<Step, LaneError> {
        let may_sleep = self.active_at.elapsed() > SPIN;
        if may_sleep {
            self.open.drain_events();
        }
        self.handle_events()?;
        let has_sent = self.send_waiting()?;
        Ok(match self.open.poll(may_sleep && !has_sent) {
            Polled::Completed(rail, PendingOp { op, .. }) => {
                self.rails.carried(rail);
                self.has_delivered = true;
                self.active_at = Instant::now();
                self.spare_lists.push(op.blocks);
                Step::Completed(op.id, Path::Rdma)
            }
            Polled::Broken(rail, fault, ops) => {
                self.handle_broken(rail, fault, ops)?;
                Step::Progress
            }
            Polled::Nothing if self.is_idle() => Step::Idle,
            Polled::Nothing if may_sleep && !has_sent => Step::Blocked(self.open.event()),
            Polled::Nothing | Polled::Progress => Step::Progress,
        })
    }

    /// Sends operations in order until one has to wait. True if any went on a rail.
    fn send_waiting(&mut self) -> Result<bool, LaneError> {
        let mut has_sent = false;
        while let Some(next) = self.waiting.front_mut().filter(|_| self.disconnecting_count == 0) {
            next.had_fresh_keys = self.known.as_of > Some(next.submitted_at);
            if next.needs_fresh_keys && !next.had_fresh_keys {
                if !mem::replace(&mut self.is_fetching_keys, true) {
                    self.tasks.fetch_keys(&self.known.peer, self.control.clone());
                }
                break;
            }
            let first = next.op.blocks[0];
            let theirs = self.known.keys.find(first.remote.0);
            let theirs = theirs.map_or(self.known.usual_affinity, |it| it.affinity);
            match self.choose((local_affinity(&self.shared, first.local.0), theirs)) {
                Choice::Take(rail) => match self.open.send(rail, &mut self.waiting) {
                    Ok(()) => has_sent = true,
                    Err(fault) => self.handle_missing_key(fault)?,
                },
                Choice::Wait if !self.has_fallen_back => break,
                _ if !self.has_fallback() => return Err(self.no_rail_left().into()),
                // To fail these operations would close the rails that still work.
                _ if self.open.is_busy() => break,
                Choice::Wait | Choice::NoneLeft => {
                    self.has_fallen_back = true;
                    return Err(LaneError::unavailable(self.no_rail_left()));
                }
            }
        }
        if has_sent {
            self.active_at = Instant::now();
            if mem::take(&mut self.has_fallen_back) {
                log::info!("{:?} is reached by RDMA again", self.peer_name);
            }
        }
        Ok(has_sent)
    }

    /// The rail for memory with these affinities at our end and at the peer's.
    fn choose(&mut self, affinities: (Affinity, Affinity)) -> Choice {
        let has_fallback = self.has_fallback();
        if has_fallback && self.backed_off_at.is_some_and(|time| time.elapsed() < BACK_OFF_TIME) {
            return Choice::NoneLeft;
        }
        let open = |rail| self.tasks.open(rail, self.known.peer.clone(), self.control.clone());
        let load = |nic: usize| self.shared.nics[nic].load.load(Ordering::Relaxed);
        let choice = self.rails.choose(affinities, self.opened_at.elapsed(), load, open);
        if choice != Choice::Wait {
            self.stalled_at = None;
            return choice;
        }
        if !has_fallback || self.last_loss.is_none() {
            return choice;
        }
        let stalled_at = self.stalled_at.get_or_insert_with(|| {
            let now = Instant::now();
            self.tasks.set_alarm(STALL_MAX);
            now
        });
        if stalled_at.elapsed() >= STALL_MAX { Choice::NoneLeft } else { choice }
    }

    /// The first waiting operation lacks a key. The peer may have registered its range lately.
    fn handle_missing_key(&mut self, fault: Fault) -> Result<()> {
        let next = &mut self.waiting[0];
        match fault.kind {
            FaultKind::Refused if !next.had_fresh_keys => {
                next.needs_fresh_keys = true;
                Ok(())
            }
            FaultKind::BadLocalMemory => {
                Err(Error::from(fault).with_hint("register it, or have the engine allocate it"))
            }
            _ => Err(fault.into()),
        }
    }

    /// Handles every event even after an error, since `rails` must learn how each opening ended.
    fn handle_events(&mut self) -> Result<()> {
        let events = self.tasks.take_events();
        events.into_iter().map(|event| self.handle_event(event)).fold(Ok(()), Result::and)
    }

    fn handle_event(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Opened(rail, Reply { body: mut queue, control }) => {
                self.follow(control)?;
                queue.set_keys(self.known.keys.clone());
                self.open.add(rail, queue)?;
                self.rails.opened(rail);
                log::debug!("opened {} of {:?}", self.name(rail), self.peer_name);
            }
            Event::Failed(rail, error) => {
                let (name, peer) = (self.name(rail), &self.peer_name);
                let failures = &self.shared.failed_openings;
                failures.warn(format_args!("cannot open {name} of {peer:?}: {error}"));
                self.note_loss(rail, &error);
            }
            Event::Unanswered(rail, error) => {
                self.note_loss(rail, &error);
                self.rails.back_off_untried(self.opened_at.elapsed());
            }
            Event::Disconnected(result) => {
                self.disconnecting_count -= 1;
                if self.disconnecting_count == 0 {
                    self.disconnects.clear();
                }
                // A put that fails is fenced by its holder, and so cannot spoil a later object.
                if self.waiting.iter().any(|it| it.op.fencing_token.is_some()) {
                    result?;
                }
            }
            Event::Alarm => {}
            Event::Keys(fetched) => {
                self.is_fetching_keys = false;
                let Reply { body: known, control } = fetched?;
                if !known.peer.is_like(&self.known.peer) {
                    return Err(restarted());
                }
                self.follow(control)?;
                self.open.set_keys(&known.keys);
                self.known = known;
            }
        }
        Ok(())
    }

    /// The peer has answered at `control`. A Mooncake peer that has moved is another process, which
    /// lacks what we have delivered.
    fn follow(&mut self, control: Arc<dyn Control>) -> Result<()> {
        if control.address() == self.control.address() {
            return Ok(());
        }
        if self.has_delivered {
            return Err(restarted());
        }
        for (rail, ops) in self.open.close(true) {
            self.rails.closed(rail);
            self.requeue(ops);
        }
        self.control = control;
        self.known.as_of = None;
        self.waiting.iter_mut().for_each(|op| op.needs_fresh_keys = true);
        Ok(())
    }

    /// `rail` broke under `ops`, of which the oldest is first.
    fn handle_broken(
        &mut self,
        rail: Rail,
        fault: Fault,
        mut ops: VecDeque<PendingOp>,
    ) -> Result<()> {
        // Even after a refusal, the rail's other queue pairs may have packets on their way.
        // The holder itself destroys a rail that writes under a revoked token.
        if ops.front().is_some_and(|it| it.op.direction == Direction::Write)
            && fault != Fault::REVOKED
        {
            self.disconnect(rail);
        }
        if fault.kind == FaultKind::Disconnected {
            let (name, peer, cause) = (self.name(rail), &self.peer_name, Error::from(fault));
            self.shared.lost_rails.warn(format_args!("lost {name} of {peer:?}: {cause}"));
            self.note_loss(rail, &cause);
            if self.open.failure_count() >= FAILURE_COUNT_MAX {
                self.backed_off_at = Some(Instant::now());
            }
        } else {
            self.rails.closed(rail);
            // The peer may only have registered the range anew, under another key.
            let is_denial = fault.kind == FaultKind::Refused && fault != Fault::REVOKED;
            if !is_denial || ops.iter().all(|op| op.had_fresh_keys) {
                return Err(fault.into());
            }
            ops.iter_mut().for_each(|op| op.needs_fresh_keys = true);
        }
        self.requeue(ops);
        Ok(())
    }

    fn requeue(&mut self, ops: VecDeque<PendingOp>) {
        if let Some(transfer) = self.transfer.as_ref().and_then(Weak::upgrade) {
            transfer.note_retries(ops.len());
        }
        ops.into_iter().rev().for_each(|op| self.waiting.push_front(op));
    }

    fn note_loss(&mut self, rail: Rail, cause: &Error) {
        let loss = Error::new(cause.kind(), format!("{}: {cause}", self.name(rail)));
        log::debug!("{:?}: {loss}", self.peer_name);
        self.last_loss = Some(loss);
        self.rails.failed(rail, self.opened_at.elapsed());
    }

    /// Has the peer destroy its end of `rail`, so that packets which are delayed in the network
    /// cannot land later. Nothing is sent meanwhile.
    fn disconnect(&mut self, rail: Rail) {
        self.disconnecting_count += 1;
        self.disconnects.push(self.tasks.disconnect(rail, &self.known.peer, self.control.clone()));
    }

    /// Lets go of every operation. The rails that have none stay open.
    fn abandon(&mut self) {
        for (rail, ops) in self.open.close(false) {
            self.rails.closed(rail);
            if ops[0].op.direction == Direction::Write && ops[0].op.fencing_token.is_none() {
                self.disconnect(rail);
            }
        }
        // A put that fails is fenced by its holder, and needs no hold.
        if let Some(transfer) = &self.transfer
            && transfer.upgrade().is_some_and(|it| it.fencing_token().is_none())
        {
            let (workers, end) = (&self.shared.engine.workers, Instant::now() + PACKET_LIFETIME);
            for is_confirmed in &self.disconnects {
                let is_confirmed = is_confirmed.clone();
                hold_until(workers, transfer, end, async move { is_confirmed.get().await });
            }
        }
        self.waiting.clear();
    }

    /// A Mooncake peer offers only one transport.
    fn has_fallback(&self) -> bool {
        self.shared.settings.may_fall_back && self.known.peer.instance.is_some()
    }

    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && !self.open.is_busy()
    }

    fn name(&self, Rail { local, remote }: Rail) -> String {
        let (ours, theirs) = (&self.shared.nics[local].name, &self.known.peer.nics[remote].0);
        format!("the rail from {ours:?} to {theirs:?}")
    }

    fn no_rail_left(&self) -> Error {
        let error = match &self.last_loss {
            Some(loss) => {
                Error::new(loss.kind(), format!("no RDMA rail works; the last to fail was {loss}"))
            }
            None => Error::new(ErrorKind::Unreachable, "the peer lists no NIC"),
        };
        match self.shared.settings.may_fall_back {
            true => error,
            false => error.with_hint("MC_FORCE_HCA is set, so TCP is not used"),
        }
    }
}

impl Lane for RdmaLane {
    fn begin(&mut self, transfer: &Arc<dyn TransferContext>, _: &Waker) {
        self.transfer = Some(Arc::downgrade(transfer));
    }

    fn limits(&self) -> LaneLimits {
        rail::LIMITS
    }

    unsafe fn submit(&mut self, op: Op<'_>) {
        self.has_delivered &= !self.is_idle();
        self.active_at = Instant::now();
        self.waiting.push_back(PendingOp {
            op: op.into_owned(self.spare_lists.pop().unwrap_or_default()),
            submitted_at: self.active_at,
            needs_fresh_keys: false,
            had_fresh_keys: false,
        });
    }

    fn poll(&mut self) -> Result<Step, LaneError> {
        self.step().inspect_err(|LaneError { error, recovery }| {
            self.abandon();
            // The caller's mistakes leave the lane fit for others.
            let is_callers = matches!(error.kind(), ErrorKind::Refused | ErrorKind::InvalidInput);
            self.is_spent |= *recovery == Recovery::Fail && !is_callers;
        })
    }

    fn is_reusable(&self) -> bool {
        !self.is_spent
    }

    fn is_stale(&self, idle_time: Duration) -> bool {
        idle_time >= IDLE_TIMEOUT || self.is_spent
    }

    fn parallelism(&self, len: u64, block_count: u64) -> u64 {
        (len / SHARE_LEN_MIN).max(block_count / SHARE_BLOCK_COUNT_MIN)
    }
}

impl Drop for RdmaLane {
    fn drop(&mut self) {
        self.abandon();
    }
}
