//! Moving a segment's objects away.

use super::*;
use crate::protocol::Scope;

/// Plays the holder on line 0. Gives how many objects it has left.
fn drain(rig: &mut Rig, scope: Scope) -> Option<u64> {
    let member = rig.state.pool.segments().next().unwrap().1.member;
    for _ in 0..100 {
        match rig.send(7, Request::Copy { member, drain: Some(scope), shunned: Vec::new() }) {
            Some(Reply::Drained { left_count }) => return Some(left_count),
            Some(Reply::Copies { sources, .. }) => {
                _ = (!sources.is_empty()).then(|| rig.commit(7, &[]))
            }
            reply => panic!("{reply:?}"),
        }
    }
    None
}

#[test]
fn pinned_objects_move_first_and_only_they_evict_others() {
    let mut rig = Rig::new(&[4 * MIB]);
    ["a", "b"].iter().for_each(|key| rig.put(key, MIB).unwrap());
    ["p", "q"].iter().for_each(|key| rig.put_with(key, MIB, &pinned()).unwrap());
    rig.mount(1, 3 * MIB);
    ["x", "y"].iter().for_each(|key| rig.put(key, MIB).unwrap());
    let kept = rig.keys().iter().filter(|key| rig.places(key) == [0]).count() as u64;
    assert_eq!(drain(&mut rig, Scope::All), Some(kept - 2));
    assert_eq!(["p", "q"].map(|key| rig.places(key)), [[1], [1]]);
    rig.send(0, Request::Leave);
    assert_eq!(rig.state.counters.losses.left, kept - 2);
}

#[test]
fn close_moves_only_what_may_not_be_evicted() {
    let mut rig = Rig::new(&[MIB]);
    rig.put("a", 8).unwrap();
    rig.put_with("p", 8, &pinned()).unwrap();
    rig.mount(1, MIB);
    assert_eq!(drain(&mut rig, Scope::Durable), Some(0));
    assert_eq!(["a", "p"].map(|key| rig.places(key)), [[0], [1]]);
}

#[test]
fn drain_waits_for_readers_and_writers() {
    let mut rig = Rig::new(&[MIB]);
    rig.put("read", 8).unwrap();
    rig.open(8, "read");
    rig.reserve(9, &[("written", 8)], &PutOptions::default());
    rig.mount(1, MIB);
    assert_eq!(drain(&mut rig, Scope::All), None);
    rig.commit(9, &[]);
    assert_eq!(drain(&mut rig, Scope::All), None);
    rig.release(8);
    assert_eq!(drain(&mut rig, Scope::All), Some(0));
    assert_eq!(["read", "written"].map(|key| rig.places(key)), [[1], [1]]);
}
