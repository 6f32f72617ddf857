//! Registering memory.

use super::{Instance, transfer_engine_t};
use crate::{
    boundary::code,
    pointers::{Text, list, span},
};
use kvferry::LocalAddr;
use std::ffi::{c_int, c_void};

/// A region of memory.
#[repr(C)]
pub struct buffer_entry {
    pub addr: *mut c_void,
    pub length: usize,
}

pub type buffer_entry_t = buffer_entry;

/// Lets peers read and write a region, which must stay allocated until it is unregistered. They may
/// do so whatever `remote_accessible` says. `location` is null, "*", or such as "npu:0".
#[unsafe(no_mangle)]
pub extern "C" fn registerLocalMemory(
    engine: transfer_engine_t,
    addr: *mut c_void,
    length: usize,
    location: Text<'_>,
    remote_accessible: c_int,
) -> c_int {
    let _ = remote_accessible;
    registerLocalMemoryBatch(engine, &buffer_entry { addr, length }, 1, location)
}

/// Registers all of the regions, or none.
#[unsafe(no_mangle)]
pub extern "C" fn registerLocalMemoryBatch(
    engine: transfer_engine_t,
    buffer_list: *const buffer_entry_t,
    buffer_len: usize,
    location: Text<'_>,
) -> c_int {
    code(|| {
        // SAFETY: the caller vouches for its list.
        let entries = unsafe { list(buffer_list, buffer_len, "list of buffers") }?;
        let spans: Vec<_> = entries.iter().map(|entry| span(entry.addr, entry.length)).collect();
        let location = Some(location.or_empty("location")?).filter(|it| !it.is_empty());
        let engine = Instance::of(engine)?.engine_for_good();
        // SAFETY: the caller keeps the memory, as the header tells it to.
        Ok(unsafe { engine.register_at(&spans, location.unwrap_or("*")) }?)
    })
}

/// After success, no peer reads or writes the region that starts at `addr`.
#[unsafe(no_mangle)]
pub extern "C" fn unregisterLocalMemory(engine: transfer_engine_t, addr: *mut c_void) -> c_int {
    unregisterLocalMemoryBatch(engine, &addr, 1)
}

/// An unknown address is an error, but does not keep the other regions registered.
#[unsafe(no_mangle)]
pub extern "C" fn unregisterLocalMemoryBatch(
    engine: transfer_engine_t,
    addr_list: *const *mut c_void,
    addr_len: usize,
) -> c_int {
    code(|| {
        // SAFETY: the caller vouches for its list.
        let starts = unsafe { list(addr_list, addr_len, "list of addresses") }?;
        let starts: Vec<_> = starts.iter().map(|&start| LocalAddr::of(start)).collect();
        Ok(Instance::of(engine)?.engine().unregister(&starts)?)
    })
}
