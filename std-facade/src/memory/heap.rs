//! Allocating memory that is already registered.

use super::{Holder, Registry};
use crate::{
    Error, ErrorKind, LocalAddr, Result, Span,
    owner::Owner,
    sync::{Mutex, Unpoisoned},
};
use kvferry_core::buddy::Buddy;
use memmap2::{Advice, MmapOptions, MmapRaw};
use std::{collections::HashMap, sync::Arc};

// Mooncake's sizes. An arena takes memory only where it is used.
const ARENA_LEN: usize = 2 << 30;
const BLOCK_LEN_MIN: usize = 8 << 10;
/// A longer buffer is a region of its own.
const BLOCK_LEN_MAX: usize = 256 << 20;

pub(crate) struct Heap {
    registry: Arc<Registry>,
    owner: Owner,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    arenas: Vec<Arena>,
    large: HashMap<LocalAddr, MmapRaw>,
}

struct Arena {
    map: MmapRaw,
    buddy: Buddy<Vec<u8>>,
}

impl Heap {
    /// The heap must outlive every session that serves `registry`.
    pub(crate) fn new(registry: Arc<Registry>) -> Self {
        Self { registry, owner: Owner::this_process(), state: Mutex::default() }
    }

    pub(super) fn allocate(&self, len: usize) -> Result<LocalAddr> {
        let mut state = self.state.lock().unpoisoned();
        if len > BLOCK_LEN_MAX {
            let map = self.map(MmapOptions::new().len(len))?;
            let start = LocalAddr::of(map.as_mut_ptr());
            state.large.insert(start, map);
            return Ok(start);
        }
        loop {
            for arena in &mut state.arenas {
                if let Ok(offset) = arena.buddy.allocate(len as u64) {
                    return Ok(LocalAddr(span_of(&arena.map).start + offset));
                }
            }
            let map = self.map(MmapOptions::new().len(ARENA_LEN).no_reserve_swap())?;
            let buddy = Buddy::new(vec![0; 2 * ARENA_LEN / BLOCK_LEN_MIN], BLOCK_LEN_MIN as u64);
            state.arenas.push(Arena { map, buddy });
        }
    }

    pub(super) fn free(&self, start: LocalAddr, len: usize) -> Result<()> {
        self.owner.check()?;
        if len > BLOCK_LEN_MAX {
            self.registry.unregister(&[start], Holder::Heap)?;
            self.state.lock().unpoisoned().large.remove(&start);
            return Ok(());
        }
        let arenas = &mut self.state.lock().unpoisoned().arenas;
        let home =
            arenas.iter_mut().find(|arena| span_of(&arena.map).contains(Span::new(start.0, 1)));
        let arena = home.ok_or_else(|| Error::invalid("the buffer is in no arena"))?;
        arena.buddy.free(start.0 - span_of(&arena.map).start, len as u64).map_err(Error::invalid)
    }

    fn map(&self, options: &MmapOptions) -> Result<MmapRaw> {
        let map =
            options.map_anon().map_err(|e| Error::os(ErrorKind::Exhausted, "mmap failed", e))?;
        // Huge pages speed up copies, but nothing depends on them.
        let _ = map.advise(Advice::HugePage);
        let map = MmapRaw::from(map);
        // SAFETY: the heap keeps the mapping until it is unregistered or no session is left, and
        // `Buffer` makes no reference into it.
        unsafe { self.registry.register(&[span_of(&map)], Holder::Heap) }?;
        Ok(map)
    }
}

fn span_of(map: &MmapRaw) -> Span {
    Span::new(LocalAddr::of(map.as_mut_ptr()).0, map.len() as u64)
}
