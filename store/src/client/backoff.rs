//! The holders that this client cannot reach, although the master can.
//!
//! Puts avoid them, and reads try them last. A thread of ours tries each again after a pause, so
//! that no call has to.

use crate::{
    Error, ErrorKind,
    host::{Host, Task},
    protocol::PREFERENCE_COUNT_MAX,
};
use kvferry_os::panic::Unpoisoned;
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

/// The pause doubles with each failure, from the first to the second.
const PAUSES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(16));
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// A holder that has failed no call for this long is forgotten. It has probably left the pool.
const FORGET_AFTER: Duration = Duration::from_secs(600);

pub(super) struct Backoff {
    host: Arc<dyn Host>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    by_engine: BTreeMap<String, Failure>,
    is_probing: bool,
    /// Waits for the latest thread.
    join: Option<Task>,
}

struct Failure {
    failed_at: Duration,
    pause: Duration,
    /// None once it has been reached again.
    probe_at: Option<Duration>,
}

impl Backoff {
    /// `host` is for its thread.
    pub(super) fn new(host: Arc<dyn Host>) -> Self {
        Self { host, state: Arc::default() }
    }

    pub(super) fn engines(&self) -> Vec<String> {
        let state = lock(&self.state);
        state.by_engine.iter().filter(|it| it.1.probe_at.is_some()).map(|it| it.0.clone()).collect()
    }

    /// A transfer to `engine` has failed.
    pub(super) fn record_failure(&self, engine: &str, error: &Error) {
        use kvferry::ErrorKind::{Denied, TimedOut, UnknownHost, Unreachable};
        if !matches!(error.kind(), ErrorKind::Engine(Denied | TimedOut | UnknownHost | Unreachable))
        {
            return;
        }
        let (mut state, now) = (lock(&self.state), self.host.now());
        state.by_engine.retain(|_, it| now < it.failed_at + FORGET_AFTER);
        let pause = match state.by_engine.get(engine) {
            Some(Failure { probe_at: Some(_), .. }) => return,
            Some(failure) => PAUSES.1.min(2 * failure.pause),
            None if state.by_engine.len() == PREFERENCE_COUNT_MAX => return,
            None => PAUSES.0,
        };
        log::warn!("avoiding the holder {engine:?} until it can be reached: {error}");
        let failure = Failure { failed_at: now, pause, probe_at: Some(now + pause) };
        state.by_engine.insert(engine.into(), failure);
        if !state.is_probing && self.host.check_open().is_ok() {
            state.join.take().into_iter().for_each(|join| join());
            let (host, shared) = (self.host.clone(), self.state.clone());
            let probe = Box::new(move || probe_all(&*host, &shared));
            state.join = self.host.spawn("kvferry-prober", probe).ok();
            state.is_probing = state.join.is_some();
        }
    }

    /// Waits for its thread, whose host must be closed.
    pub(super) fn close(&self) {
        let join = lock(&self.state).join.take();
        join.into_iter().for_each(|join| join());
    }
}

/// Returns once no holder is shunned, or the host is closed.
fn probe_all(host: &dyn Host, state: &Mutex<State>) {
    while host.sleep(PAUSES.0 / 4).is_ok() {
        let (mut guard, now) = (lock(state), host.now());
        guard.by_engine.retain(|_, it| now < it.failed_at + FORGET_AFTER);
        let next =
            guard.by_engine.iter().filter_map(|it| Some((it.1.probe_at?, it.0.clone()))).min();
        guard.is_probing = next.is_some();
        drop(guard);
        let Some((probe_at, engine)) = next else { return };
        if probe_at <= now {
            let is_reached = host.reaches(&engine, PROBE_TIMEOUT);
            if let Some(failure) = lock(state).by_engine.get_mut(&engine) {
                failure.pause =
                    if is_reached { failure.pause } else { PAUSES.1.min(2 * failure.pause) };
                failure.probe_at = (!is_reached).then(|| host.now() + failure.pause);
            }
        }
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unpoisoned()
}
