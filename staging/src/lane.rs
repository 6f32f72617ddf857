//! A lane of any transport, made to take any memory at either end.
//!
//! A transfer whose memory the transport can use passes straight through. The operations of any
//! other are cut into `chunk`s, several of which are under way at once, each in another stage.

mod chunk;
mod plan;

use crate::{
    Shared, VERSIONS_KEY,
    bounce::{BUFFER_LEN, RING_LEN},
    cancelled,
    control::ControlClient,
};
use chunk::{Chunk, Context};
use kvferry_core::{
    address::Block,
    blocks::BlockList,
    frame::native::{DEVICE_CONTROL_VERSION, SPAN_COUNT_MAX},
    slice::SliceLimits,
};
use kvferry_hal::{
    Capabilities, DeviceReach, Error, ErrorKind, Lane, LaneError, LaneLimits, Op, OwnedOp, Path,
    Peer, Recovery, Result, Step, TransferContext, Wait,
};
use kvferry_os::{grant::hold_until, socket::is_our_ip};
use plan::Planner;
use std::{
    collections::VecDeque,
    mem,
    net::SocketAddr,
    sync::{Arc, Weak},
    task::{Poll, Waker},
    time::{Duration, Instant},
};

const STAGED: LaneLimits = LaneLimits {
    slice: SliceLimits { piece_count_max: SPAN_COUNT_MAX, len_max: BUFFER_LEN },
    op_count_max: RING_LEN,
};
/// For device IPC. Its slices are long, since waking a thread takes longer than copying a bounce
/// buffer's length between two devices.
const DIRECT: LaneLimits = LaneLimits {
    slice: SliceLimits { piece_count_max: 4096, len_max: 512 << 20 },
    op_count_max: 4,
};
/// A lane gives its bounce ring up after this long without use, since a target has only 64.
const RING_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

struct StagingLane {
    shared: Arc<Shared>,
    /// The transport's lane. `None` once it is spent.
    inner: Option<Box<dyn Lane>>,
    transport: Capabilities,
    /// The peer's data port and its random number, if it can have device memory.
    control_address: Option<(SocketAddr, u64)>,
    control: Option<ControlClient>,
    /// Since when transfers have gone to another lane, while this one has had a control channel.
    standing_by_since: Option<Instant>,
    /// Whether the peer may be on this host, and we use device IPC.
    is_same_host: bool,
    transfer: Option<Weak<dyn TransferContext>>,
    waker: Waker,
    /// `None` while operations pass straight through.
    limits: Option<LaneLimits>,
    /// Whether a refusal is worth asking for the peer's device regions again.
    may_relist: bool,
    /// Whether the transfer has a fencing token.
    is_fenced: bool,
    /// Whether host memory that the transport has not pinned is staged.
    stages_host_memory: bool,
    ops: VecDeque<StagedOp>,
    chunks: Vec<Chunk>,
    /// For the ids of the operations on the inner lane.
    inner_op_count: u64,
}

/// An operation that has not completed. Its list of blocks is empty once they are cut into chunks.
struct StagedOp {
    op: OwnedOp,
    /// The slowest path that its chunks have taken.
    path: Path,
}

/// Gives `inner` back if no transfer could need staging.
pub(crate) fn wrap(
    shared: &Arc<Shared>,
    inner: Box<dyn Lane>,
    transport: Capabilities,
    peer: &Peer,
) -> Box<dyn Lane> {
    let has_devices = peer.descriptor.has_version(VERSIONS_KEY, DEVICE_CONTROL_VERSION);
    let control_address = peer.data_address.zip(peer.descriptor.instance()).filter(|_| has_devices);
    let stages_remote = control_address.is_some() && transport.device_reach != DeviceReach::Relayed;
    if shared.engine.library.is_none() && !stages_remote && !transport.pins_memory {
        return inner;
    }
    Box::new(StagingLane {
        shared: shared.clone(),
        inner: Some(inner),
        transport,
        control_address,
        control: None,
        standing_by_since: None,
        is_same_host: shared.engine.uses_ipc
            && control_address.is_some_and(|it| is_our_ip(it.0.ip())),
        transfer: None,
        waker: Waker::noop().clone(),
        limits: None,
        may_relist: false,
        is_fenced: false,
        stages_host_memory: false,
        ops: VecDeque::new(),
        chunks: Vec::new(),
        inner_op_count: 0,
    })
}

impl StagingLane {
    /// Makes sure of a control channel, whose region list is current or on its way.
    fn list_regions(&mut self, is_doubted: bool) {
        let Some((address, instance)) = self.control_address else { return };
        self.control.take_if(|control| control.check().is_err());
        let open = || ControlClient::open(&self.shared, address, instance, self.is_same_host);
        self.control.get_or_insert_with(open).refresh(is_doubted);
    }

    fn step(&mut self) -> Result<Step, LaneError> {
        let has_moved = self.advance().inspect_err(|_| {
            self.abandon(!self.chunks.iter().any(Chunk::is_on_lane));
        })?;
        let is_done = |StagedOp { op, .. }: &StagedOp| {
            op.blocks.is_empty() && self.chunks.iter().all(|chunk| chunk.op_id != op.id)
        };
        if let Some(done) = self.ops.iter().position(is_done).and_then(|at| self.ops.remove(at)) {
            return Ok(Step::Completed(done.op.id, done.path));
        }
        let is_inner_busy = self.chunks.iter().any(Chunk::is_on_lane);
        Ok(match if is_inner_busy { self.poll_inner()? } else { Step::Idle } {
            Step::Completed(id, path) => {
                let outer_id =
                    self.chunks.iter_mut().find_map(|it| it.complete(id).then_some(it.op_id));
                if let Some(outer) = self.ops.iter_mut().find(|it| Some(it.op.id) == outer_id) {
                    outer.path = outer.path.or_slower(path);
                }
                Step::Progress
            }
            _ if has_moved => Step::Progress,
            Step::Idle if !self.ops.is_empty() => Step::Blocked(Wait::NOTHING),
            step => step,
        })
    }

    /// Does all but poll the inner lane. True if anything moved on.
    fn advance(&mut self) -> Result<bool, LaneError> {
        let transfer = self.transfer.as_ref().and_then(Weak::upgrade);
        let (transfer, inner) = transfer.zip(self.inner.as_mut()).ok_or_else(cancelled)?;
        if let Some(control) = &mut self.control
            && control.poll_region_list(&self.waker)?.is_pending()
        {
            return Ok(false);
        }
        let planner = Planner {
            shared: &self.shared,
            control: self.control.as_ref(),
            device_reach: self.transport.device_reach,
            stages_host_memory: self.stages_host_memory,
        };
        for StagedOp { op, .. } in self.ops.iter_mut().filter(|it| !it.op.blocks.is_empty()) {
            let Poll::Ready(chunks) = planner.plan(op, &self.waker)? else { break };
            self.chunks.extend(chunks);
            op.blocks.clear();
        }
        let mut context = Context::new(
            (&mut **inner, &mut self.inner_op_count),
            self.control.as_mut(),
            &self.chunks,
            (&*transfer, &self.waker),
        );
        let mut has_moved = false;
        for chunk in &mut self.chunks {
            has_moved |= chunk.advance(&mut context)?;
        }
        self.chunks.retain(|chunk| !chunk.is_done());
        Ok(has_moved)
    }

    fn poll_inner(&mut self) -> Result<Step, LaneError> {
        let Some(inner) = &mut self.inner else { return Ok(Step::Idle) };
        let mut failure = match inner.poll() {
            Ok(step) => return Ok(step),
            Err(failure) => failure,
        };
        let is_reusable = inner.is_reusable();
        self.abandon(is_reusable);
        // The range may be in a device, which the transport cannot reach by itself.
        if failure.error.kind() == ErrorKind::Refused
            && is_reusable
            && mem::take(&mut self.may_relist)
        {
            self.limits.get_or_insert(STAGED);
            self.list_regions(true);
            failure.recovery = Recovery::Retry;
        }
        // Under a fencing token, only a transport whose target relays the bytes reaches such a
        // range.
        if (failure.error.kind(), failure.recovery) == (ErrorKind::Refused, Recovery::Fail)
            && self.is_fenced
            && self.control_address.is_some()
            && self.transport.device_reach != DeviceReach::Relayed
        {
            let cause = "the store's segment may be device memory, which this path cannot fence";
            failure = LaneError {
                error: Error::new(ErrorKind::Refused, cause),
                recovery: Recovery::NextTransport { is_lasting: false },
            };
        }
        Err(failure)
    }

    /// Lets go of every operation, which waits for the copies that have started.
    fn abandon(&mut self, keeps_inner: bool) {
        // The inner lane goes before the chunks, whose bounce buffers it may be using.
        if !keeps_inner {
            self.inner = None;
        }
        let granted_until = self.chunks.iter().filter_map(Chunk::granted_until).max();
        if let Some((end, transfer)) = granted_until.zip(self.transfer.as_ref()) {
            hold_until(&self.shared.engine.workers, transfer, end, async { false });
        }
        // The peer may yet use the bounce ring on behalf of these chunks.
        self.control.take_if(|control| control.has_ring() && !self.chunks.is_empty());
        self.chunks.iter().for_each(Chunk::cancel);
        self.chunks.clear();
        self.ops.clear();
    }

    fn has_unpinned_memory(&self, blocks: BlockList<'_>) -> bool {
        let mut spans = blocks.samples().map(|block| block.local_span());
        self.shared.regions().is_ok_and(|regions| regions.check_local(&mut spans).is_err())
    }
}

impl Lane for StagingLane {
    fn begin(&mut self, transfer: &Arc<dyn TransferContext>, waker: &Waker) {
        if let Some(inner) = &mut self.inner {
            inner.begin(transfer, waker);
        }
        self.transfer = Some(Arc::downgrade(transfer));
        self.waker.clone_from(waker);
        self.standing_by_since = None;
        // Neither IPC nor a bounce ring checks a fencing token.
        self.is_fenced = transfer.fencing_token().is_some();
        self.may_relist = self.control_address.is_some() && !self.is_fenced;
        let (blocks, has_local_device) = (transfer.blocks(), transfer.has_device_memory());
        self.stages_host_memory =
            self.transport.pins_memory && transfer.may_stage() && self.has_unpinned_memory(blocks);

        let control = self.control.as_ref().filter(|_| self.may_relist);
        let list = control.and_then(ControlClient::region_list);
        let find = |block: Block| list?.find(block.remote_span());
        let has_remote_device = list.is_some()
            && self.transport.device_reach != DeviceReach::Relayed
            && blocks.samples().any(|block| find(block).is_some());
        let first = blocks.samples().next().and_then(find).filter(|_| has_local_device);
        let is_direct = first.zip(control).is_some_and(|(region, it)| it.has_import(region));
        let is_staged = has_local_device || has_remote_device || self.stages_host_memory;
        self.limits = is_staged.then_some(if is_direct { DIRECT } else { STAGED });
        if has_remote_device || has_local_device && self.may_relist && self.is_same_host {
            self.list_regions(false);
        }
    }

    fn limits(&self) -> LaneLimits {
        self.limits.or_else(|| self.inner.as_ref().map(|inner| inner.limits())).unwrap_or(STAGED)
    }

    unsafe fn submit(&mut self, op: Op<'_>) {
        match &mut self.inner {
            // SAFETY: the caller keeps the memory valid until we let go, and the inner lane
            // lets go first.
            Some(inner) if self.limits.is_none() => unsafe { inner.submit(op) },
            _ => self
                .ops
                .push_back(StagedOp { op: op.into_owned(Vec::new()), path: Path::DeviceIpc }),
        }
    }

    fn poll(&mut self) -> Result<Step, LaneError> {
        if self.limits.is_some() { self.step() } else { self.poll_inner() }
    }

    fn is_reusable(&self) -> bool {
        self.inner.as_ref().is_some_and(|inner| inner.is_reusable())
    }

    fn is_stale(&self, idle_time: Duration) -> bool {
        let is_in_the_way = |control: &ControlClient| {
            control.has_ring() && idle_time >= RING_IDLE_TIMEOUT || control.check().is_err()
        };
        self.inner.as_ref().is_none_or(|inner| inner.is_stale(idle_time))
            || self.control.as_ref().is_some_and(is_in_the_way)
    }

    fn parallelism(&self, len: u64, block_count: u64) -> u64 {
        match (&self.inner, self.limits) {
            (None, _) | (_, Some(DIRECT)) => 1,
            (Some(inner), Some(_)) => {
                inner.parallelism(len, block_count).min(len / (2 * BUFFER_LEN))
            }
            (Some(inner), None) => inner.parallelism(len, block_count),
        }
    }

    fn moved_len(&self) -> u64 {
        self.inner.as_ref().map_or(0, |inner| inner.moved_len())
    }

    fn keep_alive(&mut self) {
        let since =
            self.control.as_ref().map(|_| *self.standing_by_since.get_or_insert_with(Instant::now));
        self.control.take_if(|control| {
            control.has_ring() && since.is_some_and(|it| it.elapsed() >= RING_IDLE_TIMEOUT)
        });
        if let Some(inner) = &mut self.inner {
            inner.keep_alive();
        }
    }
}

impl Drop for StagingLane {
    fn drop(&mut self) {
        // A forked child has none of the threads that the chunks would wait for.
        if !self.shared.engine.workers.are_ours() {
            return mem::forget((mem::take(&mut self.chunks), self.control.take()));
        }
        self.abandon(false);
    }
}
