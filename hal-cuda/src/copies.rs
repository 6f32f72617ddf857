//! Queueing copies, in one call where the driver has one, and waiting for them.

use crate::{check, sys::*};
use kvferry_core::address::word;
use kvferry_hal::{Binding, DeviceCopy, Fault};
use std::ptr;

/// # Safety
/// As for [`DeviceMemory::copy`](kvferry_hal::DeviceMemory::copy).
pub(crate) unsafe fn copy(
    driver: &Driver,
    binding: &mut Binding,
    copies: &[DeviceCopy],
) -> Result<(), Fault> {
    if binding.stream.is_null() {
        let mut stream = ptr::null_mut();
        // SAFETY: the call writes only `stream`.
        let code = unsafe { (driver.cuStreamCreate)(&mut stream, CU_STREAM_NON_BLOCKING) };
        check(code, "cuStreamCreate failed")?;
        binding.stream = stream;
    }
    let stream = binding.stream;
    // SAFETY: the caller keeps the memory valid until we return, which is after the stream is idle.
    unsafe {
        let single = |it: &DeviceCopy| (driver.cuMemcpyAsync)(it.to, it.from, word(it.len), stream);
        let code = match queue_batch(driver, stream, copies) {
            Some(CUDA_SUCCESS) => CUDA_SUCCESS,
            _ => {
                copies.iter().map(single).find(|&code| code != CUDA_SUCCESS).unwrap_or(CUDA_SUCCESS)
            }
        };
        let finished = check((driver.cuStreamSynchronize)(stream), "a copy failed in the GPU");
        check(code, "CUDA refuses a copy").and(finished)
    }
}

/// `None` if the copies are better queued one by one, or must be.
///
/// # Safety
/// As for [`copy`], until `stream` is idle.
unsafe fn queue_batch(
    driver: &Driver,
    stream: CUstream,
    copies: &[DeviceCopy],
) -> Option<CUresult> {
    let queue = driver.cuMemcpyBatchAsync.filter(|_| copies.len() > 1)?;
    let mut to: Vec<_> = copies.iter().map(|copy| copy.to).collect();
    let mut from: Vec<_> = copies.iter().map(|copy| copy.from).collect();
    let mut lens: Vec<_> = copies.iter().map(|copy| word(copy.len)).collect();
    let (to, from, lens) = (to.as_mut_ptr(), from.as_mut_ptr(), lens.as_mut_ptr());
    let order = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    let mut attributes = CUmemcpyAttributes { srcAccessOrder: order, ..Default::default() };
    // SAFETY: each list has the length given, and the caller keeps the ranges valid until the
    // stream is idle.
    Some(unsafe { queue(to, from, lens, copies.len(), &mut attributes, &mut 0, 1, &mut 0, stream) })
}
