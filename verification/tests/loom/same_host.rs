//! A target and an initiator that share a region table and a hazard slot.

use crate::{
    Memory,
    hazard::{HazardSlot, before_looking, is_current},
    region_table::{ListedRegion, SharedFile, SharedRegionTable},
};
use kvferry_core::address::Span;
use loom::{
    sync::atomic::{
        AtomicU64,
        Ordering::{Relaxed, Release},
        fence,
    },
    thread,
};
use std::{array, rc::Rc};

fn region_table<const SLOTS: usize, const RECENT: usize>() -> SharedRegionTable<SLOTS, RECENT> {
    SharedRegionTable {
        last_id: Default::default(),
        entry_count: Default::default(),
        recent: array::from_fn(|_| Default::default()),
        entries: array::from_fn(|_| Default::default()),
    }
}

fn hazard() -> HazardSlot<2> {
    HazardSlot {
        moved: Default::default(),
        challenge: Default::default(),
        fencing_token: Default::default(),
        entry_count: Default::default(),
        entries: Default::default(),
    }
}

/// The span that goes with an id, so that a mixture of two is noticed.
fn span(id: u64) -> Span {
    Span::new(100 * id, id)
}

#[test]
fn no_lane_touches_a_region_after_it_is_withdrawn() {
    // The entries that each copy touches.
    let cases: [&[&[usize]]; 4] = [&[&[0]], &[&[1, 0], &[1]], &[&[0], &[1]], &[&[1], &[0]]];
    for copies in cases {
        loom::model(move || {
            let shared = Rc::new((region_table::<2, 4>(), hazard(), <[Memory; 2]>::default()));
            let (region_table, hazard, bytes) = &*shared;
            let mut listings = Vec::new();
            [0, 1]
                .into_iter()
                .for_each(|entry| region_table.list(entry, span(entry.into()), None, false));
            region_table.catch_up(0, |listing| listings.push(listing));

            let theirs = shared.clone();
            let lane = thread::spawn(move || {
                let (region_table, hazard, bytes) = &*theirs;
                for entries in copies {
                    let held = || entries.iter().map(|&entry: &usize| &listings[entry]);
                    let may_copy =
                        || held().all(|each| region_table.is_listed(each)).then_some(()).ok_or(());
                    let copy = || {
                        entries.iter().for_each(|&entry| bytes[entry].set(1));
                        Ok(())
                    };
                    let _ = hazard.while_showing(held().map(|each| each.entry), 0, may_copy, copy);
                }
            });
            region_table.unlist(0);
            before_looking();
            let is_withdrawn = !hazard.shows(|entry| entry == 0);
            if is_withdrawn {
                bytes[0].set(u8::MAX);
            }
            lane.join().unwrap();
            assert_eq!(bytes[0].get() == u8::MAX, is_withdrawn);
            assert!(!hazard.shows(|_| true));
        });
    }
}

#[test]
fn reader_never_mixes_two_regions_of_one_slot() {
    const FILE: SharedFile = SharedFile { id: 4, start: 5 };
    crate::bounded_model(3, || {
        let region_table = Rc::new(region_table::<1, 4>());
        region_table.list(0, span(1), None, false);
        let theirs = region_table.clone();
        let target = thread::spawn(move || {
            theirs.unlist(0);
            theirs.list(0, span(2), Some(FILE), false);
        });
        region_table.catch_up(0, |ListedRegion { id, span: found, file, .. }| {
            assert_eq!((found, file), (span(id), (id == 2).then_some(FILE)));
        });
        target.join().unwrap();
    });
}

#[test]
fn reader_misses_no_region_while_the_target_laps_it() {
    loom::model(|| {
        let region_table = Rc::new(region_table::<3, 2>());
        region_table.list(0, span(1), None, false);
        let theirs = region_table.clone();
        let target = thread::spawn(move || {
            [1, 2]
                .into_iter()
                .for_each(|entry| theirs.list(entry, span((entry + 1).into()), None, false));
        });
        let mut ids = Vec::new();
        let seen = region_table.catch_up(0, |listing| ids.push(listing.id));
        assert!(seen >= 1 && (1..=seen).all(|id| ids.contains(&id)), "{ids:?} of {seen}");
        target.join().unwrap();
    });
}

#[test]
fn no_lane_writes_after_it_is_fenced() {
    // The fencing token of each write. The first is revoked.
    for fencing_tokens in [[0, 1], [1, 0], [0, 0]] {
        loom::model(move || {
            let shared = Rc::new((hazard(), <[(AtomicU64, Memory); 2]>::default()));
            let theirs = shared.clone();
            let lane = thread::spawn(move || {
                let (hazard, places) = &*theirs;
                for fencing_token in fencing_tokens {
                    let (word, byte) = &places[fencing_token];
                    let may_copy = || is_current(word, 0).then_some(()).ok_or(());
                    let copy = || Ok(byte.replace(1));
                    let _ = hazard.while_showing(
                        [0].into_iter(),
                        fencing_token as u64 + 1,
                        may_copy,
                        copy,
                    );
                }
            });
            let (hazard, [(word, byte), _]) = &*shared;
            word.store(1, Relaxed);
            before_looking();
            let is_fenced = !hazard.writes_under(|fencing_token| fencing_token == 1);
            if is_fenced {
                byte.set(u8::MAX);
            }
            lane.join().unwrap();
            assert_eq!(byte.get() == u8::MAX, is_fenced);
        });
    }
}

#[test]
fn reader_that_saw_recycled_bytes_sees_its_fencing_token_gone() {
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
