//! Allocating memory that is already registered.
//!
//! Each allocation is a region of exactly its length, and peers reach only regions. The short
//! ones are blocks of an *arena*, which saves a file and a mapping for each. RDMA is the exception:
//! NICs are given whole arenas, since a Mooncake peer keeps the keys that it has once read.

use super::{
    Holder, Registry,
    mapping::{Inherit, Mapping, page_len},
};
use crate::{
    LocalAddr, Result, Span,
    owner::Owner,
    same_host::SameHost,
    sync::{Mutex, Unpoisoned},
};
use kvferry_core::buddy::Buddy;
use std::{collections::HashMap, mem, sync::Arc, time::Duration};

// Mooncake's sizes.
const BLOCK_LEN_MIN: usize = 8 << 10;
const ARENA_LEN: usize = 2 << 30;
/// RDMA pins all of an arena at once.
const PINNED_ARENA_LEN: usize = BLOCK_LEN_MAX;
/// A longer allocation is a mapping of its own.
const BLOCK_LEN_MAX: usize = 256 << 20;
/// How long a free waits for a peer's copy. It runs in a drop, perhaps under Python's lock.
const FREE_PATIENCE: Duration = Duration::from_millis(20);

pub(crate) struct Heap {
    registry: Arc<Registry>,
    same_host: Arc<SameHost>,
    pub(super) owner: Owner,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    arenas: Vec<Arena>,
    /// The mapping of each allocation, by its start.
    homes: HashMap<u64, (Arc<Mapping>, Holder)>,
    /// Allocations that are freed, but that a frozen peer was still copying.
    lingering: Vec<Span>,
}

struct Arena {
    mapping: Arc<Mapping>,
    buddy: Buddy<Vec<u8>>,
}

impl Heap {
    /// The heap must outlive every session that serves `registry`.
    pub(crate) fn new(registry: Arc<Registry>, same_host: Arc<SameHost>) -> Self {
        Self { registry, same_host, owner: Owner::this_process(), state: Mutex::default() }
    }

    pub(super) fn allocate(&self, len: usize, inherit: Inherit) -> Result<LocalAddr> {
        let (start, mapping, holder) = if len > BLOCK_LEN_MAX || inherit == Inherit::Nothing {
            let mapping = Mapping::new(&self.same_host, len, inherit)?;
            (mapping.span.start, Arc::new(mapping), Holder::Heap)
        } else {
            let (start, mapping) = self.take_block(len)?;
            (start, mapping, Holder::Arena)
        };
        let span = Span::new(start, len as u64);
        self.state.lock().unpoisoned().homes.insert(start, (mapping.clone(), holder));
        if len > 0 {
            // SAFETY: the span was free. The heap keeps its mapping until it is unregistered or no
            // session is left, and `Buffer` makes no reference into it.
            let registered = unsafe {
                let register = |()| self.registry.register(vec![mapping.region(span)], holder);
                if self.is_pinned(holder) {
                    // It has its pages, but a peer may have written them while it was free.
                    mapping.clear(span);
                    register(())
                } else {
                    // Before the registration, which pins the pages as they are.
                    mapping.populate(span).and_then(register)
                }
            };
            registered.inspect_err(|_| self.release(span, false))?;
        }
        Ok(LocalAddr(start))
    }

    /// `span` is an allocation of this process's that is not yet freed.
    pub(super) fn free(&self, span: Span) {
        self.withdraw(span, FREE_PATIENCE);
    }

    /// Tries again to free what a peer was copying.
    pub(crate) fn sweep(&self) {
        let lingering = mem::take(&mut self.state.lock().unpoisoned().lingering);
        lingering.into_iter().for_each(|span| self.withdraw(span, Duration::ZERO));
    }

    fn withdraw(&self, span: Span, patience: Duration) {
        let holder = self.state.lock().unpoisoned().homes[&span.start].1;
        let start = LocalAddr(span.start);
        if span.len == 0 || self.registry.unregister(&[start], holder, patience).is_ok() {
            self.release(span, true);
        } else {
            self.state.lock().unpoisoned().lingering.push(span);
        }
    }

    /// Whether an allocation lies in an arena that the NICs have.
    fn is_pinned(&self, holder: Holder) -> bool {
        holder == Holder::Arena && self.registry.fabric.is_on()
    }

    /// Gives back an allocation that is not registered. Only one that `was_used` holds any bytes.
    fn release(&self, span: Span, was_used: bool) {
        let home = self.state.lock().unpoisoned().homes.remove(&span.start);
        let (mapping, holder) = home.expect("an allocation is freed once");
        if span.len > 0 {
            // SAFETY: its owner and all peers have let go of it, and it is not yet handed out again.
            unsafe {
                // If pinned pages were discarded, the NICs would keep them, and miss the new ones.
                let is_discarded = !self.is_pinned(holder) && mapping.discard(span);
                if was_used && !is_discarded {
                    mapping.clear(span);
                }
            }
        }
        if holder == Holder::Arena {
            self.return_block(&mapping, span);
        }
    }

    fn take_block(&self, len: usize) -> Result<(u64, Arc<Mapping>)> {
        let arenas = &mut self.state.lock().unpoisoned().arenas;
        loop {
            for Arena { mapping, buddy } in arenas.iter_mut() {
                if let Ok(offset) = buddy.allocate(len as u64) {
                    return Ok((mapping.span.start + offset, mapping.clone()));
                }
            }
            arenas.push(self.new_arena()?);
        }
    }

    fn new_arena(&self) -> Result<Arena> {
        let fabric = &self.registry.fabric;
        let len = if fabric.is_on() { PINNED_ARENA_LEN } else { ARENA_LEN };
        let mapping = Mapping::new(&self.same_host, len, Inherit::Copy)?;
        if fabric.is_on() {
            // SAFETY: the mapping is new.
            unsafe { mapping.populate(mapping.span) }?;
            fabric.pin(mapping.span)?.into_iter().for_each(|pinned| fabric.expose(pinned));
        }
        // Two blocks that shared a page could not be discarded one by one.
        let block_len_min = BLOCK_LEN_MIN.max(page_len());
        let buddy = Buddy::new(vec![0; 2 * len / block_len_min], block_len_min as u64);
        Ok(Arena { mapping: Arc::new(mapping), buddy })
    }

    /// The first arena stays when it is empty, so that to allocate and free in a loop is cheap.
    fn return_block(&self, mapping: &Mapping, block: Span) {
        let (arena, arenas) = (mapping.span, &mut self.state.lock().unpoisoned().arenas);
        let index = arenas.iter().position(|it| it.mapping.span == arena);
        let index = index.expect("an arena outlives its blocks");
        let buddy = &mut arenas[index].buddy;
        buddy.free(block.start - arena.start, block.len).expect("the block was taken");
        if index > 0 && buddy.largest_free() == arena.len {
            self.registry.fabric.remove(LocalAddr(arena.start));
            // SAFETY: it has no block, and no NIC reaches it any more.
            unsafe { arenas.remove(index).mapping.discard(arena) };
        }
    }
}
