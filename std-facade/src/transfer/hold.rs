//! Keeping a job's outcome back while a write that it has abandoned could still land. Whoever learns
//! of the failure may use the remote range again at once.

use super::Job;
use crate::{node::Node, runtime};
use kvferry_os::panic::spawn;
use std::{
    future,
    sync::{Arc, Weak},
    thread,
    time::Instant,
};

/// To be called before the abandoned slices' op ids go back. The outcome waits until `end`, unless
/// the future that `confirm` makes says earlier that the peer takes no more of the write.
pub(crate) fn hold<F: Future<Output = bool> + Send + 'static>(
    (node, job): (&Weak<Node>, &Weak<Job>),
    end: Instant,
    confirm: impl FnOnce(Arc<Node>) -> F,
) {
    let Some((node, job)) = node.upgrade().zip(job.upgrade()) else { return };
    if end <= Instant::now() || node.owner.check().is_err() || !job.completion.hold() {
        return;
    }
    let mut hold = Hold(Some(Release { job, node: Arc::downgrade(&node), end }));
    let confirmation = confirm(node.clone());
    node.workers.spawn(async move {
        let confirmed = async {
            if !confirmation.await {
                future::pending::<()>().await;
            }
        };
        runtime::within(end.saturating_duration_since(Instant::now()), confirmed).await;
        hold.release_now();
    });
}

/// If the engine closes and drops it, a thread of its own waits out the time.
struct Hold(Option<Release>);

/// Its drop sleeps until `end`, and then releases the outcome.
struct Release {
    job: Arc<Job>,
    node: Weak<Node>,
    end: Instant,
}

impl Hold {
    fn release_now(&mut self) {
        self.0.take().iter_mut().for_each(|release| release.end = Instant::now());
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some(release) = self.0.take() {
            // If the spawn fails, `release` drops here, and blocks this thread.
            let _ = spawn("kvferry-hold", move || drop(release));
        }
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        thread::sleep(self.end.saturating_duration_since(Instant::now()));
        self.job.completion.release();
        self.node.upgrade().inspect(|node| self.job.count(node));
    }
}
