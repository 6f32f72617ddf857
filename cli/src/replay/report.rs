//! What a replay prints.

use super::{player::Tally, reference::Reference};
use anyhow::Result;
use kvferry::ByteSize;
use serde::Serialize;
use std::{
    io::{self, Write},
    time::Duration,
};

#[derive(Serialize)]
pub(super) struct Row {
    /// The pool's size, which is unknown for a running pool.
    pool_bytes: Option<u64>,
    requests: usize,
    blocks: u64,
    hits: u64,
    /// The blocks that were read from a disk.
    disk_reads: u64,
    refused_blocks: u64,
    hit_ratio: f64,
    lru_hit_ratio: f64,
    optimal_hit_ratio: f64,
    requests_per_second: f64,
    bytes_per_second: f64,
    median_seconds: f64,
    p99_seconds: f64,
}

impl Row {
    pub(super) fn new(
        pool_size: Option<ByteSize>,
        mut tally: Tally,
        disk_reads: u64,
        reference: Reference,
    ) -> Self {
        tally.latencies.sort_unstable();
        let (requests, seconds) = (tally.latencies.len(), tally.latencies.iter().sum::<Duration>());
        let percentile = |percent| crate::text::percentile(&tally.latencies, percent);
        Self {
            pool_bytes: pool_size.map(|size| size.0),
            requests,
            blocks: tally.block_count,
            hits: tally.hit_count,
            disk_reads,
            refused_blocks: tally.refused_count,
            hit_ratio: tally.hit_count as f64 / tally.block_count as f64,
            lru_hit_ratio: reference.lru,
            optimal_hit_ratio: reference.optimum,
            requests_per_second: requests as f64 / seconds.as_secs_f64(),
            bytes_per_second: tally.len as f64 / seconds.as_secs_f64(),
            median_seconds: percentile(50),
            p99_seconds: percentile(99),
        }
    }
}

pub(super) fn print(rows: &[Row], as_json: bool) -> Result<()> {
    let mut out = io::stdout();
    if !as_json {
        writeln!(
            out,
            "      pool  hit ratio     LRU  optimum  requests/s    GB/s  median ms   p99 ms  disk reads  refused blocks"
        )?;
    }
    for row in rows {
        if as_json {
            writeln!(out, "{}", serde_json::to_string(row)?)?;
            continue;
        }
        writeln!(
            out,
            "{:>10}{:>10.2}%{:>7.2}%{:>8.2}%{:>12.0}{:>8.2}{:>11.3}{:>9.3}{:>12}{:>16}",
            row.pool_bytes.map_or("running".into(), |len| ByteSize(len).to_string()),
            100.0 * row.hit_ratio,
            100.0 * row.lru_hit_ratio,
            100.0 * row.optimal_hit_ratio,
            row.requests_per_second,
            row.bytes_per_second / 1e9,
            1e3 * row.median_seconds,
            1e3 * row.p99_seconds,
            row.disk_reads,
            row.refused_blocks,
        )?;
    }
    Ok(())
}
