//! The region table, over both of its maps, against a list.

use kvferry_core::{
    address::Span,
    region::RegionTable,
    storage::{FixedMap, OrderedMap},
};
use proptest::{collection::vec, prelude::*};
use std::collections::BTreeMap;

/// Near both ends of the address space, where the mistakes are.
fn span() -> impl Strategy<Value = Span> {
    let start = prop_oneof![3 => 0..40u64, 1 => u64::MAX - 10..=u64::MAX];
    let len = prop_oneof![9 => 0..8u64, 1 => u64::MAX - 40..=u64::MAX];
    (start, len).prop_map(|(start, len)| Span::new(start, len))
}

fn ends(span: Span) -> (u128, u128) {
    (span.start.into(), u128::from(span.start) + u128::from(span.len))
}

fn check<M: OrderedMap<Value = (Span, Span)>>(
    capacity: usize,
    steps: &[(Span, Span, Span)],
) -> Result<(), TestCaseError> {
    let (mut table, mut model) = (RegionTable::<M>::default(), Vec::<Span>::new());
    for &(added, removed, sought) in steps {
        let (start, end) = ends(added);
        let fits = 0 < start
            && start < end
            && end <= u64::MAX.into()
            && model.len() < capacity
            && model.iter().all(|&other| ends(other).1 <= start || end <= ends(other).0);
        prop_assert_eq!(table.insert(added, added).is_ok(), fits);
        model.extend(fits.then_some(added));

        let expected = model.extract_if(.., |span| span.start == removed.start).next();
        prop_assert_eq!(table.remove(removed.start), expected);

        let (start, end) = ends(sought);
        let holds = |span: &&Span| start < end && ends(**span).0 <= start && end <= ends(**span).1;
        prop_assert_eq!(table.find(sought), model.iter().find(holds));

        model.sort_by_key(|span| span.start);
        prop_assert!(table.iter().map(|(span, _)| span).eq(&model));
    }
    Ok(())
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn table_agrees_with_a_list(steps in vec((span(), span(), span()), 0..80)) {
        check::<FixedMap<_, 5>>(5, &steps)?;
        check::<BTreeMap<_, _>>(usize::MAX, &steps)?;
    }
}
