//! Allocating memory that is already registered.
//!
//! Each allocation is a region of exactly its length, and peers reach only regions. The short ones
//! are blocks of an *arena*, which saves a file and a mapping for each. A transport that pins
//! memory is the exception, and is given whole arenas: a Mooncake peer keeps the RDMA keys that it
//! has once read.

use super::{
    mapping::{Inherit, Mapping, Placement, page_len},
    registry::{Origin, Registry},
};
use kvferry_core::{
    address::{LocalAddr, Span},
    buddy::Buddy,
};
use kvferry_hal::{PeerAccess, Region, Regions, Result};
use kvferry_os::{
    process::Owner,
    sync::{Mutex, Unpoisoned},
};
use std::{collections::HashMap, mem, sync::Arc, time::Duration};

// The block and arena sizes are Mooncake's.
const BLOCK_LEN_MIN: usize = 8 << 10;
const ARENA_LEN: usize = 2 << 30;
/// A transport pins all of an arena at once.
const PINNED_ARENA_LEN: usize = BLOCK_LEN_MAX;
/// A longer allocation is a mapping of its own.
const BLOCK_LEN_MAX: usize = 256 << 20;
/// How long a free waits for a peer's copy. It runs in a drop, perhaps under Python's lock.
const FREE_TIMEOUT: Duration = Duration::from_millis(20);

/// What an allocation is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Buffer,
    /// A store's objects. A forked child gets none of this or of a fencing table.
    Segment,
    /// Peers may only read it.
    FencingTable,
}

pub(crate) struct Heap {
    registry: Arc<Registry>,
    pub(super) owner: Owner,
    segment_placement: Placement,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    arenas: Vec<Arena>,
    /// The mapping of each allocation, by its start.
    mappings: HashMap<u64, (Arc<Mapping>, Origin)>,
    /// Allocations that are freed, but that a frozen peer was still copying.
    lingering: Vec<Span>,
}

struct Arena {
    mapping: Arc<Mapping>,
    buddy: Buddy<Vec<u8>>,
    /// All of the arena, if transports have pinned it.
    pinned: Option<Arc<Region>>,
}

impl Heap {
    /// The transports must be closed before the heap is dropped.
    pub(crate) fn new(registry: Arc<Registry>, segment_placement: Placement) -> Self {
        Self { registry, owner: Owner::this_process(), segment_placement, state: Mutex::default() }
    }

    pub(super) fn allocate(&self, len: usize, purpose: Purpose) -> Result<LocalAddr> {
        let transports = self.registry.transports();
        let own = |mapping: Mapping, origin| (mapping.span.start, Arc::new(mapping), origin);
        let (start, mapping, origin) = match purpose {
            Purpose::Buffer if len <= BLOCK_LEN_MAX => {
                let (start, mapping) = self.take_block(len)?;
                (start, mapping, Origin::Arena)
            }
            Purpose::Buffer => own(Mapping::new(transports, len, Inherit::Copy)?, Origin::Heap),
            Purpose::Segment => {
                own(Mapping::for_segment(transports, len, &self.segment_placement)?, Origin::Heap)
            }
            Purpose::FencingTable => {
                own(Mapping::new(transports, len, Inherit::Nothing)?, Origin::Unlisted)
            }
        };
        let is_table = purpose == Purpose::FencingTable;
        let peer_access = if is_table { PeerAccess::Read } else { PeerAccess::ReadWrite };
        let span = Span::new(start, len as u64);
        self.state.lock().unpoisoned().mappings.insert(start, (mapping.clone(), origin));
        if len > 0 {
            // SAFETY: the span was free. The heap keeps its mapping until it is unregistered or the
            // engine is closed, and `Buffer` makes no reference into it.
            let registered = unsafe {
                let region = mapping.region(span).with_peer_access(peer_access);
                let register = |()| self.registry.register(vec![region], origin);
                if self.is_pinned(origin) {
                    // The block has its pages, but a peer may have written them while it was free.
                    mapping.clear(span);
                    register(())
                } else {
                    // Populated before the registration, which pins the pages as they are.
                    mapping.populate(span).and_then(register)
                }
            };
            registered.inspect_err(|_| self.release(span, false))?;
        }
        Ok(LocalAddr(start))
    }

    /// `span` is an allocation of this process's that is not yet freed.
    pub(super) fn free(&self, span: Span) {
        self.withdraw(span, FREE_TIMEOUT);
    }

    /// Tries again to free what a peer was copying.
    pub(crate) fn sweep(&self) {
        let lingering = mem::take(&mut self.state.lock().unpoisoned().lingering);
        lingering.into_iter().for_each(|span| self.withdraw(span, Duration::ZERO));
    }

    fn withdraw(&self, span: Span, timeout: Duration) {
        let origin = self.state.lock().unpoisoned().mappings[&span.start].1;
        let start = LocalAddr(span.start);
        if span.len == 0 || self.registry.unregister(&[start], origin, timeout).is_ok() {
            self.release(span, true);
        } else {
            self.state.lock().unpoisoned().lingering.push(span);
        }
    }

    /// Whether an allocation lies in an arena that the NICs have.
    fn is_pinned(&self, origin: Origin) -> bool {
        origin == Origin::Arena && self.registry.pins_memory()
    }

    /// Gives back an allocation that is not registered. Only one that `was_used` holds any bytes.
    fn release(&self, span: Span, was_used: bool) {
        let entry = self.state.lock().unpoisoned().mappings.remove(&span.start);
        let (mapping, origin) = entry.expect("an allocation is freed once");
        if span.len > 0 {
            // SAFETY: the span's owner and all peers have let go of it, and it is not yet
            // handed out again.
            unsafe {
                // If pinned pages were discarded, the NICs would keep them, and miss the new ones.
                let is_discarded = !self.is_pinned(origin) && mapping.discard(span);
                if was_used && !is_discarded {
                    mapping.clear(span);
                }
            }
        }
        if origin == Origin::Arena {
            self.return_block(&mapping, span);
        }
    }

    fn take_block(&self, len: usize) -> Result<(u64, Arc<Mapping>)> {
        let arenas = &mut self.state.lock().unpoisoned().arenas;
        loop {
            for Arena { mapping, buddy, .. } in arenas.iter_mut() {
                if let Ok(offset) = buddy.allocate(len as u64) {
                    return Ok((mapping.span.start + offset, mapping.clone()));
                }
            }
            arenas.push(self.new_arena()?);
        }
    }

    fn new_arena(&self) -> Result<Arena> {
        let is_pinned = self.registry.pins_memory();
        let len = if is_pinned { PINNED_ARENA_LEN } else { ARENA_LEN };
        let mapping = Mapping::new(self.registry.transports(), len, Inherit::Copy)?;
        let mut pinned = None;
        if is_pinned {
            // SAFETY: the mapping is new. It is kept until it is unpinned, or the engine is closed.
            let region =
                unsafe { mapping.populate(mapping.span).map(|()| mapping.region(mapping.span)) };
            self.registry.pin(pinned.insert(Arc::new(region?)))?;
        }
        // Two blocks that shared a page could not be discarded one by one.
        let block_len_min = BLOCK_LEN_MIN.max(page_len());
        let buddy = Buddy::new(vec![0; 2 * len / block_len_min], block_len_min as u64);
        Ok(Arena { mapping: Arc::new(mapping), buddy, pinned })
    }

    /// The first arena stays when it is empty, so that to allocate and free in a loop is cheap.
    fn return_block(&self, mapping: &Mapping, block: Span) {
        let (arena, arenas) = (mapping.span, &mut self.state.lock().unpoisoned().arenas);
        let index = arenas.iter().position(|it| it.mapping.span == arena);
        let index = index.expect("an arena outlives its blocks");
        let buddy = &mut arenas[index].buddy;
        buddy.free(block.start - arena.start, block.len).expect("the block was taken");
        if index > 0 && buddy.largest_free() == arena.len {
            let Arena { mapping, pinned, .. } = arenas.remove(index);
            if let Some(region) = pinned {
                self.registry.unpin(&region);
            }
            // SAFETY: the arena has no block, and no transport reaches it any more.
            unsafe { mapping.discard(arena) };
        }
    }
}
