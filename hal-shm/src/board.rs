//! The layout of a board, and who sits where.

use crate::{
    catalog::Catalog,
    fault::{GONE, because, unsupported},
    mapping::Mapping,
    pulse::Pulse,
    seat::Seat,
};
use kvferry_hal::Fault;
use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
    libc,
};
use std::{
    fs::File,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
};

/// Changes with the layout or the meaning of anything in a [`Board`].
pub(crate) const VERSION: u64 = 2;
pub(crate) const LEN: u64 = size_of::<Board>() as u64;
pub(crate) const REGION_COUNT_MAX: usize = 1 << 20;
/// The most regions that one copy touches.
pub(crate) const HOLD_COUNT_MAX: usize = 128;
const RECENT_COUNT: usize = 1 << 16;
const SEAT_COUNT: u32 = 4096;
/// How many used seats a new lane tries before it takes a fresh one.
const REUSE_TRY_COUNT: u32 = 8;

/// Reasons to turn lanes away, as bits of [`Board::barriers`].
pub(crate) const CLOSED: u32 = 1;
pub(crate) const PAUSED: u32 = 2;
pub(crate) const OVERFULL: u32 = 4;

/// All atomics, so zeroed memory is a board, and no bytes that a peer writes make it invalid.
#[repr(C)]
pub(crate) struct Board {
    pub(crate) pulse: Pulse,
    /// Where the target has it.
    pub(crate) address: AtomicU64,
    pub(crate) owner_pid: AtomicU64,
    pub(crate) beat_count: AtomicU64,
    pub(crate) barriers: AtomicU32,
    /// No seat from here on has ever been taken.
    seat_count: AtomicU32,
    next_try: AtomicU32,
    seats: [Seat<HOLD_COUNT_MAX>; SEAT_COUNT as usize],
    pub(crate) catalog: Catalog<REGION_COUNT_MAX, RECENT_COUNT>,
}

/// The right to a seat: a lock on that byte of the board's file, which this mapping alone keeps
/// open. So the kernel frees it exactly when no thread of the lane's process can copy any more.
pub(crate) struct SeatLock {
    pub(crate) index: u32,
    _mapping: Mapping,
}

impl Board {
    pub(crate) fn admits(&self) -> Result<(), Fault> {
        match self.barriers.load(Relaxed) {
            barriers if barriers & CLOSED > 0 || !self.pulse.is_alive() => Err(GONE),
            0 => Ok(()),
            PAUSED => Err(unsupported("the peer has paused")),
            _ => Err(unsupported("the peer has had over 1,048,576 regions at once")),
        }
    }

    pub(crate) fn seat(&self, index: u32) -> &Seat<HOLD_COUNT_MAX> {
        &self.seats[index as usize]
    }

    pub(crate) fn used_seats(&self) -> std::ops::Range<u32> {
        0..self.seat_count.load(Relaxed).min(SEAT_COUNT)
    }

    /// `file` is this board's, opened for this call alone.
    pub(crate) fn take_seat(&self, file: File) -> Result<SeatLock, Fault> {
        let mapping = Mapping::new(&file, 1)?;
        let used = self.used_seats();
        let tries = (0..REUSE_TRY_COUNT.min(used.end))
            .map(|_| self.next_try.fetch_add(1, Relaxed) % used.end);
        for index in tries.chain(used.end..SEAT_COUNT).chain(used.clone()) {
            match fcntl(&file, FcntlArg::F_OFD_SETLK(&lock_of(index))) {
                Ok(_) => {
                    self.seat_count.fetch_max(index + 1, Relaxed);
                    // Its last lane may have been killed in mid-copy.
                    self.seat(index).clear();
                    return Ok(SeatLock { index, _mapping: mapping });
                }
                Err(Errno::EAGAIN | Errno::EACCES) => {}
                Err(errno) => return Err(because("the kernel refuses a file lock")(errno)),
            }
        }
        Err(unsupported("the peer has 4,096 same-host connections"))
    }
}

/// False only if it is certain that no lane has the seat.
pub(crate) fn is_taken(board_file: &File, index: u32) -> bool {
    let mut lock = lock_of(index);
    fcntl(board_file, FcntlArg::F_OFD_GETLK(&mut lock)).is_err()
        || i32::from(lock.l_type) != libc::F_UNLCK
}

fn lock_of(index: u32) -> libc::flock {
    #[expect(clippy::cast_possible_truncation, reason = "the constant is 1")]
    let l_type = libc::F_WRLCK as libc::c_short;
    libc::flock { l_type, l_whence: 0, l_start: index.into(), l_len: 1, l_pid: 0 }
}
