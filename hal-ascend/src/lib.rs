//! Ascend NPUs: their memory through ACL, and their own links through [`hixl`]. Both libraries are
//! opened at run time. This crate has run on a simulator only.
//!
//! The application owns the runtime: nothing here finalises it, resets a device or changes the
//! context of a caller's thread. Read [`Ascend`] first.

mod copies;
pub mod hixl;
mod ipc;
mod sys;
mod virtual_memory;

use kvferry_core::address::{LocalAddr, Span, pointer, word};
use kvferry_hal::{
    Binding, COPY_ALIGNMENT, Context, CopyKind, DeviceCopy, DeviceMemory, Export, Fault, FaultKind,
};
use libloading::os::unix::{Library, RTLD_LAZY};
use nix::libc::RTLD_NOLOAD;
use std::{
    ptr,
    sync::{Once, OnceLock},
    time::Duration,
};
use sys::*;

/// Newer releases of CANN are to replace the first library with the second.
const LIBRARY_NAMES: [&str; 2] = ["libascendcl.so", "libacl_rt.so"];

/// The library, of which a process has one. Devices are counted as in `ASCEND_RT_VISIBLE_DEVICES`.
pub struct Ascend {
    acl: Acl,
    initialised: Once,
    keys: ipc::Keys,
}

impl Ascend {
    /// Opens the library, and calls nothing in it.
    pub fn load() -> Result<&'static Self, Fault> {
        static ASCEND: OnceLock<Result<Ascend, &str>> = OnceLock::new();
        let load = || {
            let library = open(0).ok_or("libascendcl.so is missing; source CANN's set_env.sh")?;
            let acl = Acl::find_in(library.into()).ok_or("CANN is older than 8.5")?;
            Ok(Self { acl, initialised: Once::new(), keys: Default::default() })
        };
        let loaded = ASCEND.get_or_init(load).as_ref();
        loaded.map_err(|&cause| Fault::new(FaultKind::Unsupported, cause))
    }

    /// Whether this process has the library already, as it does once it has imported `torch_npu`.
    pub fn is_in_use() -> bool {
        open(RTLD_NOLOAD).is_some()
    }

    /// The context of this thread, if it has one.
    fn current_context(&self) -> Option<Context> {
        let (mut device, mut handle) = (0, ptr::null_mut());
        // SAFETY: each call writes only its argument.
        let has_one = unsafe {
            (self.acl.aclrtGetDevice)(&mut device) == ACL_SUCCESS
                && (self.acl.aclrtGetCurrentContext)(&mut handle) == ACL_SUCCESS
        };
        has_one
            .then(|| Context { device: device.cast_unsigned(), handle: handle.expose_provenance() })
    }

    /// For ordinary memory, some releases fail and others succeed.
    fn attributes(&self, address: u64) -> Option<aclrtPtrAttributes> {
        let mut found = aclrtPtrAttributes::default();
        // SAFETY: the call writes only `found`, and does not follow the address.
        let code = unsafe { (self.acl.aclrtPointerGetAttributes)(pointer(address), &mut found) };
        (code == ACL_SUCCESS && found.location.r#type == ACL_MEM_LOCATION_TYPE_DEVICE)
            .then_some(found)
    }
}

fn open(flags: i32) -> Option<Library> {
    // SAFETY: the library's initialisers ask nothing of the program that loads it.
    LIBRARY_NAMES
        .iter()
        .find_map(|name| unsafe { Library::open(Some(*name), RTLD_LAZY | flags) }.ok())
}

impl DeviceMemory for Ascend {
    fn name(&self) -> &'static str {
        "npu"
    }

    fn locate(&self, address: u64) -> Option<u32> {
        self.attributes(address).map(|found| found.location.id)
    }

    fn context(&self, device: u32) -> Context {
        self.current_context()
            .filter(|it| it.device == device)
            .unwrap_or(Context { device, handle: 0 })
    }

    fn bind(&self, Context { device, handle }: Context) -> Result<Binding, Fault> {
        // ACL is initialised only now, since the first configuration counts, and that must be the
        // application's.
        // SAFETY: null asks for no configuration file. If this fails, so does the next call.
        self.initialised.call_once(|| _ = unsafe { (self.acl.aclInit)(ptr::null()) });
        // SAFETY: the library checks both the handle and the index.
        let code = unsafe {
            match handle {
                0 => (self.acl.aclrtSetDevice)(device.cast_signed()),
                _ => (self.acl.aclrtSetCurrentContext)(ptr::with_exposed_provenance_mut(handle)),
            }
        };
        check(code, "ACL cannot use the NPU")?;
        // Without the relaxed mode, our copies are refused while the application captures a graph.
        let mut mode = ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
        // SAFETY: the call reads and writes only `mode`.
        self.acl.aclmdlRICaptureThreadExchangeMode.map(|exchange| unsafe { exchange(&mut mode) });
        Ok(Binding::new(device))
    }

    fn unbind(&self, mut binding: Binding) {
        copies::close_stream(&self.acl, &mut binding);
    }

    unsafe fn copy(
        &self,
        binding: &mut Binding,
        kind: CopyKind,
        copies: &[DeviceCopy],
        timeout: Duration,
    ) -> Result<(), Fault> {
        // SAFETY: the caller gives valid ranges that lie where `kind` says, and uses no reference
        // to a destination.
        unsafe { copies::copy(&self.acl, binding, kind, copies, timeout) }
    }

    fn allocate_pinned(&self, _: &Binding, len: u64) -> Result<LocalAddr, Fault> {
        let mut start = ptr::null_mut();
        // SAFETY: the call writes only `start`.
        let code = unsafe { (self.acl.aclrtMallocHost)(&mut start, word(len)) };
        check(code, "aclrtMallocHost failed").map(|()| LocalAddr::of(start))
    }

    unsafe fn free_pinned(&self, _: &Binding, start: LocalAddr) {
        // SAFETY: the caller got `start` from `allocate_pinned`, and no longer uses it.
        unsafe { (self.acl.aclrtFreeHost)(pointer(start.0)) };
    }

    unsafe fn pin(&self, _: &Binding, pages: Span) -> Result<(), Fault> {
        let register = self.acl.aclrtHostUnregister.and(self.acl.aclrtHostRegisterV2).ok_or(OLD)?;
        // SAFETY: the caller keeps the pages mapped until they are unpinned.
        let code = unsafe { register(pointer(pages.start), pages.len, ACL_HOST_REG_PINNED) };
        check(code, "aclrtHostRegisterV2 failed; it needs a kernel newer than 5.10")
    }

    fn unpin(&self, _: &Binding, start: LocalAddr) {
        // SAFETY: the library checks that it has the address.
        self.acl.aclrtHostUnregister.map(|unregister| unsafe { unregister(pointer(start.0)) });
    }

    fn importer(&self, _: &Binding) -> Result<i32, Fault> {
        let (ask, mut id) = (self.acl.aclrtDeviceGetBareTgid.ok_or(OLD)?, 0);
        // SAFETY: the call writes only `id`.
        check(unsafe { ask(&mut id) }, "aclrtDeviceGetBareTgid failed").map(|()| id)
    }

    fn export(&self, _: &Binding, span: Span, importer: i32) -> Result<Export, Fault> {
        if let Some(first) = virtual_memory::chunk_at(&self.acl, span.start) {
            return virtual_memory::export(&self.acl, span, first, importer);
        }
        let page_len = self.attributes(span.start).map_or(0, |found| found.pageSize.into());
        self.keys.export(&self.acl, ipc::allocation(&self.acl, span, page_len)?, importer)
    }

    fn close_export(&self, _: &Binding, export: &Export) {
        if !virtual_memory::has_made(export) {
            self.keys.close_export(&self.acl, export);
        }
    }

    fn import(&self, binding: &Binding, export: &Export) -> Result<LocalAddr, Fault> {
        self.keys.import(&self.acl, binding.device, export)
    }

    unsafe fn close_import(&self, _: &Binding, export: &Export, _: LocalAddr) {
        // SAFETY: the caller has imported `export`, and no longer uses that import.
        unsafe { self.keys.close_import(&self.acl, export) };
    }

    /// Only an asynchronous copy reaches another NPU's memory.
    fn direct_alignment(&self) -> u64 {
        COPY_ALIGNMENT
    }
}

const OLD: Fault = Fault::new(FaultKind::Unsupported, "this release of CANN lacks the function");

fn check(code: aclError, cause: &'static str) -> Result<(), Fault> {
    if code == ACL_SUCCESS { Ok(()) } else { Err(Fault::of_device(cause, code)) }
}
