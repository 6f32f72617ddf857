//! The one way to touch memory that a peer or a device may be writing.

use core::{arch::asm, marker::PhantomData, ops::Range, ptr, sync::atomic::AtomicU64};
use kvferry_core::address::{LocalAddr, Span, pointer, word};

const CACHE_LINE_LEN: usize = 64;
const PREFETCH_LEN_MAX: usize = 256;
const PAGE_LEN: usize = 4096;
/// With the destination this far ahead of the source within a page, Zen 3 runs the C library's
/// `rep movsb` at a quarter of its speed. `malloc` puts every large buffer there.
const SLOW_LEADS: Range<usize> = 1..32;

type Stride = [u8; 128];

/// A range of this process's memory whose bytes may change at any time.
///
/// No `&[u8]` is ever made of it, since the compiler would take those bytes for constant. A copy
/// that races with a peer's write gives a mix of old and new bytes. Every access is bounds-checked.
#[derive(Clone, Copy, Debug)]
pub struct VolatileSlice<'a> {
    span: Span,
    memory: PhantomData<&'a ()>,
}

impl<'a> VolatileSlice<'a> {
    /// # Safety
    /// For `'a`, `span` must be mapped for the accesses that are made through the result, and no
    /// reference to a byte that those write may be in use.
    pub unsafe fn new(span: Span) -> Self {
        Self { span, memory: PhantomData }
    }

    /// Its addresses.
    pub fn span(self) -> Span {
        self.span
    }

    /// The `len` bytes from `offset` on, unless they run past the end.
    pub fn subslice(self, offset: u64, len: u64) -> Option<Self> {
        let fits = offset.checked_add(len)? <= self.span.len;
        fits.then(|| Self { span: Span::new(self.span.start + offset, len), ..self })
    }

    /// The part that has the addresses of `span`, unless some lie outside.
    pub fn at(self, span: Span) -> Option<Self> {
        self.subslice(span.start.checked_sub(self.span.start)?, span.len)
    }

    /// The word at `offset`, unless that is outside or not aligned.
    pub fn word(self, offset: u64) -> Option<&'a AtomicU64> {
        let place =
            self.subslice(offset, size_of::<AtomicU64>() as u64)?.start().cast::<AtomicU64>();
        // SAFETY: the word is aligned and in the range, which is mapped for `'a`.
        place.is_aligned().then(|| unsafe { &*place })
    }

    /// Overwrites all of it with `bytes`. Panics if the lengths differ.
    pub fn copy_from(self, bytes: &[u8]) {
        // SAFETY: `bytes` is borrowed for the copy, which only reads it.
        self.copy_from_volatile(unsafe { Self::new(span_of(bytes.as_ptr(), bytes.len())) });
    }

    /// Fills `bytes` with all of it. Panics if the lengths differ.
    pub fn copy_to(self, bytes: &mut [u8]) {
        // SAFETY: `bytes` is borrowed mutably for the copy.
        unsafe { Self::new(span_of(bytes.as_mut_ptr(), bytes.len())) }.copy_from_volatile(self);
    }

    /// Overwrites all of it with `source`. Panics if the lengths differ.
    pub fn copy_from_volatile(self, source: VolatileSlice<'_>) {
        assert_eq!(self.span.len, source.span.len, "a copy between ranges of two lengths");
        let (from, to, len) = (source.start(), self.start(), word(self.span.len));
        let lead = to.addr().wrapping_sub(from.addr());
        let is_slow = lead >= len && SLOW_LEADS.contains(&(lead % PAGE_LEN));
        let stride_count = if is_slow { len / size_of::<Stride>() } else { 0 };
        let done_len = stride_count * size_of::<Stride>();
        // SAFETY: the strides and the rest make up the two ranges, and need no alignment. Strides
        // go upwards, and are used only where the destination does not start inside the source.
        unsafe {
            for at in 0..stride_count {
                to.cast::<Stride>().add(at).write(from.cast::<Stride>().add(at).read());
            }
            ptr::copy(from.add(done_len), to.add(done_len), len - done_len);
        }
    }

    /// Has the CPU start to load its first bytes, which are about to be copied. The CPU finds the
    /// rest of a long range by itself, but not the next block of a scattered transfer.
    #[inline]
    pub fn prefetch(self) {
        for offset in (0..word(self.span.len).min(PREFETCH_LEN_MAX)).step_by(CACHE_LINE_LEN) {
            let line = self.start().wrapping_add(offset);
            // SAFETY: a prefetch changes no memory, and never faults.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            }
        }
    }

    /// Sets all its bytes to zero.
    pub fn clear(self) {
        // SAFETY: the range is mapped, and no reference to it is in use.
        unsafe { self.start().write_bytes(0, word(self.span.len)) };
    }

    /// Reads the byte at `offset`, even if nothing uses the result.
    pub fn read_byte(self, offset: u64) -> Option<u8> {
        // SAFETY: `subslice` has checked that the byte is in the range.
        self.subslice(offset, 1).map(|byte| unsafe { byte.start().read_volatile() })
    }

    fn start(self) -> *mut u8 {
        pointer(self.span.start)
    }
}

fn span_of(start: *const u8, len: usize) -> Span {
    Span::new(LocalAddr::of(start).0, len as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(memory: &mut [u8]) -> VolatileSlice<'_> {
        // SAFETY: the memory is borrowed for as long as the view.
        unsafe { VolatileSlice::new(span_of(memory.as_mut_ptr(), memory.len())) }
    }

    #[test]
    fn every_lead_copies_exactly_its_range() {
        let leads = (0..40).chain(PAGE_LEN - 3..PAGE_LEN + 40);
        for (lead, len) in leads.flat_map(|lead| [0, 127, 128, 1000].map(|len| (lead, len))) {
            let mut memory: [u8; 2 * PAGE_LEN] =
                core::array::from_fn(|at| (at % 251).to_le_bytes()[0]);
            let mut expected = memory;
            expected.copy_within(..len, lead);
            let part = |whole: VolatileSlice<'_>, at: usize| {
                whole.subslice(at as u64, len as u64).unwrap().span()
            };
            let whole = view(&mut memory);
            whole
                .at(part(whole, lead))
                .unwrap()
                .copy_from_volatile(whole.at(part(whole, 0)).unwrap());
            assert!(memory == expected, "{len} bytes, {lead} ahead");
        }
    }

    #[test]
    fn nothing_outside_is_reached() {
        let mut memory = [7; 32];
        let whole = view(&mut memory);
        let start = whole.span().start;
        assert!(whole.subslice(32, 0).is_some() && whole.read_byte(31) == Some(7));
        assert!(whole.subslice(31, 2).is_none() && whole.subslice(1, u64::MAX).is_none());
        assert!(whole.at(Span::new(start - 1, 2)).is_none() && whole.read_byte(32).is_none());
        let aligned = start.next_multiple_of(8) - start;
        assert!(whole.word(aligned).is_some() && whole.word(aligned + 1).is_none());
        assert!(whole.word(aligned + 32).is_none());
    }
}
