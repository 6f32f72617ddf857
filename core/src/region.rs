//! The table of the memory that peers may reach.

use crate::{address::Span, storage::OrderedMap};

/// Disjoint ranges, each with a value. The map `M` decides the capacity.
///
/// ```
/// # use kvferry_core::{address::Span, region::RegionTable, storage::FixedMap};
/// let mut table = RegionTable::<FixedMap<_, 4>>::default();
/// table.insert(Span::new(4096, 100), "kv").unwrap();
/// assert_eq!(table.find(Span::new(4100, 96)), Some(&"kv"));
/// assert_eq!(table.find(Span::new(4100, 97)), None);
/// ```
#[derive(Clone, Debug, Default)]
pub struct RegionTable<M> {
    by_start: M,
}

/// Why a range was not added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RegionError {
    /// It is empty, starts at zero or wraps around.
    #[error("{0} is empty, null or past the end of the address space")]
    Invalid(Span),
    /// It shares a byte with one in the table.
    #[error("{new} overlaps the registered {existing}")]
    Overlap {
        /// The range that was refused.
        new: Span,
        /// The range in its way.
        existing: Span,
    },
    /// The map has no room.
    #[error("the region table is full")]
    Full,
}

impl<V, M: OrderedMap<Value = (Span, V)>> RegionTable<M> {
    /// Adds `span`, which may touch its neighbours but not overlap them.
    pub fn insert(&mut self, span: Span, value: V) -> Result<(), RegionError> {
        self.check(span)?;
        self.by_start.try_insert(span.start, (span, value)).map_err(|_| RegionError::Full)
    }

    /// Whether `span` is fit to be added.
    pub fn check(&self, span: Span) -> Result<(), RegionError> {
        let end = span.end().filter(|_| span.start > 0 && span.len > 0);
        let last = end.ok_or(RegionError::Invalid(span))? - 1;
        if let Some(&(existing, _)) = self.by_start.floor(last)
            && existing.start + existing.len > span.start
        {
            return Err(RegionError::Overlap { new: span, existing });
        }
        Ok(())
    }

    /// Takes out the region that starts at `start`.
    pub fn remove(&mut self, start: u64) -> Option<V> {
        self.by_start.take(start).map(|(_, value)| value)
    }

    /// The region that starts at `start`.
    pub fn get(&self, start: u64) -> Option<&V> {
        self.by_start.floor(start).filter(|(span, _)| span.start == start).map(|(_, value)| value)
    }

    /// The one region that holds all of `span`. A range across two neighbours has none.
    pub fn find(&self, span: Span) -> Option<&V> {
        let (region, value) = self.by_start.floor(span.start)?;
        region.contains(span).then_some(value)
    }

    /// Every region, from the lowest address up.
    pub fn iter<'a>(&'a self) -> impl Iterator<Item = &'a (Span, V)>
    where
        V: 'a,
    {
        self.by_start.values()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::FixedMap;

    #[test]
    fn neighbours_stay_separate_regions() {
        let mut table = RegionTable::<FixedMap<_, 2>>::default();
        table.insert(Span::new(20, 10), 'b').unwrap();
        table.insert(Span::new(10, 10), 'a').unwrap();
        assert_eq!(table.find(Span::new(19, 2)), None);
        assert_eq!((table.get(20), table.get(21)), (Some(&'b'), None));
        assert_eq!(table.insert(Span::new(30, 10), 'c'), Err(RegionError::Full));
    }

    #[test]
    fn impossible_ranges_are_refused() {
        let mut table = RegionTable::<FixedMap<_, 2>>::default();
        for span in [Span::new(0, 1), Span::new(1, 0), Span::new(u64::MAX, 1)] {
            assert_eq!(table.insert(span, ()), Err(RegionError::Invalid(span)));
        }
    }
}
