//! Choosing, for each copy, the fastest call that takes it.

use crate::{check, sys::*};
use kvferry_core::address::{pointer, word};
use kvferry_hal::{Binding, COPY_ALIGNMENT, CopyKind, DeviceCopy, Fault};
use std::{ffi::c_void, ptr, time::Duration};

const BATCH_LEN_MAX: usize = 4096;
/// Queued copies can be aborted, but each costs a call, and ACL's asynchronous batch is only a loop
/// of them. So copies that average less than this go in one synchronous batch. The
/// threshold has not been measured.
const QUEUED_LEN_MIN: u64 = 256 << 10;
const FOREVER: i32 = -1;

/// # Safety
/// As for [`DeviceMemory::copy`](kvferry_hal::DeviceMemory::copy).
pub(crate) unsafe fn copy(
    acl: &Acl,
    binding: &mut Binding,
    kind: CopyKind,
    copies: &[DeviceCopy],
    timeout: Duration,
) -> Result<(), Fault> {
    let is_aligned = |copy: &DeviceCopy| (copy.from | copy.to).is_multiple_of(COPY_ALIGNMENT);
    let (kind, can_queue) = match kind {
        CopyKind::ToDevice { is_pinned } => (ACL_MEMCPY_HOST_TO_DEVICE, is_pinned),
        CopyKind::ToHost { is_pinned } => (ACL_MEMCPY_DEVICE_TO_HOST, is_pinned),
        CopyKind::BetweenDevices => (ACL_MEMCPY_DEVICE_TO_DEVICE, true),
    };
    let is_short =
        copies.iter().map(|copy| copy.len).sum::<u64>() < copies.len() as u64 * QUEUED_LEN_MIN;
    let is_batch = is_short && copies.len() > 1 && kind != ACL_MEMCPY_DEVICE_TO_DEVICE;
    let (mut queued, mut rest): (Vec<_>, Vec<_>) = copies.iter().copied().partition(is_aligned);
    let calls = Calls { acl, device: binding.device, kind };
    // SAFETY: the caller keeps the ranges valid, and each copy ends in the call.
    let copy_batch = |batch| unsafe { calls.batch(batch) } == Some(ACL_SUCCESS);
    // Older runtimes refuse batches for many reasons. All copies are then made one by one, which
    // may repeat some, but does no harm.
    if is_batch && copies.chunks(BATCH_LEN_MAX).all(copy_batch) {
        return Ok(());
    }
    if !can_queue {
        rest.append(&mut queued);
    }
    // SAFETY: the caller keeps the ranges valid, and with no stream each copy ends in the call.
    rest.iter().try_for_each(|copy| unsafe { calls.single(copy, None) })?;
    if queued.is_empty() {
        return Ok(());
    }
    if binding.stream.is_null() {
        let mut stream = ptr::null_mut();
        // SAFETY: the call writes only `stream`.
        check(unsafe { (acl.aclrtCreateStream)(&mut stream) }, "aclrtCreateStream failed")?;
        binding.stream = stream;
    }
    // SAFETY: the caller keeps the memory valid until we return, which is after `finish`.
    let result =
        queued.iter().try_for_each(|copy| unsafe { calls.single(copy, Some(binding.stream)) });
    result.and(finish(acl, binding, timeout))
}

fn finish(acl: &Acl, binding: &mut Binding, timeout: Duration) -> Result<(), Fault> {
    let stream = binding.stream;
    // SAFETY: the stream is open.
    let wait = |time| unsafe { (acl.aclrtSynchronizeStreamWithTimeout)(stream, time) };
    let code = wait(timeout.as_millis().max(1).try_into().unwrap_or(FOREVER));
    if code == ACL_SUCCESS {
        return Ok(());
    }
    // The copies go on after a failed wait. So abort them, and wait again in case that fails too.
    // SAFETY: the stream is open.
    unsafe { (acl.aclrtStreamAbort)(stream) };
    wait(FOREVER);
    close_stream(acl, binding);
    match code {
        ACL_ERROR_RT_STREAM_SYNC_TIMEOUT => check(code, "a copy was stuck in the NPU"),
        _ => check(code, "a copy failed in the NPU"),
    }
}

pub(crate) fn close_stream(acl: &Acl, binding: &mut Binding) {
    let stream = std::mem::replace(&mut binding.stream, ptr::null_mut());
    if !stream.is_null() {
        // SAFETY: the stream is open, and has no work left.
        unsafe { (acl.aclrtDestroyStream)(stream) };
    }
}

/// ACL's copy calls. Each method has the safety duty of [`copy`], which with a stream lasts until
/// that stream is idle.
struct Calls<'a> {
    acl: &'a Acl,
    device: u32,
    kind: aclrtMemcpyKind,
}

impl Calls<'_> {
    unsafe fn single(&self, copy: &DeviceCopy, stream: Option<aclrtStream>) -> Result<(), Fault> {
        let (to, from, len) = (pointer(copy.to), pointer(copy.from), word(copy.len));
        // SAFETY: the caller keeps both ranges valid until the copy is over.
        let code = unsafe {
            match stream {
                Some(stream) => (self.acl.aclrtMemcpyAsync)(to, len, from, len, self.kind, stream),
                None => (self.acl.aclrtMemcpy)(to, len, from, len, self.kind),
            }
        };
        check(code, "ACL refuses a copy")
    }

    /// `None` if no call takes the copies together.
    unsafe fn batch(&self, copies: &[DeviceCopy]) -> Option<aclError> {
        let host = aclrtMemLocation { id: 0, r#type: ACL_MEM_LOCATION_TYPE_HOST };
        let device = aclrtMemLocation { id: self.device, r#type: ACL_MEM_LOCATION_TYPE_DEVICE };
        let mut ends = match self.kind {
            ACL_MEMCPY_HOST_TO_DEVICE => ends(device, host),
            ACL_MEMCPY_DEVICE_TO_HOST => ends(host, device),
            _ => return None,
        };
        let mut to: Vec<*mut c_void> = copies.iter().map(|copy| pointer(copy.to)).collect();
        let mut from: Vec<*mut c_void> = copies.iter().map(|copy| pointer(copy.from)).collect();
        let mut lens: Vec<_> = copies.iter().map(|copy| word(copy.len)).collect();
        let (to, from, lens) = (to.as_mut_ptr(), from.as_mut_ptr(), lens.as_mut_ptr());
        let (count, first, failed) = (copies.len(), &mut 0, &mut 0);
        let batch = self.acl.aclrtMemcpyBatch?;
        // SAFETY: each list has `count` entries, and the caller keeps the ranges valid.
        Some(unsafe { batch(to, lens, from, lens, count, &mut ends, first, 1, failed) })
    }
}

fn ends(to: aclrtMemLocation, from: aclrtMemLocation) -> aclrtMemcpyBatchAttr {
    aclrtMemcpyBatchAttr { dstLoc: to, srcLoc: from, rsv: [0; 16] }
}
