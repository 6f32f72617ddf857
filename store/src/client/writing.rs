//! A put session, from the client's side: reserve, write any ranges, and end each object by itself.

use super::{
    Fragment, Shared,
    connection::{MasterConnection, RETRY_PAUSE},
    put::{DISK_WAIT_MAX, commit, lacks_space, reserve},
    transfer::{Operation, TransferPlan, errors, positions, transfer_error},
};
use crate::{
    Error, PutOptions, Result,
    protocol::{Outcome, Placed, Placement, Refusal, Reply, Request},
};
use hashbrown::HashMap;
use kvferry::{Direction, LocalAddr, Span};
use kvferry_os::sync::Unpoisoned;
use std::{
    ops::Range,
    sync::{Arc, Mutex, RwLock},
    time::Duration,
};

/// The ranges of an object that were never written are filled from this many zeros at a time.
const ZEROS_LEN: usize = 1 << 20;

/// An object that is to be written.
#[derive(Clone, Copy)]
pub struct Reservation<'a> {
    /// As in an [`Entry`](super::Entry).
    pub key: &'a [u8],
    /// The object's length.
    pub len: u64,
    /// As in an [`Entry`](super::Entry).
    pub group: &'a [u8],
}

/// Objects that have their space, and are invisible until they are committed. Each goes by its
/// position among the reservations. To drop this revokes those that are left, as does the master
/// once the session has been idle for a put's timeout.
pub struct Writing {
    shared: Arc<Shared>,
    /// `None` if no object got space.
    operation: Option<Mutex<Operation>>,
    placement: Placement,
    /// Writes hold this for reading, so that no object ends during one.
    ending: RwLock<()>,
    progress: Mutex<Progress>,
}

struct Progress {
    /// For each object that is open: its position among those that got space, and its written
    /// ranges.
    open: Vec<Option<(u32, Vec<Range<u64>>)>>,
    /// Why each holder has failed, if it has. Its replicas may then lack bytes.
    failures: Vec<Option<Error>>,
}

impl Writing {
    /// Asks again while a disk is behind, or an avoided holder may have space. A plain put repeats
    /// only the refused keys, but a session is one operation, so each try gives up all of the last.
    pub(super) fn start(
        shared: &Arc<Shared>,
        objects: &[Reservation<'_>],
        options: &PutOptions,
    ) -> Result<Self> {
        let host = &shared.connections.dialer.host;
        // This check comes first, since a forked child may have inherited a lock that is held.
        host.check_open()?;
        let options = PutOptions { replaces: false, ..options.clone() };
        let (mut avoided, deadline) = (shared.backoff.engines(), host.now() + DISK_WAIT_MAX);
        loop {
            let waits = host.now() < deadline;
            let writing = Self::new(
                shared,
                reserve(shared, objects, &options, avoided.iter(), (waits, true))?,
            );
            let placed = &writing.placement.objects;
            if !avoided.is_empty() && placed.iter().any(lacks_space) {
                avoided.clear();
            } else if !(waits && placed.contains(&Err(Refusal::Later))) {
                return Ok(writing);
            }
            drop(writing);
            host.sleep(RETRY_PAUSE / 5)?;
        }
    }

    fn new(shared: &Arc<Shared>, (connection, placement): (MasterConnection, Placement)) -> Self {
        let operation = if placement.has_bytes_to_move() {
            Some(Operation::new(connection, placement.timeout).into())
        } else {
            shared.connections.put_back(connection);
            None
        };
        let mut numbers = 0..;
        let has_space =
            placement.objects.iter().map(|it| it.as_ref().is_ok_and(|it| !it.replicas.is_empty()));
        let open = has_space
            .map(|it| it.then(|| numbers.next()).flatten().map(|it| (it, Vec::new())))
            .collect();
        let progress = Progress { open, failures: vec![None; placement.holders.len()] }.into();
        Self { shared: shared.clone(), operation, placement, ending: RwLock::default(), progress }
    }

    /// For each reservation, whether it got space, as opposed to its key having a value.
    pub fn outcomes(&self) -> impl Iterator<Item = Result<bool>> {
        self.placement
            .objects
            .iter()
            .map(|it| Ok(!it.as_ref().map_err(Refusal::clone)?.replicas.is_empty()))
    }

    /// Whether the master has given the session up.
    pub fn is_expired(&self) -> bool {
        let host = &self.shared.connections.dialer.host;
        host.check_open().is_err()
            || self.operation.iter().any(|it| it.lock().unpoisoned().is_expired())
    }

    /// Writes the memory of each fragment to its range, in every replica. If one fragment of an
    /// object is invalid, none of that object's is written.
    ///
    /// # Safety
    /// During the call, the fragments' memory must be valid to read.
    pub unsafe fn write(&self, fragments: &[Fragment]) -> Result<Vec<Result<()>>> {
        self.shared.connections.dialer.host.check_open()?;
        let _writing = self.ending.read().unpoisoned();
        // SAFETY: our caller keeps the memory valid to read.
        unsafe { self.write_open(fragments) }
    }

    /// Makes the objects readable. What was never written of them is zeros, and not what the space
    /// held before.
    pub fn commit(&self, objects: &[usize]) -> Result<Vec<Result<()>>> {
        let connections = &self.shared.connections;
        connections.dialer.host.check_open()?;
        let _ending = self.ending.write().unpoisoned();
        self.fill_gaps(objects)?;
        self.end(objects, |connection, count| {
            let outcomes = commit(connections, connection, self.failed(), count)?;
            Ok(outcomes.unwrap_or_else(|| vec![Err(Refusal::Lost); count]))
        })
    }

    /// Gives the objects up.
    pub fn revoke(&self, objects: &[usize]) -> Result<Vec<Result<()>>> {
        self.shared.connections.dialer.host.check_open()?;
        let _ending = self.ending.write().unpoisoned();
        self.end(objects, |connection, count| {
            self.release(connection);
            Ok(vec![Ok(()); count])
        })
    }

    /// # Safety
    /// As for `write`.
    unsafe fn write_open(&self, fragments: &[Fragment]) -> Result<Vec<Result<()>>> {
        let (dialer, holders) = (&self.shared.connections.dialer, &self.placement.holders);
        let (mut plan, progress) = (TransferPlan::new(holders), self.progress.lock().unpoisoned());
        let mut checks: Vec<_> = fragments.iter().map(|it| self.check(&progress, it)).collect();
        let invalid = fragments
            .iter()
            .zip(&checks)
            .filter_map(|(it, check)| Some((it.object, check.clone().err()?)));
        let invalid: HashMap<_, _> = invalid.collect();
        for (fragment, check) in fragments.iter().zip(&mut checks) {
            match (invalid.get(&fragment.object), &check) {
                (None, Ok(object)) => {
                    let whole = object.places().filter(|it| progress.failures[it.0].is_none());
                    whole.for_each(|replica| {
                        plan.add(replica, fragment.offset, fragment.destination)
                    });
                }
                (error, _) => *check = error.cloned().map_or(check.clone(), Err),
            }
        }
        drop(progress);
        let mut tick = || {
            self.renew();
            true
        };
        tick();
        // SAFETY: the plan's local ranges are the fragments', which our caller keeps valid.
        let failures =
            unsafe { plan.run(dialer, Direction::Write, holders, Duration::MAX, &mut tick) };
        let mut progress = self.progress.lock().unpoisoned();
        // After an interrupt, any holder may lack some of the bytes.
        let failures = failures.inspect_err(|error| progress.failures.fill(Some(error.clone())))?;
        for (at, error) in errors(&failures) {
            self.shared.backoff.report_failure(&holders[at].engine, error);
            progress.failures[at] = Some(transfer_error(error));
        }
        let finish = |(&Fragment { object, offset, destination }, check): (_, Result<&Placed>)| {
            let failure =
                check?.places().map(|it| progress.failures[it.0].clone()).reduce(Option::and);
            if let Some(Some((_, written))) = progress.open.get_mut(object) {
                written.push(offset..offset + destination.len);
            }
            failure.flatten().map_or(Ok(()), Err)
        };
        Ok(fragments.iter().zip(checks).map(finish).collect())
    }

    fn check(&self, progress: &Progress, fragment: &Fragment) -> Result<&Placed> {
        let is_open = progress.open.get(fragment.object).is_some_and(Option::is_some);
        match self.placement.objects.get(fragment.object) {
            Some(Ok(placed)) if is_open => fragment.check(placed.len).map(|()| placed),
            _ => Err(not_open()),
        }
    }

    fn fill_gaps(&self, objects: &[usize]) -> Result<()> {
        let (mut gaps, mut progress) = (Vec::new(), self.progress.lock().unpoisoned());
        for &object in objects {
            let (Some(Some((_, written))), Some(Ok(placed))) =
                (progress.open.get_mut(object), self.placement.objects.get(object))
            else {
                continue;
            };
            written.sort_unstable_by_key(|range| range.start);
            let mut end = 0;
            for range in written.iter().chain([&(placed.len..placed.len)]) {
                gaps.extend(
                    (end..range.start).step_by(ZEROS_LEN).map(|start| (object, start, range.start)),
                );
                end = end.max(range.end);
            }
        }
        drop(progress);
        if gaps.is_empty() {
            return Ok(());
        }
        let zeros = vec![0u8; ZEROS_LEN];
        let fragment = |(object, start, end): (usize, u64, u64)| {
            let len = (end - start).min(ZEROS_LEN as u64);
            Fragment::new(object, start, Span::new(LocalAddr::of(zeros.as_ptr()).0, len))
        };
        // SAFETY: `zeros` outlives the call. A holder that fails it is left out of the commit.
        unsafe { self.write_open(&gaps.into_iter().map(fragment).collect::<Vec<_>>()) }.map(drop)
    }

    /// Has the master make the open ones of `objects` a put of their own, and `finish` end that.
    fn end(
        &self,
        objects: &[usize],
        finish: impl FnOnce(MasterConnection, usize) -> Result<Vec<Outcome<()>>>,
    ) -> Result<Vec<Result<()>>> {
        self.renew();
        let mut progress = self.progress.lock().unpoisoned();
        let close =
            |(at, &object): (usize, &usize)| Some((progress.open.get_mut(object)?.take()?.0, at));
        let mut closed: Vec<_> = objects.iter().enumerate().filter_map(close).collect();
        drop(progress);
        closed.sort_unstable();
        let mut results = vec![Err(not_open()); objects.len()];
        if let Some(session) = self.placement.id.filter(|_| !closed.is_empty()) {
            let request =
                Request::Split { session, positions: closed.iter().map(|it| it.0).collect() };
            let (connection, ()) =
                self.shared.connections.ask(&request, |it| (it == Reply::Done).then_some(()))?;
            for (&(_, at), outcome) in closed.iter().zip(finish(connection, closed.len())?) {
                results[at] = outcome.map_err(Error::from);
            }
        }
        Ok(results)
    }

    fn renew(&self) {
        self.operation.iter().for_each(|operation| operation.lock().unpoisoned().renew());
    }

    /// The positions of the holders that have failed.
    fn failed(&self) -> Vec<u32> {
        positions(&self.progress.lock().unpoisoned().failures).collect()
    }

    /// If the release fails, the connection closes, which ends its operation too.
    fn release(&self, mut connection: MasterConnection) {
        let connections = &self.shared.connections;
        if connections.dialer.host.check_open().is_ok()
            && connection
                .send(&Request::Release { failed: self.failed() }, connections.dialer.timeout)
                .is_ok()
        {
            connections.put_back(connection);
        }
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        if let Some(Ok(Operation { connection, .. })) = self.operation.take().map(Mutex::into_inner)
        {
            self.release(connection);
        }
    }
}

fn not_open() -> Error {
    Error::invalid("the key has no put session, or that has ended")
}
