//! A new master, and the ledgers that come to it.

use super::*;
use crate::protocol::Record;

/// That of the master before the one under test.
const EPOCH: u64 = 5;

fn stamp(sequence: u64) -> Stamp {
    Stamp { epoch: EPOCH, sequence }
}

fn successor(lineage: Lineage) -> Rig {
    Rig::around(State::new(Policy::default(), EPOCH + 10, lineage))
}

/// That of the holder on `line`, whose number as a member is the same.
fn past(line: LineId, roster: &[LineId]) -> Past {
    Past {
        member: stamp(line),
        stamp: stamp(100),
        roster: roster.iter().copied().map(stamp).collect(),
        timeout: Policy::default().holder_timeout,
        has_ledger: true,
        has_kept_watch: true,
    }
}

fn record(key: &str, offset: u64, version: u64) -> Record<'_> {
    Record {
        offset,
        len: 64,
        key: Bytes::new(key.as_bytes()),
        group: Bytes::new(b""),
        version: stamp(version),
        replica_count: 1,
        is_hard_pinned: false,
        soft_pin: Duration::ZERO,
    }
}

impl Rig {
    /// Whether the master takes the ledger.
    fn rejoin(&mut self, past: Past, records: Vec<Record<'_>>) -> bool {
        let (member, line) = (past.member, past.member.sequence);
        let is_taken = self.mount_with(line, MIB, Some(past)) == member;
        self.send(line, Request::Inventory { records, is_last: true });
        is_taken
    }
}

#[test]
fn objects_keep_their_places_and_pins_and_the_gaps_are_free() {
    let mut rig = successor(Lineage::Unknown);
    let hard = Record { is_hard_pinned: true, ..record("hard", 128, 1) };
    let soft = Record { soft_pin: Duration::from_secs(5), ..record("soft", 4096, 2) };
    assert!(rig.rejoin(past(1, &[1]), vec![hard, soft]));
    assert_eq!(rig.open(7, "soft").objects[0].as_ref().unwrap().replicas, [(0, STRIDE + 4096)]);
    let totals = rig.state.keeping.totals;
    assert_eq!((totals.hard_pinned_len, totals.soft_pinned_count), (64, 1));
    assert_eq!(rig.state.pool.used(), 128);
    rig.wait(6);
    assert_eq!(rig.state.keeping.totals.soft_pinned_count, 0);
}

#[test]
fn latest_version_wins_in_either_order() {
    for lines in [[1, 2, 3], [3, 1, 2]] {
        let mut rig = successor(Lineage::Heir);
        for line in lines {
            rig.rejoin(past(line, &lines), vec![record("a", 0, line.min(2))]);
        }
        let mut places = rig.places("a");
        places.sort_unstable();
        assert_eq!((places, rig.state.pool.used()), (vec![2, 3], 128));
    }
}

#[test]
fn impossible_records_are_skipped() {
    let mut rig = successor(Lineage::Heir);
    let records = vec![
        record("first", 0, 1),
        record("overlapping", 32, 2),
        record("misaligned", 65, 3),
        record("", 128, 4),
        Record { len: 0, ..record("empty", 192, 5) },
        Record { len: u64::MAX, ..record("endless", 256, 6) },
        record("last", MIB - 64, 7),
        record("outside", MIB, 8),
    ];
    rig.rejoin(past(1, &[1]), records);
    assert_eq!(rig.keys(), ["first", "last"]);
    assert_eq!(rig.state.pool.used(), 128);
}

#[test]
fn nothing_is_removed_while_a_ledger_may_still_come() {
    for comes_in_time in [true, false] {
        let mut rig = successor(Lineage::Unknown);
        rig.rejoin(past(1, &[1, 2]), vec![record("a", 0, 1)]);
        rig.wait(9);
        assert!(rig.exists("a") && rig.put("b", 8).is_ok());
        assert_eq!(rig.remove("a"), Some(Refusal::NotYet.into()));
        rig.wait(if comes_in_time { 0 } else { 2 });
        assert_eq!(rig.rejoin(past(2, &[1, 2]), vec![record("a", 0, 1)]), comes_in_time);
        assert_eq!(rig.remove("a"), success());
        assert_eq!(rig.keys(), ["b"]);
    }
}

#[test]
fn ledger_that_may_have_missed_a_master_is_refused() {
    let absent_minded = || Past { has_kept_watch: false, ..past(1, &[1]) };
    assert!(!successor(Lineage::Heir).rejoin(absent_minded(), vec![record("a", 0, 1)]));
    let mut next_elected = Rig::around(State::new(Policy::default(), EPOCH + 1, Lineage::Heir));
    assert!(next_elected.rejoin(absent_minded(), vec![record("a", 0, 1)]));
}

#[test]
fn holder_that_a_later_roster_lacks_loses_its_objects() {
    for order in [[0, 1], [1, 0]] {
        let mut rig = successor(Lineage::Unknown);
        let pasts = [past(1, &[1, 2]), Past { stamp: stamp(200), ..past(2, &[2]) }];
        for at in order {
            rig.rejoin(pasts[at].clone(), vec![record(["stale", "good"][at], 0, 1)]);
        }
        assert_eq!(rig.keys(), ["good"]);
    }
}

#[test]
fn pool_counts_as_new_unless_a_client_has_known_another_master() {
    for (first_epoch, is_new) in [(EPOCH + 10, true), (EPOCH, false)] {
        let mut rig = successor(Lineage::Unknown);
        rig.wait(1);
        let reply = rig.send(7, Request::Remove { keys: Vec::new(), force: true, first_epoch });
        assert_eq!(reply != Some(Refusal::NotYet.into()), is_new);
        assert_eq!(rig.rejoin(past(1, &[1]), vec![record("a", 0, 1)]), !is_new);
    }
}

#[test]
fn newcomer_is_enrolled_only_once_every_earlier_holder_knows_of_it() {
    let mut rig = successor(Lineage::Heir);
    rig.mount(9, MIB);
    rig.wait(1);
    rig.rejoin(past(1, &[1, 2]), Vec::new());
    rig.wait(1);
    assert!(rig.enrolled.is_empty());
    rig.rejoin(past(2, &[1, 2]), Vec::new());
    rig.wait(1);
    assert_eq!(rig.enrolled, [9]);
}
