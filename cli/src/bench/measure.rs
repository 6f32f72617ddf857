//! Timing the workloads against a server, and checking what they moved.

use super::{
    cache::{CACHE_LEN, PAGE_LEN, WORKLOADS, Workload, reference_page},
    report::{Report, Row},
};
use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kvferry::{Block, Config, Direction, Engine, LocalAddr, RemoteAddr};
use std::time::{Duration, Instant};

const CALL_COUNT_MIN: usize = 3;
const TICKS_PER_ROW: u32 = 100;

pub(super) fn all(peer: &str, row_time: Duration) -> Result<Report> {
    let mut client = Client::connect(peer)?;
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}% {msg}")?;
    let progress = ProgressBar::new(2 * WORKLOADS.len() as u64 * u64::from(TICKS_PER_ROW))
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let mut rows = Vec::new();
    for workload in &WORKLOADS {
        for (direction, verb) in [(Direction::Write, "write"), (Direction::Read, "read")] {
            progress.set_message(format!("{verb} {}", workload.name));
            let times = client.time(workload, direction, row_time, &progress)?;
            client.check(workload, direction)?;
            rows.push(Row::new(workload, verb, times));
        }
    }
    Ok(Report { peer: peer.into(), rows })
}

struct Client<'a> {
    engine: Engine,
    peer: &'a str,
    /// Where the server's region starts.
    base: u64,
    cache: Vec<u8>,
    rng: Rng,
}

impl<'a> Client<'a> {
    fn connect(peer: &'a str) -> Result<Self> {
        let engine = Engine::start(Config::new("127.0.0.1")?)?;
        let not_a_server = || format!("{peer:?} is not a ready `kvferry bench --serve`");
        let base = engine.first_region(peer)?.with_context(not_a_server)?;
        // Any other engine's memory must not be written over.
        let mut page = vec![0; PAGE_LEN];
        engine.read(peer, base, &mut page).with_context(not_a_server)?;
        ensure!(page == reference_page(0), not_a_server());
        Ok(Self { engine, peer, base: base.0, cache: vec![1; CACHE_LEN], rng: Rng::new() })
    }

    /// The time of each call, after one that is not counted.
    fn time(
        &mut self,
        workload: &Workload,
        direction: Direction,
        row_time: Duration,
        progress: &ProgressBar,
    ) -> Result<Vec<Duration>> {
        let (start, mut ticks, mut times) = (Instant::now(), 0, Vec::new());
        while ticks < TICKS_PER_ROW || times.len() <= CALL_COUNT_MIN {
            let pages = self.place(workload, direction);
            times.push(self.transfer(direction, &pages)?);
            while ticks < TICKS_PER_ROW && start.elapsed() >= row_time / TICKS_PER_ROW * ticks {
                ticks += 1;
                progress.inc(1);
            }
        }
        Ok(times.split_off(1))
    }

    /// Makes one more call on fresh bytes, and compares them all.
    fn check(&mut self, workload: &Workload, direction: Direction) -> Result<()> {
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
        unsafe { self.engine.transfer(self.peer, direction, blocks) }?;
        Ok(started.elapsed())
    }
}
