//! An accelerator's memory, which the CPU cannot touch.

use crate::Fault;
use alloc::vec::Vec;
use core::{ffi::c_void, ptr, time::Duration};
use kvferry_core::address::{LocalAddr, Span};

/// Copies are fastest between addresses that are multiples of this.
pub const COPY_ALIGNMENT: u64 = 64;

/// One vendor's library.
///
/// The methods that take a [`Binding`] are for threads that do nothing else, and may block. The
/// others are for the application's threads, and leave a thread's context as it was.
pub trait DeviceMemory: Send + Sync {
    /// What the vendor's devices are called in a location such as `cuda:0`.
    fn name(&self) -> &'static str;

    /// Fails if this library only recognises its devices' memory, and cannot move it.
    fn check_supported(&self) -> Result<(), Fault> {
        Ok(())
    }

    /// The device that has the byte at `address`, if any.
    fn locate(&self, address: u64) -> Option<u32>;

    /// How this thread's work reaches `device`.
    fn context(&self, device: u32) -> Context {
        Context { device, handle: 0 }
    }

    /// Gives this thread `context` for good.
    fn bind(&self, context: Context) -> Result<Binding, Fault>;

    /// Frees what the binding holds.
    fn unbind(&self, binding: Binding);

    /// Makes `copies` as one batch, in no particular order. Whatever the result, none is under way
    /// on return. If the device can give them up, it does after `timeout`.
    ///
    /// # Safety
    /// The ranges must be valid, not empty, and lie where `kind` says. No reference to a
    /// destination may be in use.
    unsafe fn copy(
        &self,
        binding: &mut Binding,
        kind: CopyKind,
        copies: &[DeviceCopy],
        timeout: Duration,
    ) -> Result<(), Fault>;

    /// Waits for the work that the application has queued so far on the device's default stream.
    /// Fails as soon as `is_given_up` says so.
    fn await_default_stream(
        &self,
        _binding: &Binding,
        _is_given_up: &dyn Fn() -> bool,
    ) -> Result<(), Fault> {
        Ok(())
    }

    /// Pinned host memory, which a NIC may be unable to register.
    fn allocate_pinned(&self, binding: &Binding, len: u64) -> Result<LocalAddr, Fault>;

    /// # Safety
    /// `start` must come from [`allocate_pinned`](Self::allocate_pinned), and be out of use.
    unsafe fn free_pinned(&self, binding: &Binding, start: LocalAddr);

    /// Pins whole pages of ordinary memory, which not every system can.
    ///
    /// # Safety
    /// The pages must stay mapped until they are unpinned.
    unsafe fn pin(&self, binding: &Binding, pages: Span) -> Result<(), Fault>;

    /// Undoes [`pin`](Self::pin).
    fn unpin(&self, binding: &Binding, start: LocalAddr);

    /// What an exporter must know of this process.
    fn importer(&self, _binding: &Binding) -> Result<i32, Fault> {
        Ok(0)
    }

    /// Lets another process of this host map the allocation that holds `span`.
    fn export(&self, binding: &Binding, span: Span, importer: i32) -> Result<Export, Fault>;

    /// Undoes one [`export`](Self::export), after its importer has closed it.
    fn close_export(&self, _binding: &Binding, _export: &Export) {}

    /// Maps another process's allocation, for copies [between devices](CopyKind::BetweenDevices).
    fn import(&self, binding: &Binding, export: &Export) -> Result<LocalAddr, Fault>;

    /// Undoes one [`import`](Self::import), which gave `start`.
    ///
    /// # Safety
    /// That import must be out of use.
    unsafe fn close_import(&self, binding: &Binding, export: &Export, start: LocalAddr);

    /// What the addresses of a copy between devices must be multiples of.
    fn direct_alignment(&self) -> u64 {
        1
    }

    /// How a NIC might reach `span` with no copy through the host.
    fn nic_access(&self, _binding: &Binding, _span: Span) -> Option<NicAccess> {
        None
    }
}

/// A device, and the vendor's handle of a way to use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context {
    /// Its index in this process.
    pub device: u32,
    /// Zero for the device's default.
    pub handle: usize,
}

/// Shows that this thread has a [`Context`]. It cannot leave the thread.
#[derive(Debug)]
#[non_exhaustive]
pub struct Binding {
    /// The context's device.
    pub device: u32,
    /// The vendor's handle of this thread's queue of copies, or null.
    pub stream: *mut c_void,
}

impl Binding {
    /// A binding with no stream.
    pub fn new(device: u32) -> Self {
        Self { device, stream: ptr::null_mut() }
    }
}

/// Where the two ends of a [`DeviceCopy`] lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyKind {
    /// From the host to the bound device.
    ToDevice {
        /// Whether the host's memory is pinned.
        is_pinned: bool,
    },
    /// From the bound device to the host.
    ToHost {
        /// Whether the host's memory is pinned.
        is_pinned: bool,
    },
    /// Between the bound device and itself or an import.
    BetweenDevices,
}

/// One run of bytes to copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceCopy {
    /// The source address.
    pub from: u64,
    /// The destination address.
    pub to: u64,
    /// The number of bytes.
    pub len: u64,
}

/// An allocation that another process may map.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Export {
    /// The vendor's name for it.
    pub key: Vec<u8>,
    /// Its addresses in the exporter.
    pub allocation: Span,
}

/// What a NIC needs in order to register device memory.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NicAccess {
    /// The device's PCI address, as text with a zero after it.
    pub pci_address: [u8; 16],
    /// The fd of a dma-buf, which the caller must close, and the address where that starts.
    pub dma_buf: Option<(i32, u64)>,
}

impl NicAccess {
    /// The arguments are its fields.
    pub fn new(pci_address: [u8; 16], dma_buf: Option<(i32, u64)>) -> Self {
        Self { pci_address, dma_buf }
    }

    /// The device's PCI address, such as `0000:3b:00.0`.
    pub fn pci_address(&self) -> &str {
        str::from_utf8(&self.pci_address).unwrap_or_default().trim_end_matches('\0')
    }
}
