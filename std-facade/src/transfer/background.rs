//! Transfers that the workers carry, and the limit on their number.

use super::{Job, carrier};
use crate::{
    Error, ErrorKind, Result,
    node::Node,
    sync::{Mutex, Unpoisoned},
};
use kvferry_core::batch::Failure;
use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

/// For each peer, so that a frozen one cannot use up the share of the others.
const PEER_TRANSFER_COUNT_MAX: usize = 65_536;

/// How many background transfers are waiting or under way, by peer.
#[derive(Default)]
pub(crate) struct Backlog(Mutex<HashMap<Arc<str>, usize>>);

pub(super) fn spawn(node: &Arc<Node>, job: &Arc<Job>) -> Result<()> {
    match node.backlog.0.lock().unpoisoned().entry(job.peer.clone()).or_default() {
        &mut PEER_TRANSFER_COUNT_MAX => {
            let cause = format!("{PEER_TRANSFER_COUNT_MAX} transfers are under way; wait for some");
            return Err(Error::new(ErrorKind::Exhausted, cause));
        }
        count => *count += 1,
    }
    let mut task = Task { node: node.clone(), job: job.clone(), has_led: false };
    node.workers.spawn(async move { task.lead().await });
    Ok(())
}

/// Fails its job if the engine closes and drops it.
struct Task {
    node: Arc<Node>,
    job: Arc<Job>,
    has_led: bool,
}

impl Task {
    async fn lead(&mut self) {
        carrier::lead(&self.node, &self.job).await;
        self.has_led = true;
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        match self.node.backlog.0.lock().unpoisoned().entry(self.job.peer.clone()) {
            Entry::Occupied(last) if *last.get() == 1 => _ = last.remove(),
            entry => _ = entry.and_modify(|count| *count -= 1),
        }
        if !self.has_led {
            self.job.completion.stop(Failure::Cancelled);
        }
        self.job.count(&self.node);
    }
}
