//! Batches. Mooncake moves each request by itself; we make one transfer of all the requests of a
//! call that have the same peer and direction.

use super::{
    Instance,
    notify::{Notice, notify_msg_t},
    segments::segment_id_t,
    transfer_engine_t,
};
use crate::{
    boundary::{FAILURE, Failure, Result, call, positive_code},
    pointers::{list, required},
};
use kvferry::{Block, Direction, Engine, ErrorKind, LocalAddr, RemoteAddr, Transfer};
use std::{
    collections::BTreeMap,
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

const TOO_MANY_REQUESTS: c_int = -2;
const BUSY: c_int = -4;

/// A batch of requests.
pub type batch_id_t = u64;

pub const INVALID_BATCH: batch_id_t = u64::MAX;

pub const OPCODE_READ: c_int = 0;
pub const OPCODE_WRITE: c_int = 1;

/// The request is under way.
pub const STATUS_WAITING: c_int = 0;
/// Never given.
pub const STATUS_PENDING: c_int = 1;
/// Never given.
pub const STATUS_INVALID: c_int = 2;
/// The engine was shut down during the request.
pub const STATUS_CANCELED: c_int = 3;
/// Every byte is in the destination's memory.
pub const STATUS_COMPLETED: c_int = 4;
/// Never given, since callers that wait for `STATUS_COMPLETED` or `STATUS_FAILED` would hang.
pub const STATUS_TIMEOUT: c_int = 5;
/// The destination is undefined, and the log has the cause.
pub const STATUS_FAILED: c_int = 6;

/// Bytes to move.
#[repr(C)]
pub struct transfer_request {
    pub opcode: c_int,
    /// The local address, in either direction.
    pub source: *mut c_void,
    pub target_id: segment_id_t,
    /// The address in the peer.
    pub target_offset: u64,
    pub length: u64,
}

pub type transfer_request_t = transfer_request;

/// How a request stands.
#[repr(C)]
pub struct transfer_status {
    pub status: c_int,
    /// The bytes moved, which are 0 until the request is completed.
    pub transferred_bytes: u64,
}

pub type transfer_status_t = transfer_status;

pub(super) struct Batch(Mutex<State>);

#[derive(Default)]
struct State {
    /// How many more requests the batch takes.
    room: usize,
    /// The position of each request's group, and its length.
    requests: Vec<(usize, u64)>,
    groups: Vec<Group>,
    /// All groups before this one are over.
    over_count: usize,
    notices: Vec<Notice>,
}

enum Group {
    Running(Transfer),
    Over(c_int),
}

/// The blocks for one peer in one direction.
type GroupPlan = (Arc<str>, Direction, Vec<Block>);

impl Group {
    fn ended(outcome: kvferry::Result<()>) -> Self {
        Self::Over(match outcome {
            Ok(()) => STATUS_COMPLETED,
            Err(error) if error.kind() == ErrorKind::Cancelled => STATUS_CANCELED,
            Err(error) => {
                Failure::from(error).report();
                STATUS_FAILED
            }
        })
    }

    fn status(&mut self) -> c_int {
        if let Self::Running(transfer) = self
            && let Some(outcome) = transfer.outcome()
        {
            *self = Self::ended(outcome);
        }
        if let Self::Over(status) = *self { status } else { STATUS_WAITING }
    }
}

impl Batch {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn cancel(&self) {
        for group in &self.state().groups {
            if let Group::Running(transfer) = group {
                transfer.cancel();
            }
        }
    }
}

impl State {
    /// Whether all requests are over. If all succeeded, the peers are then notified.
    fn settle(&mut self, instance: &Instance) -> Result<bool> {
        while let Some(group) = self.groups.get_mut(self.over_count) {
            if group.status() == STATUS_WAITING {
                return Ok(false);
            }
            self.over_count += 1;
        }
        if !self.notices.is_empty() {
            let is_whole = self.groups.iter().all(|it| matches!(it, Group::Over(STATUS_COMPLETED)));
            let due = self.notices.drain(..).filter(|_| is_whole);
            let results: Vec<_> = due.map(|notice| notice.send(&instance.engine())).collect();
            results.into_iter().collect::<Result<()>>().map_err(without_code)?;
        }
        Ok(true)
    }

    /// Adds all of the requests, or none.
    fn submit(&mut self, instance: &Instance, requests: &[transfer_request]) -> Result<()> {
        let (count, room) = (requests.len(), self.room);
        let excess = || format!("the batch has room for {room} more requests, and not {count}");
        let room = room.checked_sub(count);
        let room = room.ok_or_else(|| Failure::new(TOO_MANY_REQUESTS, excess()))?;
        let engine = instance.engine_for_good();
        let (plans, positions) = sort(instance, &engine, requests)?;
        let first = self.groups.len();
        self.room = room;
        self.requests
            .extend(positions.iter().zip(requests).map(|(at, it)| (first + at, it.length)));
        self.groups.extend(plans.into_iter().map(|(peer, direction, blocks)| {
            // SAFETY: the caller keeps the memory, as the header tells it to.
            let transfer = unsafe { engine.submit(&peer, direction, blocks) };
            transfer.map_or_else(|error| Group::ended(Err(error)), Group::Running)
        }));
        Ok(())
    }
}

/// Groups the requests by peer and direction. Also returns the position of each request's group.
fn sort(
    instance: &Instance,
    engine: &Engine,
    requests: &[transfer_request],
) -> Result<(Vec<GroupPlan>, Vec<usize>)> {
    let (mut plans, mut known) = (Vec::<GroupPlan>::new(), BTreeMap::new());
    let place = |request: &transfer_request| {
        let position = *known.entry((request.target_id, request.opcode)).or_insert(plans.len());
        if position == plans.len() {
            let direction = match request.opcode {
                OPCODE_READ => Direction::Read,
                OPCODE_WRITE => Direction::Write,
                other => return Err(Failure::invalid(format!("{other} is no opcode"))),
            };
            let peer = instance.segments.name(engine, request.target_id.into())?;
            plans.push((peer, direction, Vec::new()));
        }
        let (local, remote) = (LocalAddr::of(request.source), RemoteAddr(request.target_offset));
        plans[position].2.push(Block { local, remote, len: request.length });
        Ok(position)
    };
    let positions = requests.iter().map(place).collect::<Result<_>>()?;
    Ok((plans, positions))
}

/// The batch calls return codes without their sign, where the engine's would be mistaken for the
/// batch's own. So this keeps only the cause.
fn without_code(failure: Failure) -> Failure {
    Failure { code: FAILURE, ..failure }
}

/// A batch for up to `batch_size` requests, or `INVALID_BATCH`.
#[unsafe(no_mangle)]
pub extern "C" fn allocateBatchID(engine: transfer_engine_t, batch_size: usize) -> batch_id_t {
    let batch = Batch(State { room: batch_size, ..State::default() }.into());
    call(|| Ok(Instance::of(engine)?.batches.insert(batch))).unwrap_or(INVALID_BATCH)
}

/// Starts the requests, whose local memory must stay valid until they are over. Those of one call
/// that have the same peer and opcode succeed or fail together.
///
/// Gives 0, or 2 if the batch lacks the room, or else 1; then none is started.
#[unsafe(no_mangle)]
pub extern "C" fn submitTransfer(
    engine: transfer_engine_t,
    batch_id: batch_id_t,
    entries: *const transfer_request_t,
    count: usize,
) -> c_int {
    positive_code(|| {
        let instance = Instance::of(engine)?;
        // SAFETY: the caller vouches for its list.
        let requests = unsafe { list(entries, count, "list of requests") }?;
        instance.batches.get(batch_id)?.state().submit(&instance, requests)
    })
}

/// Starts the requests as `submitTransfer` does. The call that first sees the whole batch completed
/// sends the notification to the peer of `entries[0]`, and gives 1 if it cannot.
#[unsafe(no_mangle)]
pub extern "C" fn submitTransferWithNotify(
    engine: transfer_engine_t,
    batch_id: batch_id_t,
    entries: *const transfer_request_t,
    count: usize,
    notify_msg: notify_msg_t,
) -> c_int {
    positive_code(|| {
        let instance = Instance::of(engine)?;
        // SAFETY: the caller vouches for its list.
        let requests = unsafe { list(entries, count, "list of requests") }?;
        let first = requests.first().ok_or_else(|| Failure::invalid("there is no request"))?;
        let notice = Notice::new(&instance, first.target_id.into(), &notify_msg)?;
        let batch = instance.batches.get(batch_id)?;
        let mut state = batch.state();
        state.submit(&instance, requests).map(|()| state.notices.push(notice))
    })
}

/// Tells how a request stands, by its position in the batch. Gives 0 or 1.
#[unsafe(no_mangle)]
pub extern "C" fn getTransferStatus(
    engine: transfer_engine_t,
    batch_id: batch_id_t,
    task_id: usize,
    status: Option<&mut MaybeUninit<transfer_status_t>>,
) -> c_int {
    positive_code(|| {
        let (instance, answer) = (Instance::of(engine)?, required(status, "status")?);
        let batch = instance.batches.get(batch_id)?;
        let mut state = batch.state();
        let absent = || Failure::invalid(format!("the batch has no request number {task_id}"));
        let (group, len) = *state.requests.get(task_id).ok_or_else(absent)?;
        let status = state.groups[group].status();
        let transferred_bytes = if status == STATUS_COMPLETED { len } else { 0 };
        answer.write(transfer_status { status, transferred_bytes });
        state.settle(&instance).map(drop)
    })
}

/// Gives 0, or 4 while a request is under way, or else 1.
#[unsafe(no_mangle)]
pub extern "C" fn freeBatchID(engine: transfer_engine_t, batch_id: batch_id_t) -> c_int {
    positive_code(|| {
        let instance = Instance::of(engine)?;
        let batch = instance.batches.get(batch_id)?;
        let mut state = batch.state();
        let settled = state.settle(&instance);
        if matches!(settled, Ok(false)) {
            return Err(Failure { code: BUSY, cause: None });
        }
        // Another thread may have found the batch already, and must add nothing to it.
        state.room = 0;
        instance.batches.remove(batch_id).and(settled).map(drop)
    })
}
