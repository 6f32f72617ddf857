//! Copying objects out of our segment: in place of replicas that were lost, or to drain it.

use super::{
    background::OnDemandThread,
    connection::{Dialer, MasterConnection, RETRY_PAUSE},
    transfer::{Operation, STALL_TIMEOUT, TransferPlan, positions},
};
use crate::{
    Error, ErrorKind, Result,
    host::Memory,
    protocol::{Place, Placement, Refusal, Reply, Request, Scope, Stamp},
};
use kvferry::{Direction, Span};
use kvferry_os::sync::Unpoisoned;
use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

/// How long a drain may move objects. Kubernetes kills a pod 30 s after it has asked it to end.
const DRAIN_LIMIT: Duration = Duration::from_secs(25);
/// A holder that is to leave waits no longer than this for a master that fails.
const OUTAGE_MAX: Duration = Duration::from_secs(2);
/// The pause between requests while a drain waits for readers and writers.
const POLL_PAUSE: Duration = Duration::from_millis(10);

/// Dropping a copier waits for its thread, which keeps the engine open.
pub(super) struct Copier {
    pub(super) source: Arc<CopySource>,
    thread: OnDemandThread,
}

pub(super) struct CopySource {
    dialer: Dialer,
    memory: Arc<dyn Memory>,
    /// The segment's member id.
    pub(super) member: Mutex<Stamp>,
    /// Whether the segment has objects that may not be evicted.
    pub(super) has_durable: AtomicBool,
    /// Whether the holder has a disk, to which a drain first writes what is only in memory.
    has_disk: bool,
    /// Whether a drain has finished or timed out since the segment last gained an object.
    pub(super) was_drained: AtomicBool,
    /// Whether the segment is to leave the pool, although its store stays.
    pub(super) is_unmounted: AtomicBool,
    /// Whether the segment is mounted, and its master has been sent its inventory.
    pub(super) is_in_pool: AtomicBool,
    /// Whether an operation is under way. Two at once would copy the same objects.
    is_copying: AtomicBool,
}

/// A series of copy operations: one rebuild, or one drain.
#[derive(Default)]
struct CopyJob {
    drain: Option<Scope>,
    deadline: Option<Duration>,
    connection: Option<MasterConnection>,
    /// The engines that have failed this job.
    avoided: Vec<String>,
}

impl Copier {
    pub(super) fn new(dialer: Dialer, memory: Arc<dyn Memory>, has_disk: bool) -> Self {
        let (member, has_durable, was_drained, is_unmounted, is_in_pool, is_copying) =
            Default::default();
        let source = CopySource {
            dialer,
            memory,
            member,
            has_durable,
            has_disk,
            was_drained,
            is_unmounted,
            is_in_pool,
            is_copying,
        };
        Self { source: source.into(), thread: OnDemandThread::default() }
    }

    /// Copies what the master asks for, on a thread of its own, unless that is under way.
    pub(super) fn start(&mut self) {
        let source = self.source.clone();
        self.thread.start(&*self.source.dialer.host, "kvferry-copier", move |_running| {
            let report = |error| log::debug!("cannot copy replicas: {error}");
            let mut job = CopyJob::default();
            while source.copy_next(&mut job).map_err(report) == Ok(None) {}
        });
    }
}

impl CopySource {
    /// Saves the objects that must not go with the segment `name`, unless a drain has already
    /// finished or timed out.
    pub(super) fn drain_before_leaving(&self, name: &str) {
        let has_any = self.has_disk || self.has_durable.load(Ordering::Relaxed);
        if has_any
            && !self.was_drained.load(Ordering::Relaxed)
            && let Err(error) = self.drain(Scope::Durable)
        {
            log::warn!("cannot drain the segment {name:?}: {error}");
        }
    }

    /// Moves objects to other holders for up to `DRAIN_LIMIT`. Returns how many found no space.
    pub(super) fn drain(&self, scope: Scope) -> Result<u64> {
        let host = &self.dialer.host;
        let (mut worked_at, deadline) = (host.now(), host.now().saturating_add(DRAIN_LIMIT));
        let mut job =
            CopyJob { drain: Some(scope), deadline: Some(deadline), ..CopyJob::default() };
        while self.memory.is_served() && host.now() < deadline {
            host.check_open()?;
            match self.copy_next(&mut job) {
                Ok(Some(left_count)) => {
                    self.was_drained.store(true, Ordering::Relaxed);
                    return Ok(left_count);
                }
                Ok(None) => worked_at = host.now(),
                Err(_) if deadline <= host.now() => break,
                Err(error) if host.now() > worked_at + OUTAGE_MAX => return Err(error),
                Err(_) => host.sleep(RETRY_PAUSE)?,
            }
        }
        self.was_drained.store(true, Ordering::Relaxed);
        let cause = format!("it did not end within {DRAIN_LIMIT:?}, or its engine closed");
        Err(Error::new(ErrorKind::Engine(kvferry::ErrorKind::TimedOut), cause))
    }

    /// Runs one copy operation. Returns `None` if there is more to do, or else how many objects a
    /// drain has left.
    fn copy_next(&self, job: &mut CopyJob) -> Result<Option<u64>> {
        if self.is_copying.swap(true, Ordering::Acquire) {
            return self.dialer.host.sleep(POLL_PAUSE).map(|()| None);
        }
        let result = self.copy_alone(job);
        self.is_copying.store(false, Ordering::Release);
        result
    }

    fn copy_alone(&self, job: &mut CopyJob) -> Result<Option<u64>> {
        let (dialer, member) = (&self.dialer, *self.member.lock().unpoisoned());
        let mut connection =
            job.connection.take().map_or_else(|| dialer.dial().map_err(|it| it.error), Ok)?;
        let avoided = job.avoided.iter().map(String::as_str).collect();
        let request = Request::Copy { member, drain: job.drain, avoided };
        let reply = match connection.exchange(&request)? {
            Reply::Drained { left_count } => return Ok(Some(left_count)),
            Reply::Refused(Refusal::NotYet) => return dialer.host.sleep(POLL_PAUSE).map(|()| None),
            reply => reply,
        };
        let (placement, sources, is_draining) = dialer.interpret(reply, |reply| match reply {
            Reply::Copies { placement, sources, is_draining }
                if placement.is_valid(sources.len()) =>
            {
                Some((placement, sources, is_draining))
            }
            _ => None,
        })?;
        if placement.has_bytes_to_move() {
            connection = self.write(connection, &placement, &sources, job)?;
        } else if is_draining {
            dialer.host.sleep(POLL_PAUSE)?;
        }
        job.connection = Some(connection);
        Ok((!is_draining).then_some(0))
    }

    fn write(
        &self,
        connection: MasterConnection,
        placement: &Placement,
        sources: &[Place],
        job: &mut CopyJob,
    ) -> Result<MasterConnection> {
        let (dialer, holders) = (&self.dialer, &placement.holders);
        let (mut plan, mut is_ours) = (TransferPlan::new(holders), true);
        for (copy, source) in placement.objects.iter().zip(sources) {
            let copy = copy.as_ref().ok().filter(|it| it.is_known() && source.holds(it.len));
            let (copy, mut offset) = (copy.ok_or_else(|| dialer.protocol_error())?, 0);
            source.visit(0, copy.len, |start, len| {
                is_ours &= self.memory.payload().contains(Span::new(start, len));
                copy.places().for_each(|replica| plan.add(replica, offset, Span::new(start, len)));
                offset += len;
            });
        }
        if !is_ours {
            return Err(dialer.protocol_error());
        }
        let mut operation = Operation::new(connection, placement.timeout);
        let mut tick = || {
            operation.renew();
            dialer.host.check_open().is_ok() && job.deadline.is_none_or(|it| dialer.host.now() < it)
        };
        // SAFETY: each source lies in our segment, as checked above. That stays valid, since its
        // store waits for drains and rebuilds before it unmounts it.
        let failures =
            unsafe { plan.run(dialer, Direction::Write, holders, STALL_TIMEOUT, &mut tick) }?;
        let failed: Vec<_> = positions(&failures).collect();
        job.avoided.extend(failed.iter().map(|&at| holders[at as usize].engine.clone()));
        operation.connection.exchange(&Request::Commit { failed })?;
        Ok(operation.connection)
    }
}
