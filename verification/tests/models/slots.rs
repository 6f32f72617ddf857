//! Generation ids against a table that never reuses a place.

use kvferry_core::slots::{Id, Slots};
use proptest::{collection::vec, option, prelude::*, sample::Index};

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn id_finds_its_own_value_or_none(removals in vec(option::of(any::<Index>()), 0..80)) {
        let mut slots = Slots::<usize, Vec<_>>::default();
        let mut model = Vec::<(Id, Option<usize>)>::new();
        for removal in removals {
            match removal.filter(|_| !model.is_empty()) {
                Some(index) => {
                    let (id, value) = index.get_mut(&mut model);
                    prop_assert_eq!(slots.remove(*id), value.take());
                }
                None => model.push((slots.insert(model.len()).unwrap(), Some(model.len()))),
            }
            for (id, value) in &mut model {
                prop_assert_ne!(id.to_bits(), 0);
                prop_assert_eq!(slots.get_mut(*id), value.as_mut());
            }
        }
    }
}
