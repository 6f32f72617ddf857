//! Keeping this process's own board.

use crate::{
    board::{self, Board, CLOSED, HOLD_COUNT_MAX, OVERFULL, PAUSED, REGION_COUNT_MAX},
    file,
    mapping::Mapping,
    offer::Offer,
    pulse::Keeper,
    seat::{self, Seat},
};
use kvferry_core::address::{Direction, Span};
use kvferry_hal::{Fault, FaultKind, Region};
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

/// Where nothing is mapped by custom. A board lies at a random place here, so that a write to it
/// fails in any other process.
const LONELY_ADDRESSES: Span = Span::new(0x3000_0000_0000, 0x2000_0000_0000);

pub(crate) struct Target {
    pub(crate) offer: Offer,
    // Fields drop in order, so the keeper ends before the board is unmapped.
    state: Mutex<State>,
    mapping: Mapping,
    file: Private<File>,
}

/// Kept out of the board, since peers can write that.
struct State {
    keeper: Option<Keeper>,
    slot_by_start: HashMap<u64, u32>,
    free_slots: Vec<u32>,
}

impl Target {
    pub(crate) fn new(secret: u64) -> Result<Self, Fault> {
        let file = file::create(&file::board_name(secret), board::LEN)?;
        let address =
            LONELY_ADDRESSES.start + RandomState::new().hash_one(secret) % LONELY_ADDRESSES.len;
        let mapping = without_forks(|| Mapping::near(address, &file, board::LEN))?;
        let state = State { keeper: None, slot_by_start: HashMap::new(), free_slots: Vec::new() };
        let offer = Offer::of_this_process(file.as_raw_fd(), secret)?;
        let target = Self { offer, state: Mutex::new(state), mapping, file };
        target.board().address.store(target.mapping.start().addr() as u64, Relaxed);
        target.board().owner_pid.store(target.offer.pid.into(), Relaxed);
        // SAFETY: `mapping` outlives `state`.
        target.state().keeper = Some(unsafe { Keeper::start(&target.board().pulse) }?);
        Ok(target)
    }

    pub(crate) fn expose(&self, region: &Region) {
        let state = &mut *self.state();
        let fresh = Some(state.slot_by_start.len()).filter(|&count| count < REGION_COUNT_MAX);
        match state.free_slots.pop().or_else(|| u32::try_from(fresh?).ok()) {
            Some(slot) => {
                state.slot_by_start.insert(region.span.start, slot);
                self.board().catalog.list(slot, region.span, region.file);
            }
            None => _ = self.board().barriers.fetch_or(OVERFULL, Relaxed),
        }
    }

    pub(crate) fn withdraw(&self, start: u64) -> Result<(), Fault> {
        let state = &mut *self.state();
        let Some(&slot) = state.slot_by_start.get(&start) else { return Ok(()) };
        self.board().catalog.unlist(slot);
        self.check_idle(|seat| seat.holds(|held| held == slot))?;
        state.slot_by_start.remove(&start);
        state.free_slots.push(slot);
        Ok(())
    }

    pub(crate) fn close(&self) -> Result<(), Fault> {
        self.board().barriers.fetch_or(CLOSED, Relaxed);
        self.state().keeper = None;
        self.check_idle(|seat| seat.holds(|_| true))
    }

    pub(crate) fn check_revoked(&self, words: Span) -> Result<(), Fault> {
        self.check_idle(|seat| seat.writes_under(|word| words.contains(Span::new(word, 1))))
    }

    pub(crate) fn set_paused(&self, is_paused: bool) {
        match is_paused {
            true => self.board().barriers.fetch_or(PAUSED, Relaxed),
            false => self.board().barriers.fetch_and(!PAUSED, Relaxed),
        };
    }

    pub(crate) fn beat(&self) {
        self.board().beat_count.fetch_add(1, Relaxed);
    }

    pub(crate) fn served(&self, direction: Direction) -> u64 {
        let board = self.board();
        let moved = |index| board.seat(index).moved[direction as usize].load(Relaxed);
        board.used_seats().map(moved).fold(0, u64::wrapping_add)
    }

    /// Whether no living lane has a seat that `is_busy`.
    fn check_idle(&self, is_busy: impl Fn(&Seat<HOLD_COUNT_MAX>) -> bool) -> Result<(), Fault> {
        seat::before_looking();
        let board = self.board();
        let mut holders = board.used_seats().filter(|&index| is_busy(board.seat(index)));
        let is_busy = holders.any(|index| board::is_taken(&self.file, index));
        if is_busy { Err(BUSY) } else { Ok(()) }
    }

    fn board(&self) -> &Board {
        // SAFETY: the mapping starts at a page, has a board's size, and any bytes make a board.
        unsafe { &*self.mapping.start().cast() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unpoisoned()
    }
}
