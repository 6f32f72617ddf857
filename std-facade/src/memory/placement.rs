//! Which pages a store's segment takes, and on which NUMA nodes.

use kvferry_core::address::Span;
use kvferry_os::memory::HUGE_PAGE_LEN;
use nix::libc::{self, c_ulong};

/// Objects fill a segment from its start. With several stripes for each node, a pool that is far
/// from full already uses the NICs of all nodes.
const STRIPES_PER_NODE: u64 = 8;
const NODE_COUNT_MAX: usize = 1024;

/// By default the kernel decides both.
#[derive(Clone, Default)]
pub(crate) struct Placement {
    /// The length of the pages to take from a HugeTLB pool.
    pub(crate) huge_page_len: Option<u64>,
    /// The nodes that take its stripes in turn.
    pub(crate) nodes: Vec<u32>,
}

impl Placement {
    /// Has each stripe of `span`, which has no pages yet, prefer its node. Gives their length. A
    /// process that has a NUMA policy of its own, as from `numactl`, keeps to that instead.
    pub(super) fn bind(&self, span: Span) -> u64 {
        if self.nodes.is_empty() || has_own_policy() {
            return span.len;
        }
        let count = match self.nodes.len() as u64 {
            1 => 1,
            node_count => node_count * STRIPES_PER_NODE,
        };
        let page_len = self.huge_page_len.unwrap_or(HUGE_PAGE_LEN as u64);
        let stripe_len = span.len.div_ceil(count).next_multiple_of(page_len);
        for (index, &node) in (0..span.len.div_ceil(stripe_len)).zip(self.nodes.iter().cycle()) {
            let offset = index * stripe_len;
            prefer(
                node as usize,
                Span::new(span.start + offset, stripe_len.min(span.len - offset)),
            );
        }
        stripe_len
    }
}

/// Only a preference, since a strict binding would kill the process once that node is full. If a
/// sandbox forbids the call, the kernel chooses the node, and the descriptor names that one.
fn prefer(node: usize, Span { start, len }: Span) {
    const BITS: usize = c_ulong::BITS as usize;
    let mut mask = [0 as c_ulong; NODE_COUNT_MAX / BITS];
    let Some(bits) = mask.get_mut(node / BITS) else { return };
    *bits = 1 << (node % BITS);
    let mode = c_ulong::from(libc::MPOL_PREFERRED.cast_unsigned());
    // SAFETY: the mask has that many bits, and the call changes no byte of the range.
    unsafe {
        libc::syscall(libc::SYS_mbind, start, len, mode, mask.as_ptr(), NODE_COUNT_MAX, 0u64)
    };
}

fn has_own_policy() -> bool {
    let mut mode = libc::MPOL_DEFAULT;
    // SAFETY: the call writes only `mode`.
    unsafe { libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, 0u64, 0u64, 0u64, 0u64) };
    mode != libc::MPOL_DEFAULT
}
