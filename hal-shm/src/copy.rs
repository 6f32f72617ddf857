//! Copying through a mapping.

use std::{ops::Range, ptr};

const PAGE_LEN: usize = 4096;
/// With the destination this far ahead of the source within a page, Zen 3 runs the C library's
/// `rep movsb` at a quarter of its speed. `malloc` puts every large buffer there.
const SLOW_LEADS: Range<usize> = 1..32;

type Stride = [u8; 128];

/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    let is_slow = SLOW_LEADS.contains(&(to.addr().wrapping_sub(from.addr()) % PAGE_LEN));
    let count = if is_slow { len / size_of::<Stride>() } else { 0 };
    let done_len = count * size_of::<Stride>();
    // SAFETY: the strides and the rest make up the caller's ranges, and need no alignment.
    unsafe {
        for at in 0..count {
            to.cast::<Stride>().add(at).write(from.cast::<Stride>().add(at).read());
        }
        ptr::copy_nonoverlapping(from.add(done_len), to.add(done_len), len - done_len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_lead_copies_exactly_its_range() {
        for (lead, len) in (0..40).flat_map(|lead| [0, 127, 128, 1000].map(|len| (lead, len))) {
            let mut memory: Vec<u8> = (0..=250).cycle().take(2 * PAGE_LEN).collect();
            let (mut expected, start) = (memory.clone(), memory.as_mut_ptr());
            expected.copy_within(..len, PAGE_LEN + lead);
            // SAFETY: both ranges are in `memory`, a page apart.
            unsafe { copy(start, start.add(PAGE_LEN + lead), len) };
            assert!(memory == expected, "{len} bytes, {lead} ahead");
        }
    }
}
