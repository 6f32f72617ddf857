//! Choosing, for each copy, the fastest call that takes it.

use crate::{check, sys::*};
use kvferry_core::address::{pointer, word};
use kvferry_hal::{Binding, COPY_ALIGNMENT, CopyKind, DeviceCopy, Fault};
use std::{ffi::c_void, ptr, time::Duration};

const BATCH_LEN_MAX: usize = 4096;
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
    let (aligned, odd): (Vec<_>, Vec<_>) = copies.iter().copied().partition(is_aligned);
    let (kind, can_queue) = match kind {
        CopyKind::ToDevice { is_pinned } => (ACL_MEMCPY_HOST_TO_DEVICE, is_pinned),
        CopyKind::ToHost { is_pinned } => (ACL_MEMCPY_DEVICE_TO_HOST, is_pinned),
        CopyKind::BetweenDevices => (ACL_MEMCPY_DEVICE_TO_DEVICE, true),
    };
    let at_once = Calls { acl, device: binding.device, kind, stream: None };
    // SAFETY: the caller keeps the ranges valid, and with no stream each copy ends in the call.
    odd.iter().try_for_each(|copy| unsafe { at_once.single(copy) })?;
    if !can_queue || aligned.is_empty() {
        // SAFETY: the caller keeps the ranges valid, and with no stream each copy ends in the call.
        return unsafe { at_once.all(&aligned) };
    }
    if binding.stream.is_null() {
        let mut stream = ptr::null_mut();
        // SAFETY: the call writes only `stream`.
        check(unsafe { (acl.aclrtCreateStream)(&mut stream) }, "aclrtCreateStream failed")?;
        binding.stream = stream;
    }
    // SAFETY: the caller keeps the memory valid until we return, which is after `finish`.
    let queued = unsafe { Calls { stream: Some(binding.stream), ..at_once }.all(&aligned) };
    queued.and(finish(acl, binding, timeout))
}

fn finish(acl: &Acl, binding: &mut Binding, timeout: Duration) -> Result<(), Fault> {
    let stream = binding.stream;
    // SAFETY: the stream is open.
    let wait = |time| unsafe { (acl.aclrtSynchronizeStreamWithTimeout)(stream, time) };
    let code = wait(timeout.as_millis().max(1).try_into().unwrap_or(FOREVER));
    if code == ACL_SUCCESS {
        return Ok(());
    }
    // A failed wait stops no copy. Should the abort fail, there is nothing for it but to wait on.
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
    stream: Option<aclrtStream>,
}

impl Calls<'_> {
    unsafe fn all(&self, copies: &[DeviceCopy]) -> Result<(), Fault> {
        // SAFETY: the caller keeps the ranges valid until the copies are over.
        copies.chunks(BATCH_LEN_MAX).try_for_each(|batch| unsafe {
            // Older runtimes refuse batches for many reasons, and a copy may be made twice.
            match self.batch(batch) {
                Some(ACL_SUCCESS) => Ok(()),
                _ => batch.iter().try_for_each(|copy| self.single(copy)),
            }
        })
    }

    unsafe fn single(&self, copy: &DeviceCopy) -> Result<(), Fault> {
        let (to, from, len) = (pointer(copy.to), pointer(copy.from), word(copy.len));
        // SAFETY: the caller keeps both ranges valid until the copy is over.
        let code = unsafe {
            match self.stream {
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
            _ if copies.len() == 1 => return None,
            ACL_MEMCPY_HOST_TO_DEVICE => ends(device, host),
            ACL_MEMCPY_DEVICE_TO_HOST => ends(host, device),
            _ => return None,
        };
        let mut to: Vec<*mut c_void> = copies.iter().map(|copy| pointer(copy.to)).collect();
        let mut from: Vec<*mut c_void> = copies.iter().map(|copy| pointer(copy.from)).collect();
        let mut lens: Vec<_> = copies.iter().map(|copy| word(copy.len)).collect();
        let (to, from, lens) = (to.as_mut_ptr(), from.as_mut_ptr(), lens.as_mut_ptr());
        let (count, first, failed) = (copies.len(), &mut 0, &mut 0);
        // SAFETY: each list has `count` entries, and the caller keeps the ranges valid.
        Some(unsafe {
            match self.stream {
                Some(stream) => self.acl.aclrtMemcpyBatchAsync?(
                    to, lens, from, lens, count, &mut ends, first, 1, failed, stream,
                ),
                None => self.acl.aclrtMemcpyBatch?(
                    to, lens, from, lens, count, &mut ends, first, 1, failed,
                ),
            }
        })
    }
}

fn ends(to: aclrtMemLocation, from: aclrtMemLocation) -> aclrtMemcpyBatchAttr {
    aclrtMemcpyBatchAttr { dstLoc: to, srcLoc: from, rsv: [0; 16] }
}
