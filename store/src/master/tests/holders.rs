//! Holders that fail, fall silent, or join late.

use super::*;

const MOMENT: Duration = Duration::from_millis(600);

fn on(line: LineId) -> PutOptions {
    options(|it| it.preferred_segments = vec![format!("host-{line}:1")])
}

#[test]
fn silent_holder_is_hidden_and_later_given_up() {
    let mut rig = Rig::new(&[MIB, MIB]);
    rig.put_with("a", 8, &on(0)).unwrap();
    let holder = rig.freeze(0);
    rig.wait(3);
    assert!(!rig.exists("a"));
    rig.put_with("b", 8, &on(0)).unwrap();
    assert_eq!(rig.places("b"), [1]);

    rig.thaw(holder);
    assert!(rig.exists("a"));
    rig.freeze(0);
    rig.wait(11);
    assert!(rig.mail.contains(&(0, Order::Close)));
    assert_eq!((rig.state.status().absent_count, rig.keys()), (0, vec!["b".into()]));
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
fn removal_waits_until_its_holder_has_recorded_it_or_is_given_up() {
    for is_given_up in [false, true] {
        let mut rig = Rig::new(&[MIB, MIB]);
        rig.put_with("a", 8, &on(0)).unwrap();
        rig.put_with("b", 8, &on(1)).unwrap();
        let holder = rig.freeze(0);
        assert_eq!(rig.remove("a"), None);
        // The value is still in a ledger, so even to be told that there is none has to wait.
        assert_eq!(rig.remove("a"), None);
        assert_eq!(rig.remove("b"), success());
        rig.wait(9);
        assert_eq!(rig.late_reply(CLIENT), None);
        if is_given_up {
            rig.wait(2)
        } else {
            rig.thaw(holder)
        }
        assert!(rig.mail.contains(&(CLIENT, Order::Send(success().unwrap()))));
    }
}

#[test]
fn put_does_not_write_over_what_a_ledger_lists() {
    let mut rig = Rig::new(&[MIB]);
    rig.put("a", MIB).unwrap();
    rig.freeze(0);
    let items = vec![Item { key: Bytes::new(b"b"), len: MIB, group: Bytes::new(b"") }];
    let (options, shunned) = (PutOptions::default(), Vec::new());
    let request = Request::Reserve { items, options, writer: "", shunned, first_epoch: 1 };
    assert_eq!(rig.send(7, request), None);
    rig.pass(MOMENT);
    assert_eq!(rig.late_reply(7), Some(Refusal::NotYet.into()));
}

#[test]
fn lost_replicas_are_rebuilt_at_the_policys_rate() {
    let mut rig = Rig::with(Policy { rebuild_rate: 10 * MIB, ..Policy::default() }, &[]);
    let member = rig.mount_with(0, 64 * MIB, None);
    rig.mount(1, 64 * MIB);
    let twice = options(|it| it.replica_count = 2);
    (0..30).for_each(|n| rig.put_with(&n.to_string(), MIB, &twice).unwrap());
    rig.mount(2, 64 * MIB);
    rig.state.handle_close(rig.now, 1);
    for wanting_count in [30, 20, 10] {
        assert_eq!(rig.state.status().wanting_count, wanting_count);
        for _ in 0..50 {
            if let Some(Reply::Copies(..)) = rig.send(7, Request::Rebuild(member)) {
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
