//! Cutting a list of blocks into the units that a transport carries.

use crate::{
    address::{Block, LocalAddr, RemoteAddr, RemoteSpan},
    blocks::{BlockList, ONLY_PAGE, PagePair},
};

/// The most that one slice may hold. Both limits must be above zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SliceLimits {
    /// The number of pieces.
    pub piece_count_max: usize,
    /// The number of bytes.
    pub len_max: u64,
}

/// A position in a list of blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    run: usize,
    page: usize,
    offset: u64,
}

/// A stretch of a list of blocks. It may start and end inside a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    start: Cursor,
    len: u64,
}

/// Pieces of one length that lie at one place in several of the peer's pages.
#[derive(Clone, Copy, Debug)]
pub struct Group<'a> {
    /// The piece as it would lie in page 0.
    pub first: RemoteSpan,
    /// The bytes from one of the peer's pages to the next.
    pub stride: u64,
    /// At least one.
    pub pages: &'a [PagePair],
}

impl Cursor {
    /// Moves on to the next byte; false if there is none.
    #[inline]
    pub fn seek_byte<'a>(&mut self, blocks: impl Into<BlockList<'a>>) -> bool {
        let BlockList { runs, pages, .. } = blocks.into();
        while let Some(run) = runs.get(self.run) {
            if self.offset < run.len && !pages.is_empty() {
                return true;
            }
            *self = match self.page + 1 {
                page if page < pages.len() && run.len > 0 => Self { page, offset: 0, ..*self },
                _ => Self { run: self.run + 1, page: 0, offset: 0 },
            };
        }
        false
    }

    /// Passes over the longest slice that `limits` allow.
    pub fn cut<'a>(&mut self, blocks: impl Into<BlockList<'a>>, limits: SliceLimits) -> Slice {
        let (blocks, mut slice, mut count) = (blocks.into(), Slice { start: *self, len: 0 }, 0);
        while count < limits.piece_count_max
            && let Some(group) =
                self.next_group(blocks, limits.len_max - slice.len, limits.piece_count_max - count)
        {
            slice.len += group.first.for_peer().len * group.pages.len() as u64;
            count += group.pages.len();
        }
        slice
    }

    #[inline]
    fn next_piece(&mut self, blocks: BlockList<'_>, len_max: u64) -> Option<Block> {
        if len_max == 0 || !self.seek_byte(blocks) {
            return None;
        }
        let block = blocks.block(self.run, self.page);
        let piece = Block {
            local: LocalAddr(block.local.0 + self.offset),
            remote: RemoteAddr(block.remote.0 + self.offset),
            len: len_max.min(block.len - self.offset),
        };
        self.offset += piece.len;
        Some(piece)
    }

    /// Passes over as many whole blocks of one run as the limits allow, or else over one piece.
    #[inline]
    fn next_group<'a>(
        &mut self,
        blocks: BlockList<'a>,
        len_max: u64,
        count_max: usize,
    ) -> Option<Group<'a>> {
        let run = *self.seek_byte(blocks).then(|| &blocks.runs[self.run])?;
        if blocks.pages.len() == 1 || self.offset > 0 || len_max < run.len {
            let first = self.next_piece(blocks, len_max)?.remote_span();
            return Some(Group { first, stride: 0, pages: ONLY_PAGE });
        }
        let fitting_count = usize::try_from(len_max / run.len).unwrap_or(usize::MAX);
        let pages = &blocks.pages[self.page..];
        let pages = &pages[..pages.len().min(fitting_count).min(count_max)];
        self.page += pages.len() - 1;
        self.offset = run.len;
        Some(Group { first: run.remote_span(), stride: blocks.strides(self.run).remote, pages })
    }
}

impl Slice {
    /// How many bytes it covers.
    pub fn byte_count(self) -> u64 {
        self.len
    }

    /// The longest prefix that `limits` allow, and the rest. `blocks` is the list that the
    /// slice was cut from.
    pub fn split<'a>(self, blocks: impl Into<BlockList<'a>>, limits: SliceLimits) -> (Self, Self) {
        let mut cursor = self.start;
        let head =
            cursor.cut(blocks, SliceLimits { len_max: limits.len_max.min(self.len), ..limits });
        (head, Self { start: cursor, len: self.len - head.len })
    }

    /// Its parts of `blocks`, the list that it was cut from. None is empty.
    pub fn pieces<'a>(self, blocks: impl Into<BlockList<'a>>) -> Pieces<'a> {
        Pieces { blocks: blocks.into(), rest: self }
    }
}

/// The iterator of [`Slice::pieces`].
#[derive(Clone, Debug)]
pub struct Pieces<'a> {
    blocks: BlockList<'a>,
    rest: Slice,
}

impl<'a> Pieces<'a> {
    /// All of `blocks`, but for the empty ones.
    pub fn of(blocks: impl Into<BlockList<'a>>) -> Self {
        Slice { start: Cursor::default(), len: u64::MAX }.pieces(blocks)
    }

    /// Whether they come from a pattern of several pages, and so may form long groups.
    pub fn is_pattern(&self) -> bool {
        self.blocks.pages.len() > 1
    }

    /// Their ranges in the peer, in the same order.
    pub fn groups(mut self) -> impl Iterator<Item = Group<'a>> {
        core::iter::from_fn(move || {
            let group = self.rest.start.next_group(self.blocks, self.rest.len, usize::MAX)?;
            self.rest.len -= group.first.for_peer().len * group.pages.len() as u64;
            Some(group)
        })
    }
}

impl Iterator for Pieces<'_> {
    type Item = Block;

    #[inline]
    fn next(&mut self) -> Option<Block> {
        let piece = self.rest.start.next_piece(self.blocks, self.rest.len)?;
        self.rest.len -= piece.len;
        Some(piece)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_end_with_their_slice_or_their_blocks() {
        let blocks = [Block { local: LocalAddr(0), remote: RemoteAddr(0), len: 3 }];
        let slice = Cursor::default().cut(&blocks, SliceLimits { piece_count_max: 9, len_max: 2 });
        assert!(slice.pieces(&blocks).take(9).map(|piece| piece.len).eq([2]));
        assert!(Pieces::of(&blocks).take(9).eq(blocks));
    }
}
