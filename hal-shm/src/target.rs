//! Keeping this process's own control block, its memory files and its list of lanes.

use crate::{
    control_block::{
        self, CLOSED, ControlBlock, ENTRY_COUNT_MAX, LANE_COUNT_MAX, OVERFULL, PAUSED,
        REGION_COUNT_MAX,
    },
    fault::{GONE, unsupported},
    file,
    hazard::{self, HazardSlot},
    liveness::LivenessThread,
    mapping::Mapping,
    region_table::SharedFile,
    socket::{CONTROL_BLOCK_ID, Socket},
};
use kvferry_core::address::{Direction, Span};
use kvferry_hal::{Fault, FaultKind, PeerAccess, Region, RegionFile};
use kvferry_os::{
    fork::{Private, without_forks},
    panic::Unpoisoned,
    socket::fd_count_max,
};
use std::{
    collections::HashMap,
    fs::File,
    hash::{BuildHasher, RandomState},
    os::fd::AsRawFd,
    sync::{
        Arc, Mutex, MutexGuard, Weak,
        atomic::{
            AtomicU32,
            Ordering::{Relaxed, Release},
        },
    },
};

const BUSY: Fault =
    Fault::new(FaultKind::Busy, "a process of this host has stopped in the middle of a copy");

/// Addresses at which Linux maps nothing by default. A control block lies at a random place here,
/// so that a write to its address fails in any other process.
const UNUSED_ADDRESSES: Span = Span::new(0x3000_0000_0000, 0x2000_0000_0000);

pub(crate) struct Target {
    // Fields drop in order, so the liveness thread ends before the control block is unmapped.
    state: Mutex<State>,
    mapping: Mapping,
    file: Arc<Private<File>>,
    /// A private copy of the control block's `CLOSED` and `PAUSED`, which a peer could clear there.
    barriers: AtomicU32,
}

/// Kept out of the control block, since peers can write that.
#[derive(Default)]
struct State {
    liveness_thread: Option<LivenessThread>,
    entry_by_start: HashMap<u64, u32>,
    free_entries: Vec<u32>,
    /// By their index, which is also that of their hazard slot.
    lanes: Vec<Option<Arc<Socket>>>,
    files: HashMap<u64, Weak<Private<File>>>,
    last_file_id: u64,
}

impl Target {
    pub(crate) fn new() -> Result<Self, Fault> {
        let file = file::create("kvferry-control", control_block::LEN)?;
        let address =
            UNUSED_ADDRESSES.start + RandomState::new().hash_one(0) % UNUSED_ADDRESSES.len;
        let mapping = without_forks(|| Mapping::near(address, &file, control_block::LEN))?;
        let (state, barriers) = Default::default();
        let target = Self { state, mapping, file: file.into(), barriers };
        target.control_block().address.store(target.mapping.start().addr() as u64, Relaxed);
        // SAFETY: `mapping` outlives `state`.
        target.state().liveness_thread =
            Some(unsafe { LivenessThread::start(&target.control_block().liveness) }?);
        Ok(target)
    }

    /// Lets initiators ask for `file`, which is mapped at `start`, for as long as it is kept.
    pub(crate) fn add_file(&self, file: &Arc<Private<File>>, start: u64) -> RegionFile {
        let state = &mut *self.state();
        state.last_file_id += 1;
        state.files.retain(|_, file| file.strong_count() > 0);
        state.files.insert(state.last_file_id, Arc::downgrade(file));
        RegionFile { fd: file.as_raw_fd(), id: state.last_file_id, start }
    }

    pub(crate) fn file(&self, id: u64) -> Option<Arc<Private<File>>> {
        match id {
            CONTROL_BLOCK_ID => Some(self.file.clone()),
            _ => self.state().files.get(&id).and_then(Weak::upgrade),
        }
    }

    /// Gives the new lane's index.
    pub(crate) fn add_lane(&self, socket: &Arc<Socket>) -> Result<u32, Fault> {
        let lanes = &mut self.state().lanes;
        if !self.is_serving() {
            return Err(GONE);
        }
        let at = lanes.iter().position(Option::is_none).unwrap_or(lanes.len());
        // A lane has two fds, and all lanes may have half of the process's.
        let index =
            u32::try_from(at).ok().filter(|&it| it < LANE_COUNT_MAX && at < fd_count_max() / 4);
        let full = "there are 4,096 same-host connections, or a quarter of `ulimit -n`";
        let index = index.ok_or(unsupported(full))?;
        // The slot's last lane may have been killed in mid-copy.
        self.control_block().hazard(index).clear();
        lanes.resize_with(lanes.len().max(at + 1), || None);
        lanes[at] = Some(socket.clone());
        Ok(index)
    }

    /// Only for a lane that has hung up.
    pub(crate) fn remove_lane(&self, index: u32) {
        self.state().lanes[index as usize] = None;
    }

    /// Closes the sockets of the lanes that can copy no more, once the sessions have ended.
    pub(crate) fn remove_idle_lanes(&self) {
        let lanes = &mut self.state().lanes;
        for (index, lane) in (0..).zip(lanes) {
            lane.take_if(|_| !self.control_block().hazard(index).shows(|_| true));
        }
    }

    pub(crate) fn end_abandoned_copy(&self) {
        // Release: pairs with the load before a direct write.
        self.control_block().abandoned_copy_count.fetch_sub(1, Release);
    }

    pub(crate) fn is_serving(&self) -> bool {
        self.barriers.load(Relaxed) == 0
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
                    region.file().map(|RegionFile { id, start, .. }| SharedFile { id, start }),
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
        self.check_idle(state, |hazard| hazard.shows(|held| held == entry))?;
        state.entry_by_start.remove(&start);
        state.free_entries.push(entry);
        Ok(())
    }

    pub(crate) fn close(&self) -> Result<(), Fault> {
        let state = &mut *self.state();
        self.barriers.fetch_or(CLOSED, Relaxed);
        self.control_block().barriers.fetch_or(CLOSED, Relaxed);
        state.liveness_thread = None;
        self.check_idle(state, |hazard| hazard.shows(|_| true))
    }

    pub(crate) fn check_fenced(&self, words: Span) -> Result<(), Fault> {
        let is_wanted = |word| words.contains(Span::new(word, 1));
        self.check_idle(&self.state(), |hazard| hazard.writes_under(is_wanted))
    }

    pub(crate) fn set_paused(&self, is_paused: bool) {
        let state = self.state();
        for barriers in [&self.barriers, &self.control_block().barriers] {
            match is_paused {
                true => barriers.fetch_or(PAUSED, Relaxed),
                false => barriers.fetch_and(!PAUSED, Relaxed),
            };
        }
        // Another user's lanes have no control block by which to learn of it.
        let others =
            state.lanes.iter().flatten().filter(|lane| is_paused && lane.same_user_pid.is_none());
        others.for_each(|lane| lane.stop_sending());
    }

    pub(crate) fn beat(&self) {
        self.control_block().heartbeat_count.fetch_add(1, Relaxed);
    }

    pub(crate) fn served(&self, direction: Direction) -> u64 {
        let control_block = self.control_block();
        let moved = |index| control_block.hazard(index).moved[direction as usize].load(Relaxed);
        (0..).take(self.state().lanes.len()).map(moved).fold(0, u64::wrapping_add)
    }

    /// Fails if a living lane has a hazard slot that `is_busy`.
    fn check_idle(
        &self,
        state: &State,
        is_busy: impl Fn(&HazardSlot<ENTRY_COUNT_MAX>) -> bool,
    ) -> Result<(), Fault> {
        hazard::before_looking();
        let is_copying = |(index, lane): (u32, &Option<Arc<Socket>>)| {
            lane.as_ref().is_some_and(|lane| {
                is_busy(self.control_block().hazard(index)) && !lane.has_hung_up()
            })
        };
        if (0..).zip(&state.lanes).any(is_copying) { Err(BUSY) } else { Ok(()) }
    }

    fn control_block(&self) -> &ControlBlock {
        // SAFETY: the mapping is page-aligned and long enough, and any bytes are a `ControlBlock`.
        unsafe { &*self.mapping.start().cast() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unpoisoned()
    }
}
