//! The caller's strings, lists and buffers.

use crate::boundary::{Failure, Result};
use kvferry::{LocalAddr, Span};
use std::{
    ffi::{CStr, c_char, c_void},
    marker::PhantomData,
    mem::MaybeUninit,
    slice,
};

/// Null or a C string. Only the caller makes one, so using it is safe.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text<'a>(*const c_char, PhantomData<&'a CStr>);

impl<'a> Text<'a> {
    pub(crate) fn bytes(self, name: &str) -> Result<&'a [u8]> {
        // SAFETY: the pointer is not null, and the caller keeps its string during the call.
        let text = (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) });
        required(text, name).map(CStr::to_bytes)
    }

    pub(crate) fn get(self, name: &str) -> Result<&'a str> {
        str::from_utf8(self.bytes(name)?)
            .map_err(|error| Failure::invalid(format!("the {name} is not UTF-8: {error}")))
    }

    /// Null counts as empty.
    pub(crate) fn or_empty(self, name: &str) -> Result<&'a str> {
        if self.0.is_null() { Ok("") } else { self.get(name) }
    }
}

pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| Failure::invalid(format!("the {name} is null")))
}

pub(crate) fn span(start: *const c_void, len: usize) -> Span {
    Span::new(LocalAddr::of(start).0, len as u64)
}

fn check<T>(start: *const T, count: usize, name: &str) -> Result<()> {
    required((!start.is_null()).then_some(()), name)?;
    let fits = count <= isize::MAX.unsigned_abs() / size_of::<T>() && start.is_aligned();
    fits.then_some(()).ok_or_else(|| {
        Failure::invalid(format!("the {name} cannot have {count} items at {start:p}"))
    })
}

/// # Safety
/// Unless it is null, `start` must have `count` items, which stay as they are during the call.
pub(crate) unsafe fn list<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: `check` has seen to all that the caller does not vouch for.
    check(start, count, name).map(|()| unsafe { slice::from_raw_parts(start, count) })
}

/// # Safety
/// Unless it is null, `start` must have room for `count` items, which is ours during the call.
pub(crate) unsafe fn room<'a, T>(
    start: *mut T,
    count: usize,
    name: &str,
) -> Result<&'a mut [MaybeUninit<T>]> {
    if count == 0 {
        return Ok(&mut []);
    }
    // SAFETY: `check` has seen to all that the caller does not vouch for.
    check(start, count, name).map(|()| unsafe { slice::from_raw_parts_mut(start.cast(), count) })
}

pub(crate) fn fill<T>(room: &mut [MaybeUninit<T>], items: impl IntoIterator<Item = T>) {
    room.iter_mut().zip(items).for_each(|(place, item)| _ = place.write(item));
}

/// Writes as much of `text` as fits before a final zero.
///
/// # Safety
/// Unless it is null, `buffer` must have room for `len` bytes, which is ours during the call.
pub(crate) unsafe fn write_text(text: &str, buffer: *mut c_char, len: usize) -> Result<()> {
    let kept = len.checked_sub(1).ok_or_else(|| Failure::invalid("the buffer has no room"))?;
    // SAFETY: our caller vouches for `len` bytes at `buffer`.
    let room = unsafe { room(buffer.cast::<u8>(), len, "buffer") }?;
    fill(room, text[..text.floor_char_boundary(kept)].bytes().chain([0]));
    Ok(())
}
