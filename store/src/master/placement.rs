//! Giving an object its replicas.

use super::{
    State, invalid,
    objects::GroupId,
    pool::{ReplicaId, SegmentId, in_turn, padded},
};
use crate::protocol::{Outcome, PREFERENCE_COUNT_MAX, PutOptions, REPLICA_COUNT_MAX, Refusal};

/// How many segments are compared for an eviction, so that a large pool is no slower.
const SAMPLE_COUNT: usize = 8;
/// In a larger pool, this many replicas in a row of one put go to the same few segments. Each more
/// would cost a transfer, and in a full pool a round trip from the master.
const ROUND_LEN: usize = 8 * SAMPLE_COUNT;
/// A segment that joins a full pool takes this many times its share of the writes, up to a half.
const NEWCOMER_SHARES: u64 = 4;

/// Segments take turns.
#[derive(Default)]
pub(super) struct Turns {
    count: u64,
    cursor: Cursor,
    /// Where the present round began, and how many replicas it has placed.
    round: (Cursor, usize),
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    last_roomy: Option<SegmentId>,
    last_sampled: Option<SegmentId>,
}

impl Turns {
    pub(super) fn begin_round(&mut self) {
        self.round = (self.cursor, 0);
    }

    fn keep_to_round(&mut self) {
        if self.round.1 == ROUND_LEN {
            self.begin_round();
        }
        let (start, count) = self.round;
        self.cursor.last_sampled = start.last_sampled;
        if count % SAMPLE_COUNT == 0 {
            self.cursor.last_roomy = start.last_roomy;
        }
        self.round.1 += 1;
    }
}

/// Room that a put wants.
#[derive(Clone, Copy)]
pub(super) struct Need<'a> {
    pub(super) len: u64,
    pub(super) preferred: &'a [SegmentId],
    /// Those that have a replica of the object already, or that the writer shuns.
    pub(super) taken: &'a [SegmentId],
    /// The object's own, which is not evicted as a whole.
    pub(super) group: Option<GroupId>,
    pub(super) may_evict: bool,
}

/// Where the objects of one put are to go.
pub(super) struct Preferences {
    preferred: Vec<SegmentId>,
    avoided: Vec<SegmentId>,
    replica_count: usize,
    /// False if the writer has named segments for several replicas, which may share a host.
    spreads: bool,
    /// By the number of replicas that an object had by then, the least that found no space.
    refused_lens: [u64; REPLICA_COUNT_MAX],
}

impl State {
    pub(super) fn preferences(
        &self,
        options: &PutOptions,
        writer: &str,
        avoided: &[&str],
    ) -> Outcome<Preferences> {
        if options.replica_count == 0 {
            return Err(invalid("a put needs a replica"));
        }
        if options.preferred_segments.len().max(avoided.len()) > PREFERENCE_COUNT_MAX {
            return Err(invalid(format!(
                "a put may prefer {PREFERENCE_COUNT_MAX} segments at most"
            )));
        }
        Ok(Preferences {
            preferred: self.preferred_segments(options, writer),
            avoided: self.served_by(avoided),
            spreads: options.preferred_segments.len() < 2,
            replica_count: options.replica_count.min(REPLICA_COUNT_MAX),
            refused_lens: [u64::MAX; _],
        })
    }

    pub(super) fn served_by(&self, engines: &[&str]) -> Vec<SegmentId> {
        let served_by =
            |&engine| self.pool.segments().filter(move |it| it.1.mount.engine == engine);
        engines.iter().take(PREFERENCE_COUNT_MAX).flat_map(served_by).map(|it| it.0).collect()
    }

    fn preferred_segments(&self, options: &PutOptions, writer: &str) -> Vec<SegmentId> {
        let names = options.preferred_segments.iter().map(String::as_str);
        let near = Some(writer).filter(|_| options.prefers_same_host);
        let named = names.chain(near).flat_map(|name| self.pool.named(name));
        let mut preferred = Vec::new();
        for id in named.chain(near.into_iter().flat_map(|it| self.pool.neighbours_of(it)).copied())
        {
            preferred.extend(Some(id).filter(|id| !preferred.contains(id)));
        }
        preferred
    }

    /// An empty segment in a full pool would draw every write, and then every read.
    pub(super) fn welcome(&mut self, id: SegmentId) {
        let others_len = self.pool.capacity() - self.pool.segment(id).mount.len;
        if self.pool.used() > others_len / 4 * 3 {
            self.pool.segment_mut(id).next_turn = Some(self.turns.count);
        }
    }

    /// A new replica, on another host than those of `siblings` if one has space.
    pub(super) fn allocate_apart(
        &mut self,
        need: Need<'_>,
        siblings: &[SegmentId],
    ) -> Option<ReplicaId> {
        let mut segment = None;
        if !siblings.is_empty() && self.pool.host_count() > 1 {
            let hosts = |&id| self.pool.neighbours_of(&self.pool.segment(id).mount.name);
            let taken: Vec<_> =
                siblings.iter().flat_map(hosts).chain(need.taken).copied().collect();
            segment = self.find_space(Need { taken: &taken, ..need });
        }
        let segment = segment.or_else(|| self.find_space(need))?;
        self.pool.allocate(segment, need.len)
    }

    /// A segment that now has space for the need.
    fn find_space(&mut self, need: Need<'_>) -> Option<SegmentId> {
        let need = Need { len: padded(need.len), ..need };
        self.turns.count += 1;
        if self.pool.present_count() > SAMPLE_COUNT {
            self.turns.keep_to_round();
        }
        let id = (self.hole_among(need.preferred, need))
            .or_else(|| self.next_hole(need))
            .or_else(|| self.space_in_sample(need))
            .or_else(|| self.space_anywhere(need))?;
        let pause = (self.pool.present_count() as u64 / NEWCOMER_SHARES).max(2);
        let segment = self.pool.segment_mut(id);
        let is_filling = segment.ranges.largest_free() / 2 >= need.len;
        segment.next_turn =
            segment.next_turn.filter(|_| is_filling).map(|_| self.turns.count + pause);
        Some(id)
    }

    fn may_use(&self, id: SegmentId, need: Need<'_>) -> bool {
        let segment = self.pool.segment(id);
        segment.takes_objects() && segment.mount.len >= need.len && !need.taken.contains(&id)
    }

    fn has_turn(&self, id: SegmentId) -> bool {
        self.pool.segment(id).next_turn.is_none_or(|turn| turn <= self.turns.count)
    }

    fn has_hole(&self, id: SegmentId, need: Need<'_>) -> bool {
        self.may_use(id, need) && self.pool.segment(id).ranges.largest_free() >= need.len
    }

    fn hole_among(&self, segments: &[SegmentId], need: Need<'_>) -> Option<SegmentId> {
        segments.iter().copied().find(|&id| self.has_hole(id, need))
    }

    fn next_hole(&mut self, need: Need<'_>) -> Option<SegmentId> {
        let mut full = Vec::new();
        let found = in_turn(&self.pool.roomy, self.turns.cursor.last_roomy).find(|&id| {
            let segment = self.pool.segment(id);
            if segment.used > segment.mount.len / 8 * 7 && segment.ranges.largest_free() < need.len
            {
                full.push(id);
            }
            self.has_hole(id, need) && self.has_turn(id)
        });
        full.iter().for_each(|id| _ = self.pool.roomy.remove(id));
        self.turns.cursor.last_roomy = found.or(self.turns.cursor.last_roomy);
        found
    }

    fn space_in_sample(&mut self, need: Need<'_>) -> Option<SegmentId> {
        let mut sample = self.sample(|state, id| state.may_use(id, need) && state.has_turn(id));
        let preferred = need.preferred.iter().copied();
        let preferred: Vec<_> =
            preferred.filter(|&id| self.may_use(id, need) && !sample.contains(&id)).collect();
        sample.extend(preferred);
        self.hole_among(&sample, need).or_else(|| self.evict_among(&sample, need))
    }

    /// The next few present segments that are `usable`.
    pub(super) fn sample(&mut self, usable: impl Fn(&Self, SegmentId) -> bool) -> Vec<SegmentId> {
        let next =
            self.pool.present_after(self.turns.cursor.last_sampled).filter(|&id| usable(self, id));
        let sample: Vec<_> = next.take(SAMPLE_COUNT).collect();
        self.turns.cursor.last_sampled = sample.last().copied();
        sample
    }

    fn space_anywhere(&mut self, need: Need<'_>) -> Option<SegmentId> {
        let all: Vec<_> =
            self.pool.present_after(None).filter(|&id| self.may_use(id, need)).collect();
        let was_sampled = all.len() <= SAMPLE_COUNT;
        self.hole_among(&all, need)
            .or_else(|| (!was_sampled).then(|| self.evict_among(&all, need))?)
            .or_else(|| all.into_iter().find(|&id| self.pool.segment(id).free_len() >= need.len))
    }

    /// Replicas with `len` bytes of space each.
    pub(super) fn allocate_replicas(
        &mut self,
        len: u64,
        group: Option<GroupId>,
        preferences: &mut Preferences,
    ) -> Outcome<Vec<ReplicaId>> {
        let (mut replicas, mut taken) = (Vec::new(), preferences.avoided.clone());
        while replicas.len() < preferences.replica_count
            && len < preferences.refused_lens[replicas.len()]
        {
            let (preferred, siblings) =
                (&preferences.preferred, &taken[preferences.avoided.len()..]);
            let need = Need { len, preferred, taken: &taken, group, may_evict: true };
            match self.allocate_apart(need, if preferences.spreads { siblings } else { &[] }) {
                Some(replica) => {
                    replicas.push(replica);
                    taken.extend(self.pool.replicas[replica].segment);
                }
                None => preferences.refused_lens[replicas.len()] = len,
            }
        }
        let is_long_enough = |id| self.pool.segment(id).mount.len >= padded(len);
        match replicas.is_empty() {
            false => Ok(replicas),
            true if self.pool.present_after(None).any(is_long_enough) => Err(Refusal::NoSpace),
            true if self.pool.present_count() == 0 && self.absent_count() > 0 => {
                Err(Refusal::Unavailable)
            }
            true => Err(Refusal::NoSegment),
        }
    }
}
