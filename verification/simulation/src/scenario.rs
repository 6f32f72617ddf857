//! One seed: a phase of faults, and then one without, in which the pool must be whole.

use crate::{
    checker::Tally,
    durability::check_that_nothing_is_lost,
    faults::{Cluster, Fault, OUTAGE_MAX_MS},
    host::join,
    tasks::{run_until_end_of, sleep, spawn},
    workload::{all_keys, clear, put, put_values, read, remove},
    world::{Node, World, ms, now, random, world},
};
use fastrand::Rng;
use kvferry_store::{Policy, PutOptions, SoftPin, Status, Store};
use std::{cell::RefCell, collections::BTreeSet, rc::Rc, time::Duration};

/// A long fault phase reaches deeper states. After a short one, fewer holders have died, so the
/// check for lost objects excuses fewer.
const FAULT_PHASE_SECONDS: [u64; 8] = [4, 4, 4, 8, 8, 8, 16, 40];

pub(crate) fn run(seed: u64) -> Tally {
    let mut rng = Rng::with_seed(seed);
    let (has_elections, shares_memory) = (seed % 2 == 1, rng.u8(..4) == 0);
    let mut nodes = Vec::from_iter(has_elections.then_some(Node::Etcd));
    nodes.extend((0..if has_elections { rng.u8(2..4) } else { 1 }).map(Node::Master));
    nodes.extend((0..rng.u8(1..5)).map(Node::Holder).chain((0..3).map(Node::Client)));
    let mut policy = Policy::default();
    policy.lease = ms(rng.u64(300..3000));
    policy.put_timeout = ms(rng.u64(300..6000));
    policy.evicts = rng.u8(..10) > 0;
    policy.evicts_soft_pinned = false;
    let loses_state = rng.u8(..3) == 0;
    let (masters, faulty) = (RefCell::default(), RefCell::default());
    let fault_phase_end =
        Duration::from_secs(FAULT_PHASE_SECONDS[rng.usize(..FAULT_PHASE_SECONDS.len())]);
    let cluster = Rc::new(Cluster { nodes, policy, loses_state, fault_phase_end, masters, faulty });

    let (has_disks, disks_fail) = (seed % 8 < 3, seed % 16 < 2);
    world(|it| {
        *it = World { rng, has_elections, shares_memory, has_disks, disks_fail, ..World::default() }
    });
    let outside = world(|it| it.start_process(Node::Outside));
    run_until_end_of(spawn(outside, move || {
        inject_faults(&cluster);
        let store = join(outside, None);
        check_that_no_space_leaks(&cluster, &store);
        // These scripted checks vary little, and together would take as long as the fault phase.
        match random(|it| it.u8(..8)) {
            0 => check_that_slow_is_not_dead(&store),
            1 | 2 => {
                check_that_the_master_may_die(&cluster, &store);
                check_that_a_holder_may_die(&cluster, &store);
            }
            _ => {}
        }
        for master in cluster.masters.borrow().iter() {
            let counters = master.status().counters;
            world(|it| it.count("evicted", counters.evicted_count));
            world(|it| it.count("recovered", counters.recovered_count));
            world(|it| it.count("rebuilt", counters.rebuilt_count));
            world(|it| it.count("loaded", counters.disks.loaded_objects));
            world(|it| it.count("relocated", (counters.disks.relocated_bytes > 0).into()));
            world(|it| it.count("damaged", counters.disks.damaged_replicas));
            let is_sound = world(|it| !it.durability.has_disk_failed);
            assert!(!is_sound || counters.disks.damaged_replicas == 0, "a sound disk has damage");
        }
    }));
    world(|it| it.checker.tally.clone())
}

fn inject_faults(cluster: &Rc<Cluster>) {
    cluster.nodes.iter().filter(|&&it| it != Node::Etcd).for_each(|&node| cluster.start(node));
    let (delay_max, pause_max) = random(|it| ([5, 100, 1500][it.usize(..3)], it.u64(500..6000)));
    let byte_time = Duration::from_micros(random(|it| [0, 0, 100, 1000][it.usize(..4)]));
    world(|it| it.network.delay_max = ms(delay_max));
    world(|it| it.network.byte_time = byte_time);
    while now() < cluster.fault_phase_end {
        sleep(ms(random(|it| it.u64(..pause_max))));
        cluster.inject_random();
        if world(|it| it.disks_fail && it.rng.bool()) {
            cluster.damage_disks();
        }
    }
    world(|it| it.network.delay_max = Duration::ZERO);
    world(|it| it.network.byte_time = Duration::ZERO);
    within(ms(OUTAGE_MAX_MS + 31_000), "the faults end", || cluster.faulty.borrow().is_empty());
    within(ms(60_000), "every call returns", || {
        world(|it| it.processes.iter().all(|it| it.is_dead || !it.is_calling))
    });
}

fn check_that_no_space_leaks(cluster: &Cluster, store: &Store) {
    // The pool must be idle for long enough that the last effects of the faults are over.
    let mut idle_since = now();
    within(ms(60_000), "every holder is back, and nothing is under way", || {
        let is_idle = cluster.leader().map(|it| it.status()).is_some_and(|status| {
            let has_disks = world(|it| it.has_disks);
            status.segments.len() == holder_count(cluster)
                && status.segments.iter().all(|it| it.disk.is_some() == has_disks)
                && (status.absent_count, status.operation_count) == (0, 0)
        });
        idle_since = if is_idle { idle_since } else { now() };
        now() - idle_since > ms(6000)
    });
    check_that_nothing_is_lost(store);
    let keys = [all_keys(), world(|it| it.durability.keys.clone())].concat();
    // A loaded replica keeps its space for a while.
    sleep(ms(2500));
    let (before, objects) = (status(cluster), store.describe(&keys).expect("the master answers"));
    let (mut in_memory, mut on_disks) = (0, 0);
    for object in objects.iter().flatten() {
        let disk_count = object.replicas.iter().filter(|it| it.is_on_disk).count();
        in_memory += object.len.next_multiple_of(8) * (object.replicas.len() - disk_count) as u64;
        on_disks += object.len * disk_count as u64;
    }
    assert_eq!(used(&before), (in_memory, on_disks), "space belongs to no object");
    let (read_count, damaged) =
        (read(store, &keys), |it: Status| it.counters.disks.damaged_replicas);
    let damaged_count = usize::try_from(damaged(status(cluster)) - damaged(before)).unwrap();
    assert!(
        read_count + damaged_count >= objects.iter().flatten().count(),
        "an object is unreadable"
    );
    assert!(clear(store, None));
    let limit = if world(|it| it.has_disks) { 3000 } else { 1000 };
    within(ms(limit), "the pool is empty", || used(&status(cluster)) == (0, 0));
}

/// Each transfer takes longer than any lease or timeout.
fn check_that_slow_is_not_dead(store: &Store) {
    let (keys, mut options) = (&all_keys()[..4], PutOptions::default());
    options.replica_count = 2;
    let values: Vec<_> = keys.iter().map(|key| world(|it| it.new_value(key, 760))).collect();
    world(|it| it.network.byte_time = ms(3));
    assert_eq!((put_values(store, keys, &values, &options), read(store, keys)), (4, 4));
    world(|it| it.network.byte_time = Duration::ZERO);
    assert!(clear(store, None));
}

fn check_that_the_master_may_die(cluster: &Rc<Cluster>, store: &Store) {
    let mut options = PutOptions::default();
    options.replica_count = 2;
    options.soft_pin = SoftPin::On(None);
    assert_eq!(put(store, &all_keys(), &options, 80), all_keys().len());
    sleep(ms(1000));

    let leader = cluster.leader().expect("there is a leader").pid;
    let (node, has_elections) = world(|it| (it.node_of(leader), it.has_elections));
    let faults = [Fault::Crash, Fault::HostLoss, Fault::Freeze, Fault::Isolation];
    let (fault, outage) =
        random(|rng| match faults[rng.usize(..if has_elections { 4 } else { 2 })] {
            fault if !has_elections => (fault, ms(rng.u64(..25_000))),
            fault => (fault, ms(9000)),
        });
    // Holders that find the port closed know that nothing was removed, so they need no state.
    let loses_state = cluster.loses_state && fault == Fault::Crash && !has_elections;
    world(|it| it.loses_state = loses_state);
    cluster.inject(node, fault, outage);
    let limit = if has_elections { ms(8000) } else { outage + ms(6000) };
    within(limit, "every key is back", || {
        let is_new = cluster.leader().is_some_and(|it| it.pid != leader);
        if is_new {
            // A removal that comes before the holders must not cost them their replica indexes.
            remove(store, &["absent".into()]);
        }
        is_new
            && status(cluster).segments.len() == holder_count(cluster)
            && read(store, &all_keys()) == all_keys().len()
    });
    assert_eq!(status(cluster).soft_pinned_count, all_keys().len() as u64);
}

fn check_that_a_holder_may_die(cluster: &Rc<Cluster>, store: &Store) {
    if holder_count(cluster) < 3 {
        return;
    }
    cluster.inject(Node::Holder(0), Fault::Crash, ms(1 << 30));
    assert_eq!(read(store, &all_keys()), all_keys().len());
    within(ms(3000), "the replicas are rebuilt", || {
        let objects = store.describe(&all_keys()).expect("the master answers");
        objects.iter().all(|it| {
            it.as_ref().is_ok_and(|it| {
                it.replicas.iter().map(|it| &it.engine).collect::<BTreeSet<_>>().len() == 2
            })
        })
    });
    cluster.inject(Node::Holder(1), Fault::Crash, ms(1 << 30));
    assert_eq!(read(store, &all_keys()), all_keys().len());
}

fn within(limit: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = now() + limit;
    while !holds() && now() <= deadline {
        sleep(ms(100));
    }
    assert!(now() <= deadline, "by {deadline:?} it was not true that {what}");
}

fn status(cluster: &Cluster) -> Status {
    cluster.leader().expect("there is a leader").status()
}

/// The bytes in use in memory, and on disks.
fn used(status: &Status) -> (u64, u64) {
    let on_disks = status.segments.iter().filter_map(|segment| segment.disk);
    (status.segments.iter().map(|it| it.used).sum(), on_disks.map(|it| it.used_bytes).sum())
}

fn holder_count(cluster: &Cluster) -> usize {
    cluster.nodes.iter().filter(|it| matches!(it, Node::Holder(_))).count()
}
