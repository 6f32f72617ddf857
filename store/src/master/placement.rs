//! Giving an object its replicas.

use super::{
    State,
    eviction::Need,
    objects::{GroupId, ObjectId},
    pool::{Replica, ReplicaId, SegmentId, padded},
};
use crate::protocol::{Outcome, PutOptions, REPLICA_COUNT_MAX, Refusal, host_of};
use kvferry_core::ranges::Side;

/// Where the objects of one put are to go.
pub(super) struct Wish {
    preferred: Vec<SegmentId>,
    replica_count: usize,
    /// By the number of replicas that an object had by then, the least that found no room.
    refused_lens: [u64; REPLICA_COUNT_MAX],
}

impl Wish {
    pub(super) fn forget_refusals(&mut self) {
        self.refused_lens = [u64::MAX; _];
    }
}

impl State {
    pub(super) fn wish(&self, options: &PutOptions, writer: &str) -> Wish {
        Wish {
            preferred: self.preferred_segments(options, writer),
            replica_count: options.replica_count.min(REPLICA_COUNT_MAX),
            refused_lens: [u64::MAX; _],
        }
    }

    fn preferred_segments(&self, options: &PutOptions, writer: &str) -> Vec<SegmentId> {
        if options.preferred_segments.is_empty() && !options.prefers_same_host {
            return Vec::new();
        }
        let closeness = |name| {
            let listed = options.preferred_segments.iter().position(|it| it == name);
            let is_near = options.prefers_same_host && host_of(name) == host_of(writer);
            listed.or(is_near.then_some(usize::MAX - usize::from(name == writer)))
        };
        let segments = self.pool.segments();
        let mut close: Vec<_> =
            segments.filter_map(|(id, it)| Some((closeness(&it.mount.name)?, id))).collect();
        close.sort_unstable();
        close.into_iter().map(|(_, id)| id).collect()
    }

    /// Whether to delete the object would leave a hole for `len` bytes.
    pub(super) fn would_free(&self, id: ObjectId, len: u64) -> bool {
        self.pool.chain(self.objects.all[id].first_replica).any(|replica| {
            let Replica { segment: Some(segment), range, hold_count: 0, .. } =
                self.pool.replicas[replica]
            else {
                return false;
            };
            let ranges = &self.pool.segment(segment).ranges;
            let sides = [Side::Below, Side::Above].map(|side| ranges.neighbour(range, side));
            let holes = sides.into_iter().flatten().filter(|&it| ranges.owner(it).is_none());
            holes.chain([range]).map(|it| ranges.span(it).len).sum::<u64>() >= padded(len)
        })
    }

    pub(super) fn allocate_replicas(
        &mut self,
        len: u64,
        group: Option<GroupId>,
        wish: &mut Wish,
    ) -> Outcome<Vec<ReplicaId>> {
        let (mut replicas, mut taken) = (Vec::new(), Vec::new());
        while replicas.len() < wish.replica_count && len < wish.refused_lens[replicas.len()] {
            match self.find_room(Need { len, preferred: &wish.preferred, taken: &taken, group }) {
                Some(segment) => {
                    replicas.extend(self.pool.allocate(segment, len));
                    taken.push(segment);
                }
                None => wish.refused_lens[replicas.len()] = len,
            }
        }
        match replicas.is_empty() {
            false => Ok(replicas),
            true if self.pool.segments().any(|(_, it)| it.mount.len >= padded(len)) => {
                Err(Refusal::NoSpace)
            }
            true => Err(Refusal::NoSegment),
        }
    }
}
