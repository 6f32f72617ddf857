//! A device whose memory is the host's, at addresses that no CPU can reach.

use kvferry::{
    LocalAddr, Span,
    conformance::{Allocation, Allocator, HostAllocator},
    hal::{
        Binding, Context, CopyKind, DeviceCopy, DeviceMemory, Export, Fault, FaultKind,
        VolatileSlice,
    },
};
use std::time::Duration;

/// Added to the host's address. It is in the middle of the bits that a pointer must have alike.
const DEVICE_BIT: u64 = 1 << 55;
const NO_IPC: Fault = Fault::new(FaultKind::Unsupported, "the mock device has no IPC");

pub(crate) struct MockDevice;

// SAFETY: the memory is that of `HostAllocator`.
unsafe impl Allocator for MockDevice {
    fn allocate(&self, bytes: &[u8]) -> Allocation {
        let allocation = HostAllocator.allocate(bytes);
        Allocation { start: allocation.start | DEVICE_BIT, ..allocation }
    }
}

impl DeviceMemory for MockDevice {
    fn name(&self) -> &'static str {
        "mock"
    }

    fn locate(&self, address: u64) -> Option<u32> {
        (address >> DEVICE_BIT.ilog2() == 1).then_some(0)
    }

    fn bind(&self, context: Context) -> Result<Binding, Fault> {
        Ok(Binding::new(context.device))
    }

    fn unbind(&self, _: Binding) {}

    unsafe fn copy(
        &self,
        _: &mut Binding,
        kind: CopyKind,
        copies: &[DeviceCopy],
        _: Duration,
    ) -> Result<(), Fault> {
        let expected = match kind {
            CopyKind::ToDevice { .. } => [false, true],
            CopyKind::ToHost { .. } => [true, false],
            CopyKind::BetweenDevices => [true, true],
        };
        for &DeviceCopy { from, to, len } in copies {
            assert_eq!([from, to].map(|address| self.locate(address).is_some()), expected);
            // SAFETY: the caller keeps both ranges valid, and without the bit they are the host's.
            let [from, to] = [from, to]
                .map(|it| unsafe { VolatileSlice::new(Span::new(it & !DEVICE_BIT, len)) });
            to.copy_from_volatile(from);
        }
        Ok(())
    }

    fn allocate_pinned(&self, _: &Binding, len: u64) -> Result<LocalAddr, Fault> {
        Ok(LocalAddr::of(vec![0u8; len.try_into().unwrap()].leak().as_mut_ptr()))
    }

    unsafe fn free_pinned(&self, _: &Binding, _: LocalAddr) {}

    unsafe fn pin(&self, _: &Binding, _: Span) -> Result<(), Fault> {
        Ok(())
    }

    fn unpin(&self, _: &Binding, _: LocalAddr) {}

    fn export(&self, _: &Binding, _: Span, _: i32) -> Result<Export, Fault> {
        Err(NO_IPC)
    }

    fn import(&self, _: &Binding, _: &Export) -> Result<LocalAddr, Fault> {
        Err(NO_IPC)
    }

    unsafe fn close_import(&self, _: &Binding, _: &Export, _: LocalAddr) {}
}
