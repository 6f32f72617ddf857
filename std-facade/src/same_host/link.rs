//! A same-host lane, as the pool and the carriers see it.

use crate::{Path, transfer::Link};
use kvferry_hal::{Fault, Lane, LaneLimits, Op, Step};
use kvferry_hal_shm::ShmLane;
use kvferry_hal_tcp::Route;
use std::{
    cell::Cell,
    time::{Duration, Instant},
};

/// Below this much for each carrier, a helper costs more than it brings.
const SHARE_LEN_MIN: u64 = 512 << 10;
/// To reach a block takes about as long as to copy this much.
const BLOCK_COST: u64 = 2 << 10;
pub(super) const BEAT_PERIOD: Duration = Duration::from_secs(2);
const SILENCE_MAX: Duration = Duration::from_secs(5);

pub(super) struct SameHostLink {
    lane: ShmLane,
    route: Route,
    /// The peer's count of beats, and since when we have known it.
    last_beat: Cell<(u64, Instant)>,
}

impl SameHostLink {
    pub(super) fn new(lane: ShmLane, route: Route) -> Self {
        Self { last_beat: Cell::new((lane.beat_count(), Instant::now())), lane, route }
    }

    /// A frozen peer takes copies all the same, but cannot learn that its name has gone to another.
    fn may_have_lost_its_name(&self) -> bool {
        let (count, (known, since)) = (self.lane.beat_count(), self.last_beat.get());
        if count != known {
            self.last_beat.set((count, Instant::now()));
        }
        count > 0 && count == known && since.elapsed() > SILENCE_MAX
    }
}

impl Link for SameHostLink {
    fn path(&self) -> Path {
        if self.lane.was_mapped() { Path::SharedMemory } else { Path::CrossMemory }
    }

    fn share_count(&self, len: u64, block_count: u64) -> u64 {
        len.saturating_add(block_count * BLOCK_COST) / SHARE_LEN_MIN
    }

    /// Its page tables are costly to fill again, but it must not keep a dead peer's memory.
    fn is_stale(&self, _: Instant) -> bool {
        !self.is_reusable()
    }

    /// To open it anew would mean reading all of the peer's regions again.
    fn survives_faults(&self) -> bool {
        self.is_reusable()
    }

    fn detour(&self) -> Option<Route> {
        Some(self.route)
    }
}

impl Lane for SameHostLink {
    fn limits(&self) -> LaneLimits {
        self.lane.limits()
    }

    unsafe fn submit(&mut self, op: Op<'_>) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.lane.submit(op) };
    }

    fn poll(&mut self) -> Result<Step, Fault> {
        self.lane.poll()
    }

    fn is_reusable(&self) -> bool {
        self.lane.is_reusable() && !self.may_have_lost_its_name()
    }
}
