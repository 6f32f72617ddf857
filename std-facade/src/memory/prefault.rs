//! Giving fresh memory its pages at once. A first touch costs ten times as much as the copy that
//! causes it.

use crate::{ByteSize, LocalAddr};
use kvferry_core::address::word;
use nix::libc;
use std::{fs, ptr, thread};

pub(super) const HUGE_PAGE_LEN: usize = 2 << 20;
const THREAD_COUNT_MAX: usize = 16;
const MADV_COLLAPSE: libc::c_int = 25;

/// Nothing depends on its success. `start` and `len` are those of a mapping.
pub(super) fn prefault(start: LocalAddr, len: usize, core_count: usize) {
    if let Some(available) = available_len().filter(|&available| available < len as u64) {
        let (len, available) = (ByteSize(len as u64), available >> 20);
        return log::warn!(
            "a segment of {len} exceeds the {available} MiB of memory that are available, \
             and will exhaust them as it fills"
        );
    }
    let start = word(start.0);
    let share_len = len.div_ceil(core_count.min(THREAD_COUNT_MAX)).next_multiple_of(HUGE_PAGE_LEN);
    let fill_share = |offset| {
        let pages = (offset..len.min(offset + share_len)).step_by(HUGE_PAGE_LEN);
        let work = move || pages.for_each(|offset| fill_huge_page(start + offset));
        thread::Builder::new().name("kvferry-fill".into()).spawn(work).ok()
    };
    // A scope would leave a handle behind on a thread that C has started.
    let threads: Vec<_> = (0..len).step_by(share_len).filter_map(fill_share).collect();
    threads.into_iter().for_each(|thread| _ = thread.join());
}

fn fill_huge_page(address: usize) {
    // SAFETY: neither kind of advice changes what any memory holds.
    let advise = |len, advice| unsafe {
        libc::madvise(ptr::with_exposed_provenance_mut(address), len, advice)
    };
    // The kernel collapses only a range that has a page. Shared memory seldom gets huge pages in
    // any other way, and with them a peer's first touch costs next to nothing too.
    advise(1, libc::MADV_POPULATE_WRITE);
    advise(HUGE_PAGE_LEN, MADV_COLLAPSE);
    advise(HUGE_PAGE_LEN, libc::MADV_POPULATE_WRITE);
}

fn available_len() -> Option<u64> {
    let table = fs::read_to_string("/proc/meminfo").ok()?;
    let size = table.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    size.parse().ok().map(|ByteSize(len)| len)
}
