//! Sharing memory of ACL's virtual-memory API, such as PyTorch's expandable segments.
//!
//! Such memory is a row of *chunks*, each of which is shared by a number, its shareable handle. ACL
//! lets a process export a chunk once and import it once, though two regions may lie in it. Every
//! call here needs a context.

use crate::{OLD, check, sys::*};
use kvferry_core::address::{LocalAddr, Span, pointer, word};
use kvferry_hal::{Export, Fault, FaultKind, Region};
use kvferry_os::panic::Unpoisoned;
use std::{
    collections::{BTreeMap, btree_map::Entry},
    ptr,
    sync::{Arc, Mutex},
};

/// A key has this byte, and then each chunk's length and shareable handle. No key of ACL's starts
/// so.
const KEY_MARK: u8 = 0;

/// By a chunk's start: its own handle, and its shareable one. An entry may outlive its chunk.
static EXPORTED: Mutex<BTreeMap<u64, (usize, u64)>> = Mutex::new(BTreeMap::new());
/// By shareable handle.
static IMPORTED: Mutex<BTreeMap<u64, Imported>> = Mutex::new(BTreeMap::new());

struct Imported {
    handle: usize,
    device: u32,
    use_count: usize,
}

/// A reference to a chunk's physical memory.
struct Retained<'a>(&'a Acl, aclrtDrvMemHandle);

impl<'a> Retained<'a> {
    /// Fails unless a chunk starts at `start`.
    fn at(acl: &'a Acl, start: u64) -> Result<Self, Fault> {
        let retain = acl.aclrtFreePhysical.and(acl.aclrtMemRetainAllocationHandle).ok_or(OLD)?;
        let mut handle = ptr::null_mut();
        // SAFETY: the call writes only `handle`, and does not follow the address.
        check(unsafe { retain(pointer(start), &mut handle) }, "the memory has no handle")?;
        Ok(Self(acl, handle))
    }
}

impl Drop for Retained<'_> {
    fn drop(&mut self) {
        // SAFETY: the reference is ours, and a mapping keeps the memory for as long as it is in
        // use.
        self.0.aclrtFreePhysical.map(|free| unsafe { free(self.1) });
    }
}

/// The allocation or the chunk that has the byte at `address`. CANN 8.5 cannot tell.
pub(crate) fn mapping_at(acl: &Acl, address: u64) -> Option<Span> {
    let (ask, mut start, mut len) = (acl.aclrtMemGetAddressRange?, ptr::null_mut(), 0);
    // SAFETY: the call writes only `start` and `len`.
    let code = unsafe { ask(pointer(address), &mut start, &mut len) };
    Some(Span::new(LocalAddr::of(start).0, len as u64))
        .filter(|it| code == ACL_SUCCESS && it.contains(Span::new(address, 1)))
}

/// The chunk that has the byte at `address`, if that is virtual memory.
pub(crate) fn chunk_at(acl: &Acl, address: u64) -> Option<Span> {
    mapping_at(acl, address).filter(|it| Retained::at(acl, it.start).is_ok())
}

/// Removes the regions that vLLM's sleep mode may remap, since HIXL would keep the old memory.
///
/// Sleep mode makes each allocation one chunk, and cannot be combined with expandable segments. So
/// if any region spans several chunks, all are kept. Otherwise all regions of chunks are removed.
pub(crate) fn retain_lasting(acl: &Acl, regions: &mut Vec<Arc<Region>>) {
    let chunk_of = |region: &Region| chunk_at(acl, region.span().start);
    if !regions.iter().any(|it| chunk_of(it).is_some_and(|chunk| !chunk.contains(it.span()))) {
        regions.retain(|region| chunk_of(region).is_none());
    }
}

/// Whether `export` was made here, and is no key of ACL's own IPC.
pub(crate) fn has_made(export: &Export) -> bool {
    export.key.first() == Some(&KEY_MARK)
}

/// Lets `importer` map the chunks of `span`, the `first` of which is given. Nothing undoes it: ACL
/// ends a chunk's export when the chunk is freed.
pub(crate) fn export(
    acl: &Acl,
    span: Span,
    first: Span,
    mut importer: i32,
) -> Result<Export, Fault> {
    // Sleep mode may remap memory that is all in one chunk. See `retain_lasting`.
    if first.contains(span) {
        return Err(unsupported("the memory may be mapped anew, as in a server's sleep mode"));
    }
    let admit = acl.aclrtMemSetPidToShareableHandle.ok_or(OLD)?;
    let (mut key, mut allocation) = (vec![KEY_MARK], Span::new(first.start, 0));
    while !allocation.contains(span) {
        let start = allocation.start + allocation.len;
        let chunk = mapping_at(acl, start).filter(|chunk| chunk.start == start);
        let len = chunk.ok_or(unsupported("a part of the region is not mapped"))?.len;
        let shareable = shareable_handle(acl, start)?;
        // SAFETY: the list has one entry.
        check(unsafe { admit(shareable, &mut importer, 1) }, "ACL does not admit the importer")?;
        key.extend([len, shareable].map(u64::to_le_bytes).as_flattened());
        allocation.len += len;
    }
    Ok(Export { key, allocation })
}

fn shareable_handle(acl: &Acl, start: u64) -> Result<u64, Fault> {
    let (export, chunk) =
        (acl.aclrtMemExportToShareableHandle.ok_or(OLD)?, Retained::at(acl, start)?);
    let (mut exported, mut shareable) = (EXPORTED.lock().unpoisoned(), 0);
    // A second export of a chunk fails, so success means that the address has a new chunk.
    // SAFETY: the handle is retained, and the call writes only `shareable`.
    let code = unsafe {
        export(chunk.1, ACL_MEM_HANDLE_TYPE_NONE, ACL_RT_VMM_EXPORT_FLAG_DEFAULT, &mut shareable)
    };
    if code == ACL_SUCCESS {
        exported.insert(start, (chunk.1.addr(), shareable));
    }
    let known = exported.get(&start).filter(|known| known.0 == chunk.1.addr());
    known.map(|known| known.1).ok_or(Fault::of_device("ACL cannot share the memory", code))
}

pub(crate) fn import(acl: &Acl, device: u32, export: &Export) -> Result<LocalAddr, Fault> {
    let lens_add_up = chunks(export).try_fold(0u64, |sum, (len, _)| sum.checked_add(len));
    if lens_add_up != Some(export.allocation.len) {
        return Err(Fault::new(FaultKind::Protocol, "the peer's chunks do not add up"));
    }
    let reserve = acl.aclrtReleaseMemAddress.and(acl.aclrtReserveMemAddress).ok_or(OLD)?;
    let (mut start, len) = (ptr::null_mut(), word(export.allocation.len));
    // SAFETY: the call writes only `start`.
    let code = unsafe { reserve(&mut start, len, 0, ptr::null_mut(), 0) };
    check(code, "the NPU has no addresses free")?;
    let (start, mut offset) = (LocalAddr::of(start), 0);
    for (mapped_count, (len, shareable)) in chunks(export).enumerate() {
        // SAFETY: nobody has been given the range.
        let undo = |_: &_| unsafe { unmap(acl, start, chunks(export).take(mapped_count)) };
        map(acl, device, Span::new(start.0 + offset, len), shareable).inspect_err(undo)?;
        offset += len;
    }
    Ok(start)
}

/// # Safety
/// `start` must be what [`import`] gave for `export`, and be out of use.
pub(crate) unsafe fn close_import(acl: &Acl, export: &Export, start: LocalAddr) {
    // SAFETY: the caller gives up the range, in which all the chunks are mapped.
    unsafe { unmap(acl, start, chunks(export)) };
}

/// The length and the shareable handle of each.
fn chunks(export: &Export) -> impl Iterator<Item = (u64, u64)> {
    let pairs = export.key[1..].as_chunks().0.as_chunks().0.iter();
    pairs.map(|&[len, shareable]| (u64::from_le_bytes(len), u64::from_le_bytes(shareable)))
}

fn map(acl: &Acl, device: u32, at: Span, shareable: u64) -> Result<(), Fault> {
    let import = acl.aclrtFreePhysical.and(acl.aclrtMemImportFromShareableHandle).ok_or(OLD)?;
    let map = acl.aclrtUnmapMem.and(acl.aclrtMapMem).ok_or(OLD)?;
    let mut imported = IMPORTED.lock().unpoisoned();
    let chunk = match imported.entry(shareable) {
        Entry::Occupied(known) if known.get().device != device => {
            return Err(unsupported("another NPU of this process has the memory"));
        }
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => {
            let mut handle = ptr::null_mut();
            // SAFETY: the call writes only `handle`, and checks the number.
            let code = unsafe { import(shareable, device.cast_signed(), &mut handle) };
            check(code, "aclrtMemImportFromShareableHandle failed")?;
            new.insert(Imported { handle: handle.expose_provenance(), device, use_count: 0 })
        }
    };
    chunk.use_count += 1;
    let handle = ptr::with_exposed_provenance_mut(chunk.handle);
    // SAFETY: `at` is a free part of our own reservation, and the handle is imported.
    let code = unsafe { map(pointer(at.start), word(at.len), 0, handle, 0) };
    check(code, "aclrtMapMem failed").inspect_err(|_| release(acl, &mut imported, shareable))
}

/// # Safety
/// `start` must be a reservation that is out of use, and in which just `chunks` are mapped.
unsafe fn unmap(acl: &Acl, start: LocalAddr, chunks: impl Iterator<Item = (u64, u64)>) {
    let mut next = start.0;
    for (len, shareable) in chunks {
        // SAFETY: a chunk is mapped there, and the caller gives it up.
        acl.aclrtUnmapMem.map(|unmap| unsafe { unmap(pointer(next)) });
        release(acl, &mut IMPORTED.lock().unpoisoned(), shareable);
        next += len;
    }
    // SAFETY: nothing is mapped in the reservation any more.
    acl.aclrtReleaseMemAddress.map(|release| unsafe { release(pointer(start.0)) });
}

fn release(acl: &Acl, imported: &mut BTreeMap<u64, Imported>, shareable: u64) {
    if let Entry::Occupied(mut known) = imported.entry(shareable) {
        known.get_mut().use_count -= 1;
        if known.get().use_count == 0 {
            drop(Retained(acl, ptr::with_exposed_provenance_mut(known.remove().handle)));
        }
    }
}

const fn unsupported(cause: &'static str) -> Fault {
    Fault::new(FaultKind::Unsupported, cause)
}
