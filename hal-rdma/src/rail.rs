//! The initiator's end of one rail.

use crate::{
    chain::Chain,
    fencing::{self, Fencing, HazardSlot, KeyedToken},
    keys::{Finder, KeyTable},
    memory::PinnedMemory,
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
use kvferry_hal::{Fault, FaultKind, LaneLimits, Op, Path, Step, Wait};
use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering},
};

pub(crate) const OP_COUNT_MAX: usize = 16;
/// The slices are small enough to stripe a batch of a few MiB, and long enough to hide a doorbell.
pub(crate) const LIMITS: LaneLimits = LaneLimits {
    slice: SliceLimits { piece_count_max: 128, len_max: 512 << 10 },
    op_count_max: OP_COUNT_MAX,
};

/// One queue pair. Its operations complete in order.
///
/// Send the peer its [`endpoint`](RailQueue::endpoint), and [`connect`](RailQueue::connect) it to
/// the answer. It is ready once an empty write has shown that the two NICs reach each other.
pub(crate) struct RailQueue {
    /// The first field, so that the NIC has let go before anything else is dropped.
    queue: SendQueue,
    fencing: Option<Fencing>,
    nic: Arc<Nic>,
    port: Port,
    rail: Rail,
    ours: Arc<PinnedMemory>,
    theirs: Arc<KeyTable>,
    /// The operations that are wholly posted come first.
    ops: VecDeque<PostedOp>,
    posted_op_count: usize,
    submitted_count: usize,
    spare_chains: Vec<Chain>,
    /// Reported after the operations that retired before it.
    fault: Option<Fault>,
}

struct PostedOp {
    op_id: OpId,
    direction: Direction,
    fencing_token: Option<KeyedToken>,
    number: usize,
    len: u64,
    chain: Chain,
    /// How many requests have retired when it is complete.
    end: u64,
}

impl PostedOp {
    fn write_token(&self) -> Option<KeyedToken> {
        self.fencing_token.filter(|_| self.direction == Direction::Write)
    }
}

impl RailQueue {
    pub(crate) fn new(
        nic: &Arc<Nic>,
        ours: Arc<PinnedMemory>,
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
            ops: VecDeque::new(),
            posted_op_count: 0,
            submitted_count: 0,
            spare_chains: Vec::new(),
            fault: None,
        })
    }

    /// What the peer needs to know of it.
    pub(crate) fn endpoint(&self) -> Endpoint {
        let queue_pairs = vec![self.queue.pair.number()];
        Endpoint { address: self.port.address, queue_pairs, mtu: self.port.mtu }
    }

    /// Joins it, once, to the first queue pair of `peer`, which counts packets from `sequence` on.
    /// Without a `hazard` it takes no operation that has a fencing token. It blocks as
    /// `Target::accept` does.
    pub(crate) fn connect(
        &mut self,
        peer: &Endpoint,
        sequence: u32,
        hazard: Option<HazardSlot>,
    ) -> Result<(), Fault> {
        let none = Fault::new(FaultKind::Protocol, "the peer names no queue pair");
        self.queue.pair.connect(
            self.port,
            (peer, *peer.queue_pairs.first().ok_or(none)?),
            sequence,
            false,
        )?;
        self.fencing = hazard.map(|hazard| Fencing::new(&self.nic, hazard)).transpose()?;
        let mut probe = Chain::default();
        probe.push(Direction::Write, None, (0, 0), 0);
        // SAFETY: the empty write names no memory.
        unsafe { self.queue.post(&mut probe, 0) }.map(drop)
    }

    /// Gives it the peer's keys, for the operations to come.
    pub(crate) fn set_keys(&mut self, theirs: Arc<KeyTable>) {
        self.theirs = theirs;
    }

    /// What [`Step::Blocked`] always gives.
    pub(crate) fn event(&self) -> Wait {
        self.queue.pair.completions.event()
    }

    /// Posts an operation. One that lacks a key is turned down, and harms no other.
    ///
    /// # Safety
    /// As for [`Lane::submit`](kvferry_hal::Lane::submit).
    pub(crate) unsafe fn submit(&mut self, op: Op<'_>) -> Result<(), Fault> {
        let Op { id: op_id, direction, pieces, fencing_token, .. } = op;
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
            fencing.append_check(&mut chain, direction, fencing_token, number);
        }
        self.submitted_count += 1;
        self.nic.load.fetch_add(len, Ordering::Relaxed);
        self.ops.push_back(PostedOp {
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

    /// As [`poll`](Self::poll), but with no system call, and so nothing to sleep on.
    pub(crate) fn poll_without_arming(&mut self) -> Result<Step, Fault> {
        Ok(self.advance()?.map_or(Step::Idle, |id| Step::Completed(id, Path::Rdma)))
    }

    fn advance(&mut self) -> Result<Option<OpId>, Fault> {
        if self.ops.front().is_none_or(|op| op.end > self.queue.retired_count) {
            self.unless_faulty(|lane| lane.queue.reap().and_then(|()| lane.post()));
        }
        let Some(op) = self.ops.pop_front_if(|it| it.end <= self.queue.retired_count) else {
            return self.fault.map_or(Ok(None), Err);
        };
        self.posted_op_count -= 1;
        self.nic.load.fetch_sub(op.len, Ordering::Relaxed);
        if let Some((fencing, fencing_token)) = self.fencing.as_mut().zip(op.fencing_token) {
            fencing.check_seal(fencing_token, op.number)?;
            let next = self.ops.front().and_then(PostedOp::write_token);
            self.fault = self.fault.or_else(|| fencing.leave(&mut self.queue, next).err());
        }
        Ok(Some(op.op_id))
    }

    fn unless_faulty(&mut self, work: impl FnOnce(&mut Self) -> Result<(), Fault>) {
        if self.fault.is_none() {
            self.fault = work(self).err();
        }
    }

    /// Posts operations in order, until the queue is full or one must wait for its fencing token.
    fn post(&mut self) -> Result<(), Fault> {
        while let Some(op) = self.ops.get_mut(self.posted_op_count) {
            if let Some((fencing, fencing_token)) = self.fencing.as_mut().zip(op.write_token())
                && !fencing.admits(&mut self.queue, fencing_token)?
            {
                break;
            }
            // SAFETY: the caller of `submit` keeps the local memory valid until we let go.
            if !unsafe { self.queue.post(&mut op.chain, fencing::REQUEST_COUNT_MAX) }? {
                break;
            }
            op.end = self.queue.posted_count;
            self.posted_op_count += 1;
            self.spare_chains.push(std::mem::take(&mut op.chain));
        }
        Ok(())
    }

    fn is_idle(&self) -> bool {
        // The first request is the empty write.
        self.ops.is_empty() && self.queue.retired_count > 0
    }

    /// Reaps completions, and tells what to sleep on if there is none.
    pub(crate) fn poll(&mut self) -> Result<Step, Fault> {
        // Armed first, so that a completion is either found below or announced.
        self.queue.pair.completions.arm()?;
        let before = self.queue.retired_count;
        Ok(match self.advance()? {
            Some(op_id) => Step::Completed(op_id, Path::Rdma),
            None if self.is_idle() => Step::Idle,
            None if self.queue.retired_count > before => Step::Progress,
            None => Step::Blocked(self.event()),
        })
    }
}

impl Drop for RailQueue {
    fn drop(&mut self) {
        self.nic.load.fetch_sub(self.ops.iter().map(|it| it.len).sum(), Ordering::Relaxed);
    }
}
