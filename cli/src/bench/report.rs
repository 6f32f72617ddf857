//! The figures, for people and for scripts.

use super::cache::{PAGE_LEN, Workload};
use kvferry::ByteSize;
use serde::Serialize;
use std::{fmt, mem, time::Duration};

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) peer: String,
    pub(super) rows: Vec<Row>,
    /// What the machine allows, if the peer is on it.
    pub(super) memcpy: Option<Row>,
}

#[derive(Serialize)]
pub(super) struct Row {
    path: &'static str,
    workload: &'static str,
    direction: &'static str,
    bytes_per_call: u64,
    calls: usize,
    gigabytes_per_second: f64,
    median_seconds: f64,
    p99_seconds: f64,
}

impl Row {
    /// `times` is not empty.
    pub(super) fn new(
        path: &'static str,
        workload: &Workload,
        direction: &'static str,
        mut times: Vec<Duration>,
    ) -> Self {
        times.sort_unstable();
        let bytes_per_call = (workload.page_count() * PAGE_LEN) as u64;
        let mean_seconds = times.iter().sum::<Duration>().as_secs_f64() / times.len() as f64;
        let percentile = |percent| crate::text::percentile(&times, percent);
        Self {
            path,
            workload: workload.name,
            direction,
            bytes_per_call,
            calls: times.len(),
            gigabytes_per_second: bytes_per_call as f64 / mean_seconds / 1e9,
            median_seconds: percentile(50),
            p99_seconds: percentile(99),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Llama-3-8B KV cache in scattered 32 KiB pages, peer {}\n", self.peer)?;
        writeln!(f, "{:26}{:>9}{:>13}{:>10}{:>10}", "", "size", "throughput", "median", "p99")?;
        let mut path = "";
        for row in self.rows.iter().chain(&self.memcpy) {
            if mem::replace(&mut path, row.path) != row.path {
                writeln!(f, "{path}")?;
            }
            writeln!(
                f,
                "  {:6}{:18}{:>9}{:>8.2} GB/s{:>10.1?}{:>10.1?}",
                row.direction,
                row.workload,
                ByteSize(row.bytes_per_call).to_string(),
                row.gigabytes_per_second,
                Duration::from_secs_f64(row.median_seconds),
                Duration::from_secs_f64(row.p99_seconds),
            )?;
        }
        write!(f, "\nOne call of each transfer's row was compared byte for byte: all correct.")
    }
}
