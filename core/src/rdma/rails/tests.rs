//! Two machines of 8 GPUs and 8 NICs, on a virtual clock.

use super::*;
use alloc::{collections::BTreeSet, vec::Vec};

struct Cluster {
    rails: Rails,
    now: Duration,
    works: fn(Rail) -> bool,
    loads: [u64; 8],
    attempts: Vec<Rail>,
}

fn near(nics: impl Iterator<Item = usize>) -> Affinity {
    let preferred: NicSet = nics.collect();
    Affinity {
        preferred,
        others: (0..8).filter(|&nic| preferred.iter().all(|it| it != nic)).collect(),
    }
}

fn gpus(ours: usize, theirs: usize) -> (Affinity, Affinity) {
    (near(ours..=ours), near(theirs..=theirs))
}

fn nodes(ours: usize, theirs: usize) -> (Affinity, Affinity) {
    (near(4 * ours..4 * ours + 4), near(4 * theirs..4 * theirs + 4))
}

impl Cluster {
    fn new(works: fn(Rail) -> bool) -> Self {
        let rails = Rails::new(Some, 0);
        Self { rails, now: Duration::ZERO, works, loads: [0; 8], attempts: Vec::new() }
    }

    /// The ends of the rail that carries one slice.
    fn send(&mut self, memory: (Affinity, Affinity)) -> Option<(usize, usize)> {
        for _ in 0..200 {
            let mut wanted = Vec::new();
            let load = |nic: usize| self.loads[nic];
            let choice = self.rails.choose(memory, self.now, load, |rail| wanted.push(rail));
            for &rail in &wanted {
                match (self.works)(rail) {
                    true => self.rails.opened(rail),
                    false => self.rails.failed(rail, self.now),
                }
            }
            self.attempts.extend(wanted);
            match choice {
                Choice::Take(rail) if (self.works)(rail) => {
                    self.rails.carried(rail);
                    return Some((rail.local, rail.remote));
                }
                Choice::Take(rail) => self.rails.failed(rail, self.now),
                Choice::Wait => {}
                Choice::NoneLeft => return None,
            }
        }
        panic!("the choice does not settle");
    }

    fn used(&mut self, memory: (Affinity, Affinity)) -> Vec<(usize, usize)> {
        (0..32).filter_map(|_| self.send(memory)).collect::<BTreeSet<_>>().into_iter().collect()
    }
}

#[test]
fn two_gpus_open_only_the_rail_between_their_nics() {
    for (ours, theirs) in (0..64).map(|at| (at / 8, at % 8)) {
        let mut cluster = Cluster::new(|_| true);
        assert_eq!(cluster.used(gpus(ours, theirs)), [(ours, theirs)]);
        assert_eq!(cluster.attempts.len(), 1);
    }
}

#[test]
fn host_memory_is_striped_over_distinct_nics_of_its_node() {
    assert_eq!(Cluster::new(|_| true).used(nodes(1, 1)), [(4, 4), (5, 5), (6, 6), (7, 7)]);
    assert_eq!(Cluster::new(|_| true).used(nodes(0, 1)), [(0, 4), (1, 5), (2, 6), (3, 7)]);
}

#[test]
fn initiators_with_one_nic_spread_over_the_peers() {
    let remote = |salt| {
        let mut cluster = Cluster { rails: Rails::new(|_| None, salt), ..Cluster::new(|_| true) };
        cluster.send((Affinity::any(1), Affinity::any(8))).unwrap().1
    };
    assert_eq!((0..8).map(remote).collect::<BTreeSet<_>>().len(), 8);
}

#[test]
fn each_rail_carries_in_proportion_to_its_speed() {
    let (mut cluster, speeds, mut carried) = (Cluster::new(|_| true), [4, 2, 1, 1], [0; 4]);
    for _ in 0..1000 {
        while cluster.loads.iter().sum::<u64>() < 16 {
            cluster.loads[cluster.send(nodes(0, 0)).unwrap().0] += 1;
        }
        for nic in 0..4 {
            let done = cluster.loads[nic].min(speeds[nic]);
            cluster.loads[nic] -= done;
            carried[nic] += done;
        }
    }
    assert_eq!(carried, speeds.map(|speed| 1000 * speed));
}

#[test]
fn dead_nic_is_avoided_at_either_end_until_it_returns() {
    let faults: [fn(Rail) -> bool; 2] = [|rail| rail.local != 3, |rail| rail.remote != 3];
    for works in faults {
        let mut cluster = Cluster::new(|_| true);
        assert_eq!(cluster.send(gpus(3, 3)), Some((3, 3)));
        cluster.works = works;
        let (local, remote) = cluster.send(gpus(3, 3)).unwrap();
        assert!((local == 3) != (remote == 3), "the end that works keeps its near NIC");
        (cluster.works, cluster.now) = (|_| true, Duration::from_secs(4));
        cluster.send(gpus(3, 3));
        assert_eq!(cluster.used(gpus(3, 3)), [(3, 3)]);
    }
}

#[test]
fn network_that_joins_only_nics_of_one_name_is_found_out() {
    let used = Cluster::new(|rail| rail.local == rail.remote).used(gpus(2, 5));
    assert_eq!(used, [(2, 2)]);
}

#[test]
fn matrix_that_leaves_a_nic_out_is_obeyed() {
    let only = Affinity { others: NicSet::default(), ..near(1..=1) };
    let mut cluster = Cluster::new(|rail| rail.local != 1);
    assert_eq!(cluster.send((only, Affinity::any(8))), None);
    assert!(cluster.attempts.iter().all(|rail| rail.local == 1));
}

#[test]
fn dead_rail_is_tried_ever_less_often_and_no_slice_waits_for_it() {
    let (mut cluster, memory) = (Cluster::new(|_| false), (Affinity::any(1), Affinity::any(1)));
    let mut times = Vec::new();
    for time in (0..12_000).step_by(50) {
        cluster.now = Duration::from_millis(time);
        assert_eq!(cluster.send(memory), None);
        times.extend(cluster.attempts.drain(..).map(|_| time));
    }
    assert_eq!(times, [0, 250, 750, 1750, 3750, 7750, 11_750]);
}

#[test]
fn farther_rails_are_opened_as_soon_as_the_nearest_fails() {
    let (mut rails, mut opened) = (Rails::new(Some, 0), Vec::new());
    rails.choose(gpus(0, 0), Duration::ZERO, |_| 0, |rail| opened.push(rail));
    assert_eq!(opened.len(), 1);
    rails.failed(opened[0], Duration::ZERO);
    rails.choose(gpus(0, 0), Duration::ZERO, |_| 0, |rail| opened.push(rail));
    assert!(opened.contains(&Rail { local: 5, remote: 5 }));
}

#[test]
fn silent_peer_costs_one_round_of_handshakes() {
    let (mut rails, now, mut wanted) = (Rails::new(Some, 0), Duration::ZERO, Vec::new());
    assert_eq!(rails.choose(gpus(0, 0), now, |_| 0, |rail| wanted.push(rail)), Choice::Wait);
    rails.failed(wanted[0], now);
    rails.back_off_untried(now);
    assert_eq!(rails.choose(gpus(0, 0), now, |_| 0, |rail| wanted.push(rail)), Choice::NoneLeft);
    assert_eq!(wanted.len(), 1);
}

/// What one rail to a peer of one NIC does at `millisecond`, and whether it is then opened.
fn choose_only(rails: &mut Rails, millisecond: u64) -> (Choice, bool) {
    let (memory, mut is_opened) = ((Affinity::any(1), Affinity::any(1)), false);
    let choice =
        rails.choose(memory, Duration::from_millis(millisecond), |_| 0, |_| is_opened = true);
    (choice, is_opened)
}

const ONLY: Rail = Rail { local: 0, remote: 0 };

#[test]
fn slices_wait_for_a_rail_that_had_carried_and_not_for_one_that_fails_again() {
    let mut rails = Rails::new(Some, 0);
    let break_it = |rails: &mut Rails| {
        rails.opened(ONLY);
        rails.failed(ONLY, Duration::ZERO);
    };
    break_it(&mut rails);
    assert_eq!(choose_only(&mut rails, 0), (Choice::Wait, true));
    rails.carried(ONLY);
    break_it(&mut rails);
    assert_eq!(choose_only(&mut rails, 0), (Choice::Wait, true));
    break_it(&mut rails);
    assert_eq!(choose_only(&mut rails, 499), (Choice::NoneLeft, false));
    assert_eq!(choose_only(&mut rails, 500), (Choice::NoneLeft, true));
}

#[test]
fn slices_wait_for_a_rail_that_never_failed() {
    let mut rails = Rails::new(Some, 0);
    rails.back_off_untried(Duration::ZERO);
    assert_eq!(choose_only(&mut rails, 249), (Choice::NoneLeft, false));
    assert_eq!(choose_only(&mut rails, 250), (Choice::Wait, true));
    rails.opened(ONLY);
    rails.closed(ONLY);
    assert_eq!(choose_only(&mut rails, 250), (Choice::Wait, true));
}

#[test]
fn equal_loads_take_turns() {
    let (mut rails, both) = (Rails::new(Some, 0), (Affinity::any(3), Affinity::any(3)));
    (0..3).for_each(|nic| rails.opened(Rail { local: nic, remote: nic }));
    let take = |_| match rails.choose(both, Duration::ZERO, |_| 0, drop) {
        Choice::Take(rail) => rail.local,
        other => panic!("{other:?}"),
    };
    assert_eq!(core::array::from_fn(take), [2, 1, 0, 2, 1, 0]);
}

#[test]
fn salt_spreads_initiators_whose_nics_have_other_names() {
    for (salt, remote) in [(0, 0), (4, 1), (8, 2)] {
        let (mut opened, memory) = (Vec::new(), (Affinity::any(1), Affinity::any(3)));
        Rails::new(|_| None, salt).choose(memory, Duration::ZERO, |_| 0, |it| opened.push(it));
        assert_eq!(opened, [Rail { local: 0, remote }]);
    }
}
