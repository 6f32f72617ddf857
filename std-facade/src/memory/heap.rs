//! Allocating memory that is already registered.

use super::{Holder, Registry};
use crate::{
    Error, ErrorKind, LocalAddr, Result, Span,
    owner::Owner,
    same_host::{MemoryFile, SameHost},
    sync::{Mutex, Unpoisoned},
};
use kvferry_core::buddy::Buddy;
use kvferry_hal::{Memory, Region};
use memmap2::{Advice, MmapOptions, MmapRaw};
use std::{collections::HashMap, mem, sync::Arc, time::Duration};

// Mooncake's sizes. An arena takes memory only where it is used.
const ARENA_LEN: usize = 2 << 30;
/// RDMA pins all of an arena at once.
const PINNED_ARENA_LEN: usize = BLOCK_LEN_MAX;
const BLOCK_LEN_MIN: usize = 8 << 10;
/// A longer buffer is a region of its own.
const BLOCK_LEN_MAX: usize = 256 << 20;
/// How long a free waits for a peer's copy. It runs in a drop, perhaps under Python's lock.
const FREE_PATIENCE: Duration = Duration::from_millis(20);

pub(crate) struct Heap {
    registry: Arc<Registry>,
    same_host: Arc<SameHost>,
    owner: Owner,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    arenas: Vec<Arena>,
    large: HashMap<LocalAddr, Map>,
    /// Those of `large` that are freed, but that a frozen peer was still copying.
    lingering: Vec<LocalAddr>,
}

struct Arena {
    map: Map,
    buddy: Buddy<Vec<u8>>,
}

struct Map {
    span: Span,
    /// With one, peers of this host use their own mapping, so ours can go while they copy.
    file: Option<MemoryFile>,
    _pages: MmapRaw,
}

impl Heap {
    /// The heap must outlive every session that serves `registry`.
    pub(crate) fn new(registry: Arc<Registry>, same_host: Arc<SameHost>) -> Self {
        Self { registry, same_host, owner: Owner::this_process(), state: Mutex::default() }
    }

    pub(super) fn allocate(&self, len: usize) -> Result<LocalAddr> {
        if len > BLOCK_LEN_MAX {
            return self.allocate_region(len, drop);
        }
        let mut state = self.state.lock().unpoisoned();
        loop {
            for arena in &mut state.arenas {
                if let Ok(offset) = arena.buddy.allocate(len as u64) {
                    return Ok(LocalAddr(arena.map.span.start + offset));
                }
            }
            let arena_len = if self.registry.fabric.is_on() { PINNED_ARENA_LEN } else { ARENA_LEN };
            let map = self.map(MmapOptions::new().len(arena_len).no_reserve_swap(), drop)?;
            let buddy = Buddy::new(vec![0; 2 * arena_len / BLOCK_LEN_MIN], BLOCK_LEN_MIN as u64);
            state.arenas.push(Arena { map, buddy });
        }
    }

    /// `prepare` comes before the registration, after which RDMA keeps the pages as they are.
    pub(super) fn allocate_region(
        &self,
        len: usize,
        prepare: impl FnOnce(LocalAddr),
    ) -> Result<LocalAddr> {
        self.release_lingering();
        let map = self.map(MmapOptions::new().len(len), prepare)?;
        let start = LocalAddr(map.span.start);
        self.state.lock().unpoisoned().large.insert(start, map);
        Ok(start)
    }

    pub(super) fn free(&self, start: LocalAddr, len: usize) -> Result<()> {
        self.owner.check()?;
        if self.state.lock().unpoisoned().large.contains_key(&start) {
            self.state.lock().unpoisoned().lingering.push(start);
            self.release_lingering();
            return Ok(());
        }
        let arenas = &mut self.state.lock().unpoisoned().arenas;
        let home = arenas.iter_mut().find(|arena| arena.map.span.contains(Span::new(start.0, 1)));
        let arena = home.ok_or_else(|| Error::invalid("the buffer is in no arena"))?;
        arena.buddy.free(start.0 - arena.map.span.start, len as u64).map_err(Error::invalid)
    }

    fn release_lingering(&self) {
        let starts = mem::take(&mut self.state.lock().unpoisoned().lingering);
        for start in starts {
            if self.registry.unregister(&[start], Holder::Heap, FREE_PATIENCE).is_ok() {
                let map = self.state.lock().unpoisoned().large.remove(&start);
                map.and_then(|map| map.file).into_iter().for_each(MemoryFile::discard);
            } else {
                self.state.lock().unpoisoned().lingering.push(start);
            }
        }
    }

    fn map(&self, options: &MmapOptions, prepare: impl FnOnce(LocalAddr)) -> Result<Map> {
        let pages = options.map_anon().map(MmapRaw::from);
        let pages = pages.map_err(|e| Error::os(ErrorKind::Exhausted, "mmap failed", e))?;
        let span = Span::new(LocalAddr::of(pages.as_mut_ptr()).0, pages.len() as u64);
        // SAFETY: the mapping was just made.
        let file = unsafe { self.same_host.share(span) }?;
        // Huge pages speed up copies, but nothing depends on them.
        let _ = pages.advise(Advice::HugePage);
        prepare(LocalAddr(span.start));
        let mut region = Region::new(span, Memory::Host);
        region.file = file.as_ref().map(MemoryFile::descriptor);
        // SAFETY: the heap keeps the mapping until it is unregistered or no session is left, and
        // `Buffer` makes no reference into it.
        unsafe { self.registry.register(vec![region], Holder::Heap) }?;
        Ok(Map { span, file, _pages: pages })
    }
}
