//! The work for one peer over one link, and the thread that does it.
//!
//! A session is slow to open, so all lanes to the peer share one, and it outlives them.

use super::{
    ALL_MEMORY, Shared,
    client::{Batch, ClientSession, Coverage, Declined, Ends, Outcome, Target},
    npu::unsupported,
    threads::Thread,
};
use kvferry_core::address::{FencingToken, RemoteSpan};
use kvferry_hal::{ErrorKind, Result, Wait};
use kvferry_os::{
    executor,
    panic::Unpoisoned,
    pending::{Completer, Pending},
};
use std::{
    cell::Cell,
    collections::VecDeque,
    future::poll_fn,
    pin::pin,
    sync::{Arc, Mutex},
    task::Waker,
    time::{Duration, Instant},
};

/// How long a session is kept without work.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// How often an idle thread looks whether it is still needed.
const SWEEP_PERIOD: Duration = Duration::from_secs(10);
/// How long memory that was declined is not asked about again. Each fault doubles that.
const DECLINE_TIME: Duration = Duration::from_secs(30);
const DECLINE_TIME_MAX: Duration = Duration::from_secs(3600);
/// A link is left alone for this long after a failure, and twice as long after each further one.
const BACK_OFF_MIN: Duration = Duration::from_secs(1);
const BACK_OFF_MAX: Duration = Duration::from_secs(256);

pub(super) struct Queue {
    pub(super) target: Target,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    thread: Option<Waker>,
    has_ended: bool,
    /// The memory that the session covers, if there is a session.
    coverage: Option<Arc<Coverage>>,
    /// Memory that the link is not tried for, each with the time until when.
    excluded: Vec<(Ends, Instant)>,
    /// The last back-off, or zero if a batch has succeeded since.
    back_off: Duration,
}

enum Job {
    /// Gives whether the session now covers the memory. It is done even if nobody waits.
    Cover(Ends, Option<FencingToken>, Completer<bool>),
    Run(Batch, Completer<Outcome>),
}

/// Its drop fails the queue's jobs, even if the thread never came to run them.
struct ThreadsHandle(Arc<Queue>);

/// The state of the thread that runs a queue's jobs.
struct Runner<'a> {
    shared: &'a Shared,
    thread: &'a Thread,
    queue: &'a Arc<Queue>,
    session: Option<ClientSession<'a>>,
    /// How long the last memory that was declined for a fault is left alone.
    fault_time: Duration,
}

impl Queue {
    /// The queue for `target`, which is started if there is none.
    pub(super) fn find(shared: &Arc<Shared>, target: Target) -> Result<Arc<Self>> {
        let mut queues = shared.queues.lock().unpoisoned();
        if let Some(known) = queues.get(&(target.link, target.instance))
            && !known.has_ended()
        {
            return Ok(known.clone());
        }
        let queue = Arc::new(Self { target, state: Mutex::default() });
        let (for_thread, handle) = (shared.clone(), ThreadsHandle(queue.clone()));
        shared.threads.spawn(async move |thread| {
            let ThreadsHandle(queue) = &handle;
            Runner {
                shared: &for_thread,
                thread,
                queue,
                session: None,
                fault_time: Duration::ZERO,
            }
            .run()
            .await;
            drop(handle);
        })?;
        queues.insert((target.link, target.instance), queue.clone());
        Ok(queue)
    }

    /// Whether its thread is gone, so that every job fails.
    pub(super) fn has_ended(&self) -> bool {
        self.state.lock().unpoisoned().has_ended
    }

    pub(super) fn coverage(&self) -> Option<Arc<Coverage>> {
        self.state.lock().unpoisoned().coverage.clone()
    }

    /// Asks for a session that covers `ends`. Gives `None` if that is not worth waiting for: the
    /// memory was declined, or the link has failed and is tried again in the background.
    pub(super) fn cover(&self, ends: Ends, token: Option<FencingToken>) -> Option<Pending<bool>> {
        let mut state = self.state.lock().unpoisoned();
        let has_failed = !state.back_off.is_zero() && state.coverage.is_none();
        if state.excludes(ends) || has_failed && !state.jobs.is_empty() {
            return None;
        }
        let (completer, pending) = Pending::new();
        state.push(Job::Cover(ends, token, completer));
        (!has_failed).then_some(pending)
    }

    /// # Safety
    /// The batch's local memory must be the caller's to use until the result is ready, or was
    /// [cancelled](Pending::cancel) in time.
    pub(super) unsafe fn run(&self, batch: Batch) -> Pending<Outcome> {
        let (completer, pending) = Pending::new();
        self.state.lock().unpoisoned().push(Job::Run(batch, completer));
        pending
    }
}

impl State {
    fn push(&mut self, job: Job) {
        if !self.has_ended {
            self.jobs.push_back(job);
            self.thread.iter().for_each(Waker::wake_by_ref);
        }
    }

    fn excludes(&mut self, (local, remote): Ends) -> bool {
        self.excluded.retain(|&(_, end)| Instant::now() < end);
        let has = |(ours, theirs): Ends| ours.contains(local) && theirs.offset_of(remote).is_some();
        self.excluded.iter().any(|&(ends, _)| has(ends))
    }
}

impl Drop for ThreadsHandle {
    fn drop(&mut self) {
        let mut state = self.0.state.lock().unpoisoned();
        state.has_ended = true;
        let unfinished = std::mem::take(&mut state.jobs);
        // They wake their waiters as they drop.
        drop(state);
        drop(unfinished);
    }
}

impl<'a> Runner<'a> {
    async fn run(mut self) {
        let waker = executor::waker().await;
        self.queue.state.lock().unpoisoned().thread = Some(waker);
        let mut worked_at = Instant::now();
        while !self.thread.is_closed() {
            let is_idle = worked_at.elapsed() > IDLE_TIMEOUT;
            if self.session.as_ref().is_some_and(|it| is_idle || it.is_outdated()) {
                self.set_session(None);
            }
            let job = self.queue.state.lock().unpoisoned().jobs.pop_front();
            match job {
                Some(Job::Cover(ends, token, completer)) => {
                    completer.complete(self.cover(ends, token).await);
                }
                Some(Job::Run(batch, completer)) => {
                    let outcome = self.run_batch(&batch, &completer).await;
                    completer.complete(outcome);
                }
                None if self.session.is_none() && self.leave_if_unused() => break,
                None => {
                    let event = self.session.as_ref().map_or(Wait::NOTHING, |it| it.end_event());
                    executor::until_either(event, Instant::now() + SWEEP_PERIOD).await;
                    continue;
                }
            }
            worked_at = Instant::now();
        }
        self.set_session(None);
    }

    /// Takes the queue off the engine's list if no lane has it, and it has nothing to remember.
    fn leave_if_unused(&self) -> bool {
        let mut queues = self.shared.queues.lock().unpoisoned();
        let Target { link, instance, .. } = self.queue.target;
        let excluded = &self.queue.state.lock().unpoisoned().excluded;
        // The list has one handle, and this thread the other.
        Arc::strong_count(self.queue) == 2
            && excluded.iter().all(|&(_, end)| end <= Instant::now())
            && queues.remove(&(link, instance)).is_some()
    }

    fn covers(&self, ends: Ends) -> bool {
        self.session.as_ref().is_some_and(|it| it.coverage.covers(ends))
    }

    /// Opens a new session if this one lacks `ends`. Gives false for memory that the link is not
    /// for.
    async fn cover(&mut self, ends: Ends, token: Option<FencingToken>) -> Result<bool> {
        if self.covers(ends) || self.queue.state.lock().unpoisoned().excludes(ends) {
            return Ok(self.covers(ends));
        }
        let mut opened = self.open(ends, token).await;
        // The target may just have ended the new session, to unregister other memory.
        if opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unreachable) {
            opened = self.open(ends, token).await;
        }
        match opened {
            Ok(Ok(session)) => self.set_session(Some(session)),
            Ok(Err(Declined { ends, cause: None })) => {
                self.exclude(ends, DECLINE_TIME);
                return Ok(false);
            }
            Ok(Err(Declined { ends, cause: Some(cause) })) => {
                self.fault_time = (2 * self.fault_time).clamp(DECLINE_TIME, DECLINE_TIME_MAX);
                self.exclude(ends, self.fault_time);
                return Err(cause);
            }
            Err(error) => {
                self.back_off();
                return Err(error);
            }
        }
        if !self.covers(ends) {
            self.exclude(ends, DECLINE_TIME);
        }
        Ok(self.covers(ends))
    }

    /// Keeps the old session meanwhile, unless its memory is taken back.
    async fn open(
        &mut self,
        ends: Ends,
        token: Option<FencingToken>,
    ) -> Result<Result<ClientSession<'a>, Declined>> {
        let open = ClientSession::open((self.shared, self.thread), self.queue.target, ends, token);
        let mut open = pin!(open);
        poll_fn(|context| {
            if self.session.as_ref().is_some_and(ClientSession::is_outdated) {
                self.set_session(None);
            }
            open.as_mut().poll(context)
        })
        .await
    }

    async fn run_batch(
        &mut self,
        batch: &Batch,
        completer: &Completer<Outcome>,
    ) -> Result<Outcome> {
        let mut may_retry = true;
        loop {
            if completer.is_cancelled() {
                return Ok(Outcome::Cancelled);
            }
            let all_ends = || batch.blocks.iter().map(|it| (it.local_span(), it.remote_span()));
            if let Some(ends) = all_ends().find(|&ends| !self.covers(ends)) {
                self.cover(ends, batch.fencing_token).await?;
            }
            let is_covered = all_ends().all(|ends| self.covers(ends));
            let session = self.session.as_mut().filter(|_| is_covered);
            let session =
                session.ok_or_else(|| unsupported("the link has failed, or lacks the memory"))?;
            let has_started = Cell::new(false);
            let start = || {
                has_started.set(completer.start());
                has_started.get()
            };
            // SAFETY: the caller of `Queue::run` lends the memory from the completer's start until
            // its result, which comes after this.
            match unsafe { session.run(batch, start) }.await {
                Ok(outcome) => {
                    self.queue.state.lock().unpoisoned().back_off = Duration::ZERO;
                    return Ok(outcome);
                }
                // The target may just have ended the session, to unregister other memory.
                Err(error)
                    if error.kind() == ErrorKind::Unreachable
                        && may_retry
                        && !has_started.get() =>
                {
                    may_retry = false;
                    self.set_session(None);
                }
                Err(error) => {
                    self.back_off();
                    return Err(error);
                }
            }
        }
    }

    fn back_off(&mut self) {
        self.set_session(None);
        let mut state = self.queue.state.lock().unpoisoned();
        state.back_off = (2 * state.back_off).clamp(BACK_OFF_MIN, BACK_OFF_MAX);
        let end = Instant::now() + state.back_off;
        state.excluded.push(((ALL_MEMORY, RemoteSpan::from_peer(ALL_MEMORY)), end));
    }

    fn exclude(&self, ends: Ends, time: Duration) {
        if ends.0.len > 0 && ends.1.for_peer().len > 0 {
            self.queue.state.lock().unpoisoned().excluded.push((ends, Instant::now() + time));
        }
    }

    fn set_session(&mut self, session: Option<ClientSession<'a>>) {
        self.queue.state.lock().unpoisoned().coverage =
            session.as_ref().map(|it| it.coverage.clone());
        self.session = session;
    }
}
