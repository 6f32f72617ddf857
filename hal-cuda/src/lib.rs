//! GPU memory, through a CUDA driver that is opened at run time. It has run on a simulator only.
//!
//! This crate never initialises the driver, since a process that has device memory has done so, and
//! one that has none may yet fork. It uses each device's primary context, as PyTorch does. Read
//! [`Cuda`] first.

mod coalesce;
mod copies;
mod rocm;
mod sys;
mod virtual_memory;

pub use rocm::Rocm;

use kvferry_core::address::{LocalAddr, Span, pointer, word};
use kvferry_hal::{
    Binding, Context, CopyKind, DeviceCopy, DeviceMemory, Export, Fault, FaultKind, NicAccess,
};
use libloading::Library;
use nix::unistd::{SysconfVar, sysconf};
use std::{ptr, sync::OnceLock, thread, time::Duration};
use sys::*;

const STREAM_POLL_PERIOD: Duration = Duration::from_micros(20);

/// The driver, of which a process has one. Devices are counted as in `CUDA_VISIBLE_DEVICES`.
pub struct Cuda(Driver);

impl Cuda {
    /// Opens the driver, and calls nothing in it.
    pub fn load() -> Result<&'static Self, Fault> {
        static CUDA: OnceLock<Result<Cuda, &str>> = OnceLock::new();
        let load = || {
            // SAFETY: the library's initialisers ask nothing of the program that loads it.
            let library = unsafe { Library::new("libcuda.so.1") };
            let library = library.or(Err("libcuda.so.1 is missing"))?;
            Driver::find_in(library).map(Self).ok_or("the CUDA driver is older than 11.1")
        };
        let loaded = CUDA.get_or_init(load).as_ref();
        loaded.map_err(|&cause| Fault::new(FaultKind::Unsupported, cause))
    }

    /// The attributes of the memory at `address`, which are zero if the driver does not know it.
    /// Each must have at most 64 bits. The driver writes a shorter one into the low bytes.
    fn attributes<const N: usize>(
        &self,
        address: u64,
        mut names: [CUpointer_attribute; N],
    ) -> [u64; N] {
        let mut values = [0u64; N];
        let mut places = values.each_mut().map(|value| ptr::from_mut(value).cast());
        let count = N.try_into().unwrap_or(0);
        // SAFETY: both lists have `count` entries, and the call does not follow the address.
        let code = unsafe {
            (self.0.cuPointerGetAttributes)(count, names.as_mut_ptr(), places.as_mut_ptr(), address)
        };
        if code == CUDA_SUCCESS { values } else { [0; N] }
    }

    /// The allocation at `address`, or for virtual memory its whole reservation. It is empty if the
    /// driver does not know the memory.
    fn allocation_at(&self, address: u64) -> Span {
        let names = [CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE];
        let [start, len] = self.attributes(address, names);
        Span::new(start, len)
    }

    /// The allocation at `address`, or for virtual memory the one chunk that is mapped there.
    fn mapping_at(&self, address: u64) -> Result<Span, Fault> {
        let (mut start, mut len) = (0, 0);
        // SAFETY: the call writes only `start` and `len`.
        let code = unsafe { (self.0.cuMemGetAddressRange_v2)(&mut start, &mut len, address) };
        check(code, "cuMemGetAddressRange failed").map(|()| Span::new(start, len as u64))
    }

    fn device_attribute(&self, device: u32, name: CUdevice_attribute) -> Option<i32> {
        let (handle, mut value) = (self.handle_of(device).ok()?, 0);
        // SAFETY: the call writes only `value`.
        let code = unsafe { (self.0.cuDeviceGetAttribute)(&mut value, name, handle) };
        (code == CUDA_SUCCESS).then_some(value)
    }

    fn handle_of(&self, device: u32) -> Result<CUdevice, Fault> {
        let mut handle = 0;
        // SAFETY: the call writes only `handle`.
        let code = unsafe { (self.0.cuDeviceGet)(&mut handle, device.cast_signed()) };
        check(code, "cuDeviceGet failed").map(|()| handle)
    }

    /// A dma-buf of only the span's pages, since for mapped memory the driver tells of one chunk.
    fn dma_buf(&self, device: u32, span: Span) -> Option<(i32, u64)> {
        let export = self.0.cuMemGetHandleForAddressRange?;
        let page_len = u64::try_from(sysconf(SysconfVar::PAGE_SIZE).ok()??).ok()?;
        let start = span.start - span.start % page_len;
        let len = word(span.end()?.checked_next_multiple_of(page_len)? - start);
        self.device_attribute(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)
            .filter(|&it| it != 0)?;
        let (mut file, kind) = (-1, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
        // SAFETY: the call writes only `file`.
        let is_exported =
            unsafe { export((&raw mut file).cast(), start, len, kind, 0) } == CUDA_SUCCESS;
        is_exported.then_some((file, start))
    }
}

impl DeviceMemory for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn locate(&self, address: u64) -> Option<u32> {
        let names = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL];
        let [kind, device] = self.attributes(address, names);
        device.try_into().ok().filter(|_| kind == u64::from(CU_MEMORYTYPE_DEVICE))
    }

    fn bind(&self, Context { device, .. }: Context) -> Result<Binding, Fault> {
        let (handle, mut context) = (self.handle_of(device)?, ptr::null_mut());
        // Without the relaxed mode, our calls spoil a graph that the application is capturing.
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: each call writes only the variable that it is given, and the context is retained.
        unsafe {
            (self.0.cuThreadExchangeStreamCaptureMode)(&mut mode);
            check(
                (self.0.cuDevicePrimaryCtxRetain)(&mut context, handle),
                "CUDA cannot use the GPU",
            )?;
            check((self.0.cuCtxSetCurrent)(context), "cuCtxSetCurrent failed")
                .inspect_err(|_| self.unbind(Binding::new(device)))?;
        }
        Ok(Binding::new(device))
    }

    fn unbind(&self, binding: Binding) {
        // SAFETY: the stream is ours and idle, and `bind` retained the context.
        unsafe {
            if !binding.stream.is_null() {
                (self.0.cuStreamDestroy_v2)(binding.stream);
            }
            (self.0.cuCtxSetCurrent)(ptr::null_mut());
            let _ =
                self.handle_of(binding.device).map(|it| (self.0.cuDevicePrimaryCtxRelease_v2)(it));
        }
    }

    /// The timeout is not used, since the driver cannot abort a copy.
    unsafe fn copy(
        &self,
        binding: &mut Binding,
        kind: CopyKind,
        copies: &[DeviceCopy],
        _: Duration,
    ) -> Result<(), Fault> {
        // SAFETY: the caller gives valid ranges, and uses no reference to a destination.
        unsafe { copies::copy(self, binding, kind, copies) }
    }

    /// It polls an event, since a wait in the driver cannot be given up.
    fn await_default_stream(
        &self,
        _: &Binding,
        is_given_up: &dyn Fn() -> bool,
    ) -> Result<(), Fault> {
        let mut event = ptr::null_mut();
        // SAFETY: the call writes only `event`.
        let code = unsafe { (self.0.cuEventCreate)(&mut event, CU_EVENT_DISABLE_TIMING) };
        check(code, "cuEventCreate failed")?;
        // SAFETY: the event is ours until it is destroyed, and a null stream is the default one.
        let code = unsafe {
            let mut code = (self.0.cuEventRecord)(event, ptr::null_mut());
            if code == CUDA_SUCCESS {
                code = (self.0.cuEventQuery)(event);
            }
            while code == CUDA_ERROR_NOT_READY && !is_given_up() {
                thread::sleep(STREAM_POLL_PERIOD);
                code = (self.0.cuEventQuery)(event);
            }
            (self.0.cuEventDestroy_v2)(event);
            code
        };
        check(code, "the work on the GPU's default stream has failed, or does not end")
    }

    fn allocate_pinned(&self, _: &Binding, len: u64) -> Result<LocalAddr, Fault> {
        let mut start = ptr::null_mut();
        // SAFETY: the call writes only `start`.
        let code =
            unsafe { (self.0.cuMemHostAlloc)(&mut start, word(len), CU_MEMHOSTALLOC_PORTABLE) };
        check(code, "cuMemHostAlloc failed").map(|()| LocalAddr::of(start))
    }

    unsafe fn free_pinned(&self, _: &Binding, start: LocalAddr) {
        // SAFETY: the caller got `start` from `allocate_pinned`, and no longer uses it.
        unsafe { (self.0.cuMemFreeHost)(pointer(start.0)) };
    }

    unsafe fn pin(&self, _: &Binding, Span { start, len }: Span) -> Result<(), Fault> {
        let (register, flags) = (self.0.cuMemHostRegister_v2, CU_MEMHOSTREGISTER_PORTABLE);
        // SAFETY: the caller keeps the pages mapped until they are unpinned.
        check(unsafe { register(pointer(start), word(len), flags) }, "cuMemHostRegister failed")
    }

    fn unpin(&self, _: &Binding, start: LocalAddr) {
        // SAFETY: the driver checks that it has the address.
        unsafe { (self.0.cuMemHostUnregister)(pointer(start.0)) };
    }

    fn export(&self, binding: &Binding, span: Span, _: i32) -> Result<Export, Fault> {
        if self.attributes(span.start, [CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE]) == [0] {
            return virtual_memory::export(Self::load()?, binding.device, span);
        }
        let (allocation, mut handle) =
            (self.mapping_at(span.start)?, CUipcMemHandle { reserved: [0; 64] });
        // SAFETY: the call writes only `handle`.
        let code = unsafe { (self.0.cuIpcGetMemHandle)(&mut handle, allocation.start) };
        check(code, "cuIpcGetMemHandle failed")?;
        let export = Export { key: handle.reserved.into(), allocation };
        let astride = Fault::new(FaultKind::Unsupported, "the region is not inside one allocation");
        export.allocation.contains(span).then_some(export).ok_or(astride)
    }

    fn close_export(&self, _: &Binding, export: &Export) {
        virtual_memory::close_export(export);
    }

    /// The driver counts how often a context has opened a handle.
    fn import(&self, binding: &Binding, export: &Export) -> Result<LocalAddr, Fault> {
        let malformed = Fault::new(FaultKind::Protocol, "the peer's key is malformed");
        let key = *export.key.as_array().ok_or(malformed)?;
        if virtual_memory::has_made(export) {
            return virtual_memory::import(self, binding.device, &key, export.allocation.len);
        }
        let (mut start, handle) = (0, CUipcMemHandle { reserved: key });
        // SAFETY: the call writes only `start`, and checks the handle.
        let code = unsafe {
            (self.0.cuIpcOpenMemHandle_v2)(&mut start, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        };
        check(code, "cuIpcOpenMemHandle failed").map(|()| LocalAddr(start))
    }

    unsafe fn close_import(&self, _: &Binding, export: &Export, LocalAddr(start): LocalAddr) {
        let len = export.allocation.len;
        // SAFETY: the caller got `start` from `import`, and no longer uses it.
        unsafe {
            if virtual_memory::has_made(export) {
                virtual_memory::free(self, Span::new(start, len), len);
            } else {
                (self.0.cuIpcCloseMemHandle)(start);
            }
        }
    }

    fn nic_access(&self, binding: &Binding, span: Span) -> Option<NicAccess> {
        // The pages of managed memory move between the host and the device.
        if self.attributes(span.start, [CU_POINTER_ATTRIBUTE_IS_MANAGED]) != [0] {
            return None;
        }
        // Without this, the application's blocking copies can return before a NIC sees their bytes.
        let (is_on, name) = (1u32, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
        // SAFETY: the call reads only `is_on`. Mapped memory lacks the attribute,
        // which does no harm.
        unsafe { (self.0.cuPointerSetAttribute)((&raw const is_on).cast(), name, span.start) };
        let (device, mut pci_address) = (self.handle_of(binding.device).ok()?, [0u8; 16]);
        // SAFETY: the call writes at most the 15 bytes given. If it fails, the address stays empty.
        unsafe { (self.0.cuDeviceGetPCIBusId)(pci_address.as_mut_ptr().cast(), 15, device) };
        Some(NicAccess::new(pci_address, self.dma_buf(binding.device, span)))
    }
}

fn check(code: CUresult, cause: &'static str) -> Result<(), Fault> {
    if code == CUDA_SUCCESS { Ok(()) } else { Err(Fault::of_device(cause, code)) }
}
