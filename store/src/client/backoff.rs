//! The holders that this client cannot reach, although the master can.
//!
//! Puts avoid them, and reads try them last. A thread of ours tries each again after a pause, so
//! that no call has to.

use super::background::{OnDemandThread, Running};
use crate::{Error, ErrorKind, host::Host, protocol::PREFERENCE_COUNT_MAX};
use kvferry_os::sync::Unpoisoned;
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

// The pause doubles with each failure.
const PAUSE_MIN: Duration = Duration::from_secs(1);
const PAUSE_MAX: Duration = Duration::from_secs(16);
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
    prober: OnDemandThread,
}

struct Failure {
    failed_at: Duration,
    pause: Duration,
    /// `None` once the holder has been reached again.
    probe_at: Option<Duration>,
}

impl Backoff {
    /// `host` runs the thread that probes.
    pub(super) fn new(host: Arc<dyn Host>) -> Self {
        Self { host, state: Arc::default() }
    }

    pub(super) fn engines(&self) -> Vec<String> {
        let state = lock(&self.state);
        state.by_engine.iter().filter(|it| it.1.probe_at.is_some()).map(|it| it.0.clone()).collect()
    }

    /// A transfer to `engine` has failed.
    pub(super) fn report_failure(&self, engine: &str, error: &Error) {
        use kvferry::ErrorKind::{Denied, TimedOut, UnknownHost, Unreachable};
        if !matches!(error.kind(), ErrorKind::Engine(Denied | TimedOut | UnknownHost | Unreachable))
        {
            return;
        }
        let (mut state, now) = (lock(&self.state), self.host.now());
        state.by_engine.retain(|_, it| now < it.failed_at + FORGET_AFTER);
        let pause = match state.by_engine.get(engine) {
            Some(Failure { probe_at: Some(_), .. }) => return,
            Some(failure) => PAUSE_MAX.min(2 * failure.pause),
            None if state.by_engine.len() == PREFERENCE_COUNT_MAX => return,
            None => PAUSE_MIN,
        };
        log::warn!("{error}; avoiding that holder until it can be reached");
        let failure = Failure { failed_at: now, pause, probe_at: Some(now + pause) };
        state.by_engine.insert(engine.into(), failure);
        let (host, shared) = (self.host.clone(), self.state.clone());
        state.prober.start(&*self.host, "kvferry-prober", move |it| probe_all(&*host, &shared, it));
    }

    /// Waits for the thread that probes, whose host must be closed.
    pub(super) fn close(&self) {
        // The thread is waited for outside the lock, which it takes too.
        let prober = std::mem::take(&mut lock(&self.state).prober);
        drop(prober);
    }
}

/// Returns once no holder is avoided, or the host is closed.
fn probe_all(host: &dyn Host, state: &Mutex<State>, running: Running) {
    while host.sleep(PAUSE_MIN / 4).is_ok() {
        let (mut guard, now) = (lock(state), host.now());
        guard.by_engine.retain(|_, it| now < it.failed_at + FORGET_AFTER);
        let next =
            guard.by_engine.iter().filter_map(|it| Some((it.1.probe_at?, it.0.clone()))).min();
        let Some((probe_at, engine)) = next else { return drop(running) };
        drop(guard);
        if probe_at <= now {
            let is_reached = host.reaches(&engine, PROBE_TIMEOUT);
            if let Some(failure) = lock(state).by_engine.get_mut(&engine) {
                if is_reached {
                    failure.probe_at = None;
                } else {
                    failure.pause = PAUSE_MAX.min(2 * failure.pause);
                    failure.probe_at = Some(host.now() + failure.pause);
                }
            }
        }
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unpoisoned()
}
