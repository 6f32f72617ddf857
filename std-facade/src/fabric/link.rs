//! All rails to one peer, as one lane. It stripes slices over them, sends again what a broken rail
//! had, and with none left uses TCP.

mod news;
mod sending;

use super::{
    Shared,
    errands::Errands,
    parcel::Parcel,
    shared,
    tracks::{Finding, Tracks},
    view::View,
};
use crate::{
    Block, Direction, Error, ErrorKind, LocalAddr, Path, Result,
    control::Descriptor,
    discovery::Contact,
    error::from_fault,
    node::Node,
    runtime::{self, Answer, SPIN},
    transfer::{Job, Link, hold},
};
use kvferry_core::rdma::{
    Affinity,
    rails::{Choice, Rail, Rails},
};
use kvferry_hal::{Fault, FaultKind, Lane, LaneLimits, Op, Step};
use kvferry_hal_rdma::RdmaLane;
use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    task::Waker,
    time::{Duration, Instant},
};

/// One core posts this many blocks in about 1 ms, and a NIC takes longer for them.
const SHARE_BLOCK_COUNT_MIN: u64 = 32_768;
const SHARE_LEN_MIN: u64 = 1 << 30;
/// Queue pairs are slow to make, and cheap to keep.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long an abandoned write's packets are given to land, if the peer cannot be told to refuse them.
const PACKET_LIFETIME: Duration = Duration::from_millis(250);

struct RdmaLink {
    tracks: Tracks,
    /// For a kvferry peer. It also tells at once when that is gone.
    tcp: Option<Box<dyn Link>>,
    /// After `tcp`, which may touch their memory until it is dropped.
    tcp_parcels: Vec<Parcel>,
    waiting: VecDeque<Parcel>,
    spare_lists: Vec<Vec<Block>>,
    rails: Box<Rails>,
    view: View,
    contact: Arc<Contact>,
    errands: Arc<Errands>,
    shared: Arc<Shared>,
    opened_at: Instant,
    /// When a slice was last sent or completed.
    stirred_at: Instant,
    /// Since when a slice has waited for a rail to open.
    stalled_at: Option<Instant>,
    /// When rails last proved to open but not to carry.
    shunned_at: Option<Instant>,
    /// How many broken rails the peer is being told of.
    leaving_count: usize,
    /// Whether it has confirmed each. They are kept until the count is zero.
    leaving: Vec<Answer<bool>>,
    retry_count: usize,
    /// That of the slice that completed last.
    path: Path,
    /// Why a rail last failed.
    last_loss: Option<Error>,
    /// What the link's last fault stands for.
    error: Option<Error>,
    job: Weak<Job>,
    may_stage: bool,
    is_viewing: bool,
    is_on_tcp: bool,
    /// Whether a slice has completed since the link was idle.
    has_delivered: bool,
    is_spent: bool,
}

/// Returns once the rails that the first regions need are up, or have failed.
pub(crate) async fn open(
    node: &Arc<Node>,
    peer: &str,
    contact: Arc<Contact>,
    descriptor: Descriptor,
    tcp: Option<Box<dyn Link>>,
) -> Result<Box<dyn Link>> {
    let shared = shared(&node.fabric)?.clone();
    let (view, rdma) = (View::fetch(&node.config, &contact, descriptor, None).await?, &shared.rdma);
    let twin = |nic: usize| {
        view.profile.nics.iter().position(|it| Some(&it.0) == rdma.nics().get(nic).map(|it| &it.0))
    };
    let first = rdma.listings(0, 1).pop().and_then(|it| rdma.affinity(LocalAddr(it.span.start)));
    let usual = (first.unwrap_or(Affinity::any(rdma.nics().len())), view.usual_affinity);
    let errands = Errands::new(node, &shared, peer, &view.profile)?;
    let mut link = Box::new(RdmaLink {
        tracks: Tracks::new(&errands.bell)?,
        tcp,
        tcp_parcels: Vec::new(),
        waiting: VecDeque::new(),
        spare_lists: Vec::new(),
        rails: Box::new(Rails::new(twin, node.identity.instance.to_le_bytes()[0])),
        view,
        contact,
        errands,
        shared,
        opened_at: Instant::now(),
        stirred_at: Instant::now(),
        stalled_at: None,
        shunned_at: None,
        leaving_count: 0,
        leaving: Vec::new(),
        retry_count: 0,
        path: Path::Rdma,
        last_loss: None,
        error: None,
        job: Weak::new(),
        may_stage: false,
        is_viewing: false,
        is_on_tcp: false,
        has_delivered: false,
        is_spent: false,
    });
    loop {
        link.tracks.hush();
        link.read_news()?;
        match link.choose(usual) {
            Choice::Wait => runtime::until(link.tracks.event()).await,
            Choice::NoneLeft if link.tcp.is_none() => return Err(link.no_rail_left()),
            Choice::Take(_) | Choice::NoneLeft => return Ok(link),
        }
    }
}

impl RdmaLink {
    fn step(&mut self) -> Result<Step> {
        let may_sleep = self.stirred_at.elapsed() > SPIN;
        if may_sleep {
            self.tracks.hush();
        }
        self.read_news()?;
        let has_sent = self.send_waiting()?;
        if !self.tcp_parcels.is_empty() {
            return self.step_tcp();
        }
        match self.tracks.look(may_sleep && !has_sent) {
            Finding::Carried(rail, parcel) => {
                self.rails.carried(rail);
                Ok(self.deliver(parcel, Path::Rdma))
            }
            Finding::Broken(rail, fault, parcels) => {
                self.recover(rail, fault, parcels).map(|()| Step::Progress)
            }
            Finding::Nothing if self.is_idle() => Ok(Step::Idle),
            Finding::Nothing if may_sleep && !has_sent => Ok(Step::Blocked(self.tracks.event())),
            Finding::Nothing | Finding::Progress => Ok(Step::Progress),
        }
    }

    fn step_tcp(&mut self) -> Result<Step> {
        let step =
            self.tcp.as_mut().map_or(Ok(Step::Idle), |tcp| tcp.poll()).map_err(from_fault)?;
        let Step::Completed(op_id) = step else { return Ok(step) };
        let Some(at) = self.tcp_parcels.iter().position(|it| it.op_id() == op_id) else {
            return Ok(Step::Progress);
        };
        let parcel = self.tcp_parcels.swap_remove(at);
        Ok(self.deliver(parcel, Path::Tcp))
    }

    fn deliver(&mut self, parcel: Parcel, path: Path) -> Step {
        // Told only now, since with a dead peer TCP fails too.
        match (std::mem::replace(&mut self.path, path), &self.errands.peer) {
            (before, _) if before == path => {}
            (Path::Tcp, peer) => log::info!("{peer:?} is reached by RDMA again"),
            (_, peer) => {
                let cause = self.no_rail_left();
                self.shared
                    .fallbacks
                    .warn(format_args!("{peer:?} is reached by TCP, which is slower: {cause}"));
            }
        }
        let op_id = parcel.op_id();
        self.spare_lists.push(parcel.finish());
        (self.has_delivered, self.stirred_at) = (true, Instant::now());
        Step::Completed(op_id)
    }

    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.tcp_parcels.is_empty() && !self.tracks.is_busy()
    }

    /// Lets go of every slice. The rails that have none stay.
    fn abandon(&mut self) {
        for (rail, parcels) in self.tracks.close(false) {
            self.rails.closed(rail);
            if parcels[0].direction == Direction::Write && parcels[0].fencing_token.is_none() {
                self.leave(rail);
            }
        }
        // A put that fails is fenced by its holder.
        if self.job.upgrade().is_some_and(|job| job.fencing_token.is_none()) {
            let end = Instant::now() + PACKET_LIFETIME;
            for has_left in &self.leaving {
                let has_left = has_left.clone();
                hold((&self.errands.node, &self.job), end, |_| async move { has_left.get().await });
            }
        }
        if !self.tcp_parcels.is_empty() {
            (self.tcp, self.is_spent) = (None, true);
        }
        self.tcp_parcels.clear();
        self.waiting.clear();
    }

    /// Has the peer destroy its end of a rail whose packets may only be held up, and must not land
    /// later. Nothing is sent meanwhile.
    fn leave(&mut self, rail: Rail) {
        self.leaving_count += 1;
        self.leaving.push(self.errands.leave(
            rail,
            self.view.profile.clone(),
            self.contact.clone(),
        ));
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        self.abandon();
    }
}

impl Lane for RdmaLink {
    fn limits(&self) -> LaneLimits {
        RdmaLane::LIMITS
    }

    unsafe fn submit(&mut self, op: Op<'_>) {
        self.has_delivered &= !self.is_idle();
        // SAFETY: the caller's duty is the same.
        let parcel = unsafe { Parcel::new(op, self.spare_lists.pop().unwrap_or_default()) };
        self.stirred_at = parcel.submitted_at;
        self.waiting.push_back(parcel);
    }

    fn poll(&mut self) -> std::result::Result<Step, Fault> {
        self.step().map_err(|error| {
            self.abandon();
            // The caller's mistakes leave the link fit for others.
            self.is_spent |= !matches!(
                error.kind(),
                ErrorKind::Refused | ErrorKind::InvalidInput | ErrorKind::Device
            );
            self.error = Some(error);
            Fault::new(FaultKind::Disconnected, "the RDMA link has failed")
        })
    }

    fn moved_len(&self) -> u64 {
        self.tcp.as_ref().map_or(0, |tcp| tcp.moved_len())
    }

    fn is_reusable(&self) -> bool {
        !self.is_spent && self.tcp.as_ref().is_none_or(|tcp| tcp.is_reusable())
    }
}

impl Link for RdmaLink {
    fn take_retry_count(&mut self) -> usize {
        std::mem::take(&mut self.retry_count)
    }

    fn path(&self) -> Path {
        self.path
    }

    fn share_count(&self, len: u64, block_count: u64) -> u64 {
        (len / SHARE_LEN_MIN).max(block_count / SHARE_BLOCK_COUNT_MIN)
    }

    fn is_stale(&self, since: Instant) -> bool {
        since.elapsed() >= IDLE_TIMEOUT || !self.is_reusable()
    }

    fn survives_faults(&self) -> bool {
        self.is_reusable()
    }

    fn begin(&mut self, job: &Arc<Job>, waker: &Waker) {
        (self.job, self.may_stage) = (Arc::downgrade(job), job.may_stage);
        self.tcp.iter_mut().for_each(|tcp| tcp.begin(job, waker));
    }

    fn explain(&mut self, fault: Fault) -> Error {
        self.error.take().unwrap_or_else(|| from_fault(fault))
    }
}
