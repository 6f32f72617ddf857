//! A read, from the client's side: open, read any ranges, release.

use super::{
    Entry, Shared,
    transfer::{Operation, STALL_TIMEOUT, TransferPlan, check_local, errors, transfer_error},
};
use crate::{
    Error, ErrorKind, Result,
    protocol::{
        HolderInfo, Key, LOAD_COUNT_MAX, Placed, Placement, Refusal, Reply, Request, host_of,
    },
};
use kvferry::{Direction, Span};
use kvferry_os::sync::Unpoisoned;
use std::{
    collections::VecDeque,
    fmt, mem, slice,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

/// Objects whose bytes stay in place until this is dropped or its lease ends, even if they are
/// removed or replaced. The lease is renewed during a read. Each object goes by the position of its
/// key in [`Store::open`].
///
/// [`Store::open`]: crate::Store::open
pub struct Reading {
    shared: Arc<Shared>,
    /// `None` if no object was found.
    operation: Option<Mutex<Operation>>,
    placement: Placement,
    /// For each holder, whether it has failed a read. The master then checks that holder.
    has_failed: Vec<AtomicBool>,
}

/// A range of an object, and where it is to go.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Fragment {
    /// The position of the object's key.
    pub object: usize,
    /// Where the range starts in the object.
    pub offset: u64,
    /// Memory of this process, which gives the range's length.
    pub destination: Span,
}

impl Fragment {
    /// The bytes of `object` from `offset` on, as many as `destination` holds.
    pub fn new(object: usize, offset: u64, destination: Span) -> Self {
        Self { object, offset, destination }
    }

    /// Fails if the range leaves an object of `object_len` bytes, or its memory is impossible.
    pub(super) fn check(&self, object_len: u64) -> Result<()> {
        let (offset, len) = (self.offset, self.destination.len);
        if offset.checked_add(len).is_none_or(|end| end > object_len) {
            let cause = format!("{len} bytes at offset {offset} exceed an object of {object_len}");
            return Err(Error::invalid(cause));
        }
        check_local(self.destination)
    }
}

/// A range of an object that fills `parts` in order. It is read from one replica as a whole, so an
/// object of many parts costs one choice of a replica and one result.
#[derive(Clone, Copy)]
struct Scatter<'a> {
    object: usize,
    offset: u64,
    len: u64,
    parts: &'a [Span],
}

/// An object that is to be read from an indirect replica.
struct Wanted {
    object: usize,
    /// The positions of its scatters.
    scatters: Vec<usize>,
    /// The positions of its indirect replicas that have not failed, the next to try last.
    replicas: Vec<u32>,
}

impl Scatter<'_> {
    /// As much of each part as is filled, with its offset in the object.
    fn ranges(&self) -> impl Iterator<Item = (u64, Span)> {
        self.parts.iter().scan(0, |done_len, part| {
            let (offset, len) = (self.offset + *done_len, part.len.min(self.len - *done_len));
            *done_len += len;
            Some((offset, Span::new(part.start, len)))
        })
    }
}

impl Reading {
    pub(super) fn open(shared: &Arc<Shared>, keys: Vec<Key<'_>>) -> Result<Self> {
        Self::start(shared, keys.len(), &Request::Open(keys))
    }

    fn start(shared: &Arc<Shared>, key_count: usize, request: &Request<'_>) -> Result<Self> {
        let (connection, placement) = shared.connections.ask(request, |reply| match reply {
            Reply::Placed(placement) if placement.is_valid(key_count) => Some(placement),
            _ => None,
        })?;
        let operation = if placement.has_bytes_to_move() {
            Some(Operation::new(connection, placement.timeout).into())
        } else {
            shared.connections.put_back(connection);
            None
        };
        let has_failed = placement.holders.iter().map(|_| AtomicBool::new(false)).collect();
        Ok(Self { shared: shared.clone(), operation, placement, has_failed })
    }

    /// The length of an object, or why its key has none.
    pub fn len_of(&self, object: usize) -> Result<u64> {
        self.object(object).map(|object| object.len)
    }

    /// Whether the reading's lease is over, after which its holders fence it.
    pub fn is_expired(&self) -> bool {
        let host = &self.shared.connections.dialer.host;
        // A forked child may have inherited the lock while it was held.
        host.check_open().is_err()
            || self.operation.iter().any(|it| it.lock().unpoisoned().is_expired())
    }

    /// Fills each fragment's destination from the nearest replica that works. The destination of a
    /// fragment that fails is undefined.
    ///
    /// # Safety
    /// During the call, the destinations must be valid to write, with no reference to them in use.
    pub unsafe fn read(&self, fragments: &[Fragment]) -> Result<Vec<Result<()>>> {
        let checks = fragments.iter().map(|it| it.check(self.len_of(it.object)?)).collect();
        let scatter_of = |at: usize| {
            let Fragment { object, offset, destination } = &fragments[at];
            let parts = slice::from_ref(destination);
            Scatter { object: *object, offset: *offset, len: destination.len, parts }
        };
        // SAFETY: our caller keeps the destinations valid.
        unsafe { self.read_each(checks, scatter_of) }
    }

    /// Reads the scatter at each position of `results` that has no error yet, and leaves its
    /// outcome there.
    ///
    /// # Safety
    /// During the call, their parts must be valid to write, with no reference to them in use.
    unsafe fn read_each<'a>(
        &self,
        mut results: Vec<Result<()>>,
        scatter_of: impl Fn(usize) -> Scatter<'a>,
    ) -> Result<Vec<Result<()>>> {
        // SAFETY: our caller keeps the parts valid.
        unsafe {
            let unread = self.read_direct(&mut results, &scatter_of, &|| ())?;
            if !unread.is_empty() {
                self.read_indirect(unread, &mut results, &scatter_of)?;
            }
        }
        Ok(results)
    }

    /// Works as `read_each`, with the replicas whose places are known. Returns the positions of the
    /// scatters that none of those has filled. Calls `on_tick` often.
    ///
    /// # Safety
    /// As for `read_each`.
    unsafe fn read_direct<'a>(
        &self,
        results: &mut [Result<()>],
        scatter_of: &impl Fn(usize) -> Scatter<'a>,
        on_tick: &dyn Fn(),
    ) -> Result<Vec<usize>> {
        let (dialer, holders) = (&self.shared.connections.dialer, &self.placement.holders);
        dialer.host.check_open()?;
        let mut pending: Vec<_> = (0..results.len()).filter(|&at| results[at].is_ok()).collect();
        let avoided = self.shared.backoff.engines();
        let distance =
            |it: &HolderInfo| Some((avoided.contains(&it.engine), self.distance(&it.segment)));
        // The distance of a holder that fails during this read becomes `None`.
        let mut distances: Vec<_> = holders.iter().map(distance).collect();
        let mut tick = || {
            self.renew();
            on_tick();
            true
        };
        tick();
        let mut unread = Vec::new();
        while !pending.is_empty() {
            let (mut plan, mut tried) =
                (TransferPlan::new(holders), Vec::with_capacity(pending.len()));
            let mut stall_timeout = Duration::MAX;
            for at in mem::take(&mut pending) {
                let scatter = scatter_of(at);
                let places = self.object(scatter.object)?.places();
                let usable = places.filter_map(|replica| Some((distances[replica.0]?, replica)));
                if usable.clone().nth(1).is_some() {
                    stall_timeout = STALL_TIMEOUT;
                }
                match usable.min_by_key(|it| it.0) {
                    Some((_, replica)) => {
                        scatter.ranges().for_each(|(offset, part)| plan.add(replica, offset, part));
                        tried.push((at, replica.0));
                    }
                    None => unread.push(at),
                }
            }
            // SAFETY: the plan's local ranges lie in the parts, which our caller keeps valid.
            let failures =
                unsafe { plan.run(dialer, Direction::Read, holders, stall_timeout, &mut tick) }?;
            for (at, error) in errors(&failures) {
                self.has_failed[at].store(true, Ordering::Relaxed);
                self.shared.backoff.report_failure(&holders[at].engine, error);
            }
            for (at, holder) in tried {
                results[at] = failures[holder].as_ref().map_or(Ok(()), |it| Err(self.explain(it)));
                if results[at].is_err() {
                    distances[holder] = None;
                    pending.push(at);
                }
            }
        }
        Ok(unread)
    }

    /// Works as `read_each`, for the scatters at `unread` and with the indirect replicas. The
    /// master has those loaded into memory in batches, and each batch is a read of its own.
    ///
    /// # Safety
    /// As for `read_each`.
    unsafe fn read_indirect<'a>(
        &self,
        unread: Vec<usize>,
        results: &mut [Result<()>],
        scatter_of: &impl Fn(usize) -> Scatter<'a>,
    ) -> Result<()> {
        let dialer = &self.shared.connections.dialer;
        let mut queue = self.wanted(unread, results, |at| scatter_of(at).object)?;
        let mut progress_at = dialer.host.now();
        while !queue.is_empty() {
            self.renew();
            let asked: Vec<_> = queue.drain(..queue.len().min(LOAD_COUNT_MAX)).collect();
            let positions = asked.iter().filter_map(|it| it.replicas.last().copied()).collect();
            let read = self.placement.id.ok_or_else(|| dialer.protocol_error())?;
            let loaded =
                Self::start(&self.shared, asked.len(), &Request::Load { read, positions })?;
            // SAFETY: our caller keeps the parts valid.
            let outcomes = unsafe { self.read_loaded(&loaded, &asked, scatter_of) }?;
            if outcomes.iter().any(Option::is_some) {
                progress_at = dialer.host.now();
            }
            let is_late = progress_at + dialer.timeout < dialer.host.now();
            for (mut wanted, outcome) in asked.into_iter().zip(outcomes).rev() {
                if let Some(outcome) =
                    outcome.or_else(|| is_late.then(|| Err(Refusal::Later.into())))
                {
                    wanted.scatters.iter().for_each(|&at| results[at] = outcome.clone());
                    wanted.replicas.pop();
                    if outcome.is_ok() || wanted.replicas.is_empty() {
                        continue;
                    }
                }
                queue.push_front(wanted);
            }
        }
        Ok(())
    }

    /// Gathers the scatters at `unread` by their objects. Those with no indirect replica have
    /// failed.
    fn wanted(
        &self,
        mut unread: Vec<usize>,
        results: &mut [Result<()>],
        object_of: impl Fn(usize) -> usize,
    ) -> Result<VecDeque<Wanted>> {
        unread.sort_by_key(|&at| object_of(at));
        let mut queue = VecDeque::new();
        for scatters in unread.chunk_by(|&one, &other| object_of(one) == object_of(other)) {
            let object = object_of(scatters[0]);
            let mut indirect: Vec<_> = self.object(object)?.indirect().collect();
            indirect.sort_by_key(|(holder, it)| {
                (it.is_on_disk, self.distance(&self.placement.holders[*holder].segment))
            });
            let replicas: Vec<_> = indirect.iter().rev().map(|it| it.1.position).collect();
            if replicas.is_empty() {
                let error = self.shared.connections.dialer.protocol_error();
                scatters
                    .iter()
                    .for_each(|&at| results[at] = results[at].clone().and(Err(error.clone())));
            } else {
                queue.push_back(Wanted { object, scatters: scatters.into(), replicas });
            }
        }
        Ok(queue)
    }

    /// Reads the objects that are `loaded` of those that were `asked` for. The outcome of an object
    /// is `None` if it is to be asked for again.
    ///
    /// # Safety
    /// As for `read_each`.
    unsafe fn read_loaded<'a>(
        &self,
        loaded: &Self,
        asked: &[Wanted],
        scatter_of: &impl Fn(usize) -> Scatter<'a>,
    ) -> Result<Vec<Option<Result<()>>>> {
        let (mut outcomes, mut scatters) = (Vec::new(), Vec::new());
        for (object, (placed, wanted)) in loaded.placement.objects.iter().zip(asked).enumerate() {
            outcomes.push(match placed {
                Ok(it) if it.len >= self.len_of(wanted.object)? && it.places().next().is_some() => {
                    scatters.extend(
                        wanted.scatters.iter().map(|&at| Scatter { object, ..scatter_of(at) }),
                    );
                    Some(Ok(()))
                }
                Ok(_) => return Err(self.shared.connections.dialer.protocol_error()),
                Err(Refusal::Later) => None,
                Err(Refusal::Lost) if self.is_expired() => Some(Err(self.expiry())),
                Err(refusal) => Some(Err(refusal.clone().into())),
            });
        }
        let mut results = vec![Ok(()); scatters.len()];
        // SAFETY: the scatters have the parts that our caller keeps valid.
        unsafe { loaded.read_direct(&mut results, &|at| scatters[at], &|| self.renew()) }?;
        for (scatter, result) in scatters.iter().zip(results).filter(|it| it.1.is_err()) {
            outcomes[scatter.object] = Some(result);
        }
        Ok(outcomes)
    }

    fn renew(&self) {
        if let Some(operation) = &self.operation {
            operation.lock().unpoisoned().renew();
        }
    }

    /// # Safety
    /// During the call, the entries' parts must be valid to write, with no reference to them in
    /// use.
    pub(super) unsafe fn read_whole(&self, entries: &[Entry<'_>]) -> Result<Vec<Result<u64>>> {
        let scatter_of = |object: usize| {
            let len = self.len_of(object).unwrap_or(0);
            Scatter { object, offset: 0, len, parts: entries[object].parts }
        };
        let check = |(object, entry): (usize, &Entry<'_>)| {
            let (len, capacity) = (self.len_of(object)?, entry.len()?);
            if capacity < len {
                return Err(Error::invalid(format!(
                    "an object of {len} bytes exceeds the buffer's {capacity}"
                )));
            }
            scatter_of(object).ranges().try_for_each(|(_, part)| check_local(part))
        };
        // SAFETY: our caller keeps the parts valid.
        let results =
            unsafe { self.read_each(entries.iter().enumerate().map(check).collect(), scatter_of) }?;
        let with_len = |(object, result): (usize, Result<()>)| result.and(self.len_of(object));
        Ok(results.into_iter().enumerate().map(with_len).collect())
    }

    fn object(&self, position: usize) -> Result<&Placed> {
        let object = self.placement.objects.get(position);
        let object =
            object.ok_or_else(|| Error::invalid(format!("no key was number {position}")))?;
        object.as_ref().map_err(|refusal| refusal.clone().into())
    }

    fn distance(&self, segment: &str) -> u8 {
        let ours = &*self.shared.name;
        if self.placement.holders.len() == 1 {
            return 0;
        }
        u8::from(segment != ours) + u8::from(host_of(segment) != host_of(ours))
    }

    /// The error for a failed transfer. Our clock only picks the error: it is the holder that
    /// stops a reader whose lease is over.
    fn explain(&self, error: &Error) -> Error {
        let is_fenced =
            self.is_expired() && error.kind() != ErrorKind::Engine(kvferry::ErrorKind::TimedOut);
        if is_fenced { self.expiry() } else { transfer_error(error) }
    }

    fn expiry(&self) -> Error {
        let message = format!("the read outlasted its lease of {:.1?}", self.placement.timeout);
        Error::new(ErrorKind::LeaseExpired, message)
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        let connections = &self.shared.connections;
        let failed = (0..).zip(&self.has_failed).filter(|it| it.1.load(Ordering::Relaxed));
        let release = Request::Release { failed: failed.map(|it| it.0).collect() };
        // If the release fails, the connection closes, which ends the read too.
        if let Some(Ok(Operation { mut connection, .. })) =
            self.operation.take().map(Mutex::into_inner)
            && connection.send(&release, connections.dialer.timeout).is_ok()
        {
            connections.put_back(connection);
        }
    }
}

impl fmt::Debug for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reading({} keys)", self.placement.objects.len())
    }
}
