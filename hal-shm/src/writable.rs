//! Which of this process's memory a plain copy can touch without a crash.
//!
//! A caller may give a wrong address, or register memory that is read-only. Where the kernel
//! copies, that is an error. The ring copies by itself, and so asks here first.

use kvferry_core::address::{Span, pointer, word};
use kvferry_os::panic::Unpoisoned;
use nix::{
    libc,
    unistd::{SysconfVar, sysconf},
};
use std::{
    fs,
    sync::{Mutex, RwLock},
    time::Instant,
};

/// Scanning `/proc/self/maps` takes at most one part in this many of the time.
const SCAN_RATIO: u32 = 32;

pub(crate) struct WritableMemory {
    /// What could be read and written at the last scan, in order of address.
    ranges: RwLock<Vec<Span>>,
    next_scan: Mutex<Instant>,
    page_len: u64,
}

impl WritableMemory {
    pub(crate) fn new() -> Self {
        let page_len = sysconf(SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(4096).unsigned_abs();
        Self { ranges: RwLock::default(), next_scan: Instant::now().into(), page_len }
    }

    /// Whether all of `spans` were writable lately, and are still mapped. False may only mean that
    /// the memory is newer than the last scan.
    pub(crate) fn covers(&self, spans: &[Span]) -> bool {
        self.is_known(spans) || self.scan_if_due() && self.is_known(spans)
    }

    /// For memory that is being registered, whose addresses may have had another use before.
    pub(crate) fn forget(&self) {
        self.ranges.write().unpoisoned().clear();
    }

    fn is_known(&self, mut spans: &[Span]) -> bool {
        let ranges = self.ranges.read().unpoisoned();
        while let Some(&first) = spans.first() {
            let before = &ranges[..ranges.partition_point(|range| range.start <= first.start)];
            let Some(range) = before.last().filter(|range| range.contains(first)) else {
                return false;
            };
            let inside = spans.iter().take_while(|&&span| range.contains(span));
            let (count, start, end) = inside.fold((0, u64::MAX, 0), |(count, start, end), span| {
                (count + 1, start.min(span.start), end.max(span.start + span.len))
            });
            if !self.is_mapped(start, end) {
                return false;
            }
            spans = &spans[count..];
        }
        true
    }

    /// With `MS_ASYNC`, `msync` does nothing but fail at a hole, and visits no page.
    fn is_mapped(&self, start: u64, end: u64) -> bool {
        let start = start & !(self.page_len - 1);
        // SAFETY: the call neither reads nor changes the range.
        unsafe { libc::msync(pointer(start), word(end - start), libc::MS_ASYNC) == 0 }
    }

    fn scan_if_due(&self) -> bool {
        let start = Instant::now();
        let Some(mut next) = self.next_scan.try_lock().ok().filter(|next| **next <= start) else {
            return false;
        };
        // Locked throughout, so that no older scan replaces what `forget` has cleared.
        let mut ranges = self.ranges.write().unpoisoned();
        *ranges = parse(&String::from_utf8_lossy(&fs::read("/proc/self/maps").unwrap_or_default()));
        *next = start + start.elapsed() * SCAN_RATIO;
        true
    }
}

/// Whether a line of `/proc/self/maps` has memory of which every page can be read and written. A
/// file that has a name may be cut short, and one in `/dev/shm` may find no room for a page.
fn is_plain(line: &str) -> bool {
    let mut fields = line.split_whitespace();
    let (access, inode, path) = (fields.nth(1), fields.nth(2), fields.next().unwrap_or_default());
    let is_anonymous =
        ["/memfd:", "/dev/zero", "/SYSV", "/anon_hugepage"].iter().any(|it| path.starts_with(it));
    access.is_some_and(|it| it.starts_with("rw")) && (inode == Some("0") || is_anonymous)
}

/// The plain ranges of `maps`, with neighbours merged.
fn parse(maps: &str) -> Vec<Span> {
    let range_of = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).ok());
        Some(Span::new(start?, end?.checked_sub(start?)?))
    };
    let mut ranges = Vec::<Span>::new();
    for range in maps.lines().filter(|line| is_plain(line)).filter_map(range_of) {
        match ranges.last_mut() {
            Some(last) if last.end() == Some(range.start) => last.len += range.len,
            _ => ranges.push(range),
        }
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_memory_counts_and_neighbours_merge() {
        let maps = "1000-2000 rw-p 0 00:00 0\n2000-4000 rw-s 0 00:01 7 /memfd:a b\n\
                    4000-5000 r--p 0 00:00 0 /a rw\n5000-6000 rwxp 0 00:00 0\n\
                    6000-7000 rw-s 0 00:01 9 /dev/shm/a\n";
        assert_eq!(parse(maps), [Span::new(0x1000, 0x3000), Span::new(0x5000, 0x1000)]);
    }
}
