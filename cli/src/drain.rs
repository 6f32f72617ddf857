//! `kvferry drain`.

use crate::status;
use anyhow::{Context, Result, ensure};
use indicatif::{HumanBytes, HumanCount};
use kvferry_store::internal::{DrainSummary, Summary};
use std::{
    io::{self, Write},
    thread,
    time::Duration,
};

const POLL_PERIOD: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The segments' names, as `kvferry status` shows them
    #[arg(required = true)]
    segments: Vec<String>,

    /// The master's host and port, or etcd:// and the servers that elect it
    #[arg(long, default_value = "127.0.0.1:50051")]
    master: String,

    /// A segment to fill first
    #[arg(long, value_name = "SEGMENT")]
    to: Vec<String>,

    /// Stop, and let the segments take objects again
    #[arg(long)]
    cancel: bool,
}

/// The sum of the segments' drains, unless one of them is absent or is not being drained.
pub(crate) fn progress(pool: &Summary, names: &[String]) -> Option<DrainSummary> {
    let mut sum = DrainSummary { is_over: true, ..DrainSummary::default() };
    names.iter().all(|name| pool.segments.iter().any(|it| it.name == *name)).then_some(())?;
    for segment in pool.segments.iter().filter(|it| names.contains(&it.name)) {
        let drain = segment.drain?;
        sum.is_over &= drain.is_over;
        sum.moved_objects += drain.moved_objects;
        sum.moved_bytes += drain.moved_bytes;
        sum.left_objects += drain.left_objects;
    }
    Some(sum)
}

pub(crate) fn run(Arguments { segments, master, to, cancel }: &Arguments) -> Result<()> {
    let store = status::connect(master)?;
    store.request_drain(segments, to, *cancel)?;
    if *cancel {
        return Ok(());
    }
    let cause = "the drain has ended early: it was cancelled, or a holder or the master went";
    let DrainSummary { moved_objects, moved_bytes, left_objects, .. } = loop {
        match progress(&store.summary()?, segments).context(cause)? {
            drain if drain.is_over => break drain,
            _ => thread::sleep(POLL_PERIOD),
        }
    };
    writeln!(
        io::stdout(),
        "Moved {} objects, {}",
        HumanCount(moved_objects),
        HumanBytes(moved_bytes)
    )?;
    ensure!(left_objects == 0, "no other holder has room for {left_objects} objects, which stay");
    Ok(())
}
