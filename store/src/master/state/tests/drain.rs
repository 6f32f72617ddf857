//! Moving a segment's objects away.

use super::*;
use crate::protocol::Scope;

/// Plays the holder on connection 0. Returns how many objects its drain has left.
fn drain(fixture: &mut Fixture, scope: Scope) -> Option<u64> {
    let member = fixture.state.holders[fixture.state.pool.segments().next().unwrap()].member;
    for _ in 0..100 {
        match fixture.send(7, Request::Copy { member, drain: Some(scope), avoided: Vec::new() }) {
            Some(Reply::Drained { left_count }) => return Some(left_count),
            Some(Reply::Copies { sources, .. }) if sources.is_empty() => {}
            Some(Reply::Copies { .. }) => _ = fixture.commit(7, &[]),
            reply => panic!("{reply:?}"),
        }
    }
    None
}

#[test]
fn pinned_objects_move_first_and_only_they_evict_others() {
    let mut fixture = Fixture::new(&[4 * MIB]);
    ["a", "b"].iter().for_each(|key| fixture.put(key, MIB).unwrap());
    ["p", "q"].iter().for_each(|key| fixture.put_with(key, MIB, &pinned()).unwrap());
    fixture.mount(1, 3 * MIB);
    ["x", "y"].iter().for_each(|key| fixture.put(key, MIB).unwrap());
    let kept = fixture.keys().iter().filter(|key| fixture.places(key) == [0]).count() as u64;
    assert_eq!(drain(&mut fixture, Scope::All), Some(kept - 2));
    assert_eq!(["p", "q"].map(|key| fixture.places(key)), [[1], [1]]);
    fixture.send(0, Request::Leave);
    assert_eq!(fixture.state.counters.losses.left, kept - 2);
}

#[test]
fn close_moves_only_what_may_not_be_evicted() {
    let mut fixture = Fixture::new(&[MIB]);
    fixture.put("a", 8).unwrap();
    fixture.put_with("p", 8, &pinned()).unwrap();
    fixture.mount(1, MIB);
    assert_eq!(drain(&mut fixture, Scope::Durable), Some(0));
    assert_eq!(["a", "p"].map(|key| fixture.places(key)), [[0], [1]]);
}

#[test]
fn drain_waits_for_readers_and_writers() {
    let mut fixture = Fixture::new(&[MIB]);
    fixture.put("read", 8).unwrap();
    fixture.open(8, "read");
    fixture.reserve(9, &[("written", 8)], &PutOptions::default());
    fixture.mount(1, MIB);
    assert_eq!(drain(&mut fixture, Scope::All), None);
    fixture.commit(9, &[]);
    assert_eq!(drain(&mut fixture, Scope::All), None);
    fixture.release(8);
    assert_eq!(drain(&mut fixture, Scope::All), Some(0));
    assert_eq!(["read", "written"].map(|key| fixture.places(key)), [[1], [1]]);
}
