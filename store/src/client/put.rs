//! A put, from the client's side: reserve, write, commit.

use super::{
    Shared,
    moves::{Moves, check_local, transfer_error},
};
use crate::{
    Error, PutOptions, Result,
    protocol::{Item, Outcome, Placed, Refusal, Reply, Request},
};
use hashbrown::HashMap;
use kvferry::{Direction, Span, internal::Channel};
use serde_bytes::Bytes;
use std::time::Duration;

/// A key, and the memory that its object is put from or read into.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Entry<'a> {
    /// Any bytes, from 1 to 1 MiB of them.
    pub key: &'a [u8],
    /// Ranges of this process's memory, of at least one byte in all.
    pub parts: &'a [Span],
    /// For a put: objects of one group are leased and evicted together. Empty for none.
    pub group: &'a [u8],
}

impl<'a> Entry<'a> {
    /// One that is in no group.
    pub fn new(key: &'a [u8], parts: &'a [Span]) -> Self {
        Self { key, parts, group: &[] }
    }

    pub(super) fn len(&self) -> Result<u64> {
        self.parts.iter().try_for_each(|&part| check_local(part))?;
        Ok(self.parts.iter().map(|part| part.len).fold(0, u64::saturating_add))
    }
}

/// # Safety
/// As for [`Store::put_many`](super::Store::put_many).
pub(super) unsafe fn put(
    shared: &Shared,
    entries: &[Entry<'_>],
    options: &PutOptions,
) -> Result<Vec<Result<()>>> {
    let (mut items, mut sent) = (Vec::new(), Vec::new());
    let mut results = Vec::with_capacity(entries.len());
    for (at, entry) in entries.iter().enumerate() {
        results.push(entry.len().map(|len| {
            sent.push((at, len));
            items.push(Item { key: Bytes::new(entry.key), len, group: Bytes::new(entry.group) });
        }));
    }
    let request = Request::Reserve { items, options: options.clone(), writer: &shared.name };
    let has_its_len = |(object, sent): (&Outcome<Placed>, &(usize, u64))| {
        object.iter().all(|object| object.len == sent.1)
    };
    let (line, placement) = shared.lines.ask(&request, |reply| match reply {
        Reply::Placed(it)
            if it.is_sound(sent.len()) && it.objects.iter().zip(&sent).all(has_its_len) =>
        {
            Some(it)
        }
        _ => None,
    })?;

    let (mut moves, mut written) = (Moves::new(&placement.holders), Vec::new());
    for (object, &(at, _)) in placement.objects.iter().zip(&sent) {
        match object {
            Ok(Placed { replicas, .. }) => {
                let mut offset = 0;
                for &part in entries[at].parts {
                    replicas.iter().for_each(|&replica| moves.add(replica, offset, part));
                    offset += part.len;
                }
                written.extend(replicas.first().map(|&(holder, _)| (at, holder as usize)));
            }
            Err(refusal) => results[at] = Err(refusal.clone().into()),
        }
    }
    if written.is_empty() {
        shared.lines.put_back(line);
        return Ok(results);
    }
    // A silent holder must leave time to commit what the others have.
    let patience =
        if placement.holders.len() > 1 { placement.lease / 5 * 4 } else { Duration::MAX };
    // SAFETY: the caller's duty is the same.
    let failures =
        unsafe { moves.run(&shared.engine, Direction::Write, &placement.holders, patience) }?;
    let failed = (0..).zip(&failures).filter(|it| it.1.is_some()).map(|it| it.0).collect();
    let outcomes = commit(shared, line, failed, written.len())?;
    let mut lost = HashMap::new();
    for ((at, holder), outcome) in written.into_iter().zip(outcomes) {
        let cause =
            |refusal| failures[holder].as_ref().map_or(Error::from(refusal), transfer_error);
        results[at] = outcome.map_err(cause);
        lost.extend(results[at].clone().err().map(|error| (entries[at].key, error)));
    }
    // A key's repeats were skipped on the strength of its first entry.
    for (entry, result) in entries.iter().zip(&mut results).filter(|_| !options.replaces) {
        lost.get(entry.key).into_iter().for_each(|error| *result = Err(error.clone()));
    }
    Ok(results)
}

fn commit(
    shared: &Shared,
    mut line: Channel,
    failed: Vec<u32>,
    count: usize,
) -> Result<Vec<Outcome<()>>> {
    let lines = &shared.lines;
    let reply = lines.run(lines.exchange(&mut line, &Request::Commit { failed }))?;
    let outcomes = match reply {
        Reply::Refused(Refusal::Lost) => vec![Err(Refusal::Lost); count],
        Reply::Outcomes(outcomes) if outcomes.len() == count => outcomes,
        _ => return Err(lines.garbled()),
    };
    lines.put_back(line);
    Ok(outcomes)
}
