//! A put, from the client's side: reserve, write, commit, and try elsewhere what a holder failed.

use super::{
    Reservation, Shared,
    connection::{Connections, MasterConnection},
    transfer::{
        Operation, STALL_TIMEOUT, TransferPlan, check_local, errors, positions, transfer_error,
    },
};
use crate::{
    Error, PutOptions, Result,
    protocol::{Item, Outcome, PREFERENCE_COUNT_MAX, Placed, Placement, Refusal, Reply, Request},
};
use hashbrown::{HashMap, HashSet};
use kvferry::{Direction, Span};
use std::time::Duration;

const ATTEMPT_COUNT_MAX: usize = 3;
/// How long one call waits for disks in all. After that it evicts what they have yet to write.
pub(super) const DISK_WAIT_MAX: Duration = Duration::from_secs(3);
/// The pause before a put asks again is this, and a little more for each key that it asks for.
const DISK_PAUSE: Duration = Duration::from_millis(2);
const DISK_PAUSE_PER_KEY: Duration = Duration::from_micros(2);

/// A key, and the memory that its object is put from or read into.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Entry<'a> {
    /// The key: any bytes, from 1 to 1 MiB of them.
    pub key: &'a [u8],
    /// Ranges of this process's memory, of at least one byte in all.
    pub parts: &'a [Span],
    /// For a put: objects of one group are leased and evicted together. Empty for none.
    pub group: &'a [u8],
}

impl<'a> Entry<'a> {
    /// An entry that is in no group.
    pub fn new(key: &'a [u8], parts: &'a [Span]) -> Self {
        Self { key, parts, group: &[] }
    }

    pub(super) fn len(&self) -> Result<u64> {
        self.parts.iter().try_for_each(|&part| check_local(part))?;
        Ok(self.parts.iter().map(|part| part.len).fold(0, u64::saturating_add))
    }
}

/// The state of one call, across its attempts.
struct Put<'a> {
    shared: &'a Shared,
    entries: &'a [Entry<'a>],
    options: &'a PutOptions,
    /// For each entry: whether this call has stored it, or why it failed.
    results: Vec<Result<bool>>,
    /// The engines of the holders that have failed this call.
    failed: Vec<String>,
    /// The engines that have failed earlier calls. They are used only if no other has space.
    avoided: Vec<String>,
    /// How long the call has waited for disks.
    waited: Duration,
    /// The entries that have to wait for a disk, and are to be asked for again.
    postponed: Vec<Sent>,
}

/// An entry's position and its length.
type Sent = (usize, u64);

/// # Safety
/// During the call, the parts of the entries must be valid to read.
pub(super) unsafe fn put(
    shared: &Shared,
    entries: &[Entry<'_>],
    options: &PutOptions,
) -> Result<Vec<Result<bool>>> {
    let mut pending = Vec::new();
    let measure = |(at, entry): (_, &Entry<'_>)| {
        pending.push((at, entry.len()?));
        Ok(false)
    };
    let results = entries.iter().enumerate().map(measure).collect();
    // This check comes first, since a forked child may have inherited a lock that is held.
    shared.connections.dialer.host.check_open()?;
    let (failed, avoided) = (Vec::new(), shared.backoff.engines());
    let (waited, postponed) = Default::default();
    let mut put = Put { shared, entries, options, results, failed, avoided, waited, postponed };
    let mut left_count = ATTEMPT_COUNT_MAX;
    loop {
        let asked_at = shared.connections.dialer.host.now();
        // SAFETY: our caller keeps the parts valid to read.
        let lost = unsafe { put.attempt(&pending, left_count > 1) }?;
        left_count -= usize::from(!lost.is_empty() && left_count > 0);
        if put.postponed.len() == pending.len() && !pending.is_empty() {
            put.wait_for_disks(asked_at)?;
        }
        let is_postponed = |sent: &Sent| put.postponed.binary_search(sent).is_ok();
        let is_lost = |&(at, _): &Sent| !lost.is_empty() && lost.contains(entries[at].key);
        pending.retain(|sent| is_postponed(sent) || left_count > 0 && is_lost(sent));
        if pending.is_empty() {
            return Ok(put.results);
        }
    }
}

impl<'a> Put<'a> {
    /// Returns the keys that another holder might take.
    ///
    /// # Safety
    /// During the call, the parts of the entries must be valid to read.
    unsafe fn attempt(&mut self, sent: &[Sent], may_repeat: bool) -> Result<HashSet<&'a [u8]>> {
        let (connection, placement) = self.reserve(sent)?;
        let (dialer, holders) = (&self.shared.connections.dialer, &placement.holders);
        let mut operation = Operation::new(connection, placement.timeout);
        let (plan, written) = self.plan(sent, &placement);
        // An avoided holder may have the space that the others lack.
        let has_avoided = !self.avoided.is_empty();
        let without_space =
            placement.objects.iter().zip(sent).filter(|it| has_avoided && lacks_space(it.0));
        let without_space: HashSet<_> =
            without_space.map(|(_, &(at, _))| self.entries[at].key).collect();
        if !without_space.is_empty() {
            self.avoided.clear();
        }
        if written.is_empty() {
            self.shared.connections.put_back(operation.connection);
            return Ok(without_space);
        }
        let has_choice = may_repeat && (placement.has_others || holders.len() > 1);
        let stall_timeout = if has_choice { STALL_TIMEOUT } else { Duration::MAX };
        let mut tick = || {
            operation.renew();
            true
        };
        // SAFETY: the plan's local ranges are the entries' parts, which our caller keeps valid.
        let failures =
            unsafe { plan.run(dialer, Direction::Write, holders, stall_timeout, &mut tick) }?;
        let outcomes = commit(
            &self.shared.connections,
            operation.connection,
            positions(&failures).collect(),
            written.len(),
        )?;
        let is_in_time = outcomes.is_some();
        let outcomes = outcomes.unwrap_or_else(|| vec![Err(Refusal::Lost); written.len()]);

        let mut lost = HashMap::new();
        for ((at, holder), outcome) in written.into_iter().zip(outcomes) {
            let cause =
                |refusal| failures[holder].as_ref().map_or(Error::from(refusal), transfer_error);
            self.results[at] = outcome.map(|()| true).map_err(cause);
            if let Err(error) = &self.results[at] {
                lost.insert(self.entries[at].key, error.clone());
            }
        }
        // The master skipped a key's repeats, which therefore fail with its first entry.
        for &(at, _) in sent {
            if !self.options.replaces
                && let Some(error) = lost.get(self.entries[at].key)
            {
                self.results[at] = Err(error.clone());
            }
        }
        for (at, error) in errors(&failures) {
            self.failed.push(holders[at].engine.clone());
            self.shared.backoff.report_failure(&holders[at].engine, error);
        }
        Ok(lost.into_keys().filter(|_| is_in_time).chain(without_space).collect())
    }

    /// Pauses after a request, sent at `asked_at`, all of whose entries were postponed.
    fn wait_for_disks(&mut self, asked_at: Duration) -> Result<()> {
        let (host, count) = (&self.shared.connections.dialer.host, self.postponed.len());
        host.sleep(DISK_PAUSE + DISK_PAUSE_PER_KEY * count.try_into().unwrap_or(u32::MAX))?;
        self.waited += host.now().saturating_sub(asked_at);
        Ok(())
    }

    fn waits_for_disks(&self) -> bool {
        self.waited < DISK_WAIT_MAX
    }

    fn reserve(&self, sent: &[Sent]) -> Result<(MasterConnection, Placement)> {
        let object = |&(at, len): &Sent| {
            let Entry { key, group, .. } = self.entries[at];
            Reservation { key, len, group }
        };
        let objects: Vec<_> = sent.iter().map(object).collect();
        let avoided = self.failed.iter().chain(&self.avoided);
        reserve(self.shared, &objects, self.options, avoided, (self.waits_for_disks(), false))
    }

    /// Returns the transfers, and the entries that have bytes to move, each with the position of
    /// its first holder.
    fn plan(
        &mut self,
        sent: &[Sent],
        placement: &Placement,
    ) -> (TransferPlan, Vec<(usize, usize)>) {
        let (mut plan, mut written) = (TransferPlan::new(&placement.holders), Vec::new());
        self.postponed.clear();
        for (object, &(at, len)) in placement.objects.iter().zip(sent) {
            match object {
                Err(Refusal::Later) if self.waits_for_disks() => self.postponed.push((at, len)),
                Ok(object) => {
                    let mut offset = 0;
                    for &part in self.entries[at].parts {
                        object.places().for_each(|replica| plan.add(replica, offset, part));
                        offset += part.len;
                    }
                    written.extend(object.places().next().map(|(holder, _)| (at, holder)));
                    // An earlier attempt may have stored it.
                    self.results[at] = Ok(self.results[at] == Ok(true));
                }
                // A holder's failure says more than that no other has space.
                Err(_) if self.results[at].is_err() => {}
                Err(refusal) => self.results[at] = Err(refusal.clone().into()),
            }
        }
        (plan, written)
    }
}

/// Whether the master has refused the object because no holder that it may use has space.
pub(super) fn lacks_space(object: &Outcome<Placed>) -> bool {
    matches!(object, Err(Refusal::NoSpace | Refusal::NoSegment))
}

/// Starts a put, or a put session, in no holder of the `avoided` engines.
pub(super) fn reserve<'a>(
    shared: &Shared,
    objects: &[Reservation<'_>],
    options: &PutOptions,
    avoided: impl Iterator<Item = &'a String>,
    (waits_for_disks, is_session): (bool, bool),
) -> Result<(MasterConnection, Placement)> {
    let keys = shared.scope(objects.iter().map(|it| it.key));
    let groups = shared.scope(objects.iter().map(|it| it.group));
    let names = keys.list().into_iter().zip(groups.list());
    let request = Request::Reserve {
        items: names
            .zip(objects)
            .map(|((key, group), it)| Item { key, len: it.len, group })
            .collect(),
        options: options.clone(),
        writer: &shared.name,
        avoided: avoided.take(PREFERENCE_COUNT_MAX).map(String::as_str).collect(),
        waits_for_disks,
        is_session,
    };
    let has_its_len = |(placed, asked): (&Outcome<Placed>, &Reservation<'_>)| {
        placed.iter().all(|it| it.len == asked.len && it.is_known())
    };
    shared.connections.ask(&request, |reply| match reply {
        Reply::Placed(it)
            if it.is_valid(objects.len()) && it.objects.iter().zip(objects).all(has_its_len) =>
        {
            Some(it)
        }
        _ => None,
    })
}

/// Ends a put of `count` objects. Returns `None` if the master has given it up.
pub(super) fn commit(
    connections: &Connections,
    mut connection: MasterConnection,
    failed: Vec<u32>,
    count: usize,
) -> Result<Option<Vec<Outcome<()>>>> {
    let outcomes = match connections.watch(|| connection.exchange(&Request::Commit { failed }))? {
        Reply::Refused(Refusal::Lost) => None,
        reply => Some(connections.dialer.interpret(reply, |reply| match reply {
            Reply::Outcomes(outcomes) if outcomes.len() == count => Some(outcomes),
            _ => None,
        })?),
    };
    connections.put_back(connection);
    Ok(outcomes)
}
