//! Another process's control block and memory, shared by all the lanes to it.

use crate::{
    control_block::{self, ControlBlock},
    cross_memory::CrossMemory,
    fault::{GONE, because, unsupported},
    mapping::Mapping,
    offer::Offer,
    region_cache::{KnownRegion, RegionCache},
};
use kvferry_core::address::{Block, Direction, LocalAddr, RemoteAddr, RemoteSpan};
use kvferry_hal::Fault;
use kvferry_os::{
    fork::{Private, without_forks},
    panic::Unpoisoned,
};
use nix::errno::Errno;
use std::{
    collections::HashMap,
    fs::File,
    hash::{BuildHasher, RandomState},
    sync::{
        Arc, Mutex, RwLock, Weak,
        atomic::{
            AtomicU32,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::Instant,
};

#[derive(Default)]
pub(crate) struct Peers(Mutex<HashMap<Offer, Weak<PeerMemory>>>);

pub(crate) struct PeerMemory {
    control_block: Mapping,
    /// Zero unless the kernel lets us copy to and from the peer's process.
    pid: AtomicU32,
    region_cache: RwLock<RegionCache>,
    /// By the id of the file. The regions of one file share a mapping.
    mappings: Mutex<HashMap<u64, Weak<Mapping>>>,
}

impl Peers {
    /// `file` is the control block of the engine that has made `offer`.
    pub(crate) fn attach(&self, offer: &Offer, file: &File) -> Result<Arc<PeerMemory>, Fault> {
        let mut peers = self.0.lock().unpoisoned();
        if let Some(peer) = peers.get(offer).and_then(Weak::upgrade) {
            return Ok(peer);
        }
        let control_block = without_forks(|| Mapping::new(file, control_block::LEN))?;
        let (pid, region_cache, mappings) = Default::default();
        let peer = Arc::new(PeerMemory { control_block, pid, region_cache, mappings });
        peers.retain(|_, peer| peer.strong_count() > 0);
        peers.insert(offer.clone(), Arc::downgrade(&peer));
        Ok(peer)
    }
}

impl PeerMemory {
    pub(crate) fn control_block(&self) -> &ControlBlock {
        // SAFETY: the mapping is page-aligned and long enough, and any bytes are a `ControlBlock`.
        unsafe { &*self.control_block.start().cast() }
    }

    /// The peer's pid, if cross-memory reaches it.
    pub(crate) fn pid(&self) -> Option<u32> {
        Some(self.pid.load(Relaxed)).filter(|&pid| pid > 0)
    }

    /// Allows cross-memory if the kernel lets us read and write the process `pid`, and that has
    /// this very control block. The trial uses the hazard slot at `hazard_index`.
    pub(crate) fn try_cross_memory(&self, pid: u32, hazard_index: u32) {
        let challenge = &self.control_block().hazard(hazard_index).challenge;
        let remote = self.challenge_address(hazard_index);
        let copy = |direction, word: &mut u64| {
            let mut batch = CrossMemory::default();
            batch.push(Block { local: LocalAddr::of(&raw mut *word), remote, len: 8 });
            // SAFETY: the local range is `word`.
            unsafe { batch.copy(pid, direction) }.is_ok()
        };
        let (word, mut echo) = (RandomState::new().hash_one(Instant::now()), 0);
        challenge.store(word, SeqCst);
        // The read comes first, so that nothing is written if the pid is another process's.
        let is_proved = pid > 0
            && copy(Direction::Read, &mut echo)
            && echo == word
            && copy(Direction::Write, &mut !word)
            && challenge.load(SeqCst) == !word;
        self.pid.store(if is_proved { pid } else { 0 }, Relaxed);
    }

    /// # Safety
    /// As for [`CrossMemory::copy`].
    pub(crate) unsafe fn copy_across(
        &self,
        batch: &CrossMemory,
        direction: Direction,
    ) -> Result<(), Fault> {
        let pid = self.pid().ok_or(unsupported("this process may not trace the peer"))?;
        // SAFETY: the caller keeps the local ranges valid.
        unsafe { batch.copy(pid, direction) }.map_err(|errno| {
            if errno != Errno::EFAULT {
                self.pid.store(0, Relaxed);
            }
            if errno == Errno::ESRCH { GONE } else { because("cross-memory fails")(errno) }
        })
    }

    /// Where the peer has the hazard slot's challenge.
    pub(crate) fn challenge_address(&self, hazard_index: u32) -> RemoteAddr {
        let offset = self.control_block().hazard(hazard_index).challenge.as_ptr().addr()
            - self.control_block.start().addr();
        RemoteAddr(self.control_block().address.load(SeqCst).wrapping_add(offset as u64))
    }

    /// The region that holds all of `span` now.
    pub(crate) fn find(&self, span: RemoteSpan) -> Option<Arc<KnownRegion>> {
        let region_table = &self.control_block().region_table;
        let look_up = |region_cache: &RegionCache| {
            region_cache.find(span).filter(|known| region_table.is_listed(&known.listing)).cloned()
        };
        let known = look_up(&self.region_cache.read().unpoisoned());
        known.or_else(|| {
            let region_cache = &mut *self.region_cache.write().unpoisoned();
            region_cache.seen =
                region_table.catch_up(region_cache.seen, |listing| region_cache.learn(listing));
            look_up(region_cache)
        })
    }

    pub(crate) fn mapping(&self, file_id: u64) -> Option<Arc<Mapping>> {
        self.mappings.lock().unpoisoned().get(&file_id).and_then(Weak::upgrade)
    }

    /// Maps the memory file that the peer has sent for `id`, unless another lane has meanwhile.
    pub(crate) fn add_file(
        &self,
        id: u64,
        file: Option<Private<File>>,
    ) -> Result<Arc<Mapping>, Fault> {
        let mut mappings = self.mappings.lock().unpoisoned();
        if let Some(mapping) = mappings.get(&id).and_then(Weak::upgrade) {
            return Ok(mapping);
        }
        let file = file.ok_or(unsupported("the peer has freed the memory"))?;
        let len = file.metadata().map_err(because("the peer's memory file is unusable"))?.len();
        let mapping = Arc::new(without_forks(|| Mapping::of_payload(&file, len))?);
        mappings.retain(|_, mapping| mapping.strong_count() > 0);
        mappings.insert(id, Arc::downgrade(&mapping));
        Ok(mapping)
    }
}
