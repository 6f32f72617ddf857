//! Sharing allocations between processes. ACL closes them by key without counting their users, so
//! this module counts them.

use crate::{OLD, check, sys::*, virtual_memory};
use kvferry_core::address::{LocalAddr, Span, pointer, word};
use kvferry_hal::{Export, Fault, FaultKind};
use kvferry_os::panic::Unpoisoned;
use std::{
    collections::{HashMap, hash_map::Entry},
    ffi::c_char,
    ptr,
    sync::Mutex,
};

/// An [`Export::key`], and the zero that ends it.
type Text = [c_char; 65];

#[derive(Default)]
pub(crate) struct Keys {
    /// By the start and length of their allocations.
    exports: Mutex<HashMap<(u64, u64), Exported>>,
    imports: Mutex<HashMap<Vec<u8>, Imported>>,
}

struct Exported {
    key: [u8; 64],
    use_count: usize,
}

struct Imported {
    start: LocalAddr,
    device: u32,
    use_count: usize,
}

/// What to export for `span`. Before CANN 9, that is the span itself.
pub(crate) fn allocation(acl: &Acl, span: Span, page_len: u64) -> Result<Span, Fault> {
    let range = virtual_memory::mapping_at(acl, span.start).unwrap_or(span);
    let is_fit = range.contains(span) && range.start.is_multiple_of(page_len);
    let cause = "the region is not inside one allocation that starts at a page of the NPU";
    is_fit.then_some(range).ok_or(Fault::new(FaultKind::Unsupported, cause))
}

impl Keys {
    pub(crate) fn export(
        &self,
        acl: &Acl,
        allocation: Span,
        mut importer: i32,
    ) -> Result<Export, Fault> {
        let admit = acl.aclrtIpcMemClose.and(acl.aclrtIpcMemSetImportPid).ok_or(OLD)?;
        let key = match self.exports.lock().unpoisoned().entry((allocation.start, allocation.len)) {
            Entry::Occupied(mut known) => {
                known.get_mut().use_count += 1;
                known.get().key
            }
            Entry::Vacant(new) => {
                new.insert(Exported { key: make_key(acl, allocation)?, use_count: 1 }).key
            }
        };
        let export = Export { key: key.into(), allocation };
        // SAFETY: the key ends in a zero, and the list has one entry.
        let code = unsafe { admit(text(&key).as_ptr(), &mut importer, 1) };
        let admitted = check(code, "aclrtIpcMemSetImportPid failed");
        admitted.inspect_err(|_| self.close_export(acl, &export)).map(|()| export)
    }

    pub(crate) fn close_export(&self, acl: &Acl, &Export { allocation, .. }: &Export) {
        if let Entry::Occupied(mut known) =
            self.exports.lock().unpoisoned().entry((allocation.start, allocation.len))
        {
            known.get_mut().use_count -= 1;
            if known.get().use_count == 0 {
                // SAFETY: to close an export frees no memory.
                unsafe { close(acl, &known.remove().key) };
            }
        }
    }

    pub(crate) fn import(
        &self,
        acl: &Acl,
        device: u32,
        export: &Export,
    ) -> Result<LocalAddr, Fault> {
        match self.imports.lock().unpoisoned().entry(export.key.clone()) {
            Entry::Occupied(known) if known.get().device != device => Err(Fault::new(
                FaultKind::Unsupported,
                "another NPU of this process has the memory",
            )),
            Entry::Occupied(mut known) => {
                known.get_mut().use_count += 1;
                Ok(known.get().start)
            }
            Entry::Vacant(new) => {
                let start = match virtual_memory::has_made(export) {
                    true => virtual_memory::import(acl, device, export)?,
                    false => import_by_key(acl, &export.key)?,
                };
                Ok(new.insert(Imported { start, device, use_count: 1 }).start)
            }
        }
    }

    /// # Safety
    /// The caller must have imported `export`, and have no more use for it.
    pub(crate) unsafe fn close_import(&self, acl: &Acl, export: &Export) {
        if let Entry::Occupied(mut known) =
            self.imports.lock().unpoisoned().entry(export.key.clone())
        {
            known.get_mut().use_count -= 1;
            if known.get().use_count == 0 {
                let start = known.remove().start;
                // SAFETY: the import's last user has just let go.
                unsafe {
                    match virtual_memory::has_made(export) {
                        true => virtual_memory::close_import(acl, export, start),
                        false => close(acl, &export.key),
                    }
                }
            }
        }
    }
}

fn import_by_key(acl: &Acl, key: &[u8]) -> Result<LocalAddr, Fault> {
    let import = acl.aclrtIpcMemClose.and(acl.aclrtIpcMemImportByKey).ok_or(OLD)?;
    let (mut start, flags) = (ptr::null_mut(), ACL_RT_IPC_MEM_IMPORT_FLAG_ENABLE_PEER_ACCESS);
    // SAFETY: the call writes only `start`, and the key ends in a zero.
    let code = unsafe { import(&mut start, text(key).as_ptr(), flags) };
    check(code, "aclrtIpcMemImportByKey failed").map(|()| LocalAddr::of(start))
}

fn make_key(acl: &Acl, Span { start, len }: Span) -> Result<[u8; 64], Fault> {
    let (export, mut key) = (acl.aclrtIpcMemGetExportKey.ok_or(OLD)?, text(&[]));
    let flags = ACL_RT_IPC_MEM_EXPORT_FLAG_DEFAULT;
    // SAFETY: the call writes only `key`, which has the length given.
    let code = unsafe { export(pointer(start), word(len), key.as_mut_ptr(), key.len(), flags) };
    check(code, "aclrtIpcMemGetExportKey failed")?;
    Ok(std::array::from_fn(|at| key[at].to_ne_bytes()[0]))
}

/// # Safety
/// If the key is of an import, that must be out of use.
unsafe fn close(acl: &Acl, key: &[u8]) {
    // SAFETY: the key ends in a zero, and the caller no longer uses any import under it.
    acl.aclrtIpcMemClose.map(|close| unsafe { close(text(key).as_ptr()) });
}

fn text(key: &[u8]) -> Text {
    let mut text: Text = [0; _];
    text[..64].iter_mut().zip(key).for_each(|(to, &byte)| *to = c_char::from_ne_bytes([byte]));
    text
}
