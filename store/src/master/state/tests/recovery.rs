//! Holders that return, to their master or to its successor.

use super::*;
use crate::protocol::IndexEntry;

const EPOCH: u64 = 5;

fn stamp(sequence: u64) -> Stamp {
    Stamp { epoch: EPOCH, sequence }
}

/// The previous mount of a holder that has been away for long.
fn previous(member: Stamp) -> PreviousMount {
    PreviousMount { member, stamp: member, entry_count: 1, has_stayed_in_contact: false }
}

fn in_contact(connection: ConnectionId) -> PreviousMount {
    PreviousMount { has_stayed_in_contact: true, ..previous(stamp(connection)) }
}

fn entry(key: &str, offset: u64, version: u64) -> IndexEntry<'_> {
    IndexEntry {
        extent: (offset, 64),
        more_extents: Vec::new(),
        len: 64,
        key: as_key(key),
        group: as_key(""),
        version: stamp(version),
        replica_count: 1,
        is_hard_pinned: false,
        soft_pin: Duration::ZERO,
        checksum: None,
    }
}

/// A master that starts with what `disk` has, and whose clock is behind.
fn start_on(disk: Disk) -> Fixture {
    let initial = InitialState::restore(&disk, EPOCH).unwrap();
    Fixture { disk, ..Fixture::around(State::new(Policy::default(), initial)) }
}

fn stateless() -> Fixture {
    start_on(Disk::default())
}

/// A pool in which the holder on connection 0, which has "a" and "b", is given up. Also gives its
/// member id.
fn with_one_away() -> (Fixture, Stamp) {
    let mut fixture = stateless();
    fixture.wait(3);
    let member = fixture.mount_with(0, MIB, None).member;
    ["a", "b"].iter().for_each(|key| fixture.put(key, 64).unwrap());
    fixture.mount(1, MIB);
    fixture.freeze(0);
    fixture.wait(11);
    (fixture, member)
}

impl Fixture {
    /// Whether the master takes the replica index.
    fn rejoin(
        &mut self,
        connection: ConnectionId,
        previous: PreviousMount,
        entries: Vec<IndexEntry<'_>>,
    ) -> bool {
        let is_taken =
            self.mount_with(connection, MIB, Some(previous.clone())).member == previous.member;
        self.send(connection, Request::Inventory { entries, is_last: true });
        is_taken
    }

    fn bring_a_and_b(&mut self, member: Stamp) -> bool {
        self.rejoin(9, previous(member), vec![entry("a", 0, 2), entry("b", 64, 3)])
    }
}

#[test]
fn objects_keep_their_places_and_pins_and_the_gaps_are_free() {
    let mut fixture = stateless();
    let hard =
        IndexEntry { is_hard_pinned: true, more_extents: vec![(8192, 8)], ..entry("hard", 128, 1) };
    let soft = IndexEntry { soft_pin: Duration::from_secs(5), ..entry("soft", 4096, 2) };
    assert!(fixture.rejoin(1, in_contact(1), vec![hard, soft]));
    let places = ["soft", "hard"].map(|key| {
        fixture
            .state
            .locate(&[as_key(key)])
            .objects
            .remove(0)
            .unwrap()
            .replicas
            .remove(0)
            .place
            .unwrap()
    });
    let extents = vec![(STRIDE + 128, 64), (STRIDE + 8192, 8)];
    assert_eq!(places, [Place::Contiguous(STRIDE + 4096), Place::Extents(extents)]);
    assert_eq!(
        (fixture.state.pool.used(), fixture.state.objects.totals().soft_pinned_count),
        (136, 1)
    );
    fixture.wait(6);
    assert_eq!(fixture.state.objects.totals().soft_pinned_count, 0);
    assert_eq!(fixture.put("all", MIB), Err(Refusal::NoSpace));
}

#[test]
fn latest_version_wins_in_either_order() {
    for connections in [[1, 2, 3], [3, 1, 2]] {
        let mut fixture = stateless();
        for connection in connections {
            fixture.rejoin(
                connection,
                in_contact(connection),
                vec![entry("a", 0, connection.min(2))],
            );
        }
        let mut places = fixture.places("a");
        places.sort_unstable();
        assert_eq!((places, fixture.state.pool.used()), (vec![2, 3], 128));
        assert!(fixture.state.stamp > stamp(u64::MAX), "new versions must be higher");
    }
}

#[test]
fn impossible_records_are_skipped() {
    let mut fixture = stateless();
    let entries = vec![
        IndexEntry { more_extents: vec![(512, 64)], ..entry("first", 0, 1) },
        entry("overlapping", 32, 2),
        entry("misaligned", 65, 3),
        entry("", 128, 4),
        IndexEntry { len: 0, ..entry("empty", 192, 5) },
        IndexEntry { len: u64::MAX, ..entry("endless", 256, 6) },
        entry("in an extent", 480, 7),
        entry("last", MIB - 64, 8),
        entry("outside", MIB, 9),
    ];
    fixture.rejoin(1, in_contact(1), entries);
    assert_eq!(fixture.keys(), ["first", "last"]);
    assert_eq!(fixture.state.pool.used(), 192);
}

#[test]
fn holder_gets_back_all_but_what_was_removed_after_any_number_of_restarts() {
    let remove_matching = || Request::RemoveMatching {
        pattern: Some("^a"),
        force: true,
        from: Stamp::default(),
        tenant: "",
    };
    for (restart_count, way) in [0, 1, 3].into_iter().flat_map(|n| (0..3).map(move |way| (n, way)))
    {
        let (mut fixture, member) = with_one_away();
        match way {
            0 => {
                assert_eq!(fixture.remove("a"), Some(Reply::Outcomes(vec![Err(Refusal::Missing)])))
            }
            1 => assert!(matches!(
                fixture.send(7, remove_matching()),
                Some(Reply::RemovedMatching { .. })
            )),
            _ => fixture.put_with("a", 8, &options(|it| it.replaces = true)).unwrap(),
        }
        fixture.kill(1);
        fixture.wait(100_000);
        (0..restart_count).for_each(|_| fixture = start_on(fixture.disk.clone()));
        assert!(fixture.bring_a_and_b(member));
        assert_eq!(fixture.keys(), ["b"]);
    }
}

#[test]
fn removal_is_acknowledged_only_once_it_is_saved() {
    let (mut fixture, member) = with_one_away();
    fixture.is_disk_stuck = true;
    assert!(fixture.remove("no holder has this").is_some());
    assert_eq!(fixture.remove("a"), None);
    fixture.is_disk_stuck = false;
    fixture.deliver();
    assert!(fixture.late_reply(CLIENT).is_some());

    fixture.bring_a_and_b(member);
    fixture.wait(1);
    fixture.wait(1);
    assert!(fixture.state.removals.numbers().is_empty(), "nobody needs the entry any more");
}

#[test]
fn holder_that_has_missed_more_than_the_log_holds_is_dropped_and_counted() {
    let (fixture, member) = with_one_away();
    let mut fixture = start_on(fixture.disk);
    fixture.wait(3);
    for batch in 0..66 {
        let keys: Vec<_> = (0..4096).map(|n| format!("{batch}-{n}")).collect();
        fixture.send(
            7,
            Request::Remove { keys: keys.iter().map(|key| as_key(key)).collect(), force: true },
        );
        fixture.wait(1);
    }
    assert_eq!(fixture.disk.0.borrow().len(), 2, "only the head and the member list are left");
    for mut fixture in [start_on(fixture.disk.clone()), fixture] {
        assert!(!fixture.bring_a_and_b(member));
        assert_eq!((fixture.keys().len(), fixture.state.counters.losses.unverified), (0, 1));
    }
}

#[test]
fn records_that_a_broken_connection_lost_come_with_the_next_mount() {
    let mut fixture = Fixture::new(&[]);
    let member = fixture.mount_with(0, MIB, None).member;
    fixture.put("a", 8).unwrap();
    fixture.state.handle_close(fixture.now, 0);
    assert_eq!(fixture.look_up("a"), Some(Refusal::NotYet.into()));
    let backlog = fixture.mount_with(1, MIB, Some(previous(member))).backlog;
    let records: Vec<_> = records_in(&backlog).map(Result::unwrap).collect();
    assert!(matches!(&records[..], [LogRecord::Stored(entry)] if entry.key == as_key("a")));
}

#[test]
fn new_master_gives_no_miss_while_a_holder_is_awaited() {
    let (mut fixture, _) = with_one_away();
    fixture.put("c", 8).unwrap();
    let mut fixture = start_on(fixture.disk);
    assert_eq!(fixture.look_up("c"), Some(Refusal::NotYet.into()));
    assert_eq!(fixture.ask_for_space(7, &[("d", 8)], &pinned()), Some(Refusal::NotYet.into()));
    fixture.wait(3);
    assert_eq!(
        (fixture.look_up("c"), fixture.put("d", 8)),
        (unavailable(), Err(Refusal::Unavailable))
    );
    fixture.mount(5, MIB);
    assert_eq!(fixture.put("c", 8), Err(Refusal::Unavailable));
    fixture.wait(11);
    assert_eq!(fixture.look_up("c"), Some(Reply::Found(vec![Presence::Missing])));
}

#[test]
fn master_with_no_state_takes_only_indexes_that_can_have_missed_nothing() {
    assert!(!stateless().rejoin(1, previous(stamp(1)), vec![entry("a", 0, 1)]));
    let mut fixture = stateless();
    assert_eq!(fixture.remove("a"), Some(Refusal::NotYet.into()));
    fixture.wait(3);
    assert!(fixture.remove("a").is_some());
    assert!(!fixture.rejoin(1, in_contact(1), vec![entry("a", 0, 1)]));
}

#[test]
fn state_that_is_damaged_or_older_than_the_pool_vouches_for_nobody() {
    for name in ["head", "roster", "none"] {
        let (fixture, member) = with_one_away();
        if let Some(blob) = fixture.disk.0.borrow_mut().get_mut(name) {
            blob[20] ^= 1;
        }
        let stamp = if name == "none" { Stamp { epoch: 99, sequence: 0 } } else { member };
        assert!(!start_on(fixture.disk).rejoin(
            9,
            PreviousMount { stamp, ..previous(member) },
            Vec::new()
        ));
    }
}

#[test]
fn state_of_format_1_still_opens_and_a_later_one_is_refused() {
    let blobs: [(_, &[u8]); 2] = [("head", HEAD_1), ("roster", MEMBER_LIST_1)];
    let disk = Disk(RefCell::new(blobs.map(|(name, blob)| (name.into(), blob.into())).into()));
    let mut fixture = start_on(disk.clone());
    assert!(fixture.bring_a_and_b(stamp(1)));
    assert_eq!(fixture.keys(), ["b"]);

    disk.0.borrow_mut().get_mut("head").unwrap()[7] = 2;
    let error = InitialState::restore(&disk, EPOCH).err().unwrap();
    assert!(error.to_string().contains("later release"));
}

/// The blobs as the first release with format 1 wrote them, after the removal of "a".
const HEAD_1: &[u8] =
    b"kvstate\x01b\xa3\x1a\xa3\xe9\x86\x173\x84\x05\x82\x00\x00\x00\x81\x82\x82\x05\x07\
    \x82\x00\x81P\x1fN\x96\x1e\xb62\xc6\xe64h\xf1Zp\xafo\xa9";
const MEMBER_LIST_1: &[u8] =
    b"kvstate\x01\xbd\xfbii\x0c\x8bZ2\x82\xf4\x82\x84\x82\x05\x01hhost-0:1\x00\xf4\
    \x84\x82\x05\x06hhost-1:1\x00\xf5";

#[test]
fn put_whose_key_is_removed_while_it_is_applied_is_not_acknowledged() {
    let (mut fixture, _) = with_one_away();
    fixture.reserve(7, &[("a", 8)], &pinned());
    let holder = fixture.freeze(1);
    assert_eq!(fixture.commit(7, &[]), None);
    fixture.remove("a");
    fixture.thaw(holder);
    assert_eq!(fixture.late_reply(7), Some(Reply::Outcomes(vec![Err(Refusal::Lost)])));
}

/// Lets half a minute pass, in which every probe is refused.
fn refuse_probes(fixture: &mut Fixture) {
    for _ in 0..30 {
        fixture.wait(1);
        fixture.state.take_probes().iter().for_each(|probe| fixture.state.handle_refusal(probe));
    }
    fixture.wait(1);
}

fn mount_on_host_0(fixture: &mut Fixture, port: u16) {
    let name = format!("host-0:{port}");
    let mount = Mount { address: name.clone(), name, len: MIB, ..Mount::default() };
    fixture.batch_counts.insert(7, 0);
    fixture.send(7, Request::Mount(mount));
    fixture.send(7, Request::Ping);
}

#[test]
fn dead_holder_is_expelled_once_its_host_has_a_new_one() {
    for restarts in [false, true] {
        let (mut fixture, member) = with_one_away();
        fixture.remove("a");
        if restarts {
            fixture = start_on(fixture.disk.clone());
            fixture.wait(11);
        }
        assert!(!fixture.state.removals.numbers().is_empty());
        mount_on_host_0(&mut fixture, 2);
        refuse_probes(&mut fixture);
        assert!(!fixture.state.members.contains(member));
        // The earlier master's other holder has not come back, and may need the removal.
        assert_eq!(fixture.state.removals.numbers().is_empty(), !restarts);
        assert!(!start_on(fixture.disk.clone()).bring_a_and_b(member));
    }
}

#[test]
fn dead_holder_is_expelled_once_a_new_one_has_its_port() {
    let (mut fixture, member) = with_one_away();
    mount_on_host_0(&mut fixture, 1);
    for _ in 0..3 {
        fixture.wait(10);
        assert!(fixture.state.take_probes().is_empty());
    }
    assert!(!fixture.state.members.contains(member));
}

#[test]
fn holder_behind_a_firewall_that_refuses_new_connections_is_kept() {
    let mut fixture = stateless();
    fixture.wait(3);
    let member = fixture.mount_with(0, MIB, None).member;
    ["a", "b"].iter().for_each(|key| fixture.put(key, 64).unwrap());
    mount_on_host_0(&mut fixture, 2);
    fixture.wait(1);
    fixture.kill(0);
    refuse_probes(&mut fixture);
    assert!(fixture.bring_a_and_b(member));
}
