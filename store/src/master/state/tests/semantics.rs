//! Puts, leases, placement and fencing.

use super::*;

#[test]
fn unfinished_put_is_invisible_and_the_first_to_finish_has_the_key() {
    for (first, second, len) in [(7, 8, 100), (8, 7, 200)] {
        let mut fixture = Fixture::new(&[MIB]);
        fixture.reserve(7, &[("a", 100), ("a", 300)], &PutOptions::default());
        assert!(!fixture.exists("a"));
        assert_eq!(fixture.state.remove(b"a", true), Err(Refusal::Unfinished));
        fixture.reserve(8, &[("a", 200)], &PutOptions::default());
        assert_eq!(
            [first, second].map(|connection| fixture.commit(connection, &[])),
            [success(), success()]
        );
        assert_eq!(fixture.open(9, "a").objects[0].as_ref().unwrap().len, len);
        assert_eq!(fixture.state.pool.used(), len.next_multiple_of(8));
    }
}

#[test]
fn put_that_succeeds_does_not_depend_on_another_writer() {
    let mut fixture = Fixture::new(&[MIB]);
    fixture.reserve(7, &[("a", 100)], &PutOptions::default());
    fixture.put("a", 200).unwrap();
    fixture.state.handle_close(fixture.now, 7);
    assert!(fixture.exists("a"));
}

#[test]
fn operation_keeps_its_space_while_it_is_renewed() {
    let mut fixture = Fixture::new(&[MIB]);
    fixture.reserve(7, &[("a", 8)], &PutOptions::default());
    for _ in 0..5 {
        fixture.wait(20);
        fixture.send(7, Request::Renew);
    }
    assert_eq!(fixture.commit(7, &[]), success());
}

#[test]
fn late_writers_space_waits_for_its_holder() {
    let mut fixture = Fixture::new(&[MIB]);
    let first = fixture.reserve(7, &[("a", MIB)], &PutOptions::default());
    fixture.wait(31);
    assert_eq!(fixture.put("a", 8), Err(Refusal::NoSpace));
    fixture.fenced();
    let second = fixture.reserve(8, &[("a", MIB)], &PutOptions::default());
    assert_eq!(first.holders[0].fencing_token.0, second.holders[0].fencing_token.0);
    assert_ne!(first.holders[0].fencing_token, second.holders[0].fencing_token);
    assert_eq!(fixture.commit(7, &[]), Some(Refusal::Lost.into()));
}

#[test]
fn removed_objects_space_waits_for_its_reader() {
    let mut fixture = Fixture::new(&[MIB]);
    for is_late in [false, true] {
        fixture.put("a", MIB).unwrap();
        fixture.open(7, "a");
        assert_eq!(fixture.state.remove(b"a", false), Ok(()));
        fixture.wait(if is_late { 11 } else { 0 });
        assert_eq!(fixture.put("b", 8), Err(Refusal::NoSpace));
        fixture.release(7);
        assert_eq!(fixture.state.pool.used() > 0, is_late);
        fixture.fenced();
        assert_eq!(fixture.state.pool.used(), 0);
    }
}

#[test]
fn failed_replica_is_dropped_and_the_other_serves() {
    let mut fixture = Fixture::new(&[MIB, MIB]);
    let placement = fixture.reserve(7, &[("a", 8)], &options(|it| it.replica_count = 3));
    assert_eq!(placement.holders.len(), 2);
    let reply = fixture.commit(7, &[0]);
    assert_eq!(reply, Some(Reply::Outcomes(vec![Ok(())])));
    assert_eq!(fixture.places("a"), [placement.holders[1].engine.parse::<u64>().unwrap()]);
}

#[test]
fn replacement_takes_over_lease_and_pins_and_is_invisible_until_whole() {
    let mut fixture = Fixture::new(&[MIB]);
    fixture.put_with("a", 8, &options(|it| it.is_hard_pinned = true)).unwrap();
    assert!(fixture.exists("a"));
    fixture.reserve(7, &[("a", 16), ("a", 24)], &options(|it| it.replaces = true));
    assert_eq!(fixture.open(8, "a").objects[0].as_ref().unwrap().len, 8);
    fixture.commit(7, &[]);
    assert_eq!(fixture.open(9, "a").objects[0].as_ref().unwrap().len, 24);
    assert_eq!(fixture.state.remove(b"a", false), Err(Refusal::Leased));
    fixture.wait(11);
    fixture.fenced();
    assert_eq!(fixture.put("b", MIB), Err(Refusal::NoSpace));
}

#[test]
fn lease_runs_from_the_latest_lookup() {
    let mut fixture = Fixture::new(&[MIB]);
    fixture.put("a", MIB).unwrap();
    for _ in 0..3 {
        assert!(fixture.exists("a"));
        fixture.wait(9);
        assert_eq!(fixture.put("b", 8), Err(Refusal::NoSpace));
    }
    fixture.wait(2);
    assert_eq!(fixture.put("b", 8), Ok(()));
}

#[test]
fn lookup_and_read_agree_in_a_full_pool() {
    let (mut fixture, keys) = (Fixture::new(&[100 * MIB]), (0..100).map(|n| n.to_string()));
    keys.clone().for_each(|key| fixture.put(&key, MIB).unwrap());
    assert_eq!(keys.filter(|key| fixture.exists(key)).count(), 100);
}

#[test]
fn preferred_segments_come_first_and_the_rest_take_turns() {
    let mut fixture = Fixture::new(&[MIB; 3]);
    ["a", "b", "c"].iter().for_each(|key| fixture.put(key, 8).unwrap());
    assert_eq!(["a", "b", "c"].map(|key| fixture.places(key)[0]), [0, 1, 2]);
    let preferences = options(|it| {
        it.preferred_segments = vec!["unknown".into(), "host-2:1".into()];
        it.prefers_same_host = true;
        it.replica_count = 3;
    });
    fixture.put_with("d", 8, &preferences).unwrap();
    assert_eq!(fixture.places("d"), [2, 1, 0]);
}

#[test]
fn upsert_that_finds_no_space_leaves_the_old_value() {
    let mut fixture = Fixture::new(&[64 * MIB]);
    fixture.put("a", 40 * MIB).unwrap();
    assert_eq!(
        fixture.put_with("a", 40 * MIB, &options(|it| it.replaces = true)),
        Err(Refusal::NoSpace)
    );
    assert_eq!(fixture.keys(), ["a"]);
}

#[test]
fn removal_by_pattern_goes_in_steps_and_starts_afresh_under_a_new_master() {
    let mut fixture = Fixture::new(&[MIB]);
    (0..10_000).for_each(|n| fixture.put(&format!("key-{n}"), 8).unwrap());
    let (mut counts, mut step) = (Vec::new(), Some(Stamp { epoch: 9, sequence: 5000 }));
    while let Some(from) = step {
        let reply = fixture.send(
            7,
            Request::RemoveMatching { pattern: Some("7$"), force: false, from, tenant: "" },
        );
        let Some(Reply::RemovedMatching { count, next }) = reply else { panic!("{reply:?}") };
        counts.push(count);
        step = next;
    }
    assert!(counts.len() > 2 && counts.iter().sum::<u64>() == 1000, "{counts:?}");
    assert!(
        fixture
            .state
            .remove_matching(("", Some("(.?){100000}z")), false, Stamp::default())
            .is_err()
    );
}
