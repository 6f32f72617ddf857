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
pub trait OrderedMap<K = u64>: Default {
    /// What is stored.
    type Value;

    /// Stores `value` under a key that is not in use.
    fn try_insert(&mut self, key: K, value: Self::Value) -> Result<(), Full>;
    /// Takes out the value under `key`.
    fn take(&mut self, key: K) -> Option<Self::Value>;
    /// The value with the greatest key that is not above `key`.
    fn floor(&self, key: K) -> Option<&Self::Value>;
    /// Every value, in the order of the keys.
    fn values<'a>(&'a self) -> impl Iterator<Item = &'a Self::Value>
    where
        Self::Value: 'a;
}

/// An [`OrderedMap`] of at most `N` entries.
#[derive(Clone, Debug)]
pub struct FixedMap<V, const N: usize, K = u64>(heapless::Vec<(K, V), N>);

impl<V, const N: usize, K: Copy + Ord> FixedMap<V, N, K> {
    fn count_up_to(&self, key: K) -> usize {
        self.0.partition_point(|entry| entry.0 <= key)
    }
}

impl<V, const N: usize, K> Default for FixedMap<V, N, K> {
    fn default() -> Self {
        Self(heapless::Vec::new())
    }
}

impl<V, const N: usize, K: Copy + Ord> OrderedMap<K> for FixedMap<V, N, K> {
    type Value = V;

    fn try_insert(&mut self, key: K, value: V) -> Result<(), Full> {
        self.0.insert(self.count_up_to(key), (key, value)).map_err(|_| Full)
    }

    fn take(&mut self, key: K) -> Option<V> {
        let index = self.0.binary_search_by_key(&key, |entry| entry.0).ok()?;
        Some(self.0.remove(index).1)
    }

    fn floor(&self, key: K) -> Option<&V> {
        self.0[..self.count_up_to(key)].last().map(|entry| &entry.1)
    }

    fn values<'a>(&'a self) -> impl Iterator<Item = &'a V>
    where
        V: 'a,
    {
        self.0.iter().map(|entry| &entry.1)
    }
}

#[cfg(feature = "alloc")]
impl<V, K: Ord> OrderedMap<K> for alloc::collections::BTreeMap<K, V> {
    type Value = V;

    fn try_insert(&mut self, key: K, value: V) -> Result<(), Full> {
        self.insert(key, value);
        Ok(())
    }

    fn take(&mut self, key: K) -> Option<V> {
        self.remove(&key)
    }

    fn floor(&self, key: K) -> Option<&V> {
        self.range(..=key).next_back().map(|entry| entry.1)
    }

    fn values<'a>(&'a self) -> impl Iterator<Item = &'a V>
    where
        V: 'a,
    {
        Self::values(self)
    }
}
