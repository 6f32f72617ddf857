//! Moving bytes between a device and its host.

use crate::{Fault, Memory};
use kvferry_core::address::{LocalAddr, Span};

/// An accelerator's memory, which the CPU cannot touch. A transport that does not
/// [reach it](crate::Capabilities::reaches_device_memory) is fed through pinned host memory.
pub trait DeviceMemory {
    /// Copies under way. Dropping it waits until they touch no memory.
    type Pending;

    /// Where `span` lives.
    fn classify(&self, span: Span) -> Result<Memory, Fault>;

    /// Starts `copies` on the device with the index `device`, as one batch in no particular order.
    ///
    /// # Safety
    /// Every range must stay valid, and every destination free of references, until the result
    /// [is done](DeviceMemory::is_done) or dropped.
    unsafe fn start(
        &self,
        device: u32,
        direction: CopyDirection,
        copies: &[DeviceCopy],
    ) -> Result<Self::Pending, Fault>;

    /// Whether every byte has arrived. Does not block.
    fn is_done(&self, pending: &mut Self::Pending) -> Result<bool, Fault>;
}

/// Which way a [`DeviceCopy`] goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyDirection {
    /// From the host to the device.
    ToDevice,
    /// From the device to the host.
    ToHost,
}

/// One run of bytes to copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceCopy {
    /// Its range on the device.
    pub device: Span,
    /// Where it starts on the host.
    pub host: LocalAddr,
}
