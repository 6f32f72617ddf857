//! The hit ratio beside that of exact LRU, on made-up workloads of unlike kinds.

use super::*;
use fastrand::Rng;
use std::collections::{BTreeMap, HashMap};

const BLOCK_LEN: u64 = 16 << 10;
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
