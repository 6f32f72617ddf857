//! The initiator's end of one rail.

use crate::{
    chain::Chain,
    fencing::{self, Fencing, KeyedToken, Seat},
    keys::{Finder, KeyTable},
    memory::Memory,
    nic::{Nic, Port},
    queue_pair::Endpoint,
    send_queue::SendQueue,
};
use kvferry_core::{
    address::Direction,
    batch::OpId,
    rdma::{gid::Gid, rails::Rail},
    slice::SliceLimits,
};
use kvferry_hal::{Fault, FaultKind, Lane, LaneLimits, Op, Step, Wait};
use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering},
};

pub(crate) const OP_COUNT_MAX: usize = 16;

/// One queue pair. Its operations complete in order.
///
/// Send the peer its [`endpoint`](RdmaLane::endpoint), and [`connect`](RdmaLane::connect) it to the
/// answer. It is ready once an empty write has shown that the two NICs reach each other.
pub struct RdmaLane {
    /// First, so that the NIC has let go before anything else is dropped.
    queue: SendQueue,
    fencing: Option<Fencing>,
    nic: Arc<Nic>,
    port: Port,
    rail: Rail,
    ours: Arc<Memory>,
    theirs: Arc<KeyTable>,
    /// Those that are posted in whole come first.
    flights: VecDeque<Flight>,
    posted_flight_count: usize,
    submitted_count: usize,
    spare_chains: Vec<Chain>,
    /// It is told after the operations that retired before it.
    fault: Option<Fault>,
}

struct Flight {
    op_id: OpId,
    direction: Direction,
    fencing_token: Option<KeyedToken>,
    number: usize,
    len: u64,
    chain: Chain,
    /// How many requests have retired when it is complete.
    end: u64,
}

impl Flight {
    fn write_token(&self) -> Option<KeyedToken> {
        self.fencing_token.filter(|_| self.direction == Direction::Write)
    }
}

impl RdmaLane {
    /// The slices are small enough to stripe a batch of a few MiB, and long enough to hide a doorbell.
    pub const LIMITS: LaneLimits = LaneLimits {
        slice: SliceLimits { piece_count_max: 128, len_max: 512 << 10 },
        op_count_max: OP_COUNT_MAX,
    };

    pub(crate) fn new(
        nic: &Arc<Nic>,
        ours: Arc<Memory>,
        rail: Rail,
        peer: Gid,
    ) -> Result<Self, Fault> {
        Ok(Self {
            port: nic.port(Some(peer))?,
            queue: SendQueue::new(nic)?,
            fencing: None,
            nic: nic.clone(),
            rail,
            ours,
            theirs: Arc::default(),
            flights: VecDeque::new(),
            posted_flight_count: 0,
            submitted_count: 0,
            spare_chains: Vec::new(),
            fault: None,
        })
    }

    /// What the peer needs to know of it.
    pub fn endpoint(&self) -> Endpoint {
        let queue_pairs = vec![self.queue.pair.number()];
        Endpoint { address: self.port.address, queue_pairs, mtu: self.port.mtu }
    }

    /// Joins it, once, to the first queue pair of `peer`, which counts packets from `sequence` on.
    /// Without a `seat` it takes no operation that has a fencing token. It blocks as
    /// [`accept`](crate::Rdma::accept) does.
    pub fn connect(
        &mut self,
        peer: &Endpoint,
        sequence: u32,
        seat: Option<Seat>,
    ) -> Result<(), Fault> {
        let none = Fault::new(FaultKind::Protocol, "the peer names no queue pair");
        self.queue.pair.connect(
            self.port,
            (peer, *peer.queue_pairs.first().ok_or(none)?),
            sequence,
            false,
        )?;
        self.fencing = seat.map(|seat| Fencing::new(&self.nic, seat)).transpose()?;
        let mut probe = Chain::default();
        probe.push(Direction::Write, None, (0, 0), 0);
        // SAFETY: it names no memory.
        unsafe { self.queue.post(&mut probe, 0) }.map(drop)
    }

    /// Gives it the peer's keys, for the operations to come.
    pub fn set_keys(&mut self, theirs: Arc<KeyTable>) {
        self.theirs = theirs;
    }

    /// What [`Step::Blocked`] always gives.
    pub fn event(&self) -> Wait {
        self.queue.pair.completions.event()
    }

    /// As [`Lane::submit`], but an operation that lacks a key is turned down and harms no other.
    ///
    /// # Safety
    /// As for `submit`.
    pub unsafe fn try_submit(&mut self, op: Op<'_>) -> Result<(), Fault> {
        let Op { op_id, direction, pieces, fencing_token, .. } = op;
        let (mut chain, number) =
            (self.spare_chains.pop().unwrap_or_default(), self.submitted_count);
        chain.clear();
        let mut theirs = Finder::new(&self.theirs, self.rail.remote);
        let fencing_token =
            fencing_token.map(|fencing_token| match theirs.find(fencing_token.word.0) {
                _ if self.fencing.is_none() => Err(Fault::REVOKED),
                Some((key, 8..)) => Ok(KeyedToken(fencing_token, key)),
                _ => Err(Fault::new(
                    FaultKind::Refused,
                    "the fencing token is in none of the peer's regions",
                )),
            });
        let fencing_token = fencing_token.transpose()?;
        let len = self.ours.with_keys(|ours| {
            let finders = (Finder::new(ours, self.rail.local), theirs);
            chain.fill(direction, pieces, finders, self.queue.part_count_max)
        })?;
        if let Some((fencing, fencing_token)) = self.fencing.as_ref().zip(fencing_token) {
            fencing.seal(&mut chain, direction, fencing_token, number);
        }
        self.submitted_count += 1;
        self.nic.load.fetch_add(len, Ordering::Relaxed);
        self.flights.push_back(Flight {
            op_id,
            direction,
            fencing_token,
            number,
            len,
            chain,
            end: u64::MAX,
        });
        self.unless_faulty(Self::post);
        Ok(())
    }

    /// As [`Lane::poll`], but with no system call, and so nothing to sleep on.
    pub fn advance(&mut self) -> Result<Option<OpId>, Fault> {
        if self.flights.front().is_none_or(|flight| flight.end > self.queue.retired_count) {
            self.unless_faulty(|lane| lane.queue.reap().and_then(|()| lane.post()));
        }
        let Some(flight) = self.flights.pop_front_if(|it| it.end <= self.queue.retired_count)
        else {
            return self.fault.map_or(Ok(None), Err);
        };
        self.posted_flight_count -= 1;
        self.nic.load.fetch_sub(flight.len, Ordering::Relaxed);
        if let Some((fencing, fencing_token)) = self.fencing.as_mut().zip(flight.fencing_token) {
            fencing.check_seal(fencing_token, flight.number)?;
            let next = self.flights.front().and_then(Flight::write_token);
            self.fault = self.fault.or_else(|| fencing.leave(&mut self.queue, next).err());
        }
        Ok(Some(flight.op_id))
    }

    fn unless_faulty(&mut self, work: impl FnOnce(&mut Self) -> Result<(), Fault>) {
        if self.fault.is_none() {
            self.fault = work(self).err();
        }
    }

    /// Posts operations in order, until the queue is full or one must wait for its fencing token.
    fn post(&mut self) -> Result<(), Fault> {
        while let Some(flight) = self.flights.get_mut(self.posted_flight_count) {
            if let Some((fencing, fencing_token)) = self.fencing.as_mut().zip(flight.write_token())
                && !fencing.admits(&mut self.queue, fencing_token)?
            {
                break;
            }
            // SAFETY: the caller of `submit` answers for the local memory.
            if !unsafe { self.queue.post(&mut flight.chain, fencing::REQUEST_COUNT_MAX) }? {
                break;
            }
            flight.end = self.queue.posted_count;
            self.posted_flight_count += 1;
            self.spare_chains.push(std::mem::take(&mut flight.chain));
        }
        Ok(())
    }

    fn is_idle(&self) -> bool {
        // The first request is the empty write.
        self.flights.is_empty() && self.queue.retired_count > 0
    }
}

impl Lane for RdmaLane {
    fn limits(&self) -> LaneLimits {
        Self::LIMITS
    }

    unsafe fn submit(&mut self, op: Op<'_>) {
        // SAFETY: the caller's duty is the same.
        let result = unsafe { self.try_submit(op) };
        self.fault = self.fault.or(result.err());
    }

    fn poll(&mut self) -> Result<Step, Fault> {
        // Armed first, so that a completion is either found below or announced.
        self.queue.pair.completions.arm()?;
        let before = self.queue.retired_count;
        Ok(match self.advance()? {
            Some(op_id) => Step::Completed(op_id),
            None if self.is_idle() => Step::Idle,
            None if self.queue.retired_count > before => Step::Progress,
            None => Step::Blocked(self.event()),
        })
    }

    fn is_reusable(&self) -> bool {
        self.fault.is_none()
    }
}

impl Drop for RdmaLane {
    fn drop(&mut self) {
        self.nic.load.fetch_sub(self.flights.iter().map(|it| it.len).sum(), Ordering::Relaxed);
    }
}
