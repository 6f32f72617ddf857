//! Addresses, and the blocks that a transfer moves between them.

use core::fmt;

/// A virtual address in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LocalAddr(pub u64);

impl LocalAddr {
    /// The address that `pointer` holds.
    pub fn of<T>(pointer: *const T) -> Self {
        Self(pointer.expose_provenance() as u64)
    }
}

/// An address or a length in this process, which cannot exceed its address space.
#[expect(clippy::cast_possible_truncation, reason = "it is one of this process")]
pub const fn word(number: u64) -> usize {
    number as usize
}

/// The inverse of [`LocalAddr::of`].
pub fn pointer<T>(address: u64) -> *mut T {
    core::ptr::with_exposed_provenance_mut(word(address))
}

/// A virtual address in a peer's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RemoteAddr(pub u64);

/// A range of addresses, as the process that has the memory knows them. It may come from a peer's
/// request, so it may be empty or wrap around.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// The first address.
    pub start: u64,
    /// The number of bytes.
    pub len: u64,
}

impl Span {
    /// The `len` bytes from `start` on.
    pub const fn new(start: u64, len: u64) -> Self {
        Self { start, len }
    }

    /// The first address past the span, unless the span wraps around.
    pub const fn end(self) -> Option<u64> {
        self.start.checked_add(self.len)
    }

    /// Whether `inner` has at least one byte, and none outside this span.
    pub fn contains(self, inner: Span) -> bool {
        let (Some(end), Some(inner_end)) = (self.end(), inner.end()) else { return false };
        inner.len > 0 && self.start <= inner.start && inner_end <= end
    }
}

/// A range of a peer's addresses. Nothing that touches this process's memory takes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteSpan(Span);

impl RemoteSpan {
    /// The `len` bytes from `start` on.
    pub const fn new(start: RemoteAddr, len: u64) -> Self {
        Self(Span::new(start.0, len))
    }

    /// The range that the peer knows as `span`, from a message or a table of its own.
    pub const fn from_peer(span: Span) -> Self {
        Self(span)
    }

    /// The range as the peer knows it, for a message to the peer or a search in its tables.
    pub const fn for_peer(self) -> Span {
        self.0
    }

    /// How far into this span `inner` starts, if it has at least one byte and none outside.
    pub fn offset_of(self, inner: Self) -> Option<u64> {
        self.0.contains(inner.0).then(|| inner.0.start - self.0.start)
    }
}

/// Whether a span of `these` shares a byte with one of `those`. Each list is in order of start.
pub fn overlap(mut these: &[Span], mut those: &[Span]) -> bool {
    let precedes = |a: &Span, b: &Span| a.len == 0 || a.start.saturating_add(a.len) <= b.start;
    while let ([this, more_of_these @ ..], [that, more_of_those @ ..]) = (these, those) {
        match (precedes(this, that), precedes(that, this)) {
            (true, _) => these = more_of_these,
            (_, true) => those = more_of_those,
            _ => return true,
        }
    }
    false
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:#x}", self.len, self.start)
    }
}

/// Which way the bytes go, as the initiator sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the peer's memory into ours.
    Read,
    /// From our memory into the peer's.
    Write,
}

/// A condition on a transfer, by which a target can cut off one initiator and spare the others: its
/// bytes move only while a word of the target's has a certain value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FencingToken {
    /// Where the word is, in a table that peers may only read.
    pub word: RemoteAddr,
    /// What it must be. The target never goes back to an earlier value.
    pub value: u64,
}

/// One run of bytes to move. A block of no bytes is skipped, whatever its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Where it starts in this process.
    pub local: LocalAddr,
    /// Where it starts in the peer.
    pub remote: RemoteAddr,
    /// The number of bytes.
    pub len: u64,
}

impl Block {
    /// Its range in this process.
    pub const fn local_span(self) -> Span {
        Span::new(self.local.0, self.len)
    }

    /// Its range in the peer.
    pub const fn remote_span(self) -> RemoteSpan {
        RemoteSpan::new(self.remote, self.len)
    }
}

/// A block that no address space could hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("block {index} runs past the end of the address space")]
pub struct BlockOverflow {
    /// Its position in the list.
    pub index: usize,
}

/// Checks that no block wraps around, and adds up their lengths.
pub fn total_len(blocks: &[Block]) -> Result<u64, BlockOverflow> {
    blocks.iter().enumerate().try_fold(0u64, |total, (index, block)| {
        (block.local_span().end().and(block.remote_span().0.end()))
            .and(total.checked_add(block.len))
            .ok_or(BlockOverflow { index })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_overlap_only_if_they_share_a_byte() {
        let spans =
            |ranges: [(u64, u64); 2]| ranges.map(|(start, end)| Span::new(start, end - start));
        assert!(!overlap(&spans([(0, 2), (4, 6)]), &spans([(2, 4), (6, 9)])));
        assert!(!overlap(&spans([(0, 2), (4, 6)]), &spans([(1, 1), (5, 5)])));
        assert!(overlap(&spans([(0, 2), (4, 6)]), &spans([(2, 4), (5, 6)])));
        assert!(overlap(&spans([(0, 9), (1, 2)]), &spans([(8, 9), (9, 10)])));
    }

    #[test]
    fn span_contains_neither_empty_nor_wrapping_spans() {
        let span = Span::new(100, 50);
        assert!(span.contains(span));
        for outside in [(99, 2), (149, 2), (120, 0), (120, u64::MAX)] {
            assert!(!span.contains(Span::new(outside.0, outside.1)), "{outside:?}");
        }
    }

    #[test]
    fn total_len_names_the_block_that_overflows() {
        let block =
            |local, remote, len| Block { local: LocalAddr(local), remote: RemoteAddr(remote), len };
        let fine = block(1, 1, 1 << 63);
        assert_eq!(total_len(&[fine, block(u64::MAX, u64::MAX, 0)]), Ok(1 << 63));
        for bad in [block(u64::MAX, 1, 1), block(1, u64::MAX, 1), fine] {
            assert_eq!(total_len(&[fine, bad]), Err(BlockOverflow { index: 1 }));
        }
    }

    #[test]
    fn address_turns_back_into_its_pointer() {
        let byte = 0u8;
        assert_eq!(pointer::<u8>(LocalAddr::of(&raw const byte).0).cast_const(), &raw const byte);
        assert_eq!(alloc::format!("{}", Span::new(255, 2)), "2 bytes at 0xff");
    }
}
