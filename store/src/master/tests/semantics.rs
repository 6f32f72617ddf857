//! Puts, leases, placement and fencing.

use super::*;

#[test]
fn unfinished_put_is_invisible_and_the_first_to_finish_has_the_key() {
    for (first, second, len) in [(7, 8, 100), (8, 7, 200)] {
        let mut rig = Rig::new(&[MIB]);
        rig.reserve(7, &[("a", 100), ("a", 300)], &PutOptions::default());
        assert!(!rig.exists("a"));
        assert_eq!(rig.state.remove(b"a", true), Err(Refusal::Unfinished));
        rig.reserve(8, &[("a", 200)], &PutOptions::default());
        assert_eq!([first, second].map(|line| rig.commit(line, &[])), [success(), success()]);
        assert_eq!(rig.open(9, "a").objects[0].as_ref().unwrap().len, len);
        assert_eq!(rig.state.pool.used(), len.next_multiple_of(8));
    }
}

#[test]
fn put_that_succeeds_does_not_depend_on_another_writer() {
    let mut rig = Rig::new(&[MIB]);
    rig.reserve(7, &[("a", 100)], &PutOptions::default());
    rig.put("a", 200).unwrap();
    rig.state.handle_close(rig.now, 7);
    assert!(rig.exists("a"));
}

#[test]
fn operation_keeps_its_room_while_it_is_renewed() {
    let mut rig = Rig::new(&[MIB]);
    rig.reserve(7, &[("a", 8)], &PutOptions::default());
    for _ in 0..5 {
        rig.wait(20);
        rig.send(7, Request::Renew);
    }
    assert_eq!(rig.commit(7, &[]), success());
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
    rig.wait(11);
    rig.cut_off();
    assert_eq!(rig.put("b", MIB), Err(Refusal::NoSpace));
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
fn lookup_and_read_agree_in_a_full_pool() {
    let (mut rig, keys) = (Rig::new(&[100 * MIB]), (0..100).map(|n| n.to_string()));
    keys.clone().for_each(|key| rig.put(&key, MIB).unwrap());
    assert_eq!(keys.filter(|key| rig.exists(key)).count(), 100);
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
fn upsert_that_finds_no_room_leaves_the_old_value() {
    let mut rig = Rig::new(&[64 * MIB]);
    rig.put("a", 40 * MIB).unwrap();
    assert_eq!(
        rig.put_with("a", 40 * MIB, &options(|it| it.replaces = true)),
        Err(Refusal::NoSpace)
    );
    assert_eq!(rig.keys(), ["a"]);
}

#[test]
fn sweep_goes_in_steps_and_starts_afresh_under_a_new_master() {
    let mut rig = Rig::new(&[MIB]);
    (0..10_000).for_each(|n| rig.put(&format!("key-{n}"), 8).unwrap());
    let (mut counts, mut step) = (Vec::new(), Some(Stamp { epoch: 9, sequence: 5000 }));
    while let Some(from) = step {
        let reply = rig.send(7, Request::Sweep { pattern: Some("7$"), force: false, from });
        let Some(Reply::Swept { count, next }) = reply else { panic!("{reply:?}") };
        counts.push(count);
        step = next;
    }
    assert!(counts.len() > 2 && counts.iter().sum::<u64>() == 1000, "{counts:?}");
    assert!(rig.state.sweep(Some("(.?){1000}z"), false, Stamp::default()).is_err());
}
