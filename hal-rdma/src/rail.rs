//! The initiator's end of one rail.
//!
//! A rail has several queue pairs, since a single one would use one port of a bond and one path
//! through the network, and have only 16 reads under way.

use crate::{
    chain::Chain,
    fencing::{self, Fencing, HazardSlot, KeyedToken},
    keys::{Finder, KeyTable},
    memory::PinnedMemory,
    nic::{Nic, Port},
    queue_pair::Endpoint,
    send_queue::SendQueues,
};
use kvferry_core::{address::Direction, batch::OpId, rdma::rails::Rail, slice::SliceLimits};
use kvferry_hal::{Fault, FaultKind, LaneLimits, Op, Path, Step, Wait};
use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering},
};

pub(crate) const OP_COUNT_MAX: usize = 16;
/// The slices are short enough to stripe a batch of a few MiB, and long enough that posting one
/// costs little beside moving it.
pub(crate) const LIMITS: LaneLimits = LaneLimits {
    slice: SliceLimits { piece_count_max: 128, len_max: 512 << 10 },
    op_count_max: OP_COUNT_MAX,
};

/// A few queue pairs, since one uses a single port of a bond and a single path through the network,
/// and has only 16 reads under way. Each operation goes to one of them, and operations are reported
/// in the order of their submission.
///
/// Send the peer its [numbers](RailQueue::pair_numbers), and [`connect`](RailQueue::connect) it to
/// the answer. It is ready once an empty write on each pair has shown that the two NICs reach
/// each other.
pub(crate) struct RailQueue {
    /// The first field, so that the NIC has let go before anything else is dropped.
    queues: SendQueues,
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
    /// The bytes of the operations that each queue pair has.
    pair_loads: Vec<u64>,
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
    /// The position of its queue pair.
    pair: usize,
    /// How many requests of that pair have retired when it is complete.
    end: u64,
    /// Whether its last request reads the fencing token.
    is_checked: bool,
}

impl PostedOp {
    fn write_token(&self) -> Option<KeyedToken> {
        self.fencing_token.filter(|_| self.direction == Direction::Write)
    }
}

impl RailQueue {
    pub(crate) fn new(
        (nic, port): (&Arc<Nic>, Port),
        ours: Arc<PinnedMemory>,
        rail: Rail,
        pair_count: usize,
    ) -> Result<Self, Fault> {
        let queues = SendQueues::new(nic, pair_count)?;
        Ok(Self {
            port,
            pair_loads: vec![0; queues.all.len()],
            queues,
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

    /// The numbers of its queue pairs.
    pub(crate) fn pair_numbers(&self) -> Vec<u32> {
        self.queues.all.iter().map(|it| it.pair.number()).collect()
    }

    /// Joins it, once, to the first queue pairs of `peer`, which count packets from `sequence` on.
    /// Without a `hazard` it takes no operation that has a fencing token. It blocks as
    /// `Target::accept` does.
    pub(crate) fn connect(
        &mut self,
        peer: &Endpoint,
        sequence: u32,
        hazard: Option<HazardSlot>,
    ) -> Result<(), Fault> {
        if peer.queue_pairs.len() < self.queues.all.len() {
            return Err(Fault::new(FaultKind::Protocol, "the peer names too few queue pairs"));
        }
        self.fencing = hazard.map(|hazard| Fencing::new(&self.nic, hazard)).transpose()?;
        for (queue, &number) in self.queues.all.iter_mut().zip(&peer.queue_pairs) {
            queue.pair.connect(self.port, (peer, number), sequence)?;
            let mut probe = Chain::default();
            probe.push(Direction::Write, None, (0, 0), 0);
            // SAFETY: the empty write names no memory.
            unsafe { queue.post(&mut probe, 0) }?;
        }
        Ok(())
    }

    /// Gives it the peer's keys, for the operations to come.
    pub(crate) fn set_keys(&mut self, theirs: Arc<KeyTable>) {
        self.theirs = theirs;
    }

    /// What [`Step::Blocked`] always gives.
    pub(crate) fn event(&self) -> Wait {
        self.queues.completions.event()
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
            chain.fill(direction, pieces, finders, self.queues.part_count_max)
        })?;
        let write_token = fencing_token.filter(|_| direction == Direction::Write);
        if let Some((fencing, fencing_token)) = self.fencing.as_ref().zip(write_token) {
            fencing.append_check(&mut chain, fencing_token, number);
        }
        // The least loaded pair. The search starts at another each time, so equal ones take turns.
        let count = self.pair_loads.len();
        let pairs = (number % count..count).chain(0..number % count);
        let pair = pairs.min_by_key(|&pair| self.pair_loads[pair]).unwrap_or(0);
        self.submitted_count += 1;
        self.pair_loads[pair] += len;
        self.nic.load.fetch_add(len, Ordering::Relaxed);
        self.ops.push_back(PostedOp {
            op_id,
            direction,
            fencing_token,
            number,
            len,
            chain,
            pair,
            end: u64::MAX,
            is_checked: write_token.is_some(),
        });
        self.unless_faulty(Self::post);
        Ok(())
    }

    /// As [`poll`](Self::poll), but with no system call, and so nothing to sleep on.
    pub(crate) fn poll_without_arming(&mut self) -> Result<Step, Fault> {
        Ok(self.advance()?.map_or(Step::Idle, |id| Step::Completed(id, Path::Rdma)))
    }

    fn advance(&mut self) -> Result<Option<OpId>, Fault> {
        if !self.has_first_retired() {
            self.unless_faulty(|rail| rail.queues.reap().and_then(|()| rail.post()));
        }
        if self.has_first_retired() && self.is_first_unchecked() {
            self.unless_faulty(Self::check_first);
        }
        let is_complete = self.has_first_retired() && !self.is_first_unchecked();
        let Some(op) = self.ops.pop_front_if(|_| is_complete) else {
            return self.fault.map_or(Ok(None), Err);
        };
        self.posted_op_count -= 1;
        self.pair_loads[op.pair] -= op.len;
        self.nic.load.fetch_sub(op.len, Ordering::Relaxed);
        if let Some((fencing, fencing_token)) = self.fencing.as_mut().zip(op.fencing_token) {
            if op.is_checked {
                fencing.verify_check(fencing_token, op.number)?;
            }
            let next = self.ops.iter().find_map(PostedOp::write_token);
            self.fault = self.fault.or_else(|| fencing.leave(&mut self.queues.all[0], next).err());
        }
        // The next operation may have waited for this one, and have no completion to wake us.
        if self.posted_op_count == 0 {
            self.unless_faulty(Self::post);
        }
        Ok(Some(op.op_id))
    }

    fn has_first_retired(&self) -> bool {
        self.ops.front().is_some_and(|op| op.end <= self.queues.all[op.pair].retired_count)
    }

    /// Whether the first operation still needs a check of its fencing token. A read needs none if
    /// the next operation reads under the same token: a revoked token never holds again, so that
    /// one's check covers both, on whichever rail or transport it ends.
    fn is_first_unchecked(&self) -> bool {
        let token_of = |op: &PostedOp| (op.fencing_token, op.direction);
        self.ops.front().is_some_and(|first| {
            first.fencing_token.is_some()
                && !first.is_checked
                && self.ops.get(1).is_none_or(|next| token_of(next) != token_of(first))
        })
    }

    /// Reads the fencing token of the first operation, whose own requests have retired.
    fn check_first(&mut self) -> Result<(), Fault> {
        let op = &mut self.ops[0];
        let (fencing, fencing_token) =
            self.fencing.as_ref().zip(op.fencing_token).expect("`submit` needs both for a token");
        let (queue, mut chain) =
            (&mut self.queues.all[op.pair], self.spare_chains.pop().unwrap_or_default());
        chain.clear();
        fencing.append_check(&mut chain, fencing_token, op.number);
        // SAFETY: the request names only a word of `fencing`, which outlives the queues.
        if unsafe { queue.post(&mut chain, 0) }? {
            op.end = queue.posted_count;
            op.is_checked = true;
        }
        self.spare_chains.push(chain);
        Ok(())
    }

    fn unless_faulty(&mut self, work: impl FnOnce(&mut Self) -> Result<(), Fault>) {
        if self.fault.is_none() {
            self.fault = work(self).err();
        }
    }

    /// Posts operations in order, until a queue is full or one must wait for its fencing token.
    fn post(&mut self) -> Result<(), Fault> {
        while let Some(op) = self.ops.get_mut(self.posted_op_count) {
            if let Some((fencing, fencing_token)) = self.fencing.as_mut().zip(op.write_token()) {
                // The hazard slot must go on showing an earlier token until its writes have landed.
                let may_ask = self.posted_op_count == 0 || fencing.has_granted(fencing_token);
                if !may_ask || !fencing.admits(&mut self.queues.all[0], fencing_token)? {
                    break;
                }
            }
            let queue = &mut self.queues.all[op.pair];
            // SAFETY: the caller of `submit` keeps the local memory valid until we let go.
            if !unsafe { queue.post(&mut op.chain, fencing::REQUEST_COUNT_MAX) }? {
                break;
            }
            op.end = queue.posted_count;
            self.posted_op_count += 1;
            self.spare_chains.push(std::mem::take(&mut op.chain));
        }
        Ok(())
    }

    fn is_idle(&self) -> bool {
        // The first request of each pair is the empty write.
        self.ops.is_empty() && self.queues.all.iter().all(|it| it.retired_count > 0)
    }

    /// Reaps completions, and tells what to sleep on if there is none.
    pub(crate) fn poll(&mut self) -> Result<Step, Fault> {
        // Armed first, so that a completion is either found below or announced.
        self.queues.completions.arm()?;
        let before = self.queues.retired_count();
        Ok(match self.advance()? {
            Some(op_id) => Step::Completed(op_id, Path::Rdma),
            None if self.is_idle() => Step::Idle,
            None if self.queues.retired_count() > before => Step::Progress,
            None => Step::Blocked(self.event()),
        })
    }
}

impl Drop for RailQueue {
    fn drop(&mut self) {
        self.nic.load.fetch_sub(self.ops.iter().map(|it| it.len).sum(), Ordering::Relaxed);
    }
}
