//! Slots: the pinned memory through which a device's bytes pass, and how blocks lie in one.

use super::{Device, pending::Pending, pinned::HostMemory};
use crate::{
    LocalAddr,
    fabric::Fabric,
    sync::{Mutex, Unpoisoned},
};
use kvferry_hal::COPY_ALIGNMENT;
use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

/// Shorter copies waste a device's bandwidth.
pub(super) const SLOT_LEN: u64 = 2 << 20;
/// The most slots that one connection uses at once.
pub(super) const RING_LEN: usize = 8;
/// With this many in use, a connection gets only one. None ever waits for another's slots, which a
/// frozen peer could keep.
const SLOT_COUNT_USUAL_MAX: usize = 64;

/// A device, and its slots.
pub(super) struct Stock {
    spares: Mutex<Vec<Spare>>,
    used_count: AtomicUsize,
    fabric: Arc<Fabric>,
    pub(super) device: Arc<Device>,
}

/// It is registered with the NICs, if there are any.
struct Spare {
    memory: HostMemory,
    fabric: Arc<Fabric>,
}

pub(super) struct Slot {
    spare: Option<Spare>,
    stock: Arc<Stock>,
}

impl Stock {
    pub(super) fn new(device: Arc<Device>, fabric: Arc<Fabric>) -> Self {
        Self { spares: Mutex::default(), used_count: AtomicUsize::new(0), fabric, device }
    }

    /// Whether a connection that has `held_count` slots may take another.
    pub(super) fn allows(&self, held_count: usize) -> bool {
        held_count == 0
            || held_count < RING_LEN
                && self.used_count.load(Ordering::Relaxed) < SLOT_COUNT_USUAL_MAX
    }

    pub(super) fn take(self: &Arc<Self>) -> Pending<Arc<Slot>> {
        self.used_count.fetch_add(1, Ordering::Relaxed);
        let mut slot = Slot { spare: self.spares.lock().unpoisoned().pop(), stock: self.clone() };
        if slot.spare.is_some() {
            return Pending::ready(Ok(slot.into()));
        }
        self.device.run(move |_, binding| {
            let (device, fabric) = (slot.stock.device.clone(), slot.stock.fabric.clone());
            let make = if fabric.is_on() { HostMemory::map } else { HostMemory::allocate };
            let memory = make(device, binding, SLOT_LEN)?;
            fabric.add_local(memory.span)?;
            slot.spare = Some(Spare { memory, fabric });
            Ok(slot.into())
        })
    }
}

impl Deref for Slot {
    type Target = HostMemory;

    fn deref(&self) -> &HostMemory {
        &self.spare.as_ref().expect("a slot is given out only with its memory").memory
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let other_count = self.stock.used_count.fetch_sub(1, Ordering::Relaxed) - 1;
        let mut spares = self.stock.spares.lock().unpoisoned();
        if other_count + spares.len() < SLOT_COUNT_USUAL_MAX {
            spares.extend(self.spare.take());
        }
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        self.fabric.remove(LocalAddr(self.memory.span.start));
    }
}

/// Lays blocks into a slot in order, each where a copy of it is fast. Both ends of a window do the
/// same, so it is part of the protocol.
pub(super) struct Packer {
    end: u64,
    room: u64,
}

impl Packer {
    pub(super) fn new(room: u64) -> Self {
        Self { end: 0, room }
    }

    /// The offset for a block of `len` bytes, and how many of them fit. `None` if it is full.
    pub(super) fn fit(&mut self, len: u64) -> Option<(u64, u64)> {
        let offset =
            Some(self.end.next_multiple_of(COPY_ALIGNMENT)).filter(|&at| at < self.room)?;
        let len = len.min(self.room - offset);
        self.end = offset + len;
        Some((offset, len))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_start_aligned_and_the_last_is_cut() {
        let mut packer = Packer::new(256);
        let places = [1, 64, 3, 100, 1].map(|len| packer.fit(len));
        assert_eq!(places, [Some((0, 1)), Some((64, 64)), Some((128, 3)), Some((192, 64)), None]);
    }
}
