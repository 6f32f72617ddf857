//! Holders that return, to their master or to its successor.

use super::*;
use crate::protocol::Record;

const EPOCH: u64 = 5;

fn stamp(sequence: u64) -> Stamp {
    Stamp { epoch: EPOCH, sequence }
}

/// That of a holder that has been away for long.
fn past(member: Stamp) -> Past {
    Past { member, stamp: member, record_count: 1, has_kept_in_touch: false }
}

fn in_touch(line: LineId) -> Past {
    Past { has_kept_in_touch: true, ..past(stamp(line)) }
}

fn record(key: &str, offset: u64, version: u64) -> Record<'_> {
    Record {
        room: (offset, 64),
        more_room: Vec::new(),
        len: 64,
        key: wire(key),
        group: wire(""),
        version: stamp(version),
        replica_count: 1,
        is_hard_pinned: false,
        soft_pin: Duration::ZERO,
    }
}

/// A master that starts with what `disk` has, and whose clock is behind.
fn start_on(disk: Disk) -> Rig {
    let inheritance = Inheritance::take_over(&disk, EPOCH).unwrap();
    Rig { disk, ..Rig::around(State::new(Policy::default(), inheritance)) }
}

fn stateless() -> Rig {
    start_on(Disk::default())
}

/// A pool in which the holder on line 0, which has "a" and "b", is given up. Also gives its name.
fn with_one_away() -> (Rig, Stamp) {
    let mut rig = stateless();
    rig.wait(3);
    let member = rig.mount_with(0, MIB, None).member;
    ["a", "b"].iter().for_each(|key| rig.put(key, 64).unwrap());
    rig.mount(1, MIB);
    rig.freeze(0);
    rig.wait(11);
    (rig, member)
}

impl Rig {
    /// Whether the master takes the ledger.
    fn rejoin(&mut self, line: LineId, past: Past, records: Vec<Record<'_>>) -> bool {
        let is_taken = self.mount_with(line, MIB, Some(past.clone())).member == past.member;
        self.send(line, Request::Inventory { records, is_last: true });
        is_taken
    }

    fn bring_a_and_b(&mut self, member: Stamp) -> bool {
        self.rejoin(9, past(member), vec![record("a", 0, 2), record("b", 64, 3)])
    }
}

#[test]
fn objects_keep_their_places_and_pins_and_the_gaps_are_free() {
    let mut rig = stateless();
    let hard =
        Record { is_hard_pinned: true, more_room: vec![(8192, 8)], ..record("hard", 128, 1) };
    let soft = Record { soft_pin: Duration::from_secs(5), ..record("soft", 4096, 2) };
    assert!(rig.rejoin(1, in_touch(1), vec![hard, soft]));
    let places = ["soft", "hard"].map(|key| {
        rig.state.locate(&[wire(key)]).objects.remove(0).unwrap().replicas.remove(0).place.unwrap()
    });
    let pieces = vec![(STRIDE + 128, 64), (STRIDE + 8192, 8)];
    assert_eq!(places, [Place::Run(STRIDE + 4096), Place::Pieces(pieces)]);
    assert_eq!((rig.state.pool.used(), rig.state.keeping.totals.soft_pinned_count), (136, 1));
    rig.wait(6);
    assert_eq!(rig.state.keeping.totals.soft_pinned_count, 0);
    assert_eq!(rig.put("all", MIB), Err(Refusal::NoSpace));
}

#[test]
fn latest_version_wins_in_either_order() {
    for lines in [[1, 2, 3], [3, 1, 2]] {
        let mut rig = stateless();
        for line in lines {
            rig.rejoin(line, in_touch(line), vec![record("a", 0, line.min(2))]);
        }
        let mut places = rig.places("a");
        places.sort_unstable();
        assert_eq!((places, rig.state.pool.used()), (vec![2, 3], 128));
        assert!(rig.state.stamp > stamp(u64::MAX), "new versions must be higher");
    }
}

#[test]
fn impossible_records_are_skipped() {
    let mut rig = stateless();
    let records = vec![
        Record { more_room: vec![(512, 64)], ..record("first", 0, 1) },
        record("overlapping", 32, 2),
        record("misaligned", 65, 3),
        record("", 128, 4),
        Record { len: 0, ..record("empty", 192, 5) },
        Record { len: u64::MAX, ..record("endless", 256, 6) },
        record("in a piece", 480, 7),
        record("last", MIB - 64, 8),
        record("outside", MIB, 9),
    ];
    rig.rejoin(1, in_touch(1), records);
    assert_eq!(rig.keys(), ["first", "last"]);
    assert_eq!(rig.state.pool.used(), 192);
}

#[test]
fn holder_gets_back_all_but_what_was_removed_after_any_number_of_restarts() {
    let sweep = || Request::Sweep { pattern: Some("^a"), force: true, from: Stamp::default() };
    for (restart_count, way) in [0, 1, 3].into_iter().flat_map(|n| (0..3).map(move |way| (n, way)))
    {
        let (mut rig, member) = with_one_away();
        match way {
            0 => assert_eq!(rig.remove("a"), Some(Reply::Outcomes(vec![Err(Refusal::Missing)]))),
            1 => assert!(matches!(rig.send(7, sweep()), Some(Reply::Swept { .. }))),
            _ => rig.put_with("a", 8, &options(|it| it.replaces = true)).unwrap(),
        }
        rig.kill(1);
        rig.wait(100_000);
        (0..restart_count).for_each(|_| rig = start_on(rig.disk.clone()));
        assert!(rig.bring_a_and_b(member));
        assert_eq!(rig.keys(), ["b"]);
    }
}

#[test]
fn removal_is_acknowledged_only_once_it_is_saved() {
    let (mut rig, member) = with_one_away();
    rig.is_disk_stuck = true;
    assert!(rig.remove("no holder has this").is_some());
    assert_eq!(rig.remove("a"), None);
    rig.is_disk_stuck = false;
    rig.deliver();
    assert!(rig.late_reply(CLIENT).is_some());

    rig.bring_a_and_b(member);
    rig.wait(1);
    rig.wait(1);
    assert!(rig.state.log.numbers.is_empty(), "nobody needs the entry any more");
}

#[test]
fn holder_that_has_missed_more_than_the_log_holds_is_dropped_and_counted() {
    let (rig, member) = with_one_away();
    let mut rig = start_on(rig.disk);
    rig.wait(3);
    for batch in 0..66 {
        let keys: Vec<_> = (0..4096).map(|n| format!("{batch}-{n}")).collect();
        rig.send(
            7,
            Request::Remove { keys: keys.iter().map(|key| wire(key)).collect(), force: true },
        );
        rig.wait(1);
    }
    assert_eq!(rig.disk.0.borrow().len(), 2, "only the head and the roster are left");
    for mut rig in [start_on(rig.disk.clone()), rig] {
        assert!(!rig.bring_a_and_b(member));
        assert_eq!((rig.keys().len(), rig.state.counters.losses.unverified), (0, 1));
    }
}

#[test]
fn notes_that_a_broken_line_lost_come_with_the_next_mount() {
    let mut rig = Rig::new(&[]);
    let member = rig.mount_with(0, MIB, None).member;
    rig.put("a", 8).unwrap();
    rig.state.handle_close(rig.now, 0);
    assert_eq!(rig.look_up("a"), Some(Refusal::NotYet.into()));
    let backlog = rig.mount_with(1, MIB, Some(past(member))).backlog;
    let notes: Vec<_> = notes_in(&backlog).map(Result::unwrap).collect();
    assert!(matches!(&notes[..], [Note::Stored(record)] if record.key == wire("a")));
}

#[test]
fn new_master_gives_no_miss_while_a_holder_is_awaited() {
    let (mut rig, _) = with_one_away();
    rig.put("c", 8).unwrap();
    let mut rig = start_on(rig.disk);
    assert_eq!(rig.look_up("c"), Some(Refusal::NotYet.into()));
    assert_eq!(rig.ask_for_room(7, &[("d", 8)], &pinned()), Some(Refusal::NotYet.into()));
    rig.wait(3);
    assert_eq!((rig.look_up("c"), rig.put("d", 8)), (unavailable(), Err(Refusal::Unavailable)));
    rig.mount(5, MIB);
    assert_eq!(rig.put("c", 8), Err(Refusal::Unavailable));
    rig.wait(11);
    assert_eq!(rig.look_up("c"), Some(Reply::Found(vec![Presence::Missing])));
}

#[test]
fn master_with_no_state_takes_only_ledgers_that_can_have_missed_nothing() {
    assert!(!stateless().rejoin(1, past(stamp(1)), vec![record("a", 0, 1)]));
    let mut rig = stateless();
    assert_eq!(rig.remove("a"), Some(Refusal::NotYet.into()));
    rig.wait(3);
    assert!(rig.remove("a").is_some());
    assert!(!rig.rejoin(1, in_touch(1), vec![record("a", 0, 1)]));
}

#[test]
fn state_that_is_damaged_or_older_than_the_pool_vouches_for_nobody() {
    for name in ["head", "roster", "none"] {
        let (rig, member) = with_one_away();
        rig.disk.0.borrow_mut().get_mut(name).into_iter().for_each(|blob| blob[20] ^= 1);
        let stamp = if name == "none" { Stamp { epoch: 99, sequence: 0 } } else { member };
        assert!(!start_on(rig.disk).rejoin(9, Past { stamp, ..past(member) }, Vec::new()));
    }
}

#[test]
fn state_of_format_1_still_opens_and_a_later_one_is_refused() {
    let blobs: [(_, &[u8]); 2] = [("head", HEAD_1), ("roster", ROSTER_1)];
    let disk = Disk(RefCell::new(blobs.map(|(name, blob)| (name.into(), blob.into())).into()));
    let mut rig = start_on(disk.clone());
    assert!(rig.bring_a_and_b(stamp(1)));
    assert_eq!(rig.keys(), ["b"]);

    disk.0.borrow_mut().get_mut("head").unwrap()[7] = 2;
    let error = Inheritance::take_over(&disk, EPOCH).err().unwrap();
    assert!(error.to_string().contains("later release"));
}

/// As the first release with that format wrote them, after the removal of "a".
const HEAD_1: &[u8] =
    b"kvstate\x01b\xa3\x1a\xa3\xe9\x86\x173\x84\x05\x82\x00\x00\x00\x81\x82\x82\x05\x07\
    \x82\x00\x81P\x1fN\x96\x1e\xb62\xc6\xe64h\xf1Zp\xafo\xa9";
const ROSTER_1: &[u8] =
    b"kvstate\x01\xbd\xfbii\x0c\x8bZ2\x82\xf4\x82\x84\x82\x05\x01hhost-0:1\x00\xf4\
    \x84\x82\x05\x06hhost-1:1\x00\xf5";

#[test]
fn put_whose_key_is_removed_while_it_is_recorded_is_not_acknowledged() {
    let (mut rig, _) = with_one_away();
    rig.reserve(7, &[("a", 8)], &pinned());
    let holder = rig.freeze(1);
    assert_eq!(rig.commit(7, &[]), None);
    rig.remove("a");
    rig.thaw(holder);
    assert_eq!(rig.late_reply(7), Some(Reply::Outcomes(vec![Err(Refusal::Lost)])));
}
