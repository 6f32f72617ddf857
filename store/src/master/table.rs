//! Values under ids of four bytes, of which the master keeps several for each key.

use slab::Slab;
use std::{
    cmp::Ordering,
    fmt,
    hash::{Hash, Hasher},
    marker::PhantomData,
    num::NonZeroU32,
    ops::{Index, IndexMut},
};

/// An id is given to another value once its own is removed.
pub(super) struct Id<T>(NonZeroU32, PhantomData<fn() -> T>);

pub(super) struct Table<T>(Slab<T>);

/// One part's values for the entries of another part's `Table<T>`.
pub(super) struct SideTable<T, V>(Vec<Option<V>>, PhantomData<Id<T>>);

impl<T> Id<T> {
    pub(super) fn from_number(number: u32) -> Self {
        Self(NonZeroU32::MIN.saturating_add(number), PhantomData)
    }

    /// The id as a number from zero up.
    pub(super) fn number(self) -> u32 {
        self.0.get() - 1
    }

    fn at(index: usize) -> Self {
        Self::from_number(index.try_into().expect("no machine has the memory for 2^32 entries"))
    }
}

impl<T> Table<T> {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// The id that `insert` will give next.
    pub(super) fn next_id(&self) -> Id<T> {
        Id::at(self.0.vacant_key())
    }

    pub(super) fn insert(&mut self, value: T) -> Id<T> {
        Id::at(self.0.insert(value))
    }

    pub(super) fn remove(&mut self, id: Id<T>) -> T {
        self.0.remove(id.number() as usize)
    }

    pub(super) fn get(&self, id: Id<T>) -> Option<&T> {
        self.0.get(id.number() as usize)
    }

    /// No value has had a number from here on.
    pub(super) fn number_end(&self) -> u32 {
        self.0.capacity().try_into().unwrap_or(u32::MAX)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Id<T>, &T)> + Clone {
        self.0.iter().map(|(index, value)| (Id::at(index), value))
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Slab::new())
    }
}

impl<T> Index<Id<T>> for Table<T> {
    type Output = T;

    fn index(&self, id: Id<T>) -> &T {
        &self.0[id.number() as usize]
    }
}

impl<T> IndexMut<Id<T>> for Table<T> {
    fn index_mut(&mut self, id: Id<T>) -> &mut T {
        &mut self.0[id.number() as usize]
    }
}

impl<T, V> SideTable<T, V> {
    pub(super) fn insert(&mut self, id: Id<T>, value: V) {
        let index = id.number() as usize;
        self.0.resize_with(self.0.len().max(index + 1), || None);
        self.0[index] = Some(value);
    }

    pub(super) fn remove(&mut self, id: Id<T>) {
        self.0[id.number() as usize] = None;
    }
}

impl<T, V> Default for SideTable<T, V> {
    fn default() -> Self {
        Self(Vec::new(), PhantomData)
    }
}

impl<T, V> Index<Id<T>> for SideTable<T, V> {
    type Output = V;

    fn index(&self, id: Id<T>) -> &V {
        self.0[id.number() as usize].as_ref().expect("the id is in use")
    }
}

impl<T, V> IndexMut<Id<T>> for SideTable<T, V> {
    fn index_mut(&mut self, id: Id<T>) -> &mut V {
        self.0[id.number() as usize].as_mut().expect("the id is in use")
    }
}

// Deriving the traits of `Id` would require them of `T` too.

impl<T> Copy for Id<T> {}

impl<T> Clone for Id<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Eq for Id<T> {}

impl<T> PartialEq for Id<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Ord for Id<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}

impl<T> PartialOrd for Id<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> Hash for Id<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl<T> fmt::Debug for Id<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}
