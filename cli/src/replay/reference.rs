//! The hit ratios that other policies would have on a trace.

use super::Request;
use std::collections::{BTreeSet, HashMap};

/// The share of blocks that are prefix hits.
#[derive(Clone, Copy)]
pub(super) struct Reference {
    /// With the longest unused block evicted.
    pub(super) lru: f64,
    /// With the block evicted whose next use is furthest away, as in Belady's MIN.
    pub(super) optimum: f64,
}

impl Reference {
    /// For a pool that holds `room` blocks. Within a request, later blocks are evicted first.
    pub(super) fn of(trace: &[Request], room: u64) -> Self {
        let blocks: Vec<u64> = trace.iter().flat_map(|it| &it.hash_ids).copied().collect();
        let (mut next_uses, mut worths) = (HashMap::new(), vec![0; blocks.len()]);
        for (at, block) in blocks.iter().enumerate().rev() {
            worths[at] = next_uses.insert(block, at).map_or(0, |next| blocks.len() - next);
        }
        let (mut recencies, mut end) = (Vec::new(), 0);
        for request in trace {
            end += request.hash_ids.len();
            recencies.extend((recencies.len()..end).rev());
        }
        Self { lru: hit_ratio(trace, room, &recencies), optimum: hit_ratio(trace, room, &worths) }
    }
}

/// Each use of a block gives it the next of `worths`, and the least worth is evicted.
fn hit_ratio(trace: &[Request], room: u64, worths: &[usize]) -> f64 {
    let (mut stored, mut order) = (HashMap::new(), BTreeSet::new());
    let (mut hit_count, mut rest) = (0, worths.iter());
    for Request { hash_ids: blocks } in trace {
        hit_count += blocks.iter().take_while(|&block| stored.contains_key(block)).count();
        for (&block, &worth) in blocks.iter().zip(&mut rest) {
            stored.insert(block, worth).map(|earlier| order.remove(&(earlier, block)));
            order.insert((worth, block));
        }
        while order.len() as u64 > room {
            order.pop_first().map(|(_, block)| stored.remove(&block));
        }
    }
    hit_count as f64 / worths.len() as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lru_misses_a_loop_that_the_optimum_keeps_most_of() {
        let trace: Vec<_> = (0..9).map(|n| Request { hash_ids: vec![n % 3, 10 + n % 3] }).collect();
        let ratios = |room| Some(Reference::of(&trace, room)).map(|it| (it.lru, it.optimum));
        assert_eq!(ratios(4), Some((0.0, 8.0 / 18.0)));
        // The oldest request keeps its first block.
        assert_eq!(ratios(5), Some((6.0 / 18.0, 10.0 / 18.0)));
    }
}
