//! The hit ratio beside that of exact LRU, on made-up workloads of unlike kinds.

use super::*;
use crate::protocol::Misses;
use fastrand::Rng;
use std::collections::{BTreeMap, HashMap};

const BLOCK_LEN: u64 = MIB;
const BLOCK_COUNT: usize = 500;

/// The percentages of hits: ours, and those of LRU.
fn play(trace: impl Iterator<Item = u64>) -> (f64, f64) {
    let mut fixture = Fixture::new(&[BLOCK_COUNT as u64 * BLOCK_LEN]);
    let (mut by_block, mut by_time) = (HashMap::new(), BTreeMap::new());
    let (mut ours, mut theirs, mut count) = (0, 0, 0);
    for block in trace {
        count += 1;
        let key = block.to_string();
        match fixture.open(7, &key).has_bytes_to_move() {
            true => ours += u32::from(fixture.release(7).is_none()),
            false => fixture.put(&key, BLOCK_LEN).unwrap(),
        }
        theirs +=
            u32::from(by_block.insert(block, count).and_then(|it| by_time.remove(&it)).is_some());
        by_time.insert(count, block);
        if by_time.len() > BLOCK_COUNT {
            by_time.pop_first();
        }
    }
    [ours, theirs].map(|hits| 100.0 * f64::from(hits) / f64::from(count)).into()
}

#[test]
fn blocks_that_come_back_outlast_those_that_do_not() {
    let mut rng = Rng::with_seed(1);
    let trace = (1000..31_000).map(|fresh| if rng.u8(0..4) == 0 { rng.u64(0..400) } else { fresh });
    let (ours, lru) = play(trace);
    assert!(lru < 8.0 && ours > 20.0, "{ours} against {lru}");
}

#[test]
fn blocks_that_are_read_once_make_way_for_those_that_are_yet_to_be() {
    let trace = (1000..16_000).flat_map(|fresh| [fresh, fresh - 400]);
    let (ours, lru) = play(trace);
    assert!(lru < 5.0 && ours > 40.0, "{ours} against {lru}");
}

#[test]
fn where_recency_is_all_that_counts_little_is_lost() {
    let mut rng = Rng::with_seed(1);
    let (ours, lru) = play((0..30_000).map(|time| time / 5 + rng.u64(0..450)));
    assert!(lru > 50.0 && ours > lru - 1.0, "{ours} against {lru}");
}

/// Conversations that take turns, each a list of keys that grows. A key ends in its model's number.
fn conversations(live_count: usize, is_in_order: bool, model_count: u8) -> Vec<Vec<String>> {
    let (mut rng, mut numbers) = (Rng::with_seed(1), 0..);
    let mut live = vec![(Vec::new(), 0); live_count];
    let request = |count| {
        let (keys, model) =
            &mut live[if is_in_order { count % live_count } else { rng.usize(..live_count) }];
        if keys.is_empty() || rng.u8(..20) == 0 {
            (*keys, *model) = (Vec::new(), rng.u8(..model_count));
        }
        let new_count = if keys.is_empty() { rng.usize(10..50) } else { rng.usize(..3) };
        keys.extend(numbers.by_ref().take(new_count).map(|number| format!("{number}-{model}")));
        keys.clone()
    };
    (0..3000).map(request).collect()
}

fn len_of(key: &str) -> u64 {
    [BLOCK_LEN, BLOCK_LEN / 3, 3 * BLOCK_LEN][usize::from(key.as_bytes()[key.len() - 1] - b'0')]
}

/// The percentages of prefix hits: ours, and those of LRU. Each request makes vLLM's calls: a
/// lookup, a read, and several puts that each follow a lookup of their own.
fn serve(requests: &[Vec<String>]) -> (f64, f64) {
    serve_with(requests, 2 * BLOCK_COUNT as u64 * BLOCK_LEN).0
}

/// As `serve`, with `room` bytes. Also gives the master's count of misses.
fn serve_with(requests: &[Vec<String>], room: u64) -> ((f64, f64), Misses) {
    let policy = Policy { lease: Duration::from_millis(1), ..Policy::default() };
    let mut fixture = Fixture::with(policy, &[room / 2; 2]);
    let (mut by_key, mut by_time, mut used) = (HashMap::new(), BTreeMap::new(), 0);
    let (mut ours, mut theirs, mut count) = (0, 0, 0);
    for request in requests {
        let keys: Vec<_> = request.iter().map(|key| as_key(key)).collect();
        let found = keys.iter().take_while(|key| fixture.state.objects.find(key).is_some()).count();
        ours += found;
        fixture.send(7, Request::Exists(keys.clone()));
        fixture.send(7, Request::Open(keys[..found].into()));
        fixture.release(7);
        for chunk in request[found..].chunks(8) {
            fixture.send(7, Request::Exists(chunk.iter().map(|key| as_key(key)).collect()));
            let items: Vec<_> = chunk.iter().map(|key| (&**key, len_of(key))).collect();
            fixture.reserve(7, &items, &PutOptions::default());
            fixture.commit(7, &[]);
        }
        fixture.pass(Duration::from_millis(2));

        theirs += request.iter().take_while(|&key| by_key.contains_key(key)).count();
        for key in request.iter().rev() {
            count += 1;
            if by_key.insert(key, count).and_then(|time| by_time.remove(&time)).is_none() {
                used += len_of(key);
            }
            by_time.insert(count, key);
        }
        while used > room
            && let Some((_, key)) = by_time.pop_first()
        {
            by_key.remove(key);
            used -= len_of(key);
        }
    }
    let percentages = [ours, theirs].map(|hits| 100.0 * hits as f64 / f64::from(count));
    (percentages.into(), fixture.state.status().misses)
}

#[test]
fn estimate_for_more_room_is_near_what_that_room_gives() {
    for is_in_order in [true, false] {
        let (requests, room) = (conversations(60, is_in_order, 1), BLOCK_COUNT as u64 * BLOCK_LEN);
        let ((now, _), misses) = serve_with(&requests, room);
        for (factor, avoided) in [(2, misses.hits_with_2x_room), (4, misses.hits_with_4x_room)] {
            let estimate = now + (100.0 - now) * avoided as f64 / misses.keys as f64;
            let ((real, _), _) = serve_with(&requests, factor * room);
            println!("{now}, and with {factor} times the room {real}; estimated {estimate}");
            assert!(real > now + 10.0 && (estimate - real).abs() < 0.15 * real);
        }
    }
}

#[test]
fn agents_that_take_turns_keep_what_fits() {
    for model_count in [1, 3] {
        let (ours, lru) = serve(&conversations(40, true, model_count));
        assert!(lru < 5.0 && ours > 20.0, "{ours} against {lru}");
    }
}

#[test]
fn conversations_that_return_at_random_lose_little() {
    // Nothing can be learnt here, and a request of the largest model takes a sixth of the pool.
    for (live_count, model_count, loss_max) in
        [(20, 1, 1.0), (60, 1, 1.0), (20, 3, 4.0), (60, 3, 4.0)]
    {
        let (ours, lru) = serve(&conversations(live_count, false, model_count));
        println!("{ours} against {lru}");
        assert!(lru > 15.0 && ours > lru - loss_max, "{ours} against {lru}");
    }
}

#[test]
fn block_that_is_read_right_after_its_put_is_spared_until_then() {
    let mut rng = Rng::with_seed(1);
    let trace = (1000..11_000).flat_map(|fresh| [fresh, rng.u64(0..600), fresh - 5]);
    let (ours, lru) = play(trace);
    assert!(ours > 55.0 && ours > lru, "{ours} against {lru}");
}
