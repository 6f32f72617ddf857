//! Keeping this process's own control block.

use crate::{
    control_block::{
        self, CLOSED, ControlBlock, ENTRY_COUNT_MAX, OVERFULL, PAUSED, REGION_COUNT_MAX,
    },
    file,
    hazard::{self, HazardSlot},
    liveness::LivenessThread,
    mapping::Mapping,
    offer::Offer,
};
use kvferry_core::address::{Direction, Span};
use kvferry_hal::{Fault, FaultKind, PeerAccess, Region};
use kvferry_os::{
    fork::{Private, without_forks},
    panic::Unpoisoned,
};
use std::{
    collections::HashMap,
    fs::File,
    hash::{BuildHasher, RandomState},
    os::fd::AsRawFd,
    sync::{Mutex, MutexGuard, atomic::Ordering::Relaxed},
};

const BUSY: Fault =
    Fault::new(FaultKind::Busy, "a process of this host has stopped in the middle of a copy");

/// Addresses at which Linux maps nothing by default. A control block lies at a random place here,
/// so that a write to its address fails in any other process.
const UNUSED_ADDRESSES: Span = Span::new(0x3000_0000_0000, 0x2000_0000_0000);

pub(crate) struct Target {
    pub(crate) offer: Offer,
    // Fields drop in order, so the liveness thread ends before the control block is unmapped.
    state: Mutex<State>,
    mapping: Mapping,
    file: Private<File>,
}

/// Kept out of the control block, since peers can write that.
struct State {
    liveness_thread: Option<LivenessThread>,
    entry_by_start: HashMap<u64, u32>,
    free_entries: Vec<u32>,
}

impl Target {
    pub(crate) fn new(secret: u64) -> Result<Self, Fault> {
        let file = file::create(&file::control_block_name(secret), control_block::LEN)?;
        let address =
            UNUSED_ADDRESSES.start + RandomState::new().hash_one(secret) % UNUSED_ADDRESSES.len;
        let mapping = without_forks(|| Mapping::near(address, &file, control_block::LEN))?;
        let state = State {
            liveness_thread: None,
            entry_by_start: HashMap::new(),
            free_entries: Vec::new(),
        };
        let offer = Offer::of_this_process(file.as_raw_fd(), secret)?;
        let target = Self { offer, state: Mutex::new(state), mapping, file };
        target.control_block().address.store(target.mapping.start().addr() as u64, Relaxed);
        target.control_block().owner_pid.store(target.offer.pid.into(), Relaxed);
        // SAFETY: `mapping` outlives `state`.
        target.state().liveness_thread =
            Some(unsafe { LivenessThread::start(&target.control_block().liveness) }?);
        Ok(target)
    }

    pub(crate) fn list(&self, region: &Region) {
        let state = &mut *self.state();
        let is_read_only = region.peer_access() != PeerAccess::ReadWrite;
        let fresh = Some(state.entry_by_start.len()).filter(|&count| count < REGION_COUNT_MAX);
        match state.free_entries.pop().or_else(|| u32::try_from(fresh?).ok()) {
            Some(entry) => {
                state.entry_by_start.insert(region.span().start, entry);
                self.control_block().region_table.list(
                    entry,
                    region.span(),
                    region.file(),
                    is_read_only,
                );
            }
            None => _ = self.control_block().barriers.fetch_or(OVERFULL, Relaxed),
        }
    }

    pub(crate) fn unlist(&self, start: u64) -> Result<(), Fault> {
        let state = &mut *self.state();
        let Some(&entry) = state.entry_by_start.get(&start) else { return Ok(()) };
        self.control_block().region_table.unlist(entry);
        self.check_idle(|hazard| hazard.shows(|held| held == entry))?;
        state.entry_by_start.remove(&start);
        state.free_entries.push(entry);
        Ok(())
    }

    pub(crate) fn close(&self) -> Result<(), Fault> {
        self.control_block().barriers.fetch_or(CLOSED, Relaxed);
        self.state().liveness_thread = None;
        self.check_idle(|hazard| hazard.shows(|_| true))
    }

    pub(crate) fn check_fenced(&self, words: Span) -> Result<(), Fault> {
        self.check_idle(|hazard| hazard.writes_under(|word| words.contains(Span::new(word, 1))))
    }

    pub(crate) fn set_paused(&self, is_paused: bool) {
        match is_paused {
            true => self.control_block().barriers.fetch_or(PAUSED, Relaxed),
            false => self.control_block().barriers.fetch_and(!PAUSED, Relaxed),
        };
    }

    pub(crate) fn beat(&self) {
        self.control_block().heartbeat_count.fetch_add(1, Relaxed);
    }

    pub(crate) fn served(&self, direction: Direction) -> u64 {
        let control_block = self.control_block();
        let moved = |index| control_block.hazard(index).moved[direction as usize].load(Relaxed);
        control_block.used_hazards().map(moved).fold(0, u64::wrapping_add)
    }

    /// Whether no living lane has a hazard slot that `is_busy`.
    fn check_idle(
        &self,
        is_busy: impl Fn(&HazardSlot<ENTRY_COUNT_MAX>) -> bool,
    ) -> Result<(), Fault> {
        hazard::before_looking();
        let control_block = self.control_block();
        let mut holders =
            control_block.used_hazards().filter(|&index| is_busy(control_block.hazard(index)));
        let is_busy = holders.any(|index| control_block::is_taken(&self.file, index));
        if is_busy { Err(BUSY) } else { Ok(()) }
    }

    fn control_block(&self) -> &ControlBlock {
        // SAFETY: the mapping is page-aligned and long enough, and any bytes are a `ControlBlock`.
        unsafe { &*self.mapping.start().cast() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unpoisoned()
    }
}
