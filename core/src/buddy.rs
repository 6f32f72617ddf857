//! A buddy allocator. It hands out offsets and never touches the memory behind them.

/// Marks a node that was handed out whole. Any other value is the node's shortfall: how many
/// times its size must be halved to give its largest free block. Zero thus means "all free", so a
/// fresh tree is zeroed memory, which costs nothing until it is used.
const TAKEN: u8 = u8::MAX;
/// Marks a node that is split and has no free block.
const FULL: u8 = u8::MAX - 1;

/// Splits an arena into blocks whose sizes are powers of two, and merges them when they are freed.
///
/// ```
/// # use kvferry_core::buddy::Buddy;
/// let mut buddy = Buddy::new([0; 8], 1024); // four blocks of 1 KiB
/// let offset = buddy.allocate(1500).unwrap();
/// assert_eq!(buddy.largest_free(), 2048);
/// assert!(buddy.free(offset, 1500).is_ok());
/// assert!(buddy.free(offset, 1500).is_err());
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Buddy<T> {
    /// A binary heap: the root is node 1, and node `n` has the children `2n` and `2n + 1`.
    tree: T,
    capacity: u64,
    block_len_min: u64,
}

/// Why nothing was allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no free block holds {len} bytes; the largest has {largest_free}")]
pub struct Exhausted {
    /// The length asked for.
    pub len: u64,
    /// The longest that would have been granted.
    pub largest_free: u64,
}

/// Why nothing was freed: a double free, or a wrong offset or length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no block of {len} bytes is allocated at offset {offset}")]
pub struct NotAllocated {
    /// The offset given.
    pub offset: u64,
    /// The length given.
    pub len: u64,
}

impl<T: AsRef<[u8]> + AsMut<[u8]>> Buddy<T> {
    /// An empty arena. `tree` must be zeroed, and has two bytes for each of the smallest blocks.
    ///
    /// # Panics
    /// Unless both lengths are powers of two, and the arena's size is from 1 to 2^63.
    pub fn new(tree: T, block_len_min: u64) -> Self {
        let block_count = tree.as_ref().len() as u64 / 2;
        let capacity = block_count.checked_mul(block_len_min).unwrap_or(0);
        assert!(capacity.is_power_of_two(), "an arena's size must be a power of two");
        Self { tree, capacity, block_len_min }
    }

    /// The length of the largest block that can be allocated now.
    pub fn largest_free(&self) -> u64 {
        self.free_len(1, self.capacity)
    }

    /// Takes a block of at least `len` bytes, aligned to its own size, and returns its offset.
    pub fn allocate(&mut self, len: u64) -> Result<u64, Exhausted> {
        let largest_free = self.largest_free();
        let wanted = self.block_len(len).filter(|&wanted| wanted <= largest_free);
        let wanted = wanted.ok_or(Exhausted { len, largest_free })?;
        let (mut node, mut node_len, mut offset) = (1, self.capacity, 0);
        while node_len > wanted {
            (node, node_len) = (2 * node, node_len / 2);
            let (left, right) = (self.free_len(node, node_len), self.free_len(node + 1, node_len));
            // The tighter fit leaves the larger block whole.
            if left < wanted || (wanted..left).contains(&right) {
                (node, offset) = (node + 1, offset + node_len);
            }
        }
        self.set(node, TAKEN);
        Ok(offset)
    }

    /// Gives back the block that `allocate(len)` returned.
    pub fn free(&mut self, offset: u64, len: u64) -> Result<(), NotAllocated> {
        let node = self.node_at(offset, len).filter(|&node| self.tree.as_ref()[node] == TAKEN);
        self.set(node.ok_or(NotAllocated { offset, len })?, 0);
        Ok(())
    }

    fn block_len(&self, len: u64) -> Option<u64> {
        len.max(self.block_len_min).checked_next_power_of_two().filter(|&len| len <= self.capacity)
    }

    fn node_at(&self, offset: u64, len: u64) -> Option<usize> {
        let len = self.block_len(len)?;
        let is_block = offset < self.capacity && offset.is_multiple_of(len);
        is_block.then(|| usize::try_from((self.capacity + offset) / len).ok())?
    }

    fn free_len(&self, node: usize, node_len: u64) -> u64 {
        node_len.checked_shr(self.tree.as_ref()[node].into()).unwrap_or(0)
    }

    fn set(&mut self, mut node: usize, value: u8) {
        let tree = self.tree.as_mut();
        tree[node] = value;
        while node > 1 {
            node /= 2;
            tree[node] = match (tree[2 * node], tree[2 * node + 1]) {
                (0, 0) => 0,
                (FULL.., FULL..) => FULL,
                (left, right) => left.min(right) + 1,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_neighbours_merge() {
        let mut buddy = Buddy::new([0; 8], 16);
        let offsets = [0, 1, 16, 16].map(|len| buddy.allocate(len).unwrap());
        assert_eq!(offsets, [0, 16, 32, 48]);
        assert_eq!(buddy.allocate(1), Err(Exhausted { len: 1, largest_free: 0 }));
        offsets.iter().for_each(|&offset| buddy.free(offset, 16).unwrap());
        assert_eq!(buddy.allocate(64), Ok(0));
    }

    #[test]
    fn small_request_spares_the_large_block() {
        let mut buddy = Buddy::new([0; 8], 16);
        let (half, _quarter) = (buddy.allocate(32).unwrap(), buddy.allocate(16).unwrap());
        buddy.free(half, 32).unwrap();
        assert_eq!(buddy.allocate(16), Ok(48));
    }

    #[test]
    fn wrong_free_changes_nothing() {
        let mut buddy = Buddy::new([0; 8], 16);
        buddy.allocate(32).unwrap();
        let before = buddy.clone();
        for (offset, len) in
            [(0, 16), (0, 64), (16, 16), (1, 32), (32, 32), (64, 32), (0, u64::MAX)]
        {
            assert_eq!(buddy.free(offset, len), Err(NotAllocated { offset, len }));
        }
        assert_eq!(buddy, before);
    }

    #[test]
    fn two_blocks_cannot_be_freed_as_one() {
        let mut buddy = Buddy::new([0; 4], 1);
        assert_eq!([buddy.allocate(1), buddy.allocate(1)], [Ok(0), Ok(1)]);
        assert!(buddy.free(0, 2).is_err());
    }

    #[test]
    fn block_at_the_very_end_is_not_allocated() {
        assert_eq!(Buddy::new([0; 8], 1).free(4, 1), Err(NotAllocated { offset: 4, len: 1 }));
    }
}
