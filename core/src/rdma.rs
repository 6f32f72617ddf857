//! The choices that RDMA needs: which NICs suit some memory, which address of a NIC to use, and
//! which rail takes the next slice.

pub mod gid;
pub mod rails;
pub mod topology;

/// The most NICs that one engine uses.
pub const NIC_COUNT_MAX: usize = 32;

/// Some of an engine's NICs, each known by its position in the engine's list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NicSet(u32);

impl NicSet {
    /// Its NICs, from the lowest up.
    pub fn iter(self) -> impl Iterator<Item = usize> + Clone {
        let without_lowest = |&bits: &u32| Some(bits & bits.wrapping_sub(1));
        let rests = core::iter::successors(Some(self.0), without_lowest);
        rests.take_while(|&bits| bits > 0).map(|bits| bits.trailing_zeros() as usize)
    }

    /// How many there are.
    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    /// Whether there is none.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

/// Leaves out the NICs beyond [`NIC_COUNT_MAX`].
impl FromIterator<usize> for NicSet {
    fn from_iter<I: IntoIterator<Item = usize>>(nics: I) -> Self {
        Self(nics.into_iter().filter(|&nic| nic < NIC_COUNT_MAX).fold(0, |all, nic| all | 1 << nic))
    }
}

/// The NICs that may carry some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Affinity {
    /// The NICs that are near the memory.
    pub preferred: NicSet,
    /// The NICs to use when no preferred one works.
    pub others: NicSet,
}

impl Affinity {
    /// The affinity of memory that is equally near to each of `nic_count` NICs.
    pub fn any(nic_count: usize) -> Self {
        Self { preferred: (0..nic_count).collect(), others: NicSet::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn set_has_each_nic_once_and_none_beyond_the_limit() {
        let nics: NicSet = [31, 0, 5, 5, NIC_COUNT_MAX].into_iter().collect();
        assert!(nics.iter().take(9).eq([0, 5, 31]));
        assert!(!nics.is_empty() && NicSet::default().is_empty());
    }
}
