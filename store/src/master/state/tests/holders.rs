//! Holders that fail, fall silent, or join late.

use super::*;
use crate::protocol::{Copied, DiskMount, DiskPoll, Role};

const MOMENT: Duration = Duration::from_millis(600);

#[test]
fn silent_holder_is_hidden_and_later_given_up() {
    let mut fixture = Fixture::new(&[MIB, MIB]);
    fixture.put_with("a", 8, &on(0)).unwrap();
    let holder = fixture.freeze(0);
    fixture.wait(3);
    assert_eq!(fixture.look_up("a"), unavailable());
    fixture.put_with("b", 8, &on(0)).unwrap();
    assert_eq!(fixture.places("b"), [1]);

    fixture.thaw(holder);
    assert!(fixture.exists("a"));
    fixture.freeze(0);
    fixture.wait(11);
    assert!(fixture.undelivered.contains(&(0, Action::Close)));
    assert_eq!((fixture.state.status().absent_count, fixture.keys()), (0, vec!["b".into()]));
    assert_eq!(fixture.state.counters.losses.silent, 1);
}

#[test]
fn new_segment_gets_no_object_until_its_holder_knows_its_id() {
    let mut fixture = Fixture::new(&[]);
    fixture.send(0, Request::Mount(Mount { len: MIB, ..Mount::default() }));
    assert!(fixture.put("a", 8).is_err());
    fixture.send(0, Request::Ping);
    assert_eq!(fixture.put("a", 8), Ok(()));
}

#[test]
fn master_that_hears_nobody_gives_nobody_up() {
    let mut fixture = Fixture::new(&[MIB, MIB]);
    fixture.put_with("a", 8, &on(1)).unwrap();
    let holders = [0, 1].map(|connection| fixture.freeze(connection));
    fixture.wait(3);
    fixture.wait(100);
    assert_eq!(
        (fixture.look_up("a"), fixture.put("b", 8)),
        (unavailable(), Err(Refusal::Unavailable))
    );
    for holder in holders {
        fixture.thaw(holder);
        fixture.wait(5);
    }
    assert!(fixture.exists("a"));
}

#[test]
fn plain_put_replaces_an_unavailable_value_only_if_that_could_be_evicted() {
    let mut fixture = Fixture::new(&[MIB]);
    fixture.put_with("pinned", 8, &pinned()).unwrap();
    ["leased", "loose"].iter().for_each(|key| fixture.put(key, 8).unwrap());
    assert!(fixture.exists("leased"));
    fixture.mount(1, MIB);
    fixture.freeze(0);
    fixture.wait(3);
    let outcomes = ["pinned", "leased", "loose"].map(|key| fixture.put(key, 16));
    assert_eq!(outcomes, [Err(Refusal::Unavailable), Err(Refusal::Unavailable), Ok(())]);
}

#[test]
fn upsert_keeps_the_old_value_until_a_holder_has_applied_the_new() {
    let mut fixture = Fixture::new(&[MIB, MIB]);
    fixture.put_with("a", 8, &on(0)).unwrap();
    fixture.reserve(7, &[("a", 16)], &PutOptions { replaces: true, ..on(1) });
    fixture.freeze(1);
    assert_eq!(fixture.commit(7, &[]), None);
    fixture.wait(3);
    assert_eq!(fixture.late_reply(7), Some(Reply::Outcomes(vec![Err(Refusal::Lost)])));
    assert_eq!(fixture.places("a"), [0]);
}

#[test]
fn replicas_go_to_different_hosts() {
    let mut fixture = Fixture::new(&[]);
    for connection in 0..8 {
        let (name, start) =
            (format!("host-{}:{}", connection / 4, connection + 1), connection * STRIDE);
        fixture.batch_counts.insert(connection, 0);
        fixture
            .send(connection, Request::Mount(Mount { name, start, len: MIB, ..Mount::default() }));
        fixture.send(connection, Request::Ping);
    }
    for key in (0..200).map(|n| n.to_string()) {
        fixture.put_with(&key, MIB / 8, &options(|it| it.replica_count = 2)).unwrap();
        assert!(matches!(fixture.places(&key)[..], [one, other] if one / 4 != other / 4));
    }
}

#[test]
fn clients_failure_hides_only_a_holder_that_does_not_answer() {
    for is_frozen in [false, true] {
        let mut fixture = Fixture::new(&[MIB]);
        fixture.put("a", 8).unwrap();
        fixture.open(7, "a");
        if is_frozen {
            fixture.freeze(0);
        }
        fixture.send(7, Request::Release { failed: vec![0] });
        fixture.pass(MOMENT);
        assert_eq!(fixture.exists("a"), !is_frozen);
    }
}

#[test]
fn removal_waits_until_its_holder_has_applied_it_or_the_log_has_it() {
    for is_logged in [false, true] {
        let mut fixture = Fixture::new(&[MIB, MIB]);
        fixture.put_with("a", 8, &on(0)).unwrap();
        fixture.put_with("b", 8, &on(1)).unwrap();
        let holder = fixture.freeze(0);
        assert_eq!(fixture.remove("a"), None);
        // The value is still in a replica index, so even to be told that there is none has to wait.
        assert_eq!(fixture.remove("a"), None);
        assert_eq!(fixture.remove("b"), success());
        fixture.wait(1);
        assert_eq!(fixture.late_reply(CLIENT), None);
        if is_logged {
            fixture.wait(1)
        } else {
            fixture.thaw(holder)
        }
        assert!(fixture.undelivered.contains(&(CLIENT, Action::Send(success().unwrap()))));
        assert_eq!(fixture.state.removals.numbers().is_empty(), !is_logged);
    }
}

#[test]
fn put_does_not_write_over_what_an_index_lists() {
    let mut fixture = Fixture::new(&[MIB]);
    fixture.put("a", MIB).unwrap();
    fixture.freeze(0);
    assert_eq!(fixture.ask_for_space(7, &[("b", MIB)], &PutOptions::default()), None);
    fixture.wait(3);
    assert_eq!(fixture.late_reply(7), Some(Refusal::NotYet.into()));
}

#[test]
fn lost_replicas_are_rebuilt_at_the_policys_rate() {
    let mut fixture = Fixture::with(Policy { rebuild_rate: 10 * MIB, ..Policy::default() }, &[]);
    let member = fixture.mount_with(0, 64 * MIB, None).member;
    fixture.mount(1, 64 * MIB);
    let twice = options(|it| it.replica_count = 2);
    (0..30).for_each(|n| fixture.put_with(&n.to_string(), MIB, &twice).unwrap());
    fixture.mount(2, 64 * MIB);
    fixture.kill(1);
    for wanting_count in [30, 20, 10] {
        assert_eq!(fixture.state.status().wanting_count, wanting_count);
        for _ in 0..50 {
            let request = Request::Copy { member, drain: None, avoided: Vec::new() };
            if matches!(fixture.send(7, request), Some(Reply::Copies { sources, .. }) if !sources.is_empty())
            {
                assert_eq!(fixture.commit(7, &[]), success());
            }
            fixture.pass(Duration::from_millis(20));
        }
    }
    assert!((0..30).all(|n| fixture.places(&n.to_string()) == [0, 2]));
}

#[test]
fn empty_newcomer_takes_a_bounded_share_of_a_full_pools_writes() {
    for (holder_count, most) in [(1, 50), (39, 10)] {
        let mut fixture = Fixture::new(&vec![MIB; holder_count]);
        (0..holder_count * 256).for_each(|n| fixture.put(&format!("old{n}"), 4096).unwrap());
        fixture.mount(99, MIB);
        let keys: Vec<_> = (0..100).map(|n| n.to_string()).collect();
        keys.iter().for_each(|key| fixture.put(key, 4096).unwrap());
        assert_eq!(keys.iter().filter(|key| fixture.places(key) == [99]).count(), most);
    }
}

#[test]
fn batch_goes_to_few_holders_and_batches_to_all() {
    let mut fixture = Fixture::new(&[MIB; 40]);
    for batch in 0..100 {
        let keys: Vec<_> = (0..32).map(|n| format!("{batch}-{n}")).collect();
        let items: Vec<_> = keys.iter().map(|key| (key.as_str(), MIB / 16)).collect();
        assert_eq!(fixture.reserve(CLIENT, &items, &PutOptions::default()).holders.len(), 8);
        fixture.commit(CLIENT, &[]);
    }
    assert_eq!(fixture.keys().iter().filter(|key| key.starts_with(['8', '9'])).count(), 20 * 32);
}

#[test]
fn disk_that_leaves_takes_its_holders_memory_along() {
    let mut fixture = Fixture::new(&[]);
    for (connection, disk) in [(0, Some(DiskMount { object_count_max: 100 })), (1, None)] {
        let mount = Mount { len: 8 * MIB, pair: Some(7), disk, ..Mount::default() };
        fixture.send(connection, Request::Mount(mount));
        fixture.send(connection, Request::Ping);
    }
    assert!(fixture.state.status().segments[0].disk.is_some());
    fixture.send(0, Request::Leave);
    assert_eq!(fixture.state.pool.segments().count(), 0);
}

/// A holder whose memory is present and full. Its disk, on connection 0, has yet to answer.
fn with_joining_disk() -> Fixture {
    let mut fixture = Fixture::new(&[]);
    let disk = Some(DiskMount { object_count_max: 100 });
    for (connection, len, disk) in [(0, 64 * MIB, disk), (1, 8 * MIB, None)] {
        let mount = Mount { len, pair: Some(7), disk, ..Mount::default() };
        fixture.send(connection, Request::Mount(mount));
    }
    fixture.batch_counts.insert(1, 0);
    fixture.send(1, Request::Ping);
    assert_eq!(fixture.put("first", 8 * MIB), Ok(()));
    fixture
}

#[test]
fn put_waits_for_a_disk_that_is_about_to_join() {
    let mut fixture = with_joining_disk();
    assert_eq!(fixture.put("second", MIB), Err(Refusal::Later));
    fixture.send(0, Request::Ping);
    assert_eq!(fixture.put("second", MIB), Err(Refusal::Later));
    assert_eq!(fixture.state.status().segments[0].disk.as_ref().unwrap().unwritten_bytes, 8 * MIB);
}

#[test]
fn put_gives_up_on_a_disk_that_does_not_join() {
    let mut fixture = with_joining_disk();
    fixture.wait(3);
    assert_eq!(fixture.put("second", MIB), Ok(()));
    assert_eq!(fixture.keys(), ["second"]);
}

#[test]
fn put_waits_for_the_last_job_of_a_disk_that_takes_no_more_writes() {
    let mut fixture = with_joining_disk();
    fixture.batch_counts.insert(0, 0);
    fixture.send(0, Request::Ping);
    let disk = fixture.state.holders.segment_on(0).unwrap();
    let member = fixture.state.holders[disk].member;
    let poll = |writable_len, results| {
        Request::DiskPoll(DiskPoll { member, role: Role::Write, writable_len, results })
    };
    let job = fixture.send(2, poll(64 * MIB, Vec::new()));
    assert!(matches!(job, Some(Reply::DiskJob(_))), "{job:?}");
    fixture.send(3, poll(0, Vec::new()));
    assert_eq!(fixture.put("second", MIB), Err(Refusal::Later));
    fixture.send(2, poll(0, vec![Copied::Whole(0)]));
    assert_eq!(fixture.put("second", MIB), Ok(()));
}
