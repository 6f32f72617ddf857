//! Queueing copies in as few calls as the driver allows, and waiting for them.
//!
//! Neighbours within one allocation are merged, and copies of one length at even distances become
//! one strided copy. The rest are one `cuMemcpyBatchAsync`, or are queued one by one before CUDA
//! 12.8 and from Blackwell on.

use crate::{
    Cuda, check,
    coalesce::{Allocations, Strided},
    sys::*,
};
use kvferry_core::address::word;
use kvferry_hal::{Binding, CopyKind, DeviceCopy, Fault};
use std::ptr;

/// A strided copy is a call of its own, which costs about as much as this many copies in a batch.
const ROW_COUNT_MIN_BESIDE_BATCH: usize = 16;
/// Without the batch call each row would be a call, so two rows already gain.
const ROW_COUNT_MIN_BESIDE_SINGLES: usize = 2;
/// From this compute capability on, which is Blackwell's, vLLM and LMDeploy have seen the batch
/// call crash or hang.
const UNSAFE_BATCH_CAPABILITY: i32 = 10;

/// # Safety
/// As for [`DeviceMemory::copy`](kvferry_hal::DeviceMemory::copy).
pub(crate) unsafe fn copy(
    cuda: &Cuda,
    binding: &mut Binding,
    kind: CopyKind,
    copies: &[DeviceCopy],
) -> Result<(), Fault> {
    let Cuda(driver) = cuda;
    if binding.stream.is_null() {
        let mut stream = ptr::null_mut();
        // SAFETY: the call writes only `stream`.
        let code = unsafe { (driver.cuStreamCreate)(&mut stream, CU_STREAM_NON_BLOCKING) };
        check(code, "cuStreamCreate failed")?;
        binding.stream = stream;
    }
    let capability =
        cuda.device_attribute(binding.device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    let may_batch = driver.cuMemcpyBatchAsync.is_some()
        && capability.is_some_and(|major| major < UNSAFE_BATCH_CAPABILITY);
    let queue = Queue { driver, stream: binding.stream, may_batch };
    // SAFETY: the caller keeps the memory valid until we return, which is after the stream is idle.
    unsafe {
        // A driver may refuse a merged copy or a batch whose parts it takes.
        let code = match queue.push_coalesced(cuda, kind, copies.to_vec()) {
            CUDA_SUCCESS => CUDA_SUCCESS,
            _ => queue.push_each(copies),
        };
        let finished =
            check((driver.cuStreamSynchronize)(queue.stream), "a copy failed in the GPU");
        check(code, "CUDA refuses a copy").and(finished)
    }
}

/// To call one of its methods, the ranges must be as for [`copy`], until `stream` is idle.
struct Queue<'a> {
    driver: &'a Driver,
    stream: CUstream,
    may_batch: bool,
}

impl Queue<'_> {
    unsafe fn push_coalesced(
        &self,
        cuda: &Cuda,
        kind: CopyKind,
        mut copies: Vec<DeviceCopy>,
    ) -> CUresult {
        // Sorting by the device's addresses brings neighbours and evenly spaced copies together.
        let is_to_device = matches!(kind, CopyKind::ToDevice { .. });
        copies.sort_unstable_by_key(|copy| if is_to_device { copy.to } else { copy.from });
        let mut allocations = Allocations::new(|address| cuda.allocation_at(address));
        allocations.merge(&mut copies);
        let row_count_min =
            if self.may_batch { ROW_COUNT_MIN_BESIDE_BATCH } else { ROW_COUNT_MIN_BESIDE_SINGLES };
        let (mut rest, mut irregular) = (&copies[..], Vec::new());
        while !rest.is_empty() {
            let rows = allocations.leading_rows(rest, row_count_min);
            let taken;
            (taken, rest) = rest.split_at(word(rows.row_count));
            // SAFETY: the rows are the caller's copies. The driver may refuse their pitches.
            if rows.row_count == 1 || unsafe { self.push_strided(rows) } != CUDA_SUCCESS {
                irregular.extend_from_slice(taken);
            }
        }
        // SAFETY: these cover only the caller's ranges.
        unsafe { self.push_batch(&irregular).unwrap_or_else(|| self.push_each(&irregular)) }
    }

    unsafe fn push_strided(
        &self,
        Strided { first, from_pitch, to_pitch, row_count }: Strided,
    ) -> CUresult {
        let copy = CUDA_MEMCPY2D {
            srcMemoryType: CU_MEMORYTYPE_UNIFIED,
            srcDevice: first.from,
            srcPitch: word(from_pitch),
            dstMemoryType: CU_MEMORYTYPE_UNIFIED,
            dstDevice: first.to,
            dstPitch: word(to_pitch),
            WidthInBytes: word(first.len),
            Height: word(row_count),
            ..Default::default()
        };
        // SAFETY: the caller keeps the rows valid until the stream is idle.
        unsafe { (self.driver.cuMemcpy2DAsync_v2)(&copy, self.stream) }
    }

    /// `None` if the copies are better queued one by one, or must be.
    unsafe fn push_batch(&self, copies: &[DeviceCopy]) -> Option<CUresult> {
        let queue =
            self.driver.cuMemcpyBatchAsync.filter(|_| self.may_batch && copies.len() > 1)?;
        let mut to: Vec<_> = copies.iter().map(|copy| copy.to).collect();
        let mut from: Vec<_> = copies.iter().map(|copy| copy.from).collect();
        let mut lens: Vec<_> = copies.iter().map(|copy| word(copy.len)).collect();
        let (to, from, lens) = (to.as_mut_ptr(), from.as_mut_ptr(), lens.as_mut_ptr());
        let order = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
        let mut attributes = CUmemcpyAttributes { srcAccessOrder: order, ..Default::default() };
        // SAFETY: each list has the length given, and the caller keeps the ranges valid until the
        // stream is idle.
        Some(unsafe {
            queue(to, from, lens, copies.len(), &mut attributes, &mut 0, 1, &mut 0, self.stream)
        })
    }

    unsafe fn push_each(&self, copies: &[DeviceCopy]) -> CUresult {
        // SAFETY: the caller keeps the ranges valid until the stream is idle.
        let push = |it: &DeviceCopy| unsafe {
            (self.driver.cuMemcpyAsync)(it.to, it.from, word(it.len), self.stream)
        };
        copies.iter().map(push).find(|&code| code != CUDA_SUCCESS).unwrap_or(CUDA_SUCCESS)
    }
}
