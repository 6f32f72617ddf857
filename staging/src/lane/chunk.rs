//! Blocks that travel together, and the stages that they go through.

use crate::{
    bounce::{BUFFER_LEN, BounceBuffer, BufferPool, Packer, RING_LEN},
    cancelled,
    control::{ControlClient, Import, Reply},
    device::{CopyList, Device},
};
use kvferry_core::{
    address::{Block, Direction, FencingToken, LocalAddr, RemoteAddr},
    batch::OpId,
    slice::Cursor,
};
use kvferry_hal::{
    CopyKind, ErrorKind, Lane, LaneError, Op, OwnedOp, Result, TransferContext, VolatileSlice,
};
use kvferry_os::{grant::Grant, pending::Pending};
use std::{
    mem,
    sync::Arc,
    task::{Poll, Waker, ready},
    time::Instant,
};

/// Dropping a chunk waits for a copy that has started. The inner lane must let go of it first.
pub(super) struct Chunk {
    /// The operation that it is part of.
    pub(super) op_id: OpId,
    direction: Direction,
    fencing_token: Option<FencingToken>,
    blocks: Vec<Block>,
    /// Where its bounce buffer comes from, if its local memory is staged.
    pool: Option<Arc<BufferPool>>,
    /// The peer's device, if the blocks pass through the peer's bounce ring.
    remote_device: Option<u32>,
    /// Its ring index, and the address of that place in the peer's ring.
    ring_place: Option<(u8, u64)>,
    buffer: Option<Arc<BounceBuffer>>,
    /// The stages that have not begun, the next one last.
    stages: Vec<Stage>,
    state: State,
}

enum Stage {
    /// Takes a place in the peer's bounce ring. A chunk that is staged only at our end takes an
    /// index too, which bounds how many staged chunks one lane has under way.
    TakeRingIndex,
    TakeBuffer,
    /// Between the operation's local memory and the bounce buffer.
    LocalCopy,
    Lane,
    /// Between the peer's bounce ring and its device.
    RemoteCopy,
    IpcCopy(Arc<Device>, CopyList, Arc<[Arc<Import>]>),
    /// A copy into the memory of a peer that has died may succeed, or fault the whole context.
    CheckPeer,
    /// Has the peer wait for the default stream of this device.
    AwaitPeer(u32),
    /// Tells the peer that this many bytes have moved.
    Report(u64),
}

enum State {
    BetweenStages,
    TakingBuffer(Pending<Arc<BounceBuffer>>),
    Copying(Pending<()>),
    AskingPeer(Pending<Reply>, Option<Grant>),
    OnLane { blocks: Vec<Block>, unsent: Cursor, op_ids: Vec<OpId> },
}

/// What the chunks of one lane share, during one pass over them.
pub(super) struct Context<'a> {
    lane: &'a mut dyn Lane,
    /// How many operations the lane has ever been given, and how many it has now.
    submitted_count: &'a mut u64,
    in_flight_count: usize,
    control: Option<&'a mut ControlClient>,
    transfer: &'a dyn TransferContext,
    waker: &'a Waker,
    /// A bit for each ring index that is taken.
    taken_indexes: u32,
    /// Whether a chunk is waiting for an index. Later ones must not overtake it.
    is_ring_blocked: bool,
}

impl<'a> Context<'a> {
    pub(super) fn new(
        (lane, submitted_count): (&'a mut dyn Lane, &'a mut u64),
        control: Option<&'a mut ControlClient>,
        chunks: &[Chunk],
        (transfer, waker): (&'a dyn TransferContext, &'a Waker),
    ) -> Self {
        let ring_places = chunks.iter().filter_map(|chunk| chunk.ring_place);
        Self {
            lane,
            submitted_count,
            in_flight_count: chunks.iter().map(|chunk| chunk.inner_op_ids().len()).sum(),
            control,
            transfer,
            waker,
            taken_indexes: ring_places.map(|(index, _)| 1 << index).sum(),
            is_ring_blocked: false,
        }
    }

    fn control(&mut self) -> Result<&mut ControlClient> {
        self.control.as_deref_mut().ok_or_else(cancelled)
    }

    fn take_ring_index(
        &mut self,
        pool: Option<&BufferPool>,
        remote_device: Option<u32>,
    ) -> Poll<Result<(u8, u64), LaneError>> {
        let (held_count, waker) = (self.taken_indexes.count_ones() as usize, self.waker);
        let has_room = held_count < RING_LEN && pool.is_none_or(|pool| pool.allows(held_count));
        if mem::replace(&mut self.is_ring_blocked, true) || !has_room {
            return Poll::Pending;
        }
        let ring_start = match remote_device {
            Some(device) => ready!(self.control()?.poll_ring(device, waker)),
            None => Ok(0),
        };
        // A peer that has no bounce ring to spare can still relay over TCP.
        let ring_start = ring_start.map_err(|error| match error.kind() {
            ErrorKind::Device => LaneError::unavailable(error),
            _ => error.into(),
        })?;
        let index = self.taken_indexes.trailing_ones();
        self.taken_indexes |= 1 << index;
        self.is_ring_blocked = false;
        Poll::Ready(Ok((index.to_le_bytes()[0], ring_start + u64::from(index) * BUFFER_LEN)))
    }
}

impl Chunk {
    /// `blocks` must fit a bounce buffer, if either end is staged.
    pub(super) fn by_lane(
        op: &OwnedOp,
        blocks: Vec<Block>,
        pool: Option<Arc<BufferPool>>,
        remote_device: Option<u32>,
    ) -> Self {
        let local_copy = pool.is_some().then_some(Stage::LocalCopy);
        let mut moves = [local_copy, Some(Stage::Lane), remote_device.map(|_| Stage::RemoteCopy)];
        if op.direction == Direction::Write {
            moves.reverse();
        }
        let take_buffer = pool.is_some().then_some(Stage::TakeBuffer);
        let take_index =
            (pool.is_some() || remote_device.is_some()).then_some(Stage::TakeRingIndex);
        let mut chunk =
            Self::new(op, moves.into_iter().chain([take_buffer, take_index]).flatten().collect());
        chunk.blocks = blocks;
        chunk.pool = pool;
        chunk.remote_device = remote_device;
        chunk
    }

    /// `copies` are between the operation's memory on `device` and that of `imports`. They wait for
    /// the default stream of the peer's `awaited_device`.
    pub(super) fn by_ipc(
        op: &OwnedOp,
        (device, awaited_device): (Arc<Device>, Option<u32>),
        copies: CopyList,
        imports: Arc<[Arc<Import>]>,
    ) -> Self {
        let report = Stage::Report(copies.byte_count());
        let mut stages = vec![
            report,
            Stage::CheckPeer,
            Stage::IpcCopy(device, copies, imports),
            Stage::CheckPeer,
        ];
        stages.extend(awaited_device.map(Stage::AwaitPeer));
        Self::new(op, stages)
    }

    /// Has the chunk end by telling the peer of its bytes.
    pub(super) fn add_report(&mut self) {
        self.stages.insert(0, Stage::Report(self.blocks.iter().map(|block| block.len).sum()));
    }

    fn new(op: &OwnedOp, stages: Vec<Stage>) -> Self {
        Self {
            op_id: op.id,
            direction: op.direction,
            fencing_token: op.fencing_token,
            blocks: Vec::new(),
            pool: None,
            remote_device: None,
            ring_place: None,
            buffer: None,
            stages,
            state: State::BetweenStages,
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.stages.is_empty() && matches!(self.state, State::BetweenStages)
    }

    pub(super) fn is_on_lane(&self) -> bool {
        !self.inner_op_ids().is_empty()
    }

    fn inner_op_ids(&self) -> &[OpId] {
        if let State::OnLane { op_ids, .. } = &self.state { op_ids } else { &[] }
    }

    /// The inner lane has completed `id`. Gives whether that was one of this chunk's.
    pub(super) fn complete(&mut self, id: OpId) -> bool {
        let State::OnLane { op_ids, .. } = &mut self.state else { return false };
        op_ids.extract_if(.., |it| *it == id).count() > 0
    }

    /// Until when the peer may yet start a write of this chunk's into its device.
    pub(super) fn granted_until(&self) -> Option<Instant> {
        if let State::AskingPeer(_, grant) = &self.state { grant.map(|it| it.end) } else { None }
    }

    /// Keeps its copy from starting while we wait for those of other chunks.
    pub(super) fn cancel(&self) {
        if let State::Copying(copy) = &self.state {
            copy.cancel();
        }
    }

    /// Goes as far as it can without waiting. True if it made progress.
    pub(super) fn advance(&mut self, context: &mut Context<'_>) -> Result<bool, LaneError> {
        let mut has_moved = false;
        while self.finish_stage(context)?.is_ready() {
            let finished = mem::replace(&mut self.state, State::BetweenStages);
            has_moved |= !matches!(finished, State::BetweenStages);
            let Some(stage) = self.stages.pop() else { break };
            let Poll::Ready(state) = self.begin(stage, context)? else {
                self.stages.push(Stage::TakeRingIndex);
                break;
            };
            self.state = state;
            has_moved = true;
        }
        Ok(has_moved)
    }

    /// Pending only for [`Stage::TakeRingIndex`]. Other stages wait in the state that this gives.
    fn begin(&mut self, stage: Stage, context: &mut Context<'_>) -> Poll<Result<State, LaneError>> {
        Poll::Ready(Ok(match stage {
            Stage::TakeRingIndex => {
                let place = context.take_ring_index(self.pool.as_deref(), self.remote_device);
                self.ring_place = Some(ready!(place)?);
                State::BetweenStages
            }
            Stage::TakeBuffer => State::TakingBuffer(self.pool().take()),
            Stage::LocalCopy => State::Copying(self.copy_locally()),
            Stage::Lane => State::OnLane {
                blocks: self.lane_blocks(),
                unsent: Cursor::default(),
                op_ids: Vec::new(),
            },
            Stage::RemoteCopy => {
                let ranges = self.blocks.iter().map(|block| (block.remote.0, block.len)).collect();
                let (index, time_left) =
                    (self.ring_place.map_or(0, |it| it.0), context.transfer.time_left());
                let is_write = self.direction == Direction::Write;
                let (reply, grant) = context.control()?.copy(is_write, (index, ranges), time_left);
                State::AskingPeer(reply, grant)
            }
            Stage::IpcCopy(device, copies, imports) => {
                // SAFETY: the imports keep the peer's memory. Ours is the lane's until the
                // operation completes or this chunk is dropped, both of which wait for the copy.
                State::Copying(unsafe { device.copy(CopyKind::BetweenDevices, copies, imports) })
            }
            Stage::CheckPeer => context.control()?.check().map(|()| State::BetweenStages)?,
            Stage::AwaitPeer(device) => {
                State::AskingPeer(context.control()?.await_stream(device), None)
            }
            Stage::Report(len) => {
                context.control()?.report_served(self.direction == Direction::Write, len);
                State::BetweenStages
            }
        }))
    }

    fn pool(&self) -> &Arc<BufferPool> {
        self.pool.as_ref().expect("a chunk has a bounce buffer's stages only with a pool")
    }

    /// Copies into the bounce buffer for a write, and out of it for a read.
    fn copy_locally(&self) -> Pending<()> {
        let buffer = self.buffer.clone().expect("the buffer was taken first");
        let is_write = self.direction == Direction::Write;
        let Some(device) = &self.pool().device else {
            for (block, offset) in self.packed() {
                let staged = buffer.view().subslice(offset, block.len).expect("the blocks fit");
                // SAFETY: the block's memory is the lane's until the operation completes.
                let own = unsafe { VolatileSlice::new(block.local_span()) };
                if is_write {
                    staged.copy_from_volatile(own)
                } else {
                    own.copy_from_volatile(staged)
                }
            }
            return Pending::ready(Ok(()));
        };
        let mut copies = CopyList::default();
        for (block, offset) in self.packed() {
            let (own, staged) = (block.local.0, buffer.span.start + offset);
            let (from, to) = if is_write { (own, staged) } else { (staged, own) };
            copies.push(from, to, block.len);
        }
        // SAFETY: the blocks fit the buffer. Their own memory is the lane's until the operation
        // completes or this chunk is dropped, both of which wait for the copy.
        unsafe { device.copy(buffer.copy_kind(device, !is_write), copies, buffer) }
    }

    fn finish_stage(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        match &mut self.state {
            State::BetweenStages => {}
            State::TakingBuffer(buffer) => self.buffer = Some(ready!(buffer.poll(context.waker))?),
            State::Copying(copy) => ready!(copy.poll(context.waker))?,
            State::AskingPeer(reply, grant) => {
                let reply = ready!(reply.poll(context.waker)).inspect_err(|error| {
                    // These errors are the peer's own answers, so the peer is done with the copy.
                    if matches!(error.kind(), ErrorKind::Refused | ErrorKind::Device) {
                        *grant = None;
                    }
                })?;
                if !context.control()?.is_copied(&reply, *grant) {
                    self.stages.push(Stage::RemoteCopy);
                }
            }
            State::OnLane { blocks, unsent, op_ids } => {
                let limits = context.lane.limits();
                while unsent.seek_byte(&*blocks) && context.in_flight_count < limits.op_count_max {
                    *context.submitted_count += 1;
                    context.in_flight_count += 1;
                    let id = *op_ids.push_mut(OpId::numbered(*context.submitted_count));
                    let pieces = unsent.cut(&*blocks, limits.slice).pieces(&*blocks);
                    // SAFETY: the memory is our bounce buffer or the operation's own, and the inner
                    // lane lets go of it before this chunk is dropped.
                    unsafe {
                        context.lane.submit(Op::new(id, self.direction, pieces, self.fencing_token))
                    };
                }
                if unsent.seek_byte(&*blocks) || !op_ids.is_empty() {
                    return Poll::Pending;
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Each block, with its offset in a bounce buffer.
    fn packed(&self) -> impl Iterator<Item = (&Block, u64)> {
        let mut packer = Packer::new(BUFFER_LEN);
        self.blocks.iter().map(move |block| match packer.fit(block.len) {
            Some((offset, len)) if len == block.len => (block, offset),
            _ => unreachable!("the blocks were cut to fit a bounce buffer"),
        })
    }

    /// The blocks, with the bounce buffer and the peer's ring in place of the ends that are staged.
    fn lane_blocks(&mut self) -> Vec<Block> {
        let Some((_, ring_address)) = self.ring_place else { return mem::take(&mut self.blocks) };
        // Neighbours merge only if both ends are staged. Elsewhere they may lie in two regions.
        let merges = self.buffer.is_some() && self.remote_device.is_some();
        let mut blocks: Vec<Block> = Vec::new();
        for (block, offset) in self.packed() {
            let local =
                self.buffer.as_ref().map_or(block.local, |it| LocalAddr(it.span.start + offset));
            let remote =
                self.remote_device.map_or(block.remote, |_| RemoteAddr(ring_address + offset));
            match blocks.last_mut() {
                Some(last) if merges && last.remote.0 + last.len == remote.0 => {
                    last.len += block.len
                }
                _ => blocks.push(Block { local, remote, len: block.len }),
            }
        }
        blocks
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if let State::Copying(copy) = mem::replace(&mut self.state, State::BetweenStages) {
            copy.cancel_and_wait();
        }
    }
}
