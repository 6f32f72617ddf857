//! Registered memory that stands in for a slice's own, if that is not registered.

use super::Shared;
use crate::{
    Block, Direction, LocalAddr, Span,
    sync::{Mutex, Unpoisoned},
};
use kvferry_core::address::{pointer, word};
use kvferry_hal::{Fault, FaultKind};
use kvferry_hal_rdma::{RdmaLane, Reach};
use memmap2::{MmapOptions, MmapRaw};
use std::{ptr, sync::Arc};

const SLOT_LEN: u64 = RdmaLane::LIMITS.slice.len_max;
const SPARE_COUNT_MAX: usize = 64;

/// Those that are not in use.
#[derive(Default)]
pub(super) struct Slots(Mutex<Vec<MmapRaw>>);

/// A slot, which holds the bytes of `blocks` end to end. No lane may use it once it is dropped.
pub(super) struct Stage {
    shared: Arc<Shared>,
    slot: Option<MmapRaw>,
    start: LocalAddr,
    blocks: Vec<Block>,
}

impl Stage {
    /// Points `blocks`, which are one slice, at a slot.
    pub(super) fn new(shared: &Arc<Shared>, blocks: &mut [Block]) -> Result<Self, Fault> {
        assert!(blocks.iter().map(|block| block.len).sum::<u64>() <= SLOT_LEN);
        let spare = shared.slots.0.lock().unpoisoned().pop();
        let slot = spare.map_or_else(|| make_slot(shared), Ok)?;
        let start = LocalAddr::of(slot.as_mut_ptr());
        let stage =
            Self { shared: shared.clone(), slot: Some(slot), start, blocks: blocks.to_vec() };
        blocks.iter_mut().zip(stage.places()).for_each(|(block, (_, place))| block.local = place);
        Ok(stage)
    }

    /// Copies into the slot for a write, and out of it for a read.
    ///
    /// # Safety
    /// The blocks' own memory must be as [`Lane::submit`](kvferry_hal::Lane::submit) requires.
    pub(super) unsafe fn copy(&self, direction: Direction) {
        for (block, place) in self.places() {
            let [own, staged] = [block.local, place].map(|at| pointer::<u8>(at.0));
            let (from, to) =
                if direction == Direction::Write { (own, staged) } else { (staged, own) };
            // SAFETY: `new` checked that the blocks fit the slot, and the rest is the caller's duty.
            unsafe { ptr::copy_nonoverlapping(from, to, word(block.len)) };
        }
    }

    fn places(&self) -> impl Iterator<Item = (&Block, LocalAddr)> {
        self.blocks.iter().scan(self.start.0, |next, block| {
            *next += block.len;
            Some((block, LocalAddr(*next - block.len)))
        })
    }
}

fn make_slot(shared: &Shared) -> Result<MmapRaw, Fault> {
    let slot = MmapOptions::new().len(word(SLOT_LEN)).map_anon().map(MmapRaw::from);
    let slot = slot.map_err(|e| {
        Fault::new(FaultKind::Exhausted, "mmap failed").with_os_code(e.raw_os_error())
    })?;
    let span = Span::new(LocalAddr::of(slot.as_mut_ptr()).0, SLOT_LEN);
    shared.rdma.add(shared.rdma.pin(span, Reach::Local)?);
    Ok(slot)
}

impl Drop for Stage {
    fn drop(&mut self) {
        let mut spares = self.shared.slots.0.lock().unpoisoned();
        if spares.len() < SPARE_COUNT_MAX {
            return spares.extend(self.slot.take());
        }
        drop(spares);
        self.shared.rdma.remove(self.start);
    }
}
