//! A table whose ids go stale when their entry is removed.

use crate::storage::{Full, List};
use core::marker::PhantomData;

/// An index and a generation. Its bits are never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(u64);

impl Id {
    /// The id as one number, to pass through a foreign interface.
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The inverse of [`Id::to_bits`]. Any other number gives an id that finds nothing.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    fn new(index: u32, generation: u32) -> Self {
        Self(u64::from(index) << 32 | u64::from(generation))
    }

    fn index(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// The element type of the list behind [`Slots`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot<T> {
    generation: u32,
    value: Option<T>,
    next_vacant: Option<u32>,
}

/// Values of type `T` in a list `L`. Every operation takes constant time.
///
/// An id comes round again only after its slot was reused 2^32 - 1 times.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slots<T, L> {
    slots: L,
    first_vacant: Option<u32>,
    len: usize,
    values: PhantomData<T>,
}

impl<T, L: Default> Default for Slots<T, L> {
    fn default() -> Self {
        Self { slots: L::default(), first_vacant: None, len: 0, values: PhantomData }
    }
}

impl<T, L: List<Slot<T>>> Slots<T, L> {
    /// Whether it holds no value.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Stores `value` under a fresh id.
    pub fn insert(&mut self, value: T) -> Result<Id, Full> {
        let index = match self.first_vacant {
            Some(index) => index,
            None => {
                let index = u32::try_from(self.slots.len()).map_err(|_| Full)?;
                self.slots.try_push(Slot { generation: 0, value: None, next_vacant: None })?;
                index
            }
        };
        let slot = &mut self.slots[index as usize];
        slot.generation = slot.generation.checked_add(1).unwrap_or(1);
        slot.value = Some(value);
        self.first_vacant = slot.next_vacant;
        self.len += 1;
        Ok(Id::new(index, slot.generation))
    }

    /// The value under `id`, unless the id is stale.
    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        Self::slot(&mut self.slots, id)?.value.as_mut()
    }

    /// Takes out the value under `id`, which makes the id stale.
    pub fn remove(&mut self, id: Id) -> Option<T> {
        let slot = Self::slot(&mut self.slots, id)?;
        let value = slot.value.take()?;
        slot.next_vacant = self.first_vacant.replace(id.index());
        self.len -= 1;
        Some(value)
    }

    fn slot(slots: &mut L, id: Id) -> Option<&mut Slot<T>> {
        let slot = slots.get_mut(id.index() as usize)?;
        (Id::new(id.index(), slot.generation) == id).then_some(slot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stale_id_misses_the_slots_next_value() {
        let mut slots = Slots::<char, heapless::Vec<_, 1>>::default();
        let old = slots.insert('a').unwrap();
        assert_eq!(slots.insert('b'), Err(Full));
        assert_eq!(slots.remove(old), Some('a'));
        let new = slots.insert('c').unwrap();
        assert_eq!(slots.remove(old), None);
        assert_eq!(slots.get_mut(Id::from_bits(0)), None);
        assert_eq!(slots.get_mut(new), Some(&mut 'c'));
    }

    #[test]
    fn id_survives_as_a_number() {
        assert_eq!(Id::from_bits(Id::new(2, 3).to_bits()), Id::new(2, 3));
    }
}
