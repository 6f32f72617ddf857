//! Calls to a server by one path, and checking what they moved.

use super::cache::{CACHE_LEN, PAGE_LEN, REGION_LEN, Workload, reference_page};
use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use kvferry::{Block, Config, Direction, Engine, LocalAddr, Path, Protocol, RemoteAddr, Span};
use std::time::{Duration, Instant};

/// Which of the server's regions to use.
#[derive(Clone, Copy)]
pub(super) enum Memory {
    Managed,
    Own,
}

pub(super) struct Client<'a> {
    pub(super) path: Path,
    engine: Engine,
    peer: &'a str,
    /// Where the server's region starts.
    base: u64,
    cache: &'a mut [u8],
    rng: Rng,
}

impl<'a> Client<'a> {
    pub(super) fn connect(
        config: Config,
        peer: &'a str,
        memory: Memory,
        cache: &'a mut [u8],
    ) -> Result<Self> {
        assert_eq!(cache.len(), CACHE_LEN);
        let engine = Engine::start(config)?;
        if engine.config().protocol == Protocol::RDMA {
            let span = Span::new(LocalAddr::of(cache.as_mut_ptr()).0, CACHE_LEN as u64);
            // SAFETY: `cache` outlives the engine, and nobody is told the engine's name.
            unsafe { engine.register(&[span]) }?;
        }
        let not_a_server = || format!("{peer:?} is not a ready `kvferry bench --serve`");
        // Any other engine's memory must not be written over.
        let recognise = |base| {
            let mut page = vec![0; PAGE_LEN];
            let path = engine.read(peer, RemoteAddr(base), &mut page).with_context(not_a_server)?;
            path.filter(|_| page == reference_page(0)).with_context(not_a_server)
        };
        let mut base = engine.first_region(peer)?.with_context(not_a_server)?.0;
        if let Memory::Own = memory {
            recognise(base)?;
            let mut address = [0; 8];
            engine.read(peer, RemoteAddr(base + REGION_LEN as u64), &mut address)?;
            base = u64::from_le_bytes(address);
        }
        Ok(Self { path: recognise(base)?, engine, peer, base, cache, rng: Rng::new() })
    }

    /// The time of one call.
    pub(super) fn time(&mut self, workload: &Workload, direction: Direction) -> Result<Duration> {
        let pages = self.place(workload, direction);
        self.transfer(direction, &pages)
    }

    /// Makes one more call on fresh bytes, and compares them all.
    pub(super) fn check(&mut self, workload: &Workload, direction: Direction) -> Result<()> {
        let pages = self.place(workload, direction);
        for &(here, _) in &pages {
            self.rng.fill(&mut self.cache[here..][..PAGE_LEN]);
        }
        self.transfer(direction, &pages)?;
        for (here, there) in pages {
            let mut remote = reference_page(there);
            if direction == Direction::Write {
                self.engine.read(self.peer, RemoteAddr(self.base + there as u64), &mut remote)?;
            }
            let is_same = self.cache[here..][..PAGE_LEN] == remote;
            ensure!(
                is_same,
                "the server's page at offset {there} differs after a {direction:?}; is a second client using that server?"
            );
        }
        Ok(())
    }

    /// Pairs of offsets, in our cache and in the server's region.
    fn place(&mut self, workload: &Workload, direction: Direction) -> Vec<(usize, usize)> {
        let skipped = if direction == Direction::Write { CACHE_LEN } else { 0 };
        let (here, there) = (workload.place(&mut self.rng), workload.place(&mut self.rng));
        here.into_iter().zip(there.into_iter().map(|offset| skipped + offset)).collect()
    }

    fn transfer(&mut self, direction: Direction, pages: &[(usize, usize)]) -> Result<Duration> {
        let start = LocalAddr::of(self.cache.as_mut_ptr()).0;
        let block = |&(here, there): &(usize, usize)| Block {
            local: LocalAddr(start + here as u64),
            remote: RemoteAddr(self.base + there as u64),
            len: PAGE_LEN as u64,
        };
        let blocks: Vec<_> = pages.iter().map(block).collect();
        let started = Instant::now();
        // SAFETY: `place` keeps every page inside `cache`, which is borrowed for the whole call.
        let path = unsafe { self.engine.transfer(self.peer, direction, blocks) }?;
        let time = started.elapsed();
        ensure!(path == Some(self.path), "a call left the {} path", self.path);
        Ok(time)
    }
}
