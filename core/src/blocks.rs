//! The blocks of a transfer: a plain list, or a pattern that is never written out.

use crate::address::{Block, LocalAddr, RemoteAddr, RemoteSpan, Span};

/// A page of ours, and the peer's page that it is copied to or from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PagePair {
    /// The number of our page.
    pub local: u32,
    /// The number of the peer's page.
    pub remote: u32,
}

/// The bytes from one page to the next, at each end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Strides {
    /// In this process.
    pub local: u64,
    /// In the peer.
    pub remote: u64,
}

pub(crate) const ONLY_PAGE: &[PagePair] = &[PagePair { local: 0, remote: 0 }];

/// The blocks of a transfer, as a pattern: each *run* of bytes is repeated in every pair of pages.
/// A plain list of blocks is a pattern with one page.
#[derive(Clone, Copy, Debug)]
pub struct BlockList<'a> {
    /// As they lie in page 0.
    pub(crate) runs: &'a [Block],
    /// One for each run, or none for a plain list.
    strides: &'a [Strides],
    pub(crate) pages: &'a [PagePair],
}

impl<'a> BlockList<'a> {
    /// `strides` has one entry for each of `runs`. No block may run past the address space.
    pub fn pattern(runs: &'a [Block], strides: &'a [Strides], pages: &'a [PagePair]) -> Self {
        assert_eq!(runs.len(), strides.len(), "each run of a pattern has its strides");
        Self { runs, strides, pages }
    }

    /// How many blocks it has.
    pub fn count(self) -> u64 {
        self.runs.len() as u64 * self.pages.len() as u64
    }

    /// The first block of each run, which for a plain list is every block. The blocks of a run lie
    /// in one tensor, so these are enough to tell what kinds of memory a transfer has.
    pub fn samples(self) -> impl Iterator<Item = Block> + Clone {
        let run_count = if self.pages.is_empty() { 0 } else { self.runs.len() };
        (0..run_count).map(move |run| self.block(run, 0))
    }

    /// For each run, a range here and one in the peer that hold all its blocks.
    pub fn extents(self) -> impl Iterator<Item = (Span, RemoteSpan)> {
        let bounds = |page: fn(&PagePair) -> u32| {
            let numbers = self.pages.iter().map(|pair| u64::from(page(pair)));
            numbers.clone().min().zip(numbers.max()).unwrap_or_default()
        };
        let (ours, theirs) = (bounds(|pair| pair.local), bounds(|pair| pair.remote));
        let extent = |span: Span, stride: u64, (first, last): (u64, u64)| {
            Span::new(span.start + first * stride, (last - first) * stride + span.len)
        };
        self.runs.iter().enumerate().map(move |(at, run)| {
            let Strides { local, remote } = self.strides(at);
            let remote = extent(run.remote_span().for_peer(), remote, theirs);
            (extent(run.local_span(), local, ours), RemoteSpan::from_peer(remote))
        })
    }

    #[inline]
    pub(crate) fn strides(self, run: usize) -> Strides {
        self.strides.get(run).copied().unwrap_or_default()
    }

    #[inline]
    pub(crate) fn block(self, run: usize, page: usize) -> Block {
        let (first, strides, page) = (self.runs[run], self.strides(run), self.pages[page]);
        Block {
            local: LocalAddr(first.local.0 + u64::from(page.local) * strides.local),
            remote: RemoteAddr(first.remote.0 + u64::from(page.remote) * strides.remote),
            len: first.len,
        }
    }
}

impl<'a, T: AsRef<[Block]> + ?Sized> From<&'a T> for BlockList<'a> {
    fn from(blocks: &'a T) -> Self {
        Self { runs: blocks.as_ref(), strides: &[], pages: ONLY_PAGE }
    }
}
