//! The shape of the cache that is moved, and its contents.

use fastrand::Rng;

/// 16 tokens of keys or values in one layer: 8 heads of 128 two-byte numbers each.
pub(super) const PAGE_LEN: usize = 16 * 8 * 128 * 2;
/// Keys and values for each of 32 layers. A block of tokens has one page in each plane.
const PLANE_COUNT: usize = 2 * 32;
const BLOCK_COUNT: usize = 128;
pub(super) const CACHE_LEN: usize = PLANE_COUNT * BLOCK_COUNT * PAGE_LEN;
/// A server's region is the reference cache, and after that a cache for the client to write. A
/// server has two regions: a managed buffer, and memory of its own. The buffer has 8 more bytes,
/// which hold the address of the other region.
pub(super) const REGION_LEN: usize = 2 * CACHE_LEN;

/// What one call moves.
pub(super) struct Workload {
    pub(super) name: &'static str,
    plane_count: usize,
    block_count: usize,
}

pub(super) const WORKLOADS: [Workload; 3] = [
    Workload { name: "one page", plane_count: 1, block_count: 1 },
    Workload { name: "16-token block", plane_count: PLANE_COUNT, block_count: 1 },
    Workload { name: "1024-token prompt", plane_count: PLANE_COUNT, block_count: 64 },
];

impl Workload {
    pub(super) fn page_count(&self) -> usize {
        self.plane_count * self.block_count
    }

    /// The offsets of the workload's pages, for blocks as scattered as a busy server's.
    pub(super) fn place(&self, rng: &mut Rng) -> Vec<usize> {
        let mut blocks: Vec<usize> = (0..BLOCK_COUNT).collect();
        rng.shuffle(&mut blocks);
        let first_plane = rng.usize(0..=PLANE_COUNT - self.plane_count);
        let pages_of = |plane: usize| {
            blocks[..self.block_count].iter().map(move |at| (plane * BLOCK_COUNT + at) * PAGE_LEN)
        };
        (first_plane..first_plane + self.plane_count).flat_map(pages_of).collect()
    }
}

/// The page at `offset` of the cache that the server holds for reading.
pub(super) fn reference_page(offset: usize) -> Vec<u8> {
    let mut page = vec![0; PAGE_LEN];
    // The generator is spelt out, so that the two ends agree whichever builds they are.
    for (index, word) in (offset as u64 / 8 + 1..).zip(page.as_chunks_mut().0) {
        *word = index.wrapping_mul(0x9E37_79B9_7F4A_7C15).to_le_bytes();
    }
    page
}
