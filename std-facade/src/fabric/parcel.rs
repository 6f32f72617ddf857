//! An operation in a form that can be sent again, on any rail.

use super::{Shared, staging::Stage};
use crate::{Block, Direction};
use kvferry_core::{address::FencingToken, batch::OpId, slice::Pieces};
use kvferry_hal::{Fault, Op};
use std::{sync::Arc, time::Instant};

pub(super) struct Parcel {
    op_id: OpId,
    pub(super) direction: Direction,
    pub(super) fencing_token: Option<FencingToken>,
    pub(super) blocks: Vec<Block>,
    pub(super) submitted_at: Instant,
    /// Whether it must wait for keys that are later than itself.
    pub(super) doubts_keys: bool,
    /// Whether it was sent with such keys, which makes a refusal final.
    pub(super) had_late_keys: bool,
    stage: Option<Stage>,
}

impl Parcel {
    /// `blocks` is a list to use again.
    ///
    /// # Safety
    /// As for [`Lane::submit`](kvferry_hal::Lane::submit), until the parcel is finished or dropped.
    pub(super) unsafe fn new(op: Op<'_>, mut blocks: Vec<Block>) -> Self {
        let Op { op_id, direction, pieces, fencing_token, .. } = op;
        blocks.clear();
        blocks.extend(pieces);
        let submitted_at = Instant::now();
        Self {
            op_id,
            direction,
            fencing_token,
            blocks,
            submitted_at,
            doubts_keys: false,
            had_late_keys: false,
            stage: None,
        }
    }

    /// A lane that takes this must complete it, or be dropped, before the parcel is.
    pub(super) fn op(&self) -> Op<'_> {
        let Self { op_id, direction, fencing_token, .. } = *self;
        Op::new(op_id, direction, Pieces::of(&self.blocks), fencing_token)
    }

    pub(super) fn op_id(&self) -> OpId {
        self.op_id
    }

    pub(super) fn is_staged(&self) -> bool {
        self.stage.is_some()
    }

    pub(super) fn stage(&mut self, shared: &Arc<Shared>) -> Result<(), Fault> {
        let stage = self.stage.insert(Stage::new(shared, &mut self.blocks)?);
        if self.direction == Direction::Write {
            // SAFETY: the caller of `new` answers for the memory.
            unsafe { stage.copy(self.direction) };
        }
        Ok(())
    }

    /// For one that has completed. Returns its list.
    pub(super) fn finish(self) -> Vec<Block> {
        if let Some(stage) = self.stage.as_ref().filter(|_| self.direction == Direction::Read) {
            // SAFETY: the caller of `new` answers for the memory.
            unsafe { stage.copy(self.direction) };
        }
        self.blocks
    }
}
