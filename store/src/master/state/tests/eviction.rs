//! What goes when space is needed, and how full the pool stays.

use super::*;
use crate::{SoftPin, Watermark};

#[test]
fn longest_unused_goes_first_across_segments() {
    let mut fixture = Fixture::new(&[2 * MIB, 2 * MIB]);
    ["a", "b", "c", "d"].iter().for_each(|key| fixture.put(key, MIB).unwrap());
    fixture.open(7, "a");
    fixture.release(7);
    ["e", "f"].iter().for_each(|key| fixture.put(key, MIB).unwrap());
    assert_eq!(fixture.keys(), ["a", "d", "e", "f"]);
}

#[test]
fn prefix_loses_its_last_block_first() {
    for is_looked_up in [false, true] {
        let mut fixture = Fixture::new(&[4 * MIB]);
        fixture.reserve(7, &[("1", MIB), ("2", MIB), ("3", MIB)], &PutOptions::default());
        fixture.commit(7, &[]);
        if is_looked_up {
            fixture.send(7, Request::Exists(["1", "2", "3"].map(as_key).into()));
            fixture.wait(11);
        }
        ["x", "y"].iter().for_each(|key| fixture.put(key, MIB).unwrap());
        assert_eq!(fixture.keys(), ["1", "2", "x", "y"]);
    }
}

#[test]
fn soft_pin_goes_last_until_it_ends() {
    let soft = options(|it| it.soft_pin = SoftPin::On(Some(Duration::from_secs(60))));
    let mut fixture = Fixture::new(&[MIB, MIB]);
    fixture.put_with("soft", MIB, &soft).unwrap();
    ["a", "b"].iter().for_each(|key| fixture.put(key, MIB).unwrap());
    assert_eq!(fixture.keys(), ["b", "soft"]);
    fixture.wait(61);
    ["c", "d"].iter().for_each(|key| fixture.put(key, MIB).unwrap());
    assert_eq!(fixture.keys(), ["c", "d"]);

    for evicts_soft_pinned in [true, false] {
        let mut fixture = Fixture::with(Policy { evicts_soft_pinned, ..Policy::default() }, &[MIB]);
        fixture.put_with("soft", MIB, &soft).unwrap();
        assert_eq!(fixture.put("a", 8).is_ok(), evicts_soft_pinned);
    }
}

#[test]
fn hopeless_put_evicts_nothing() {
    let mut fixture = Fixture::new(&[5 * MIB]);
    for (key, is_hard_pinned) in
        [("a", false), ("b", false), ("c", true), ("d", false), ("e", false)]
    {
        fixture.put_with(key, MIB, &options(|it| it.is_hard_pinned = is_hard_pinned)).unwrap();
    }
    assert_eq!(fixture.put("long", 4 * MIB + 8), Err(Refusal::NoSpace));
    assert_eq!(fixture.put("huge", u64::MAX), Err(Refusal::NoSegment));
    assert_eq!(fixture.keys().len(), 5);
    fixture.put("pair", 2 * MIB).unwrap();
    assert_eq!(fixture.keys(), ["c", "d", "e", "pair"]);
}

#[test]
fn put_needs_space_and_not_a_run() {
    for evicts in [true, false] {
        let mut fixture = Fixture::with(Policy { evicts, ..Policy::default() }, &[64 * MIB]);
        let keys: Vec<_> = (0..1024).map(|n| n.to_string()).collect();
        keys.iter().for_each(|key| fixture.put(key, 64 << 10).unwrap());
        keys.iter().step_by(30).for_each(|key| assert!(fixture.exists(key)));
        if !evicts {
            keys.iter()
                .skip(1)
                .step_by(30)
                .for_each(|key| assert_eq!(fixture.remove(key), success()));
        }
        fixture.put("long", 2 * MIB).unwrap();
        let placement = fixture.open(7, "long");
        let (_, place) = placement.objects[0].as_ref().unwrap().places().next().unwrap();
        assert!(matches!(place, Place::Extents(_)) && place.holds(2 * MIB));
        assert_eq!(fixture.state.counters.evicted_count, if evicts { 32 } else { 0 });
        fixture.release(7);
        let used = fixture.state.pool.used();
        fixture.remove("long");
        assert_eq!(fixture.state.pool.used(), used - 2 * MIB);
    }
}

#[test]
fn pool_that_does_not_evict_refuses_puts_when_full() {
    let mut fixture = Fixture::with(Policy { evicts: false, ..Policy::default() }, &[4 * MIB]);
    (0..4).for_each(|n| fixture.put(&n.to_string(), MIB).unwrap());
    assert_eq!((fixture.put("more", 8), fixture.keys().len()), (Err(Refusal::NoSpace), 4));
}

#[test]
fn long_keys_take_space() {
    let mut fixture = Fixture::new(&[MIB]);
    (0..100).for_each(|n| fixture.put(&("k".repeat(65_534) + &format!("{n:02}")), 1).unwrap());
    assert_eq!(fixture.keys().len(), 16);
}

#[test]
fn group_is_leased_and_evicted_together() {
    let mut fixture = Fixture::new(&[8 * MIB]);
    ["g/1", "h/1", "g/2", "h/2"].iter().for_each(|key| fixture.put(key, MIB).unwrap());
    assert!(fixture.exists("g/2"));
    (0..5).for_each(|n| fixture.put(&n.to_string(), MIB).unwrap());
    assert_eq!(fixture.keys(), ["0", "1", "2", "3", "4", "g/1", "g/2"]);
}

#[test]
fn full_pool_still_favours_the_preferred_segment() {
    let mut fixture = Fixture::new(&[10 * MIB; 2]);
    (0..20).for_each(|n| fixture.put(&n.to_string(), MIB).unwrap());
    let preferences = options(|it| it.preferred_segments = vec!["host-1:1".into()]);
    for key in ["a", "b", "c"] {
        fixture.put_with(key, MIB, &preferences).unwrap();
        assert_eq!(fixture.places(key), [1]);
    }
}

#[test]
fn only_a_watermark_evicts_ahead_of_need() {
    for (watermark, count) in [(None, 100), (Some(Watermark { high: 0.9, low: 0.85 }), 85)] {
        let mut fixture = Fixture::with(Policy { watermark, ..Policy::default() }, &[100 * MIB]);
        (0..100).for_each(|n| fixture.put(&n.to_string(), MIB).unwrap());
        fixture.wait(0);
        assert_eq!(fixture.keys().len(), count);
        assert!(!fixture.places("99").is_empty());
    }
}

#[test]
fn full_pool_is_nine_tenths_payload() {
    type Sizes = fn(&mut fastrand::Rng) -> u64;
    let cases: [(&str, u64, Sizes); 7] = [
        ("one size", 256 * MIB, |_| 5_898_240),
        ("uniform", 1024 * MIB, |rng| rng.u64(1..8 * MIB)),
        ("uniform, small pool", 256 * MIB, |rng| rng.u64(1..6 * MIB)),
        ("uniform, tiny pool", 64 * MIB, |rng| rng.u64(1..6 * MIB)),
        ("every scale", 1024 * MIB, |rng| rng.u64(4096..8192) << rng.u32(0..11)),
        ("three models", 1024 * MIB, |rng| [5_898_240, 2 * MIB, 1_124_352][rng.usize(0..3)]),
        ("rare giants", 256 * MIB, |rng| if rng.u8(0..100) == 0 { 5_898_240 } else { 70_001 }),
    ];
    for (name, capacity, size) in cases {
        let (mut fixture, rng) = (Fixture::new(&[capacity]), &mut fastrand::Rng::with_seed(1));
        let mut fills = Vec::new();
        for n in 0..20_000 {
            fixture.put(&n.to_string(), size(rng)).unwrap();
            // Reads keep neighbours from being of one age.
            fixture.open(7, &rng.u32(n.max(500) - 500..=n).to_string());
            fixture.release(7);
            let counters = &fixture.state.counters;
            if counters.evicted_count > 0 {
                fills.push((counters.stored_len - counters.evicted_len) as f64 / capacity as f64);
            }
        }
        let mean = 100.0 * fills.iter().sum::<f64>() / fills.len() as f64;
        let least = 100.0 * fills.into_iter().fold(1.0, f64::min);
        println!("{name}: {mean:.1}% payload, and at least {least:.1}%");
        // Where one object is a large share of the pool, so is the hole that it leaves for a while.
        assert!(mean >= 90.0 && (least >= 90.0 || name.ends_with("pool")), "{name}");
    }
}

#[test]
fn end_of_a_soft_pin_is_no_use() {
    let mut fixture = Fixture::new(&[3 * MIB]);
    fixture.put_with("soft", MIB, &options(|it| it.soft_pin = SoftPin::On(None))).unwrap();
    ["a", "b"].iter().for_each(|key| fixture.put(key, MIB).unwrap());
    fixture.wait(3600);
    fixture.put("c", MIB).unwrap();
    assert_eq!(fixture.keys(), ["a", "b", "c"]);
}

#[test]
fn watermark_takes_soft_pins_in_the_end() {
    let watermark = Some(Watermark { high: 0.9, low: 0.8 });
    let mut fixture = Fixture::with(Policy { watermark, ..Policy::default() }, &[10 * MIB]);
    let soft = options(|it| it.soft_pin = SoftPin::On(None));
    (0..10).for_each(|n| fixture.put_with(&n.to_string(), MIB, &soft).unwrap());
    fixture.wait(0);
    assert_eq!(fixture.keys().len(), 8);
}

#[test]
fn put_spares_its_own_group_and_its_own_keys() {
    let mut fixture = Fixture::new(&[3 * MIB]);
    (0..4).for_each(|n| fixture.put(&format!("g/{n}"), MIB).unwrap());
    assert_eq!(fixture.keys(), ["g/1", "g/2", "g/3"]);
    let items = [("x", MIB), ("y", MIB), ("z", MIB), ("g/1", MIB)];
    assert_eq!(
        fixture.reserve(7, &items, &PutOptions::default()).objects[2],
        Err(Refusal::NoSpace)
    );
    assert_eq!(fixture.keys(), ["g/1"]);
}

#[test]
fn short_runs_are_passed_once() {
    let mut fixture = Fixture::new(&[MIB]);
    (0..8192).for_each(|n| fixture.put(&n.to_string(), 128).unwrap());
    (0..4096).step_by(16).for_each(|n| assert!(fixture.exists(&n.to_string())));
    let keys: Vec<_> = (0..20).map(|n| format!("long{n}")).collect();
    let items: Vec<_> = keys.iter().map(|key| (&**key, 4096)).collect();
    assert!(fixture.reserve(7, &items, &PutOptions::default()).objects.iter().all(Result::is_ok));
    let step_count = fixture.state.eviction.futile_step_count();
    assert!((1..=8192).contains(&step_count), "{step_count}");
}
