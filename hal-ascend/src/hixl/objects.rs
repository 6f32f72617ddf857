//! HIXL's servers and clients, each with the memory that it has registered.
//!
//! Memory must be registered before a client connects, and stay so until the client is destroyed.
//! So each object keeps its regions from being unregistered for as long as it lives. None leaves
//! its thread, which has the NPU's context.

use super::sys::*;
use crate::{Ascend, check as check_acl, sys::*};
use kvferry_core::address::{Block, Direction, LocalAddr, Span, pointer, word};
use kvferry_hal::{Binding, Fault, Memory, Region};
use std::{
    ffi::{CString, c_char},
    net::SocketAddr,
    ptr, slice,
    sync::Arc,
    time::Duration,
};

/// The most blocks of one batch.
pub(super) const BLOCK_COUNT_MAX: usize = 4096;
/// HCCS takes only memory in pages of this length.
pub(super) const HUGE_PAGE_LEN: u64 = 2 << 20;
/// HIXL's own defaults for RoCE.
const TRAFFIC_CLASS: u8 = 132;
const SERVICE_LEVEL: u8 = 4;
const NO_CONFIG: HixlConfig = HixlConfig { global_resource_config: ptr::null(), reserved: [0; _] };

type Register = unsafe extern "C" fn(Handle, *const c_char, *const CommMem, *mut Handle) -> u32;

/// What a server and a client have in common.
pub(super) struct Object {
    hixl: &'static Hixl,
    ascend: &'static Ascend,
    handle: Handle,
    register: Register,
    destroy: unsafe extern "C" fn(Handle) -> HixlStatus,
    /// A page of the NPU's that is registered for the probe, or zero before it is allocated.
    probe_page: u64,
    /// Each one's in-flight guard is held.
    regions: Vec<Arc<Region>>,
}

/// A server for one client.
pub(super) struct Server(pub(super) Object);

/// A client of one server. After a batch has failed it must be dropped, which is also the only way
/// to stop what is left of that batch.
pub(super) struct Client(pub(super) Object);

impl Object {
    pub(super) fn probe_page(&self) -> u64 {
        self.probe_page
    }

    /// The spans of its regions, in order of address.
    pub(super) fn spans(&self) -> Vec<Span> {
        sorted(self.regions.iter().map(|region| region.span()).collect())
    }

    /// Whether one of its regions is being unregistered, and so waits for its drop.
    pub(super) fn is_outdated(&self) -> bool {
        self.regions.iter().any(|region| region.in_flight().is_closed())
    }

    /// To be called before the client connects.
    pub(super) fn add(&mut self, region: Arc<Region>) -> Result<(), Fault> {
        if !region.in_flight().enter() {
            return Err(Fault::MEMORY_GONE);
        }
        let is_host = region.memory() == Memory::Host;
        let kind = if is_host { COMM_MEM_TYPE_HOST } else { COMM_MEM_TYPE_DEVICE };
        self.register(kind, region.span()).inspect_err(|_| region.in_flight().leave())?;
        self.regions.push(region);
        Ok(())
    }

    fn with_probe_page(mut self) -> Result<Self, Fault> {
        let (mut start, len) = (ptr::null_mut(), word(HUGE_PAGE_LEN));
        // SAFETY: the call writes only `start`.
        let code =
            unsafe { (self.ascend.acl.aclrtMalloc)(&mut start, len, ACL_MEM_MALLOC_HUGE_ONLY) };
        check_acl(code, "the NPU has no page free for a probe")?;
        self.probe_page = LocalAddr::of(start).0;
        self.register(COMM_MEM_TYPE_DEVICE, Span::new(self.probe_page, HUGE_PAGE_LEN))?;
        Ok(self)
    }

    fn register(&self, kind: i32, Span { start, len }: Span) -> Result<(), Fault> {
        let memory = CommMem { r#type: kind, addr: pointer(start), size: len };
        // SAFETY: the object is alive, a tag may be null, and the call writes only the new handle.
        // The memory stays valid until our drop has destroyed the object.
        let code =
            unsafe { (self.register)(self.handle, ptr::null(), &memory, &mut ptr::null_mut()) };
        check(code, "HIXL cannot register the memory")
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: no call on the object is under way, since it stays on one thread.
        let code = unsafe { (self.destroy)(self.handle) };
        if let Err(fault) = check(code, "HIXL cannot destroy a connection") {
            return log::error!("{fault}, so its memory can no longer be unregistered");
        }
        if self.probe_page != 0 {
            // SAFETY: with the object went its registrations and batches, so nothing uses the page.
            unsafe { (self.ascend.acl.aclrtFree)(pointer(self.probe_page)) };
        }
        self.regions.iter().for_each(|region| region.in_flight().leave());
    }
}

impl Server {
    /// A server for `address`, which takes no connection until [`listen`](Self::listen).
    pub(super) fn create(
        (hixl, ascend, _): (&'static Hixl, &'static Ascend, &Binding),
        endpoint: &EndpointDesc,
        address: SocketAddr,
    ) -> Result<Self, Fault> {
        let (ip, mut handle) = (ip_text(address), ptr::null_mut());
        let description = HixlServerDesc {
            endpoint_list: endpoint,
            server_ip: ip.as_ptr(),
            server_port: address.port().into(),
            endpoint_list_num: 1,
            reserved: [0; _],
        };
        // SAFETY: all that the description points to outlives the call, which writes only `handle`.
        let code = unsafe { (hixl.HixlCSServerCreate)(&description, &NO_CONFIG, &mut handle) };
        check(code, "HIXL cannot create a server")?;
        let (register, destroy) = (hixl.HixlCSServerRegMem, hixl.HixlCSServerDestroy);
        let object =
            Object { hixl, ascend, handle, register, destroy, probe_page: 0, regions: vec![] };
        object.with_probe_page().map(Self)
    }

    pub(super) fn listen(&self) -> Result<(), Fault> {
        // SAFETY: the server is alive.
        check(unsafe { (self.0.hixl.HixlCSServerListen)(self.0.handle, 1) }, "HIXL cannot listen")
    }
}

impl Client {
    /// A client of the server at `address`, which it reaches on [`connect`](Self::connect).
    pub(super) fn create(
        (hixl, ascend, _): (&'static Hixl, &'static Ascend, &Binding),
        [ours, theirs]: &[EndpointDesc; 2],
        address: SocketAddr,
    ) -> Result<Self, Fault> {
        let (ip, mut handle) = (ip_text(address), ptr::null_mut());
        let description = HixlClientDesc {
            local_endpoint: ours,
            remote_endpoint: theirs,
            server_ip: ip.as_ptr(),
            server_port: address.port().into(),
            tc: TRAFFIC_CLASS,
            sl: SERVICE_LEVEL,
            reserved: [0; _],
        };
        // SAFETY: all that the description points to outlives the call, which writes only `handle`.
        let code = unsafe { (hixl.HixlCSClientCreate)(&description, &NO_CONFIG, &mut handle) };
        check(code, "HIXL cannot create a client")?;
        let (register, destroy) = (hixl.HixlCSClientRegMem, hixl.HixlCSClientDestroy);
        let object =
            Object { hixl, ascend, handle, register, destroy, probe_page: 0, regions: vec![] };
        object.with_probe_page().map(Self)
    }

    /// Gives the memory that the server has registered, in order of address.
    pub(super) fn connect(&mut self, timeout: Duration) -> Result<Vec<Span>, Fault> {
        let (Object { hixl, handle, .. }, millis) = (&self.0, millis(timeout));
        // SAFETY: the client is alive.
        check(unsafe { (hixl.HixlCSClientConnect)(*handle, millis) }, "HIXL cannot connect")?;
        let (mut list, mut tags, mut count) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the client is alive, and the call writes only the three variables.
        let code = unsafe {
            (hixl.HixlCSClientGetRemoteMem)(*handle, &mut list, &mut tags, &mut count, millis)
        };
        check(code, "HIXL cannot list the peer's memory")?;
        if list.is_null() || tags.is_null() {
            return Ok(Vec::new());
        }
        // SAFETY: HIXL keeps that many entries of each list until the next such call.
        let (list, tags) = unsafe {
            (
                slice::from_raw_parts(list, count as usize),
                slice::from_raw_parts(tags, count as usize),
            )
        };
        // Only the memory that HIXL has for itself has a tag.
        // SAFETY: a tag is null, or a text that HIXL keeps as long as the lists.
        let untagged = list
            .iter()
            .zip(tags)
            .filter(|(_, tag)| unsafe { tag.as_ref() }.is_none_or(|&it| it == 0));
        Ok(sorted(untagged.map(|(it, _)| Span::new(LocalAddr::of(it.addr).0, it.size)).collect()))
    }

    /// Moves up to [`BLOCK_COUNT_MAX`] blocks, and at least one.
    ///
    /// # Safety
    /// The blocks' local memory must be the caller's to use in `direction`, until this has
    /// succeeded or the client is dropped.
    pub(super) unsafe fn transfer(
        &mut self,
        direction: Direction,
        blocks: &[Block],
        timeout: Duration,
    ) -> Result<(), Fault> {
        let describe = |block: &Block| HixlOneSideOpDesc {
            remote_buf: ptr::without_provenance_mut(word(block.remote.0)),
            local_buf: pointer(block.local.0),
            len: block.len,
        };
        let list: Vec<_> = blocks.iter().map(describe).collect();
        let count = list.len().try_into().expect("a batch is short");
        let call = match direction {
            Direction::Read => self.0.hixl.HixlCSClientBatchGetSync,
            Direction::Write => self.0.hixl.HixlCSClientBatchPutSync,
        };
        // SAFETY: the client is alive, the list has `count` entries, and the caller answers for the
        // local memory.
        let code = unsafe { call(self.0.handle, count, list.as_ptr(), millis(timeout)) };
        check(code, "a batch has failed or timed out in HIXL")
    }
}

fn sorted(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_unstable_by_key(|span| span.start);
    spans
}

fn ip_text(address: SocketAddr) -> CString {
    CString::new(address.ip().to_canonical().to_string()).expect("an address has no zero byte")
}

fn millis(timeout: Duration) -> u32 {
    timeout.as_millis().max(1).try_into().unwrap_or(u32::MAX)
}

fn check(code: HixlStatus, cause: &'static str) -> Result<(), Fault> {
    if code == HIXL_SUCCESS { Ok(()) } else { Err(Fault::of_device(cause, code.cast_signed())) }
}
