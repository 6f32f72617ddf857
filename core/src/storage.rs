//! The containers behind the tables: of fixed capacity or, with `alloc`, on the heap.

use core::ops::DerefMut;

/// The container has no room for another entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the table is full")]
pub struct Full;

/// A sequence that grows at its end.
pub trait List<T>: Default + DerefMut<Target = [T]> {
    /// Appends `item`.
    fn try_push(&mut self, item: T) -> Result<(), Full>;
}

impl<T, const N: usize> List<T> for heapless::Vec<T, N> {
    fn try_push(&mut self, item: T) -> Result<(), Full> {
        self.push(item).map_err(|_| Full)
    }
}

#[cfg(feature = "alloc")]
impl<T> List<T> for alloc::vec::Vec<T> {
    fn try_push(&mut self, item: T) -> Result<(), Full> {
        self.push(item);
        Ok(())
    }
}

/// Values in the order of their keys.
pub trait OrderedMap: Default {
    /// What is stored.
    type Value;

    /// Stores `value` under a key that is not in use.
    fn try_insert(&mut self, key: u64, value: Self::Value) -> Result<(), Full>;
    /// Takes out the value under `key`.
    fn take(&mut self, key: u64) -> Option<Self::Value>;
    /// The value with the greatest key that is not above `key`.
    fn floor(&self, key: u64) -> Option<&Self::Value>;
    /// Every value.
    fn values(&self) -> impl Iterator<Item = &Self::Value>;
}

/// An [`OrderedMap`] of at most `N` entries.
#[derive(Clone, Debug)]
pub struct FixedMap<V, const N: usize>(heapless::Vec<(u64, V), N>);

impl<V, const N: usize> FixedMap<V, N> {
    fn count_up_to(&self, key: u64) -> usize {
        self.0.partition_point(|entry| entry.0 <= key)
    }
}

impl<V, const N: usize> Default for FixedMap<V, N> {
    fn default() -> Self {
        Self(heapless::Vec::new())
    }
}

impl<V, const N: usize> OrderedMap for FixedMap<V, N> {
    type Value = V;

    fn try_insert(&mut self, key: u64, value: V) -> Result<(), Full> {
        self.0.insert(self.count_up_to(key), (key, value)).map_err(|_| Full)
    }

    fn take(&mut self, key: u64) -> Option<V> {
        let index = self.0.binary_search_by_key(&key, |entry| entry.0).ok()?;
        Some(self.0.remove(index).1)
    }

    fn floor(&self, key: u64) -> Option<&V> {
        self.0[..self.count_up_to(key)].last().map(|entry| &entry.1)
    }

    fn values(&self) -> impl Iterator<Item = &V> {
        self.0.iter().map(|entry| &entry.1)
    }
}

#[cfg(feature = "alloc")]
impl<V> OrderedMap for alloc::collections::BTreeMap<u64, V> {
    type Value = V;

    fn try_insert(&mut self, key: u64, value: V) -> Result<(), Full> {
        self.insert(key, value);
        Ok(())
    }

    fn take(&mut self, key: u64) -> Option<V> {
        self.remove(&key)
    }

    fn floor(&self, key: u64) -> Option<&V> {
        self.range(..=key).next_back().map(|entry| entry.1)
    }

    fn values(&self) -> impl Iterator<Item = &V> {
        Self::values(self)
    }
}
