//! Timing the workloads on each path that leads to a server.

use super::{
    Transport,
    cache::{CACHE_LEN, PAGE_LEN, WORKLOADS, Workload},
    client::{Client, Memory},
    report::{Report, Row},
};
use anyhow::{Result, ensure};
use fastrand::Rng;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kvferry::{Direction, Path, Protocol};
use std::{
    hint::black_box,
    thread,
    time::{Duration, Instant},
};

const CALL_COUNT_MIN: usize = 3;
const TICKS_PER_ROW: u32 = 100;

pub(super) fn all(transport: &Transport, peer: &str, row_time: Duration) -> Result<Report> {
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}% {msg}")?;
    let progress = ProgressBar::new(2 * WORKLOADS.len() as u64 * u64::from(TICKS_PER_ROW))
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let (mut cache, mut paths) = (vec![1; CACHE_LEN], Vec::new());
    let mut report = Report { peer: peer.into(), rows: Vec::new(), memcpy: None };
    for (may_stay_on_host, memory) in
        [(false, Memory::Own), (true, Memory::Own), (true, Memory::Managed)]
    {
        let mut config = transport.config("127.0.0.1")?;
        config.same_host &= may_stay_on_host && transport.protocol != Protocol::RDMA;
        let mut client = Client::connect(config, peer, memory, &mut cache)?;
        ensure!(
            transport.protocol != Protocol::RDMA || client.path == Path::Rdma,
            "the server is not reached by RDMA; both ends need a NIC and --protocol rdma"
        );
        if paths.contains(&client.path) {
            continue;
        }
        paths.push(client.path);
        progress.reset();
        for workload in &WORKLOADS {
            for (direction, verb) in [(Direction::Write, "write"), (Direction::Read, "read")] {
                progress.set_message(format!("{}: {verb} {}", client.path, workload.name));
                let times = repeat(row_time, &progress, || client.time(workload, direction))?;
                client.check(workload, direction)?;
                report.rows.push(Row::new(client.path.name(), workload, verb, times));
            }
        }
        if client.path == Path::Rdma {
            break;
        }
    }
    if paths.contains(&Path::SharedMemory) {
        let ([.., largest], mut rng, mut copy) = (&WORKLOADS, Rng::new(), cache.clone());
        let times =
            repeat(row_time, &progress, || Ok(memcpy(largest, &mut rng, &cache, &mut copy)));
        report.memcpy = Some(Row::new("two-thread memcpy", largest, "copy", times?));
    }
    Ok(report)
}

/// The time of each call, after one that is not counted.
fn repeat(
    row_time: Duration,
    progress: &ProgressBar,
    mut call: impl FnMut() -> Result<Duration>,
) -> Result<Vec<Duration>> {
    let (start, mut ticks, mut times) = (Instant::now(), 0, Vec::new());
    while ticks < TICKS_PER_ROW || times.len() <= CALL_COUNT_MIN {
        times.push(call()?);
        while ticks < TICKS_PER_ROW && start.elapsed() >= row_time / TICKS_PER_ROW * ticks {
            ticks += 1;
            progress.inc(1);
        }
    }
    Ok(times.split_off(1))
}

/// The time that two threads take for the same pages inside this process.
fn memcpy(workload: &Workload, rng: &mut Rng, from: &[u8], to: &mut [u8]) -> Duration {
    let mut free: Vec<_> = to.chunks_mut(PAGE_LEN).map(Some).collect();
    let pair = |(here, there): (usize, usize)| {
        Some((&from[here..][..PAGE_LEN], free[there / PAGE_LEN].take()?))
    };
    let offsets = workload.place(rng).into_iter().zip(workload.place(rng));
    let mut pages: Vec<_> = offsets.filter_map(pair).collect();
    let copy = |pages: &mut [(&[u8], &mut [u8])]| {
        pages.iter_mut().for_each(|(from, to)| black_box(to).copy_from_slice(from));
    };
    let (first, second) = pages.split_at_mut(workload.page_count() / 2);
    let started = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| copy(first));
        copy(second);
    });
    started.elapsed()
}
