//! Opening libibverbs.

use crate::sys::*;
use kvferry_hal::{Fault, FaultKind};
use libloading::Library;
use std::{
    ffi::{c_char, c_int, c_uint, c_void},
    sync::OnceLock,
};

kvferry_hal::library! {
    Verbs {
        ibv_fork_init() -> c_int;
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list(*mut *mut ibv_device);
        ibv_get_device_name(*mut ibv_device) -> *const c_char;
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr_iova2(*mut ibv_pd, u64, u64, u64, c_uint) -> *mut ibv_mr;
        ibv_dereg_mr(*mut ibv_mr) -> c_int;
        ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        ibv_create_cq(*mut ibv_context, u32, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut ibv_cq, c_uint);
        ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
    }
    optional {
        ibv_is_fork_initialized() -> u32;
        ibv_reg_dmabuf_mr(*mut ibv_pd, u64, u64, u64, c_int, c_uint) -> *mut ibv_mr;
    }
}

// The calls that register memory take a pointer and a `size_t`, which we pass as `u64`.
const _: () = assert!(usize::BITS == 64);

pub(crate) fn load() -> Result<&'static Verbs, Fault> {
    static VERBS: OnceLock<Result<Verbs, &str>> = OnceLock::new();
    let open = || {
        // SAFETY: the library's initialisers ask nothing of the program that loads it.
        let library = unsafe { Library::new("libibverbs.so.1") };
        let library = library.map_err(|_| "libibverbs.so.1 is missing; install rdma-core")?;
        let verbs = Verbs::find_in(library).ok_or("libibverbs is older than rdma-core 32")?;
        verbs.guard_against_forks();
        Ok(verbs)
    };
    VERBS.get_or_init(open).as_ref().map_err(|&cause| Fault::new(FaultKind::Unsupported, cause))
}

impl Verbs {
    /// On older kernels, a write after a fork moves this process to a copy of the page, while the
    /// NIC keeps the original. The library's fork support prevents that, but a child then lacks the
    /// registered pages and all else on them. So it is turned on only where it is needed.
    fn guard_against_forks(&self) {
        // SAFETY: neither call has arguments, and the second fails harmlessly if it comes too late.
        unsafe {
            if self.ibv_is_fork_initialized.is_none_or(|ask| ask() != IBV_FORK_UNNEEDED) {
                (self.ibv_fork_init)();
            }
        }
    }
}
