//! A lane of any transport, made to take device memory at either end.
//!
//! A job of host memory passes straight through. Any other is cut into `load`s, several of which
//! are under way at once, each on another leg of its trip.

mod faults;
mod load;
mod locator;
mod plan;

pub(super) use locator::Locator;

use super::{
    desk::Desk,
    slot::{RING_LEN, SLOT_LEN},
};
use crate::{
    Block, Direction, Error, ErrorKind, Path, Result, listen,
    node::Node,
    owner::Owner,
    transfer::{Job, Link},
};
use kvferry_core::{
    address::FencingToken, batch::OpId, frame::native::SPAN_COUNT_MAX, slice::SliceLimits,
};
use kvferry_hal::{Fault, Lane, LaneLimits, Op, Step, Wait};
use kvferry_hal_tcp::{Dialect, Route};
use load::{Load, Trip};
use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, Weak},
    task::{Poll, Waker},
    time::{Duration, Instant},
};

/// A TCP lane takes these too, as a detour must.
const STAGED: LaneLimits = LaneLimits {
    slice: SliceLimits { piece_count_max: SPAN_COUNT_MAX, len_max: SLOT_LEN },
    op_count_max: RING_LEN,
};
/// Between devices, a slot's worth takes less time than it does to wake a thread.
const DIRECT: LaneLimits = LaneLimits {
    slice: SliceLimits { piece_count_max: 4096, len_max: 512 << 20 },
    op_count_max: 4,
};
/// A target has only so many windows.
const WINDOW_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

struct DeviceLink {
    /// First, so that it has let go of the loads' slots when they drop. `None` once it is spent.
    lane: Option<Box<dyn Link>>,
    /// What the lane was when it opened.
    transport: Path,
    loads: Vec<Load>,
    orders: VecDeque<Order>,
    desk: Option<Desk>,
    node: Weak<Node>,
    owner: Owner,
    peer: String,
    /// To the peer's data port, if it has a desk.
    route: Option<Route>,
    /// Whether the peer may be on this host.
    is_near: bool,
    job: JobState,
    /// For the op ids of the lane.
    op_count: u64,
    /// That of the operation that completed last.
    path: Path,
    /// What the last fault stands for.
    error: Option<Error>,
    wants_retry: bool,
    /// Where the last fault's operations are to go instead.
    detour: Option<Route>,
}

struct JobState {
    handle: Weak<Job>,
    waker: Waker,
    /// `None` if operations pass straight through.
    limits: Option<LaneLimits>,
    /// Whether a refusal is worth a new survey.
    may_resurvey: bool,
    /// Whether NICs are given our devices' memory.
    uses_gpu_direct: bool,
}

/// An operation that has not completed.
struct Order {
    op_id: OpId,
    direction: Direction,
    fencing_token: Option<FencingToken>,
    /// Empty once they are cut into loads.
    blocks: Vec<Block>,
    path: Path,
}

/// `route` leads to the peer, if that has a desk. With no device at either end, it returns `lane`.
pub(crate) fn wrap(
    node: &Arc<Node>,
    peer: &str,
    lane: Box<dyn Link>,
    route: Option<Route>,
) -> Box<dyn Link> {
    let transport = lane.path();
    // Over TCP, the peer's devices are its own affair.
    if !node.registry.devices.is_on() && (route.is_none() || transport == Path::Tcp) {
        return lane;
    }
    Box::new(DeviceLink {
        lane: Some(lane),
        transport,
        loads: Vec::new(),
        orders: VecDeque::new(),
        desk: None,
        node: Arc::downgrade(node),
        owner: node.owner,
        peer: peer.into(),
        is_near: node.config.same_host
            && route.is_some_and(|it| listen::is_our_ip(it.address.ip())),
        route,
        job: JobState {
            handle: Weak::new(),
            waker: Waker::noop().clone(),
            limits: None,
            may_resurvey: false,
            uses_gpu_direct: false,
        },
        op_count: 0,
        path: transport,
        error: None,
        wants_retry: false,
        detour: None,
    })
}

impl DeviceLink {
    /// Sees to it that there is a desk, with a survey on its way if it needs one.
    fn survey(&mut self, is_doubted: bool) {
        if let (Some(node), Some(Route { address, dialect: Dialect::Native { instance } })) =
            (self.node.upgrade(), self.route)
        {
            self.desk.take_if(|desk| desk.check().is_err());
            self.desk
                .get_or_insert_with(|| Desk::open(&node, address, instance, self.is_near))
                .refresh(is_doubted);
        }
    }

    /// Does all but poll the lane. True if anything moved on.
    fn advance(&mut self) -> Result<bool> {
        let closed = || Error::new(ErrorKind::Cancelled, "the engine was closed");
        let (node, lane) = self.node.upgrade().zip(self.lane.as_mut()).ok_or_else(closed)?;
        let Self { desk, job: JobState { handle, waker, uses_gpu_direct, .. }, transport, .. } =
            self;
        if desk
            .as_mut()
            .map_or(Poll::Ready(Ok(())), |desk| desk.poll_survey(&node, waker))?
            .is_pending()
        {
            return Ok(false);
        }
        let ways = plan::Ways {
            node: &node,
            desk: desk.as_ref(),
            transport: *transport,
            uses_gpu_direct: *uses_gpu_direct,
        };
        for order in self.orders.iter_mut().filter(|order| !order.blocks.is_empty()) {
            let Poll::Ready(loads) = ways.plan(order, waker)? else { break };
            self.loads.extend(loads);
            order.blocks.clear();
        }
        let job = (&*waker, handle.upgrade().ok_or_else(closed)?.deadline());
        let mut trip = Trip::new(&mut **lane, desk.as_mut(), &self.loads, &mut self.op_count, job);
        let moved =
            self.loads.iter_mut().try_fold(false, |any, load| Ok(load.advance(&mut trip)? || any));
        if let Some(cause) = trip.window_error {
            let peer = &self.peer;
            node.registry.devices.missing_window.warn(format_args!(
                "the devices of {peer:?} are reached by TCP, which is slower: {cause}"
            ));
            self.detour = self.route;
        }
        self.loads.retain(|load| !load.is_done());
        moved
    }

    fn step(&mut self) -> std::result::Result<Step, Fault> {
        let has_moved = self.advance().map_err(|error| self.fail(error))?;
        let is_done = |order: &Order| {
            order.blocks.is_empty() && self.loads.iter().all(|load| load.order != order.op_id)
        };
        if let Some(order) =
            self.orders.iter().position(is_done).and_then(|at| self.orders.remove(at))
        {
            self.path = order.path;
            return Ok(Step::Completed(order.op_id));
        }
        let step =
            if self.loads.iter().any(Load::is_on_lane) { self.poll_lane()? } else { Step::Idle };
        Ok(match step {
            Step::Completed(op_id) => {
                let order = self
                    .loads
                    .iter_mut()
                    .find_map(|load| load.complete(op_id).then_some(load.order));
                let order = self.orders.iter_mut().find(|it| Some(it.op_id) == order);
                order.into_iter().for_each(|order| order.path = order.path.or_slower(self.path));
                Step::Progress
            }
            _ if has_moved => Step::Progress,
            Step::Idle if !self.orders.is_empty() => Step::Blocked(Wait::NOTHING),
            step => step,
        })
    }
}

impl Lane for DeviceLink {
    fn limits(&self) -> LaneLimits {
        self.job.limits.or_else(|| self.lane.as_ref().map(|lane| lane.limits())).unwrap_or(STAGED)
    }

    unsafe fn submit(&mut self, op: Op<'_>) {
        match &mut self.lane {
            // SAFETY: the caller's duty is the same.
            Some(lane) if self.job.limits.is_none() => unsafe { lane.submit(op) },
            _ => {
                let Op { op_id, direction, pieces, fencing_token, .. } = op;
                let (blocks, path) = (pieces.collect(), Path::DeviceIpc);
                self.orders.push_back(Order { op_id, direction, fencing_token, blocks, path });
            }
        }
    }

    fn poll(&mut self) -> std::result::Result<Step, Fault> {
        if self.job.limits.is_some() { self.step() } else { self.poll_lane() }
    }

    fn moved_len(&self) -> u64 {
        self.lane.as_ref().map_or(0, |lane| lane.moved_len())
    }

    fn is_reusable(&self) -> bool {
        self.lane.as_ref().is_some_and(|lane| lane.is_reusable())
    }
}

impl Link for DeviceLink {
    fn begin(&mut self, job: &Arc<Job>, waker: &Waker) {
        self.lane.iter_mut().for_each(|lane| lane.begin(job, waker));
        self.job.handle = Arc::downgrade(job);
        self.job.waker.clone_from(waker);
        self.detour = None;
        // What has a fencing token is a store's, and lies in host memory.
        let may_be_far = self.route.is_some() && job.fencing_token.is_none();
        self.job.may_resurvey = may_be_far;
        self.job.uses_gpu_direct = self.transport == Path::Rdma;

        let survey = self.desk.as_ref().and_then(Desk::survey).filter(|_| may_be_far);
        let find = |block: &Block| survey?.find(block.remote_span());
        let needs_help = survey.is_some() && self.transport != Path::Tcp;
        let is_far = needs_help && job.blocks.iter().any(|block| find(block).is_some());
        let first = job.blocks.first().and_then(find).filter(|_| job.has_device_memory);
        let is_direct = first.zip(self.desk.as_ref()).is_some_and(|(it, desk)| desk.has_loan(it));
        self.job.limits =
            (job.has_device_memory || is_far).then_some(if is_direct { DIRECT } else { STAGED });
        if is_far || job.has_device_memory && may_be_far && self.is_near {
            self.survey(false);
        }
    }

    fn path(&self) -> Path {
        self.path
    }

    fn share_count(&self, len: u64, block_count: u64) -> u64 {
        let lane = self.lane.as_ref().filter(|_| self.job.limits != Some(DIRECT));
        let count = lane.map_or(1, |lane| lane.share_count(len, block_count));
        if self.job.limits.is_some() { count.min(len / (2 * SLOT_LEN)) } else { count }
    }

    fn is_stale(&self, since: Instant) -> bool {
        let is_in_the_way = |desk: &Desk| {
            desk.has_window() && since.elapsed() >= WINDOW_IDLE_TIMEOUT || desk.check().is_err()
        };
        self.lane.as_ref().is_none_or(|lane| lane.is_stale(since))
            || self.desk.as_ref().is_some_and(is_in_the_way)
    }

    /// After each fault it has dropped the lane, unless that is idle.
    fn survives_faults(&self) -> bool {
        self.is_reusable()
    }

    fn detour(&self) -> Option<Route> {
        self.detour
    }

    fn take_retry_count(&mut self) -> usize {
        self.lane.as_mut().map_or(0, |lane| lane.take_retry_count())
    }

    fn wants_retry(&mut self) -> bool {
        mem::take(&mut self.wants_retry)
    }

    fn explain(&mut self, fault: Fault) -> Error {
        self.error.take().unwrap_or_else(|| crate::error::from_fault(fault))
    }
}
