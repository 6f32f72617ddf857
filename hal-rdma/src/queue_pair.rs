//! A reliable connection's queue pair, with the attributes that Mooncake peers expect.

use crate::{
    Settings,
    completions::Completions,
    handle::{Handle, check},
    nic::{Address, Nic, Port},
    registration::REMOTE_ACCESS,
    sys::*,
};
use kvferry_hal::Fault;
use kvferry_os::panic::Unpoisoned;
use nix::libc;
use std::{ffi::c_int, ptr, sync::Arc};

/// The verbs encoding of 67 ms for each try.
const ACK_TIMEOUT: u8 = 14;
const READS_UNDER_WAY_MAX: u32 = 16;
const HOP_LIMIT: u8 = 16;
const SEQUENCE_MASK: u32 = (1 << 24) - 1;

/// What one end tells the other in a handshake.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Endpoint {
    /// The address of its NIC.
    pub(crate) address: Address,
    /// The numbers of its queue pairs.
    pub(crate) queue_pairs: Vec<u32>,
    /// The most payload that it takes in a packet.
    pub(crate) mtu: u32,
}

/// Once it is dropped, the NIC does nothing more for it, as requester or as responder.
pub(crate) struct QueuePair {
    nic: Arc<Nic>,
    handle: Handle<ibv_qp>,
    post_send: Option<PostSend>,
    completions: Arc<Completions>,
}

impl QueuePair {
    /// It takes `depth` requests at once, each with `part_count` local parts.
    pub(crate) fn new(
        nic: &Arc<Nic>,
        completions: Arc<Completions>,
        depth: u32,
        part_count: u32,
    ) -> Result<Self, Fault> {
        let cap = ibv_qp_cap {
            max_send_wr: depth,
            max_send_sge: part_count,
            max_recv_wr: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let (send_cq, recv_cq) = (completions.queue.raw(), completions.queue.raw());
        let mut shape =
            ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type: IBV_QPT_RC, ..Default::default() };
        // SAFETY: the domain and the completion queue outlive the pair.
        let pair = unsafe { (nic.verbs.ibv_create_qp)(nic.domain.raw(), &mut shape) };
        let handle = Handle::made(pair, "the NIC has no queue pair to spare")?;
        Ok(Self { nic: nic.clone(), handle, post_send: nic.operations().post_send, completions })
    }

    pub(crate) fn number(&self) -> u32 {
        // SAFETY: the pair is alive, and its number never changes.
        unsafe { (*self.handle.raw()).qp_num }
    }

    /// Gives the new `pairs` of one rail their port and their partition. The peer may read and
    /// write through them only if this end `is_target`.
    ///
    /// In this step a bonded NIC gives out its physical ports in turn. So no other rail's pairs may
    /// come in between, or all of these could get the same port.
    pub(crate) fn initialize_together<'a>(
        nic: &Nic,
        mut pairs: impl Iterator<Item = &'a Self>,
        is_target: bool,
    ) -> Result<(), Fault> {
        let attributes = ibv_qp_attr {
            port_num: nic.settings.port,
            pkey_index: nic.settings.partition_index,
            qp_access_flags: if is_target { REMOTE_ACCESS } else { 0 },
            ..Default::default()
        };
        let mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        let cause = "the NIC does not set a queue pair up; check MC_PKEY_INDEX";
        let _turn = nic.initializing.lock().unpoisoned();
        pairs.try_for_each(|pair| check(pair.enter(IBV_QPS_INIT, attributes, mask), cause))
    }

    /// Joins it to the pair of `peer` that has `number`. Both count packets from `sequence` on.
    pub(crate) fn connect(
        &self,
        port: Port,
        (peer, number): (&Endpoint, u32),
        sequence: u32,
    ) -> Result<(), Fault> {
        let Settings { port: port_num, traffic_class, service_level, retry_count, .. } =
            self.nic.settings;
        let read_count = |limit: u32| limit.min(READS_UNDER_WAY_MAX).try_into().unwrap_or(1);
        let grh = ibv_global_route {
            dgid: std::array::from_fn(|at| {
                u64::from_ne_bytes(peer.address.gid.0.as_chunks().0[at])
            }),
            flow_label: 0,
            sgid_index: port.gid_index,
            hop_limit: HOP_LIMIT,
            traffic_class,
        };
        let (dlid, sl) = (peer.address.lid, service_level);
        let attributes = ibv_qp_attr {
            ah_attr: ibv_ah_attr { grh, dlid, sl, is_global: 1, port_num, ..Default::default() },
            path_mtu: port.mtu.min(peer.mtu).max(256).ilog2() - 7,
            dest_qp_num: number,
            rq_psn: sequence & SEQUENCE_MASK,
            sq_psn: sequence & SEQUENCE_MASK,
            max_dest_rd_atomic: read_count(self.nic.limits.max_qp_rd_atom),
            max_rd_atomic: read_count(self.nic.limits.max_qp_init_rd_atom),
            min_rnr_timer: 12,
            timeout: ACK_TIMEOUT,
            retry_cnt: retry_count,
            rnr_retry: 7,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let receiving = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        let steps = [
            (IBV_QPS_RTR, path | receiving),
            (IBV_QPS_RTS, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC),
        ];
        let cause = "the NIC finds no path to the other end; check the routes and MC_GID_INDEX";
        steps
            .into_iter()
            .try_for_each(|(state, mask)| check(self.enter(state, attributes, mask), cause))
    }

    fn enter(&self, qp_state: u32, attributes: ibv_qp_attr, mask: c_int) -> c_int {
        let mut attributes = ibv_qp_attr { qp_state, ..attributes };
        // SAFETY: the pair is alive.
        unsafe {
            (self.nic.verbs.ibv_modify_qp)(self.handle.raw(), &mut attributes, IBV_QP_STATE | mask)
        }
    }

    /// Posts the list that starts at `first`, with one doorbell.
    ///
    /// # Safety
    /// The list and its parts must be valid. The memory that they name must be free for the NIC to
    /// use until they complete or the pair is dropped.
    pub(crate) unsafe fn post(&self, first: *mut ibv_send_wr) -> Result<(), Fault> {
        // SAFETY: the caller keeps the list and its memory valid, and the pair is alive.
        let post = |post: PostSend| unsafe { post(self.handle.raw(), first, &mut ptr::null_mut()) };
        check(self.post_send.map_or(libc::ENOSYS, post), "the NIC does not take a work request")
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.handle.is_inherited() {
            return;
        }
        // The error state flushes what is queued, and the destruction waits for the NIC to let go.
        self.enter(IBV_QPS_ERR, ibv_qp_attr::default(), 0);
        // SAFETY: we own the pair, and nothing uses it after this drop.
        unsafe { (self.nic.verbs.ibv_destroy_qp)(self.handle.raw()) };
        // Some NICs mark the error state with a completion, and these would fill a shared queue.
        let _ = self.completions.poll(drop);
    }
}
