//! Cutting a list of blocks into the units that a transport carries.

use crate::address::{Block, LocalAddr, RemoteAddr};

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
    block: usize,
    offset: u64,
}

/// A stretch of a list of blocks. It may start and end inside a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    start: Cursor,
    len: u64,
}

impl Cursor {
    /// Moves on to the next byte; false if there is none.
    pub fn seek_byte(&mut self, blocks: &[Block]) -> bool {
        while blocks.get(self.block).is_some_and(|block| block.len == self.offset) {
            *self = Self { block: self.block + 1, offset: 0 };
        }
        self.block < blocks.len()
    }

    /// Passes over the longest slice that `limits` allow.
    pub fn cut(&mut self, blocks: &[Block], limits: SliceLimits) -> Slice {
        let mut slice = Slice { start: *self, len: 0 };
        for _ in 0..limits.piece_count_max {
            let Some(piece) = self.next_piece(blocks, limits.len_max - slice.len) else { break };
            slice.len += piece.len;
        }
        slice
    }

    fn next_piece(&mut self, blocks: &[Block], len_max: u64) -> Option<Block> {
        if len_max == 0 || !self.seek_byte(blocks) {
            return None;
        }
        let block = blocks[self.block];
        let piece = Block {
            local: LocalAddr(block.local.0 + self.offset),
            remote: RemoteAddr(block.remote.0 + self.offset),
            len: len_max.min(block.len - self.offset),
        };
        self.offset += piece.len;
        Some(piece)
    }
}

impl Slice {
    /// How many bytes it covers.
    pub fn byte_count(self) -> u64 {
        self.len
    }

    /// The longest prefix that `limits` allow, and the rest. `blocks` is the list that the
    /// slice was cut from.
    pub fn split(self, blocks: &[Block], limits: SliceLimits) -> (Self, Self) {
        let mut cursor = self.start;
        let head =
            cursor.cut(blocks, SliceLimits { len_max: limits.len_max.min(self.len), ..limits });
        (head, Self { start: cursor, len: self.len - head.len })
    }

    /// Its parts of `blocks`, the list that it was cut from. None is empty.
    pub fn pieces(self, blocks: &[Block]) -> Pieces<'_> {
        Pieces { blocks, rest: self }
    }
}

/// The iterator of [`Slice::pieces`].
#[derive(Clone, Debug)]
pub struct Pieces<'a> {
    blocks: &'a [Block],
    rest: Slice,
}

impl<'a> Pieces<'a> {
    /// All of `blocks`, but for the empty ones.
    pub fn of(blocks: &'a [Block]) -> Self {
        Slice { start: Cursor::default(), len: u64::MAX }.pieces(blocks)
    }
}

impl Iterator for Pieces<'_> {
    type Item = Block;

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
