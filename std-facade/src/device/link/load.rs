//! Blocks that travel together, and the legs of their trip.

use super::Order;
use crate::{
    Block, Direction, Error, ErrorKind, LocalAddr, RemoteAddr, Result,
    device::{
        desk::{Desk, Loan, Reply},
        pending::Pending,
        slot::{Packer, RING_LEN, SLOT_LEN, Slot, Stock},
        threads::Batch,
    },
    transfer::Link,
};
use kvferry_core::{address::FencingToken, batch::OpId, slice::Cursor};
use kvferry_hal::{CopyKind, Op};
use kvferry_hal_tcp::Grant;
use std::{
    sync::Arc,
    task::{Poll, Waker, ready},
    time::Instant,
};

/// Dropping it waits for a copy that has started. The lane must have let go of it before.
pub(super) struct Load {
    pub(super) order: OpId,
    direction: Direction,
    fencing_token: Option<FencingToken>,
    blocks: Vec<Block>,
    /// Our device, if it has a part.
    near: Option<Arc<Stock>>,
    /// The peer's device, if the blocks pass through its window.
    far: Option<u32>,
    /// Its position in the lane's ring and in the window, and where that is at the peer.
    seat: Option<(u8, u64)>,
    slot: Option<Arc<Slot>>,
    /// Those that have not begun, the next one last.
    legs: Vec<Leg>,
    state: State,
}

enum Leg {
    Seat,
    Slot,
    /// Between our device and the slot.
    Near,
    Lane,
    /// Between the window and the peer's device.
    Far,
    Direct(Batch, Arc<[Arc<Loan>]>),
    /// A copy into the memory of a peer that has died may succeed, or fault the whole context.
    CheckPeer,
}

enum State {
    BetweenLegs,
    TakingSlot(Pending<Arc<Slot>>),
    Copying(Pending<()>),
    Asking(Pending<Reply>, Option<Grant>),
    OnLane { blocks: Vec<Block>, unsent: Cursor, op_ids: Vec<OpId> },
}

/// What the loads of one link share, during one pass over them.
pub(super) struct Trip<'a> {
    lane: &'a mut dyn Link,
    desk: Option<&'a mut Desk>,
    op_count: &'a mut u64,
    waker: &'a Waker,
    /// That of the job.
    deadline: Instant,
    lane_op_count: usize,
    /// A bit for each seat that is taken.
    seats: u32,
    /// Loads are seated in order.
    is_seating_over: bool,
    /// Why the peer has no window for us.
    pub(super) window_error: Option<Error>,
}

impl<'a> Trip<'a> {
    pub(super) fn new(
        lane: &'a mut dyn Link,
        desk: Option<&'a mut Desk>,
        loads: &[Load],
        op_count: &'a mut u64,
        (waker, deadline): (&'a Waker, Instant),
    ) -> Self {
        let lane_op_count = loads.iter().map(|load| load.op_ids().len()).sum();
        let seats = loads.iter().filter_map(|load| load.seat).map(|(at, _)| 1 << at).sum();
        Self {
            lane,
            desk,
            op_count,
            waker,
            deadline,
            lane_op_count,
            seats,
            is_seating_over: false,
            window_error: None,
        }
    }

    fn desk(&mut self) -> Result<&mut Desk> {
        let gone = || Error::new(ErrorKind::Cancelled, "the engine was closed");
        self.desk.as_deref_mut().ok_or_else(gone)
    }

    fn seat(&mut self, near: Option<&Stock>, far: Option<u32>) -> Poll<Result<(u8, u64)>> {
        let (held_count, waker) = (self.seats.count_ones() as usize, self.waker);
        let has_room = held_count < RING_LEN && near.is_none_or(|stock| stock.allows(held_count));
        if std::mem::replace(&mut self.is_seating_over, true) || !has_room {
            return Poll::Pending;
        }
        let window = match far {
            Some(device) => ready!(self.desk()?.poll_window(device, waker)),
            None => Ok(0),
        };
        let window = window.inspect_err(|error| {
            self.window_error = Some(error.clone()).filter(|it| it.kind() == ErrorKind::Device);
        })?;
        let at = self.seats.trailing_ones();
        (self.seats, self.is_seating_over) = (self.seats | 1 << at, false);
        Poll::Ready(Ok((at.to_le_bytes()[0], window + u64::from(at) * SLOT_LEN)))
    }
}

impl Load {
    /// `blocks` must fit a slot, if either end is staged.
    pub(super) fn by_lane(
        order: &Order,
        blocks: Vec<Block>,
        near: Option<Arc<Stock>>,
        far: Option<u32>,
    ) -> Self {
        let mut legs =
            [near.is_some().then_some(Leg::Near), Some(Leg::Lane), far.map(|_| Leg::Far)];
        if order.direction == Direction::Write {
            legs.reverse();
        }
        let slot = near.is_some().then_some(Leg::Slot);
        let seat = (near.is_some() || far.is_some()).then_some(Leg::Seat);
        let legs = legs.into_iter().chain([slot, seat]).flatten().collect();
        Self::new(order, blocks, (near, far), legs)
    }

    /// `batch` is between the order's memory on `near` and that of `loans`.
    pub(super) fn direct(
        order: &Order,
        near: Arc<Stock>,
        batch: Batch,
        loans: Arc<[Arc<Loan>]>,
    ) -> Self {
        Self::new(
            order,
            Vec::new(),
            (Some(near), None),
            vec![Leg::CheckPeer, Leg::Direct(batch, loans), Leg::CheckPeer],
        )
    }

    fn new(
        &Order { op_id: order, direction, fencing_token, .. }: &Order,
        blocks: Vec<Block>,
        (near, far): (Option<Arc<Stock>>, Option<u32>),
        legs: Vec<Leg>,
    ) -> Self {
        Self {
            order,
            direction,
            fencing_token,
            blocks,
            near,
            far,
            seat: None,
            slot: None,
            legs,
            state: State::BetweenLegs,
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.legs.is_empty() && matches!(self.state, State::BetweenLegs)
    }

    pub(super) fn is_on_lane(&self) -> bool {
        !self.op_ids().is_empty()
    }

    fn op_ids(&self) -> &[OpId] {
        if let State::OnLane { op_ids, .. } = &self.state { op_ids } else { &[] }
    }

    /// Whether the lane's `op_id` was one of this load's.
    pub(super) fn complete(&mut self, op_id: OpId) -> bool {
        let State::OnLane { op_ids, .. } = &mut self.state else { return false };
        op_ids.extract_if(.., |it| *it == op_id).count() > 0
    }

    /// Until when the peer may yet start a write of this load's into its device.
    pub(super) fn granted_until(&self) -> Option<Instant> {
        if let State::Asking(_, grant) = &self.state { grant.map(|it| it.end) } else { None }
    }

    /// Keeps its copy from starting while we wait for those of other loads.
    pub(super) fn call_off(&mut self) {
        if let State::Copying(copy) = &self.state {
            copy.call_off();
        }
    }

    /// Goes as far as it can without waiting. True if that was anywhere.
    pub(super) fn advance(&mut self, trip: &mut Trip<'_>) -> Result<bool> {
        let mut has_moved = false;
        while self.finish_leg(trip)?.is_ready() {
            has_moved |= !matches!(
                std::mem::replace(&mut self.state, State::BetweenLegs),
                State::BetweenLegs
            );
            let Some(leg) = self.legs.pop() else { break };
            let Poll::Ready(state) = self.begin(leg, trip)? else {
                self.legs.push(Leg::Seat);
                break;
            };
            (self.state, has_moved) = (state, true);
        }
        Ok(has_moved)
    }

    /// Only a seat has to be waited for.
    fn begin(&mut self, leg: Leg, trip: &mut Trip<'_>) -> Poll<Result<State>> {
        let is_write = self.direction == Direction::Write;
        let near = || self.near.as_ref().expect("a load has this leg only with a device");
        Poll::Ready(Ok(match leg {
            Leg::Seat => {
                self.seat = Some(ready!(trip.seat(self.near.as_deref(), self.far))?);
                State::BetweenLegs
            }
            Leg::Slot => State::TakingSlot(near().take()),
            Leg::Near => {
                let (device, slot) =
                    (&near().device, self.slot.clone().expect("it was taken first"));
                let mut batch = Batch::default();
                for (block, offset) in self.packed() {
                    let (own, staged) = (block.local.0, slot.span.start + offset);
                    let (from, to) = if is_write { (own, staged) } else { (staged, own) };
                    batch.push(from, to, block.len);
                }
                // SAFETY: the blocks fit the slot. Their own memory is the lane's until the operation
                // completes or we are dropped, both of which wait for the copy.
                State::Copying(unsafe {
                    device.copy(slot.copy_kind(device, !is_write), batch, slot)
                })
            }
            Leg::Lane => State::OnLane {
                blocks: self.lane_blocks(),
                unsent: Cursor::default(),
                op_ids: Vec::new(),
            },
            Leg::Far => {
                let ranges = self.blocks.iter().map(|block| (block.remote.0, block.len)).collect();
                let (slot, deadline) = (self.seat.map_or(0, |it| it.0), trip.deadline);
                let (reply, grant) = trip.desk()?.copy(is_write, (slot, ranges), deadline);
                State::Asking(reply, grant)
            }
            Leg::Direct(batch, loans) => {
                // SAFETY: the loans keep the peer's memory, and ours is kept as for `Near`.
                State::Copying(unsafe {
                    near().device.copy(CopyKind::BetweenDevices, batch, loans)
                })
            }
            Leg::CheckPeer => trip.desk()?.check().map(|()| State::BetweenLegs)?,
        }))
    }

    fn finish_leg(&mut self, trip: &mut Trip<'_>) -> Poll<Result<()>> {
        match &mut self.state {
            State::BetweenLegs => {}
            State::TakingSlot(slot) => self.slot = Some(ready!(slot.poll(trip.waker))?),
            State::Copying(copy) => ready!(copy.poll(trip.waker))?,
            State::Asking(reply, grant) => {
                let reply = ready!(reply.poll(trip.waker)).inspect_err(|error| {
                    // These are the peer's own answers, so it is done with the copy.
                    grant.take_if(|_| {
                        matches!(error.kind(), ErrorKind::Refused | ErrorKind::Device)
                    });
                })?;
                if !trip.desk()?.is_copied(&reply, *grant) {
                    self.legs.push(Leg::Far);
                }
            }
            State::OnLane { blocks, unsent, op_ids } => {
                let (limits, direction, fencing_token) =
                    (trip.lane.limits(), self.direction, self.fencing_token);
                while unsent.seek_byte(blocks) && trip.lane_op_count < limits.op_count_max {
                    (*trip.op_count, trip.lane_op_count) =
                        (*trip.op_count + 1, trip.lane_op_count + 1);
                    let op_id = *op_ids.push_mut(OpId::numbered(*trip.op_count));
                    let pieces = unsent.cut(blocks, limits.slice).pieces(blocks);
                    // SAFETY: the memory is our slot or the operation's own, and the link drops the
                    // lane before it drops a load that has op ids.
                    unsafe { trip.lane.submit(Op::new(op_id, direction, pieces, fencing_token)) };
                }
                if unsent.seek_byte(blocks) || !op_ids.is_empty() {
                    return Poll::Pending;
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Each block, with its offset in a slot.
    fn packed(&self) -> impl Iterator<Item = (&Block, u64)> {
        let mut packer = Packer::new(SLOT_LEN);
        self.blocks.iter().map(move |block| match packer.fit(block.len) {
            Some((offset, len)) if len == block.len => (block, offset),
            _ => unreachable!("the blocks were cut to fit a slot"),
        })
    }

    /// With the slot and the window in place of the ends that are staged.
    fn lane_blocks(&mut self) -> Vec<Block> {
        let Some((_, window)) = self.seat else { return std::mem::take(&mut self.blocks) };
        let mut blocks: Vec<Block> = Vec::new();
        for (block, offset) in self.packed() {
            let local =
                self.slot.as_ref().map_or(block.local, |slot| LocalAddr(slot.span.start + offset));
            let remote = self.far.map_or(block.remote, |_| RemoteAddr(window + offset));
            // Elsewhere, neighbours may lie in two regions.
            let is_staged = self.slot.is_some() && self.far.is_some();
            match blocks.last_mut() {
                Some(last) if is_staged && last.remote.0 + last.len == remote.0 => {
                    last.len += block.len
                }
                _ => blocks.push(Block { local, remote, len: block.len }),
            }
        }
        blocks
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        if let State::Copying(copy) = std::mem::replace(&mut self.state, State::BetweenLegs) {
            copy.settle();
        }
    }
}
