//! Trying every rail to a peer, for `kvferry doctor`.

use crate::{
    Shared,
    control::{ControlTasks, Event, until_idle},
    descriptor::PeerKeys,
    memory::Pinned,
    nic::Port,
    rail::{LIMITS, RailQueue},
    words::Words,
};
use kvferry_core::{
    address::{Block, Direction, LocalAddr, RemoteAddr, word},
    batch::OpId,
    rdma::{gid::Gid, rails::Rail},
    slice::Cursor,
};
use kvferry_hal::{Control, Error, ErrorKind, Memory, Op, Peer, PeerAccess, Region, Reply, Result};
use kvferry_os::executor::{self, Callers, Oneshot};
use std::sync::Arc;

/// Many packets at any MTU.
const READ_LEN_MAX: u64 = 64 << 10;

/// How one rail has done.
pub struct RailReport {
    /// The name of our NIC.
    pub ours: String,
    /// The name of the peer's NIC.
    pub theirs: String,
    /// The bytes that were read, or what failed and the likely cause.
    pub outcome: Result<u64, String>,
}

/// What the trials of all rails share.
struct Trial {
    shared: Arc<Shared>,
    tasks: Arc<ControlTasks>,
    control: Arc<dyn Control>,
    known: PeerKeys,
    /// What each queue pair reads, unless the peer has no memory.
    block: Option<Block>,
}

/// Opens a rail from each of our NICs to each of the peer's, and reads over all its queue pairs.
pub(crate) fn check_rails(shared: &Arc<Shared>, peer: &Peer) -> Result<Vec<RailReport>> {
    let callers = Callers::new(None)?;
    let fetch = PeerKeys::fetch(&*peer.control, &peer.descriptor, None);
    let timeout = shared.engine.timeout;
    let known = callers.block_on(executor::try_within(timeout, fetch))?;
    let buffer = Words::new(word(READ_LEN_MAX) / size_of::<u64>())?;
    let local = LocalAddr(buffer.span().start);
    let source = peer.descriptor.buffers.iter().find(|it| it.length > 0 && !it.rkey.is_empty());
    let block = source.map(|it| Block {
        local,
        remote: RemoteAddr(it.addr),
        len: it.length.min(READ_LEN_MAX),
    });
    let tasks = ControlTasks::new(shared, &known.peer)?;
    let trial = Arc::new(Trial {
        shared: shared.clone(),
        tasks,
        control: peer.control.clone(),
        known,
        block,
    });
    // SAFETY: the region is used only to pin the buffer, which is unpinned before it is dropped.
    let region = unsafe { Region::new(buffer.span(), Memory::Host) };
    let region = region.with_peer_access(PeerAccess::None);
    shared.memory.add(Pinned::new(&shared.nics, &shared.matrix, &region, None)?);
    let reports = callers.block_on(async { Ok(trial.run().await) });
    shared.memory.remove(local);
    reports
}

impl Trial {
    /// All rails are tried at once, since one that fails takes seconds.
    async fn run(self: &Arc<Self>) -> Vec<RailReport> {
        let mut started = Vec::new();
        for local in 0..self.shared.nics.len() {
            for remote in 0..self.known.peer.nics.len() {
                let (trial, rail, (send, outcome)) =
                    (self.clone(), Rail { local, remote }, Oneshot::new());
                self.shared.engine.workers.spawn(async move { send(trial.check(rail).await) });
                started.push((rail, outcome));
            }
        }
        let mut reports = Vec::new();
        for (Rail { local, remote }, outcome) in started {
            reports.push(RailReport {
                ours: self.shared.nics[local].name.clone(),
                theirs: self.known.peer.nics[remote].0.clone(),
                outcome: outcome.get().await,
            });
        }
        reports
    }

    async fn check(&self, rail: Rail) -> Result<u64, String> {
        let (peer, timeout) = (&self.known.peer, self.shared.engine.timeout);
        let theirs = peer.nics[rail.remote].1;
        let port = self.shared.nics[rail.local].port(Some(theirs));
        let port = port.map_err(|fault| Error::from(fault).to_string())?;
        let opening = self.tasks.open_rail(rail, peer, &*self.control);
        let error = match executor::within(timeout, opening).await {
            Some(Event::Opened(_, Reply { body: mut queue, .. })) => {
                let read = executor::try_within(timeout, self.read(&mut queue)).await;
                return read.map_err(|error| {
                    if !matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::TimedOut) {
                        return error.to_string();
                    }
                    let cause = "small packets pass, so a switch's MTU is probably below the NICs'";
                    format!("{error}; {cause}; try MC_MTU=1024")
                });
            }
            Some(Event::Unanswered(_, error)) => return Err(error.to_string()),
            Some(Event::Failed(_, error)) => error,
            _ => Error::timed_out(timeout),
        };
        Err(format!("{error}; {}", likely_cause(port, theirs)))
    }

    async fn read(&self, queue: &mut RailQueue) -> Result<u64> {
        let Some(block) = self.block else { return Ok(0) };
        queue.set_keys(self.known.keys.clone());
        let (blocks, pair_count) = (vec![block], queue.pair_numbers().len() as u64);
        for number in 0..pair_count {
            let pieces = Cursor::default().cut(&blocks, LIMITS.slice).pieces(&blocks);
            // SAFETY: the NIC reaches the buffer only while it is pinned, and nothing else uses it.
            unsafe {
                queue.submit(Op::new(OpId::numbered(number), Direction::Read, pieces, None))
            }?;
        }
        until_idle(queue).await.map(|()| pair_count * block.len)
    }
}

/// Why no packet passes between `ours` and the GID `theirs`.
fn likely_cause(ours: Port, theirs: Gid) -> &'static str {
    let gid = ours.address.gid;
    if theirs == Gid::default() {
        "the peer's link was down when it started"
    } else if ours.address.lid > 0 {
        "on InfiniBand, the two ends must share a subnet and a partition (MC_PKEY_INDEX)"
    } else if ours.is_foreign {
        "our GID is of another network namespace; give the pod an interface on that NIC"
    } else if (gid.is_ipv4(), gid.is_link_local()) != (theirs.is_ipv4(), theirs.is_link_local()) {
        "the two GIDs are of different kinds; check each end's addresses and MC_GID_INDEX"
    } else if gid.is_link_local() {
        "link-local GIDs pass no router; give both interfaces an IP address"
    } else {
        "check the peer's link, the route between the two addresses, and that UDP port 4791 is open"
    }
}
