//! A target and an initiator that share a catalog and a seat.

use crate::{
    Memory,
    catalog::{Catalog, Listing},
    seat::{Seat, before_looking, is_current},
};
use kvferry_core::address::Span;
use kvferry_hal::{Fault, Region, RegionFile};
use loom::{
    sync::atomic::{
        AtomicU64,
        Ordering::{Relaxed, Release},
        fence,
    },
    thread,
};
use std::{array, rc::Rc};

/// For the registry's models: the spans that were ever shown to peers who take no lock.
#[derive(Default)]
pub(crate) struct SameHost(pub(crate) std::sync::Mutex<Vec<Span>>);

impl SameHost {
    pub(crate) fn expose(&self, region: &Region) {
        self.0.lock().unwrap().push(region.span);
    }

    pub(crate) fn withdraw(&self, _: &Region) -> Result<(), Fault> {
        Ok(())
    }
}

fn catalog<const SLOTS: usize, const RECENT: usize>() -> Catalog<SLOTS, RECENT> {
    Catalog {
        last_id: Default::default(),
        slot_count: Default::default(),
        recent: array::from_fn(|_| Default::default()),
        slots: array::from_fn(|_| Default::default()),
    }
}

fn seat() -> Seat<2> {
    Seat {
        moved: Default::default(),
        challenge: Default::default(),
        fencing_token: Default::default(),
        hold_count: Default::default(),
        holds: Default::default(),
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
            let shared = Rc::new((catalog::<2, 4>(), seat(), <[Memory; 2]>::default()));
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
                    let _ = seat.while_holding(held().map(|each| each.slot), 0, may_copy, copy);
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
    const FILE: RegionFile = RegionFile { descriptor: 3, id: 4, start: 5 };
    loom::model(|| {
        let catalog = Rc::new(catalog::<1, 4>());
        catalog.list(0, span(1), None);
        let theirs = catalog.clone();
        let target = thread::spawn(move || {
            theirs.unlist(0);
            theirs.list(0, span(2), Some(FILE));
        });
        catalog.catch_up(0, |Listing { id, span: found, file, .. }| {
            assert_eq!((found, file), (span(id), (id == 2).then_some(FILE)));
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

#[test]
fn no_lane_writes_after_its_permit_is_cut_off() {
    // The fencing token of each write. The first is revoked.
    for permits in [[0, 1], [1, 0], [0, 0]] {
        loom::model(move || {
            let shared = Rc::new((seat(), <[(AtomicU64, Memory); 2]>::default()));
            let theirs = shared.clone();
            let lane = thread::spawn(move || {
                let (seat, places) = &*theirs;
                for fencing_token in permits {
                    let (word, byte) = &places[fencing_token];
                    let may_copy = || is_current(word, 0).then_some(()).ok_or(());
                    let copy = || Ok(byte.replace(1));
                    let _ = seat.while_holding(
                        [0].into_iter(),
                        fencing_token as u64 + 1,
                        may_copy,
                        copy,
                    );
                }
            });
            let (seat, [(word, byte), _]) = &*shared;
            word.store(1, Relaxed);
            before_looking();
            let is_cut_off = !seat.writes_under(|fencing_token| fencing_token == 1);
            if is_cut_off {
                byte.set(u8::MAX);
            }
            lane.join().unwrap();
            assert_eq!(byte.get() == u8::MAX, is_cut_off);
        });
    }
}

#[test]
fn reader_that_saw_recycled_bytes_sees_its_permit_gone() {
    loom::model(|| {
        let shared = Rc::new((AtomicU64::new(0), AtomicU64::new(0)));
        let theirs = shared.clone();
        let target = thread::spawn(move || {
            theirs.0.store(1, Relaxed);
            // In place of the messages from the holder to the master, and on to the next writer.
            fence(Release);
            theirs.1.store(1, Relaxed);
        });
        let is_recycled = shared.1.load(Relaxed) == 1;
        assert!(!(is_recycled && is_current(&shared.0, 0)));
        target.join().unwrap();
    });
}
