//! Giving fresh memory its pages at once, if they are to be had.
//!
//! A page is charged to the cgroup that touches it first, which must not be a peer's. And a first
//! touch costs ten times as much as the copy that causes it.

use super::{Available, Limits};
use crate::panic::spawn;
use kvferry_core::address::{Span, pointer, word};
use kvferry_hal::{Error, ErrorKind, Result};
use nix::{errno::Errno, libc};
use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

/// The length of a huge page.
pub const HUGE_PAGE_LEN: usize = 2 << 20;
const PAGE_LEN_MIN: usize = 4096;
/// To read the limits takes longer than to populate this much, so short spans share a reading.
const UNCHECKED_LEN_MAX: u64 = 1 << 20;
/// The limits are read before each step, since other processes may be taking memory too.
const STEP_LEN: u64 = 4 << 20;
/// With less than this available, one thread goes on alone. The steps that many threads of many
/// processes have checked but not yet taken could exceed the reserve.
const PARALLEL_AVAILABLE_MIN: u64 = 2 << 30;
/// What must be left afterwards, besides the page tables.
const RESERVE_LEN: u64 = 32 << 20;
/// Page tables take less than one part in this many, with those of a few peers.
const PAGE_TABLE_RATIO: u64 = 128;
const THREAD_LEN_MIN: u64 = 64 << 20;
const THREAD_COUNT_MAX: u64 = 16;
const MADV_COLLAPSE: libc::c_int = 25;

struct Work {
    span: Span,
    /// `None` if no limit counts these pages.
    limits: Option<Limits>,
    /// The offset of the first step that no thread has taken.
    next: AtomicU64,
}

/// Gives `span` its pages. After an error, some of `span` may have pages.
///
/// # Safety
/// `span` must start at a page, be mapped, and hold nothing yet.
pub unsafe fn populate(span: Span) -> Result<()> {
    /// The bytes populated since the limits were last found to have room.
    static UNCHECKED_LEN: AtomicU64 = AtomicU64::new(0);
    let len = span.len.next_multiple_of(PAGE_LEN_MIN as u64).min(UNCHECKED_LEN_MAX);
    if UNCHECKED_LEN.fetch_add(len, Relaxed) + len < UNCHECKED_LEN_MAX {
        // SAFETY: the caller gives a mapped span that starts at a page and holds nothing yet.
        return unsafe { fill(span) };
    }
    // SAFETY: the caller gives a mapped span that starts at a page and holds nothing yet.
    unsafe { fill_in_steps(span, Some(Limits::find())) }
        .inspect(|()| UNCHECKED_LEN.store(0, Relaxed))
}

/// As [`populate`], for pages that are set aside in a HugeTLB pool. The memory that is available
/// does not include those.
///
/// # Safety
/// As for [`populate`].
pub unsafe fn populate_reserved(span: Span) -> Result<()> {
    // SAFETY: the caller gives a mapped span that starts at a page and holds nothing yet.
    unsafe { fill_in_steps(span, None) }
}

/// # Safety
/// As for [`populate`].
unsafe fn fill_in_steps(span: Span, limits: Option<Limits>) -> Result<()> {
    let work = Arc::new(Work { span, limits, next: AtomicU64::new(0) });
    let core_count = || thread::available_parallelism().map_or(1, usize::from) as u64;
    let wanted = (span.len / THREAD_LEN_MIN).min(THREAD_COUNT_MAX);
    let thread_count = if wanted > 1 { wanted.min(core_count()) } else { 1 };
    // Not `thread::scope`, which leaks a handle on a thread that C has started.
    let helpers: Vec<_> = (1..thread_count)
        .map(|_| work.clone())
        .filter_map(|work| spawn("kvferry-fill", move || work.run(PARALLEL_AVAILABLE_MIN)).ok())
        .collect();
    let ours = work.run(0);
    let results = helpers.into_iter().filter_map(|helper| helper.join().ok());
    results.fold(ours, Result::and)
}

impl Work {
    /// Takes steps until none is left, or less than `available_min` is available.
    fn run(&self, available_min: u64) -> Result<()> {
        let Span { start, len } = self.span;
        while self.next.load(Relaxed) < len {
            let available = self.limits.as_ref().and_then(Limits::available);
            if available.is_some_and(|available| available.len < available_min) {
                break;
            }
            let offset = self.next.fetch_add(STEP_LEN, Relaxed);
            if offset >= len {
                break;
            }
            let step = Span::new(start + offset, STEP_LEN.min(len - offset));
            let fits = available.map_or(Ok(()), |available| self.check_room(available, offset));
            // SAFETY: the step lies in the span, which stays mapped and unused while
            // `populate` waits for us.
            let result = fits.and_then(|()| unsafe { fill(step) });
            result.inspect_err(|_| self.next.store(len, Relaxed))?;
        }
        Ok(())
    }

    fn check_room(&self, available: Available, done_len: u64) -> Result<()> {
        let usable = available.len.saturating_sub(RESERVE_LEN + available.len / PAGE_TABLE_RATIO);
        if self.span.len - done_len <= usable {
            return Ok(());
        }
        let cause =
            format!("{} MiB do not fit, since {available}", self.span.len.div_ceil(1 << 20));
        let fitting = (done_len + usable) >> 20;
        let remedy = format!("ask for less than {fitting} MiB, or give the process more memory");
        Err(Error::new(ErrorKind::Exhausted, cause).with_hint(remedy))
    }
}

/// # Safety
/// As for [`populate`].
unsafe fn fill(span: Span) -> Result<()> {
    let (start, len) = (pointer::<u8>(span.start), word(span.len));
    // SAFETY: no advice given here changes what any memory holds.
    let advise = |offset, len, advice| unsafe {
        Errno::result(libc::madvise(start.wrapping_add(offset).cast(), len, advice))
    };
    for offset in (0..len / HUGE_PAGE_LEN).map(|index| index * HUGE_PAGE_LEN) {
        // The kernel collapses only a range that has a page. Shared memory seldom gets huge pages
        // in any other way, and with them a peer's first touch costs next to nothing too.
        let _ = advise(offset, 1, libc::MADV_POPULATE_WRITE);
        let _ = advise(offset, HUGE_PAGE_LEN, MADV_COLLAPSE);
    }
    match advise(0, len, libc::MADV_POPULATE_WRITE) {
        Ok(_) => {}
        // Linux before 5.14 lacks `MADV_POPULATE_WRITE`.
        Err(Errno::EINVAL) => {
            for offset in (0..len).step_by(PAGE_LEN_MIN) {
                // SAFETY: the byte is in the span, which holds nothing yet.
                unsafe { start.add(offset).write_volatile(0) };
            }
        }
        Err(errno) => return Err(Error::os(ErrorKind::Exhausted, "no memory", errno)),
    }
    Ok(())
}
