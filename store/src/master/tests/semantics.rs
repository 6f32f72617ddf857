//! Puts, leases, placement and fencing.

use super::*;

#[test]
fn unfinished_put_is_invisible_and_keeps_its_key() {
    let mut rig = Rig::new(&[MIB]);
    rig.reserve(7, &[("a", 100)], &PutOptions::default());
    assert!(!rig.exists("a"));
    assert_eq!(rig.state.remove(b"a", true), Err(Refusal::Unfinished));
    assert!(!rig.reserve(8, &[("a", 200)], &PutOptions::default()).has_bytes_to_move());
    rig.commit(7, &[]);
    assert_eq!(rig.open(8, "a").objects[0].as_ref().unwrap().len, 100);
}

#[test]
fn late_writers_room_waits_for_its_holder() {
    let mut rig = Rig::new(&[MIB]);
    let first = rig.reserve(7, &[("a", MIB)], &PutOptions::default());
    rig.wait(31);
    assert_eq!(rig.put("a", 8), Err(Refusal::NoSpace));
    rig.cut_off();
    let second = rig.reserve(8, &[("a", MIB)], &PutOptions::default());
    assert_eq!(first.holders[0].permit.0, second.holders[0].permit.0);
    assert_ne!(first.holders[0].permit, second.holders[0].permit);
    assert_eq!(rig.commit(7, &[]), Some(Refusal::Lost.into()));
}

#[test]
fn removed_objects_room_waits_for_its_reader() {
    let mut rig = Rig::new(&[MIB]);
    for is_late in [false, true] {
        rig.put("a", MIB).unwrap();
        rig.open(7, "a");
        assert_eq!(rig.state.remove(b"a", false), Ok(()));
        rig.wait(if is_late { 11 } else { 0 });
        assert_eq!(rig.put("b", 8), Err(Refusal::NoSpace));
        rig.release(7);
        assert_eq!(rig.state.pool.used() > 0, is_late);
        rig.cut_off();
        assert_eq!(rig.state.pool.used(), 0);
    }
}

#[test]
fn failed_replica_is_dropped_and_the_other_serves() {
    let mut rig = Rig::new(&[MIB, MIB]);
    let placement = rig.reserve(7, &[("a", 8)], &options(|it| it.replica_count = 3));
    assert_eq!(placement.holders.len(), 2);
    let reply = rig.commit(7, &[0]);
    assert_eq!(reply, Some(Reply::Outcomes(vec![Ok(())])));
    assert_eq!(rig.places("a"), [placement.holders[1].engine.parse::<u64>().unwrap()]);
}

#[test]
fn replacement_takes_over_lease_and_pins_and_is_invisible_until_whole() {
    let mut rig = Rig::new(&[MIB]);
    rig.put_with("a", 8, &options(|it| it.is_hard_pinned = true)).unwrap();
    assert!(rig.exists("a"));
    rig.reserve(7, &[("a", 16), ("a", 24)], &options(|it| it.replaces = true));
    assert_eq!(rig.open(8, "a").objects[0].as_ref().unwrap().len, 8);
    rig.commit(7, &[]);
    assert_eq!(rig.open(9, "a").objects[0].as_ref().unwrap().len, 24);
    assert_eq!(rig.state.remove(b"a", false), Err(Refusal::Leased));
    assert_eq!(rig.state.keeping.totals.hard_pinned_len, 24);
}

#[test]
fn lease_runs_from_the_latest_lookup() {
    let mut rig = Rig::new(&[MIB]);
    rig.put("a", MIB).unwrap();
    for _ in 0..3 {
        assert!(rig.exists("a"));
        rig.wait(9);
        assert_eq!(rig.put("b", 8), Err(Refusal::NoSpace));
    }
    rig.wait(2);
    assert_eq!(rig.put("b", 8), Ok(()));
}

#[test]
fn leases_stop_at_four_fifths_of_a_full_pool() {
    for (hard_count, count, leased_count) in [(0, 100, 80), (0, 85, 85), (50, 50, 40)] {
        let mut rig = Rig::new(&[100 * MIB]);
        for n in 0..hard_count {
            rig.put_with(&format!("h{n}"), MIB, &options(|it| it.is_hard_pinned = true)).unwrap();
        }
        let keys: Vec<_> = (0..count).map(|n| n.to_string()).collect();
        keys.iter().for_each(|key| rig.put(key, MIB).unwrap());
        let promised: Vec<_> = keys.iter().filter(|key| rig.exists(key)).collect();
        assert_eq!(promised.len(), leased_count);
        (0..200).for_each(|n| rig.put(&format!("new{n}"), MIB).unwrap());
        assert!(promised.iter().all(|key| rig.exists(key)));
        assert!((0..hard_count).all(|n| rig.exists(&format!("h{n}"))));
    }
}

#[test]
fn preferred_segments_come_first_and_the_rest_take_turns() {
    let mut rig = Rig::new(&[MIB; 3]);
    ["a", "b", "c"].iter().for_each(|key| rig.put(key, 8).unwrap());
    assert_eq!(["a", "b", "c"].map(|key| rig.places(key)[0]), [0, 1, 2]);
    let wish = options(|it| {
        it.preferred_segments = vec!["unknown".into(), "host-2:1".into()];
        (it.prefers_same_host, it.replica_count) = (true, 3);
    });
    rig.put_with("d", 8, &wish).unwrap();
    assert_eq!(rig.places("d"), [2, 1, 0]);
}

#[test]
fn pool_of_few_large_objects_is_full_when_no_other_fits() {
    let mut rig = Rig::new(&[16 * MIB; 4]);
    (0..8).for_each(|n| rig.put(&n.to_string(), 5_898_240).unwrap());
    assert_eq!((0..8).filter(|n| rig.exists(&n.to_string())).count(), 7);
    assert_eq!(rig.put("new", 5_898_240), Ok(()));
}

#[test]
fn replacement_takes_the_old_room_only_if_it_must_and_can() {
    let (mut rig, replacing) = (Rig::new(&[64 * MIB]), options(|it| it.replaces = true));
    rig.put_with("g/a", 40 * MIB, &options(|it| it.is_hard_pinned = true)).unwrap();
    rig.open(7, "g/a");
    assert_eq!(rig.put_with("g/a", 50 * MIB, &replacing), Err(Refusal::NoSpace));
    rig.release(7);
    assert_eq!(rig.put_with("g/a", 65 * MIB, &replacing), Err(Refusal::NoSegment));
    assert_eq!(rig.keys(), ["g/a"]);
    assert_eq!(rig.put_with("g/a", 50 * MIB, &replacing), Ok(()));
    assert_eq!(rig.state.keeping.totals.hard_pinned_len, 50 * MIB);
}

#[test]
fn sweep_goes_in_steps_and_starts_afresh_under_a_new_master() {
    let mut rig = Rig::new(&[MIB]);
    (0..10_000).for_each(|n| rig.put(&format!("key-{n}"), 8).unwrap());
    let (mut counts, mut step) = (Vec::new(), Some(Stamp { epoch: 9, sequence: 5000 }));
    while let Some(from) = step {
        let reply =
            rig.send(7, Request::Sweep { pattern: Some("7$"), force: false, from, first_epoch: 1 });
        let Some(Reply::Swept { count, next }) = reply else { panic!("{reply:?}") };
        counts.push(count);
        step = next;
    }
    assert!(counts.len() > 2 && counts.iter().sum::<u64>() == 1000, "{counts:?}");
    assert!(rig.state.sweep(Some("(.?){1000}z"), false, Stamp::default()).is_err());
}
