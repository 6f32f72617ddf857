//! Holders that fail, fall silent, or join late.

use super::*;

const MOMENT: Duration = Duration::from_millis(600);

#[test]
fn silent_holder_is_hidden_and_later_given_up() {
    let mut rig = Rig::new(&[MIB, MIB]);
    rig.put_with("a", 8, &on(0)).unwrap();
    let holder = rig.freeze(0);
    rig.wait(3);
    assert_eq!(rig.look_up("a"), unavailable());
    rig.put_with("b", 8, &on(0)).unwrap();
    assert_eq!(rig.places("b"), [1]);

    rig.thaw(holder);
    assert!(rig.exists("a"));
    rig.freeze(0);
    rig.wait(11);
    assert!(rig.mail.contains(&(0, Order::Close)));
    assert_eq!((rig.state.status().absent_count, rig.keys()), (0, vec!["b".into()]));
    assert_eq!(rig.state.counters.losses.silent, 1);
}

#[test]
fn new_segment_gets_no_object_until_its_holder_knows_its_name() {
    let mut rig = Rig::new(&[]);
    rig.send(0, Request::Mount(Mount { len: MIB, ..Mount::default() }));
    assert!(rig.put("a", 8).is_err());
    rig.send(0, Request::Ping);
    assert_eq!(rig.put("a", 8), Ok(()));
}

#[test]
fn master_that_hears_nobody_gives_nobody_up() {
    let mut rig = Rig::new(&[MIB, MIB]);
    rig.put_with("a", 8, &on(1)).unwrap();
    let holders = [0, 1].map(|line| rig.freeze(line));
    rig.wait(3);
    rig.wait(100);
    assert_eq!((rig.look_up("a"), rig.put("b", 8)), (unavailable(), Err(Refusal::Unavailable)));
    for holder in holders {
        rig.thaw(holder);
        rig.wait(5);
    }
    assert!(rig.exists("a"));
}

#[test]
fn plain_put_replaces_an_unavailable_value_only_if_that_could_be_evicted() {
    let mut rig = Rig::new(&[MIB]);
    rig.put_with("pinned", 8, &pinned()).unwrap();
    ["leased", "loose"].iter().for_each(|key| rig.put(key, 8).unwrap());
    assert!(rig.exists("leased"));
    rig.mount(1, MIB);
    rig.freeze(0);
    rig.wait(3);
    let outcomes = ["pinned", "leased", "loose"].map(|key| rig.put(key, 16));
    assert_eq!(outcomes, [Err(Refusal::Unavailable), Err(Refusal::Unavailable), Ok(())]);
}

#[test]
fn upsert_keeps_the_old_value_until_a_holder_has_recorded_the_new() {
    let mut rig = Rig::new(&[MIB, MIB]);
    rig.put_with("a", 8, &on(0)).unwrap();
    rig.reserve(7, &[("a", 16)], &PutOptions { replaces: true, ..on(1) });
    rig.freeze(1);
    assert_eq!(rig.commit(7, &[]), None);
    rig.wait(3);
    assert_eq!(rig.late_reply(7), Some(Reply::Outcomes(vec![Err(Refusal::Lost)])));
    assert_eq!(rig.places("a"), [0]);
}

#[test]
fn replicas_go_to_different_hosts() {
    let mut rig = Rig::new(&[]);
    for line in 0..8 {
        let (name, start) = (format!("host-{}:{}", line / 4, line + 1), line * STRIDE);
        rig.page_counts.insert(line, 0);
        rig.send(line, Request::Mount(Mount { name, start, len: MIB, ..Mount::default() }));
        rig.send(line, Request::Ping);
    }
    for key in (0..200).map(|n| n.to_string()) {
        rig.put_with(&key, MIB / 8, &options(|it| it.replica_count = 2)).unwrap();
        assert!(matches!(rig.places(&key)[..], [one, other] if one / 4 != other / 4));
    }
}

#[test]
fn clients_failure_hides_only_a_holder_that_does_not_answer() {
    for is_frozen in [false, true] {
        let mut rig = Rig::new(&[MIB]);
        rig.put("a", 8).unwrap();
        rig.open(7, "a");
        is_frozen.then(|| rig.freeze(0));
        rig.send(7, Request::Release { failed: vec![0] });
        rig.pass(MOMENT);
        assert_eq!(rig.exists("a"), !is_frozen);
    }
}

#[test]
fn removal_waits_until_its_holder_has_recorded_it_or_the_log_has_it() {
    for is_logged in [false, true] {
        let mut rig = Rig::new(&[MIB, MIB]);
        rig.put_with("a", 8, &on(0)).unwrap();
        rig.put_with("b", 8, &on(1)).unwrap();
        let holder = rig.freeze(0);
        assert_eq!(rig.remove("a"), None);
        // The value is still in a ledger, so even to be told that there is none has to wait.
        assert_eq!(rig.remove("a"), None);
        assert_eq!(rig.remove("b"), success());
        rig.wait(1);
        assert_eq!(rig.late_reply(CLIENT), None);
        if is_logged {
            rig.wait(1)
        } else {
            rig.thaw(holder)
        }
        assert!(rig.mail.contains(&(CLIENT, Order::Send(success().unwrap()))));
        assert_eq!(rig.state.log.numbers.is_empty(), !is_logged);
    }
}

#[test]
fn put_does_not_write_over_what_a_ledger_lists() {
    let mut rig = Rig::new(&[MIB]);
    rig.put("a", MIB).unwrap();
    rig.freeze(0);
    assert_eq!(rig.ask_for_room(7, &[("b", MIB)], &PutOptions::default()), None);
    rig.wait(3);
    assert_eq!(rig.late_reply(7), Some(Refusal::NotYet.into()));
}

#[test]
fn lost_replicas_are_rebuilt_at_the_policys_rate() {
    let mut rig = Rig::with(Policy { rebuild_rate: 10 * MIB, ..Policy::default() }, &[]);
    let member = rig.mount_with(0, 64 * MIB, None).member;
    rig.mount(1, 64 * MIB);
    let twice = options(|it| it.replica_count = 2);
    (0..30).for_each(|n| rig.put_with(&n.to_string(), MIB, &twice).unwrap());
    rig.mount(2, 64 * MIB);
    rig.kill(1);
    for wanting_count in [30, 20, 10] {
        assert_eq!(rig.state.status().wanting_count, wanting_count);
        for _ in 0..50 {
            let request = Request::Copy { member, drain: None, shunned: Vec::new() };
            if matches!(rig.send(7, request), Some(Reply::Copies { sources, .. }) if !sources.is_empty())
            {
                assert_eq!(rig.commit(7, &[]), success());
            }
            rig.pass(Duration::from_millis(20));
        }
    }
    assert!((0..30).all(|n| rig.places(&n.to_string()) == [0, 2]));
}

#[test]
fn empty_newcomer_takes_a_bounded_share_of_a_full_pools_writes() {
    for (holder_count, most) in [(1, 50), (39, 10)] {
        let mut rig = Rig::new(&vec![MIB; holder_count]);
        (0..holder_count * 256).for_each(|n| rig.put(&format!("old{n}"), 4096).unwrap());
        rig.mount(99, MIB);
        let keys: Vec<_> = (0..100).map(|n| n.to_string()).collect();
        keys.iter().for_each(|key| rig.put(key, 4096).unwrap());
        assert_eq!(keys.iter().filter(|key| rig.places(key) == [99]).count(), most);
    }
}

#[test]
fn batch_goes_to_few_holders_and_batches_to_all() {
    let mut rig = Rig::new(&[MIB; 40]);
    for batch in 0..100 {
        let keys: Vec<_> = (0..32).map(|n| format!("{batch}-{n}")).collect();
        let items: Vec<_> = keys.iter().map(|key| (key.as_str(), MIB / 16)).collect();
        assert_eq!(rig.reserve(CLIENT, &items, &PutOptions::default()).holders.len(), 8);
        rig.commit(CLIENT, &[]);
    }
    assert_eq!(rig.keys().iter().filter(|key| key.starts_with(['8', '9'])).count(), 20 * 32);
}
