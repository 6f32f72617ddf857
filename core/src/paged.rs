//! From the tensors of two paged caches to the runs of bytes that they have in common.

use crate::address::{Block, LocalAddr, RemoteAddr, Span};
use alloc::vec::Vec;

/// One dimension of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// How many positions it has.
    pub len: u64,
    /// The bytes from one position to the next.
    pub stride: u64,
}

/// Elements that lie along some axes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Strided {
    /// The address of the first element.
    pub start: u64,
    /// The bytes of one element.
    pub element_len: u64,
    /// In the order of the tensor's shape.
    pub axes: Vec<Axis>,
}

impl Strided {
    /// From the first byte to the last. `None` if it is empty, leaves the address space, or has
    /// two positions that may share a byte.
    pub fn extent(&self) -> Option<Span> {
        let mut axes: Vec<_> = self.axes.iter().filter(|axis| axis.len != 1).collect();
        axes.sort_unstable_by_key(|axis| axis.stride);
        let len = axes.into_iter().try_fold(self.element_len, |inner_len, axis| {
            let reach = axis.stride.checked_mul(axis.len.checked_sub(1)?)?;
            reach.checked_add(inner_len).filter(|_| axis.stride >= inner_len)
        })?;
        Some(Span::new(self.start, len)).filter(|span| len > 0 && span.end().is_some())
    }

    /// Keeps `len` positions of an axis, from `first` on. They must be among those that it has.
    pub fn narrow(&mut self, axis: usize, first: u64, len: u64) {
        self.start += first * self.axes[axis].stride;
        self.axes[axis].len = len;
    }
}

/// Appends the longest runs that copy each element of `local` to or from its place in `remote`. The
/// two must have one shape and one length of element, and each an [extent](Strided::extent).
///
/// Gives false, and appends none, if `runs` would grow beyond `count_max`.
pub fn push_runs(local: &Strided, remote: &Strided, runs: &mut Vec<Block>, count_max: u64) -> bool {
    let pairs = local.axes.iter().zip(&remote.axes);
    let mut outer: Vec<_> = pairs.filter(|(ours, _)| ours.len > 1).collect();
    outer.sort_unstable_by_key(|(_, theirs)| theirs.stride);
    let mut len = local.element_len;
    outer.retain(|(ours, theirs)| {
        let continues_run = ours.stride == len && theirs.stride == len;
        if continues_run {
            len *= ours.len;
        }
        !continues_run
    });
    let count: u64 = outer.iter().map(|(ours, _)| ours.len).product();
    if count > count_max.saturating_sub(runs.len() as u64) {
        return false;
    }
    let first = runs.len();
    runs.push(Block { local: LocalAddr(local.start), remote: RemoteAddr(remote.start), len });
    for (ours, theirs) in outer {
        let inner = first..runs.len();
        for position in 1..ours.len {
            for at in inner.clone() {
                let local = LocalAddr(runs[at].local.0 + position * ours.stride);
                let remote = RemoteAddr(runs[at].remote.0 + position * theirs.stride);
                runs.push(Block { local, remote, len });
            }
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    fn strided(start: u64, axes: &[(u64, u64)]) -> Strided {
        let axes = axes.iter().map(|&(len, stride)| Axis { len, stride }).collect();
        Strided { start, element_len: 2, axes }
    }

    fn runs(local: &Strided, remote: &Strided) -> Vec<(u64, u64, u64)> {
        let mut runs = Vec::new();
        assert!(push_runs(local, remote, &mut runs, 4));
        runs.iter().map(|run| (run.local.0, run.remote.0, run.len)).collect()
    }

    #[test]
    fn axes_that_both_ends_permute_alike_make_one_run() {
        let permuted = [(2, 8), (1, 999), (2, 16), (4, 2)];
        assert_eq!(runs(&strided(100, &permuted), &strided(200, &permuted)), [(100, 200, 32)]);
    }

    #[test]
    fn axes_in_different_orders_make_a_run_for_each_row() {
        let local = strided(100, &[(2, 16), (2, 8), (4, 2)]);
        let remote = strided(200, &[(2, 8), (2, 16), (4, 2)]);
        let expected = [(100, 200, 8), (116, 208, 8), (108, 216, 8), (124, 224, 8)];
        assert_eq!(runs(&local, &remote), expected);
        assert!(!push_runs(&local, &remote, &mut Vec::new(), 3));
    }

    #[test]
    fn extent_spans_the_gaps_and_refuses_shared_bytes() {
        let mut gapped = strided(100, &[(3, 10), (2, 2)]);
        assert_eq!(gapped.extent(), Some(Span::new(100, 24)));
        gapped.narrow(0, 1, 1);
        assert_eq!(gapped.extent(), Some(Span::new(110, 4)));
        for axes in [[(3, 0), (2, 2)], [(3, 2), (2, 2)], [(0, 4), (2, 2)], [(3, u64::MAX), (2, 2)]]
        {
            assert_eq!(strided(100, &axes).extent(), None, "{axes:?}");
        }
    }
}
