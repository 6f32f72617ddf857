//! Memory that is aligned for direct I/O.

use crate::protocol::BLOCK_LEN;
use kvferry_core::address::word;

/// The most bytes of one read or write of the data file.
pub(super) const WINDOW_LEN_MAX: u64 = 4 << 20;

/// Takes memory only once it is used, and keeps the most that it was asked for.
#[derive(Default)]
pub(super) struct Buffer(Vec<u8>);

/// One worker's memory.
#[derive(Default)]
pub(crate) struct Buffers {
    /// For the blocks that a job reads or writes in one go.
    pub(super) window: Buffer,
    /// For reading a part of those by itself.
    pub(super) spare: Buffer,
}

impl Buffer {
    /// `len` bytes that start at a block's boundary. What they hold is undefined.
    pub(super) fn get(&mut self, len: u64) -> &mut [u8] {
        let (len, block_len) = (word(len), word(BLOCK_LEN));
        if self.0.len() < len + block_len {
            self.0 = vec![0; len.next_power_of_two() + block_len];
        }
        let start = self.0.as_ptr().addr().wrapping_neg() % block_len;
        &mut self.0[start..][..len]
    }
}
