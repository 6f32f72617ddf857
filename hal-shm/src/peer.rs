//! Another process's control block and memory, shared by all the lanes to it.

use crate::{
    control_block::{self, ControlBlock, HazardLock},
    cross_memory::CrossMemory,
    fault::IMPOSTOR,
    file,
    mapping::Mapping,
    offer::Offer,
    region_cache::{KnownRegion, RegionCache},
};
use kvferry_core::address::{Block, Direction, LocalAddr, RemoteAddr, RemoteSpan};
use kvferry_hal::{Fault, RegionFile, VolatileSlice};
use kvferry_os::{fork::without_forks, panic::Unpoisoned};
use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex, RwLock, Weak, atomic::Ordering::SeqCst},
    time::Instant,
};

#[derive(Default)]
pub(crate) struct Peers(Mutex<HashMap<Offer, Weak<Peer>>>);

pub(crate) struct Peer {
    pub(crate) offer: Offer,
    control_block: Mapping,
    region_cache: RwLock<RegionCache>,
    /// By the id of the file. The regions of one file share a mapping.
    mappings: Mutex<HashMap<u64, Weak<Mapping>>>,
}

impl Peers {
    pub(crate) fn attach(&self, offer: &Offer) -> Result<Arc<Peer>, Fault> {
        let mut peers = self.0.lock().unpoisoned();
        if let Some(peer) = peers.get(offer).and_then(Weak::upgrade) {
            return Ok(peer);
        }
        let control_block =
            without_forks(|| Mapping::new(&open_control_block(offer)?, control_block::LEN))?;
        let (region_cache, mappings) = Default::default();
        let peer = Arc::new(Peer { offer: offer.clone(), control_block, region_cache, mappings });
        peers.retain(|_, peer| peer.strong_count() > 0);
        peers.insert(offer.clone(), Arc::downgrade(&peer));
        Ok(peer)
    }
}

fn open_control_block(offer: &Offer) -> Result<std::fs::File, Fault> {
    file::open_remote(offer, offer.descriptor, &file::control_block_name(offer.secret))
}

impl Peer {
    pub(crate) fn control_block(&self) -> &ControlBlock {
        // SAFETY: the mapping is page-aligned and long enough, and any bytes are a `ControlBlock`.
        unsafe { &*self.control_block.start().cast() }
    }

    /// Takes a hazard slot, and proves on it that the process with the offer's id has this very
    /// control block, and that the kernel lets us read and write that process.
    pub(crate) fn take_hazard_slot(&self) -> Result<HazardLock, Fault> {
        let control_block = self.control_block();
        control_block.admits()?;
        // Another process may have opened the control block, and offer it as its own.
        if control_block.owner_pid.load(SeqCst) != u64::from(self.offer.pid) {
            return Err(IMPOSTOR);
        }
        // A child that had the open file would keep the hazard slot's lock after our death.
        let hazard =
            without_forks(|| control_block.take_hazard_slot(open_control_block(&self.offer)?))?;
        let (challenge, remote) =
            (&control_block.hazard(hazard.index).challenge, self.challenge_address(&hazard));
        let copy = |direction, word: &mut u64| {
            let mut batch = CrossMemory::default();
            batch.push(Block { local: LocalAddr::of(&raw mut *word), remote, len: 8 });
            // SAFETY: the local range is `word`.
            unsafe { batch.copy(self.offer.pid, direction) }
        };

        let (word, mut echo) = (RandomState::new().hash_one(Instant::now()), 0);
        challenge.store(word, SeqCst);
        copy(Direction::Read, &mut echo)?;
        // A stranger's memory must not be written.
        if echo != word {
            return Err(IMPOSTOR);
        }
        copy(Direction::Write, &mut !word)?;
        if challenge.load(SeqCst) == !word { Ok(hazard) } else { Err(IMPOSTOR) }
    }

    /// Where the peer has the hazard slot's challenge.
    pub(crate) fn challenge_address(&self, hazard: &HazardLock) -> RemoteAddr {
        let offset = self.control_block().hazard(hazard.index).challenge.as_ptr().addr()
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

    /// The region as this process has mapped it, if it is shared memory.
    pub(crate) fn map<'a>(
        &self,
        known: &'a KnownRegion,
    ) -> Result<Option<VolatileSlice<'a>>, Fault> {
        let Some(file) = known.listing.file else { return Ok(None) };
        if known.mapping.get().is_none() {
            let mapping = self.map_file(file)?;
            known.mapping.get_or_init(|| mapping);
        }
        known.memory().map(Some).ok_or(IMPOSTOR)
    }

    fn map_file(
        &self,
        RegionFile { fd: descriptor, id, .. }: RegionFile,
    ) -> Result<Arc<Mapping>, Fault> {
        let mut mappings = self.mappings.lock().unpoisoned();
        if let Some(mapping) = mappings.get(&id).and_then(Weak::upgrade) {
            return Ok(mapping);
        }
        let name = file::memory_name(self.offer.secret, id);
        // A child that had the open file would keep the memory after the peer's death.
        let mapping = Arc::new(without_forks(|| {
            let file = file::open_remote(&self.offer, descriptor, &name)?;
            Mapping::new(&file, file.metadata().map_err(|_| IMPOSTOR)?.len())
        })?);
        mappings.retain(|_, mapping| mapping.strong_count() > 0);
        mappings.insert(id, Arc::downgrade(&mapping));
        Ok(mapping)
    }
}
