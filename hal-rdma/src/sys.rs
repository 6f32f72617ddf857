//! The part of libibverbs' binary interface that we use, under its own names. A test compares each
//! offset, size and constant with the installed header.

#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_void};

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub(crate) const $name: $type = $value;)*

        #[cfg(test)]
        const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

/// A field that starts with `_` stands for some that we skip. A struct that has `..` is the
/// library's to allocate, and goes on beyond what we declare.
macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty,)* $(.. $rest:literal)? })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub(crate) struct $name { $(pub(crate) $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: the struct holds only numbers, raw pointers and optional functions.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        const STRUCTS: &[tests::Layout] = &[$(tests::Layout {
            name: stringify!($name),
            size: size_of::<$name>(),
            is_whole: stringify!($($rest)?).is_empty(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        }),*];
    };
}

constants! {
    IBV_ACCESS_LOCAL_WRITE: u32 = 1;
    IBV_ACCESS_REMOTE_WRITE: u32 = 1 << 1;
    IBV_ACCESS_REMOTE_READ: u32 = 1 << 2;
    IBV_ACCESS_RELAXED_ORDERING: u32 = 1 << 20;
    IBV_FORK_UNNEEDED: u32 = 2;
    IBV_GID_TYPE_IB: u32 = 0;
    IBV_GID_TYPE_ROCE_V1: u32 = 1;
    IBV_PORT_ACTIVE: u32 = 4;
    IBV_QPS_INIT: u32 = 1;
    IBV_QPS_RTR: u32 = 2;
    IBV_QPS_RTS: u32 = 3;
    IBV_QPS_ERR: u32 = 6;
    IBV_QPT_RC: u32 = 2;
    IBV_QP_STATE: c_int = 1;
    IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    IBV_QP_PORT: c_int = 1 << 5;
    IBV_QP_AV: c_int = 1 << 7;
    IBV_QP_PATH_MTU: c_int = 1 << 8;
    IBV_QP_TIMEOUT: c_int = 1 << 9;
    IBV_QP_RETRY_CNT: c_int = 1 << 10;
    IBV_QP_RNR_RETRY: c_int = 1 << 11;
    IBV_QP_RQ_PSN: c_int = 1 << 12;
    IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
    IBV_QP_SQ_PSN: c_int = 1 << 16;
    IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    IBV_QP_DEST_QPN: c_int = 1 << 20;
    IBV_SEND_FENCE: u32 = 1;
    IBV_SEND_SIGNALED: u32 = 1 << 1;
    IBV_WC_SUCCESS: u32 = 0;
    IBV_WC_LOC_PROT_ERR: u32 = 4;
    IBV_WC_WR_FLUSH_ERR: u32 = 5;
    IBV_WC_REM_ACCESS_ERR: u32 = 10;
    IBV_WC_RETRY_EXC_ERR: u32 = 12;
    IBV_WR_RDMA_WRITE: u32 = 0;
    IBV_WR_RDMA_READ: u32 = 4;
}

pub(crate) type ibv_device = c_void;
pub(crate) type ibv_pd = c_void;
pub(crate) type ibv_cq = c_void;

pub(crate) type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
pub(crate) type ReqNotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
pub(crate) type PostSend =
    unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

structs! {
    ibv_context_ops {
        _earlier: [usize; 11], poll_cq: Option<PollCq>, req_notify_cq: Option<ReqNotifyCq>,
        _between: [usize; 12], post_send: Option<PostSend>, _later: [usize; 6],
    }
    ibv_context { device: *mut ibv_device, ops: ibv_context_ops, .. "more" }
    ibv_comp_channel { context: *mut ibv_context, fd: c_int, .. "more" }
    ibv_mr { _earlier: [usize; 4], handle: u32, lkey: u32, rkey: u32, }
    ibv_qp { _earlier: [usize; 6], handle: u32, qp_num: u32, .. "more" }
    ibv_device_attr {
        _earlier: [u64; 10], max_mr_size: u64, page_size_cap: u64, vendor_id: u32,
        _ids: [u32; 2], max_qp: u32, max_qp_wr: u32,
        device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32,
        _counts: [u32; 2], max_qp_rd_atom: u32, _totals: [u32; 2], max_qp_init_rd_atom: u32,
        _later: [u8; 67], phys_port_cnt: u8,
    }
    ibv_port_attr {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: u32, _between: [u8; 18], lid: u16,
        _later: [u8; 28], .. "it has grown, and this leaves room"
    }
    ibv_gid_entry { gid: [u64; 2], gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32, }
    ibv_qp_cap {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }
    ibv_qp_init_attr {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut c_void,
        cap: ibv_qp_cap, qp_type: u32, sq_sig_all: c_int,
    }
    ibv_global_route {
        dgid: [u64; 2], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
    }
    ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8,
        port_num: u8,
    }
    ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, _earlier: [u32; 2], rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, cap: ibv_qp_cap, ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr, pkey_index: u16, _between: [u8; 4], max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8,
        rnr_retry: u8, _later: [u8; 7],
    }
    ibv_sge { addr: u64, length: u32, lkey: u32, }
    ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: u32, opcode: u32,
        send_flags: u32, imm_data: u32, remote_addr: u64, rkey: u32, _later: [u32; 19],
    }
    ibv_wc { wr_id: u64, status: u32, _later: [u32; 9], }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{
        io::Write,
        process::{Command, Stdio},
    };

    pub(super) struct Layout {
        pub(super) name: &'static str,
        pub(super) size: usize,
        pub(super) is_whole: bool,
        pub(super) fields: &'static [(&'static str, usize, usize)],
    }

    #[test]
    fn declarations_match_the_header() {
        let mut claims: Vec<_> =
            CONSTANTS.iter().map(|it| format!("{} == {}", it.0, it.1)).collect();
        claims.push(format!("sizeof(struct ibv_port_attr) <= {}", size_of::<ibv_port_attr>()));
        for Layout { name, size, is_whole, fields } in STRUCTS {
            claims.extend(is_whole.then(|| format!("sizeof(struct {name}) == {size}")));
            for (field, offset, size) in fields.iter().filter(|it| !it.0.starts_with('_')) {
                let is_in_union = *name == "ibv_send_wr" && ["remote_addr", "rkey"].contains(field);
                let field = format!("{}{field}", if is_in_union { "wr.rdma." } else { "" });
                claims.push(format!("offsetof(struct {name}, {field}) == {offset}"));
                claims.push(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
            }
        }
        let mut command = Command::new("cc");
        command.args(["-fsyntax-only", "-include", "infiniband/verbs.h", "-xc", "-"]);
        let mut compiler = command.stdin(Stdio::piped()).spawn().unwrap();
        let mut input = compiler.stdin.take().unwrap();
        claims.iter().for_each(|it| writeln!(input, "_Static_assert({it}, \"{it}\");").unwrap());
        drop(input);
        assert!(compiler.wait().unwrap().success(), "they differ, or libibverbs-dev is missing");
    }
}
