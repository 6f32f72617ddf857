//! A target and an initiator that share a catalog and a seat.

use crate::{
    Memory,
    catalog::{Catalog, Listing},
    seat::{Seat, before_looking},
};
use kvferry_core::address::Span;
use loom::thread;
use std::{array, rc::Rc};

fn catalog<const SLOTS: usize, const RECENT: usize>() -> Catalog<SLOTS, RECENT> {
    Catalog {
        last_id: Default::default(),
        slot_count: Default::default(),
        recent: array::from_fn(|_| Default::default()),
        slots: array::from_fn(|_| Default::default()),
    }
}

/// The span that goes with an id, so that a mixture of two is noticed.
fn span(id: u64) -> Span {
    Span::new(100 * id, id)
}

#[test]
fn no_lane_touches_a_region_after_it_is_withdrawn() {
    // The slots that each copy touches.
    let cases: [&[&[usize]]; 4] = [&[&[0]], &[&[1, 0], &[1]], &[&[0], &[1]], &[&[1], &[0]]];
    for copies in cases {
        loom::model(move || {
            let seat = Seat::<2> {
                moved: Default::default(),
                challenge: Default::default(),
                hold_count: Default::default(),
                holds: Default::default(),
            };
            let shared = Rc::new((catalog::<2, 4>(), seat, <[Memory; 2]>::default()));
            let (catalog, seat, bytes) = &*shared;
            let mut listings = Vec::new();
            [0, 1].into_iter().for_each(|slot| catalog.list(slot, span(slot.into()), None));
            catalog.catch_up(0, |listing| listings.push(listing));

            let theirs = shared.clone();
            let lane = thread::spawn(move || {
                let (catalog, seat, bytes) = &*theirs;
                for slots in copies {
                    let held = || slots.iter().map(|&slot: &usize| &listings[slot]);
                    let may_copy =
                        || held().all(|each| catalog.is_listed(each)).then_some(()).ok_or(());
                    let copy = || {
                        slots.iter().for_each(|&slot| bytes[slot].set(1));
                        Ok(())
                    };
                    let _ = seat.while_holding(held().map(|each| each.slot), may_copy, copy);
                }
            });
            catalog.unlist(0);
            before_looking();
            let is_withdrawn = !seat.holds(|slot| slot == 0);
            if is_withdrawn {
                bytes[0].set(u8::MAX);
            }
            lane.join().unwrap();
            assert_eq!(bytes[0].get() == u8::MAX, is_withdrawn);
            assert!(!seat.holds(|_| true));
        });
    }
}

#[test]
fn reader_never_mixes_two_regions_of_one_slot() {
    loom::model(|| {
        let catalog = Rc::new(catalog::<1, 4>());
        catalog.list(0, span(1), None);
        let theirs = catalog.clone();
        let target = thread::spawn(move || {
            theirs.unlist(0);
            theirs.list(0, span(2), Some(0));
        });
        catalog.catch_up(0, |Listing { id, span: found, file, .. }| {
            assert_eq!((found, file), (span(id), (id == 2).then_some(0)));
        });
        target.join().unwrap();
    });
}

#[test]
fn reader_misses_no_region_while_the_target_laps_it() {
    loom::model(|| {
        let catalog = Rc::new(catalog::<3, 2>());
        catalog.list(0, span(1), None);
        let theirs = catalog.clone();
        let target = thread::spawn(move || {
            [1, 2].into_iter().for_each(|slot| theirs.list(slot, span((slot + 1).into()), None));
        });
        let mut ids = Vec::new();
        let seen = catalog.catch_up(0, |listing| ids.push(listing.id));
        assert!(seen >= 1 && (1..=seen).all(|id| ids.contains(&id)), "{ids:?} of {seen}");
        target.join().unwrap();
    });
}
