//! The two phases of a put.

use super::{
    LineId, State,
    eviction::Need,
    invalid, later,
    objects::{GroupId, Object, ObjectId},
    operations::Draft,
    pool::{Replica, ReplicaId, SegmentId, padded},
};
use crate::protocol::{
    Item, KEY_LEN_MAX, Outcome, PREFERENCE_COUNT_MAX, Placed, Placement, PutOptions,
    REPLICA_COUNT_MAX, Refusal, SoftPin,
};
use hashbrown::HashSet;
use kvferry_core::{host::HostName, ranges::Side};

pub(super) struct Put {
    /// For each object, how many of the operation's replicas are its own.
    replica_counts: Vec<usize>,
    soft_pin: SoftPin,
}

/// Where the objects of one put are to go.
struct Wish {
    preferred: Vec<SegmentId>,
    replica_count: usize,
    /// By the number of replicas that an object had by then, the least that found no room.
    refused_lens: [u64; REPLICA_COUNT_MAX],
}

impl State {
    pub(super) fn reserve(
        &mut self,
        line: LineId,
        items: &[Item<'_>],
        options: &PutOptions,
        writer: &str,
    ) -> Outcome<Placement> {
        let mut draft = self.start_draft(line)?;
        let pin_max = self.policy.soft_pin_max;
        match options.soft_pin {
            _ if options.replica_count == 0 => return Err(invalid("a put needs a replica")),
            _ if options.preferred_segments.len() > PREFERENCE_COUNT_MAX => {
                return Err(invalid(format!(
                    "a put may prefer {PREFERENCE_COUNT_MAX} segments at most"
                )));
            }
            SoftPin::On(Some(time)) if time > pin_max => {
                return Err(invalid(format!("a soft pin may last {pin_max:?} at most")));
            }
            _ => {}
        }
        let mut wish = Wish {
            preferred: self.preferred_segments(options, writer),
            replica_count: options.replica_count.min(REPLICA_COUNT_MAX),
            refused_lens: [u64::MAX; _],
        };
        let mut put = Put { replica_counts: Vec::new(), soft_pin: options.soft_pin };
        // Those that are there already must not make room for the rest of this very batch.
        let there =
            items.iter().filter_map(|it| self.objects.find(it.key).filter(|_| !options.replaces));
        let there: Vec<_> =
            there.flat_map(|id| self.pool.chain(self.objects.all[id].first_replica)).collect();
        there.iter().for_each(|&replica| self.hold(replica));
        self.futile_step_count = 0;
        for item in items {
            let placed = self.reserve_item(&mut draft, item, options, &mut wish);
            put.replica_counts.extend(placed.iter().map(|it| it.replicas.len()).filter(|&n| n > 0));
            draft.placement.objects.push(placed);
        }
        there.into_iter().rev().for_each(|replica| self.let_go(replica));
        draft.operation.put = Some(put);
        Ok(self.start(line, draft, self.policy.put_timeout))
    }

    fn preferred_segments(&self, options: &PutOptions, writer: &str) -> Vec<SegmentId> {
        if options.preferred_segments.is_empty() && !options.prefers_same_host {
            return Vec::new();
        }
        let host = |name| HostName::parse(name).map_or(name, |name| name.host);
        let closeness = |name| {
            let listed = options.preferred_segments.iter().position(|it| it == name);
            let is_near = options.prefers_same_host && host(name) == host(writer);
            listed.or(is_near.then_some(usize::MAX - usize::from(name == writer)))
        };
        let segments = self.pool.segments();
        let mut close: Vec<_> =
            segments.filter_map(|(id, it)| Some((closeness(&it.mount.name)?, id))).collect();
        close.sort_unstable();
        close.into_iter().map(|(_, id)| id).collect()
    }

    fn reserve_item(
        &mut self,
        draft: &mut Draft,
        &Item { key, len, group }: &Item<'_>,
        options: &PutOptions,
        wish: &mut Wish,
    ) -> Outcome<Placed> {
        if key.is_empty() || len == 0 || key.len().max(group.len()) > KEY_LEN_MAX {
            return Err(invalid("a value must have bytes, and a key from 1 byte to 1 MiB"));
        }
        if let Some(id) = self.objects.find(key).filter(|_| !options.replaces) {
            self.touch(id);
            return Ok(Placed { len, replicas: Vec::new() });
        }
        let own_group = self.objects.group(group);
        let mut replicas = self.allocate_replicas(len, own_group, wish);
        let old = replicas.is_err().then(|| self.objects.find(key)).flatten();
        let old = old.filter(|&old| self.would_free(old, len));
        let id = self.objects.all.insert(Object::new(key, len, None));
        if !group.is_empty() {
            self.objects.join_named(id, group);
        }
        // A replacement has no key until it is whole, unless it needs the old object's very room.
        if let Some(old) = old {
            self.succeed(id, old);
            wish.refused_lens = [u64::MAX; _];
            replicas = self.allocate_replicas(len, self.objects.all[id].group, wish);
        }
        let replicas = replicas.inspect_err(|_| drop(self.delete(id)))?;
        self.objects.all[id].first_replica = replicas.first().copied();
        self.objects.all[id].is_hard_pinned |= options.is_hard_pinned;
        for (at, &replica) in replicas.iter().enumerate() {
            let replica = &mut self.pool.replicas[replica];
            (replica.object, replica.next_of_object) = (Some(id), replicas.get(at + 1).copied());
        }
        if !options.replaces {
            self.objects.list(id);
        }
        draft.operation.held.extend(&replicas);
        Ok(self.place_in(draft, len, replicas.into_iter()))
    }

    /// Whether to delete the object would leave a hole for `len` bytes.
    fn would_free(&self, id: ObjectId, len: u64) -> bool {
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

    fn allocate_replicas(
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

    /// Gives an outcome for each object that had replicas to fill.
    pub(super) fn commit(&mut self, line: LineId, failed: Vec<u32>) -> Outcome<Vec<Outcome<()>>> {
        let (slot, operation) = self.operations.take(line).ok_or(Refusal::Lost)?;
        let holder = |position: u32| operation.holders.get(position as usize).copied();
        let failed: HashSet<_> = failed.into_iter().filter_map(holder).collect();

        let put = operation.put.as_ref();
        let outcomes = put.map(|put| self.store_filled(put, &operation.held, &failed));
        self.settle(slot, operation, |segment| failed.contains(&segment));
        outcomes.ok_or(Refusal::Lost)
    }

    fn store_filled(
        &mut self,
        put: &Put,
        mut held: &[ReplicaId],
        failed: &HashSet<SegmentId>,
    ) -> Vec<Outcome<()>> {
        let is_filled = |id: &&ReplicaId| {
            self.pool.replicas[**id].segment.is_some_and(|segment| !failed.contains(&segment))
        };
        let one_filled = |&count: &usize| held.split_off(..count)?.iter().find(is_filled).copied();
        let filled: Vec<_> = put.replica_counts.iter().map(one_filled).collect();
        // One with no object was replaced, perhaps by a later item of this put.
        let object_of = |state: &Self, replica: &ReplicaId| state.pool.replicas[*replica].object;
        for replica in filled.iter().flatten() {
            object_of(self, replica).into_iter().for_each(|id| self.store(id, put.soft_pin));
        }
        // The whole batch is of one age, and as in `settle` its later blocks are a little older.
        for replica in filled.iter().flatten().rev() {
            if let Some(id) = object_of(self, replica) {
                let now = self.history.now(self.last_use(id).class);
                self.set_last_use(id, now);
            }
        }
        filled.into_iter().map(|replica| replica.map(drop).ok_or(Refusal::Lost)).collect()
    }

    fn store(&mut self, id: ObjectId, soft_pin: SoftPin) {
        match self.objects.find(&self.objects.all[id].key) {
            Some(old) if old != id => self.succeed(id, old),
            Some(_) => {}
            None => self.objects.list(id),
        }
        let Object { key, len, soft_pin_end, .. } = &self.objects.all[id];
        let soft_pin_end = match soft_pin {
            SoftPin::Inherited => *soft_pin_end,
            SoftPin::Off => 0,
            SoftPin::On(time) => later(self.now, time.unwrap_or(self.policy.soft_pin)),
        };
        self.counters.note_value(*len);
        let first_use = self.history.admit(self.objects.hash(key), *len, self.pool.capacity());
        self.set_last_use(id, first_use);
        self.change(id, |object| (object.is_stored, object.soft_pin_end) = (true, soft_pin_end));
    }

    /// Gives `heir` the key, the lease, the pins, the group and the history of `old`, which ends.
    fn succeed(&mut self, heir: ObjectId, old: ObjectId) {
        if let (None, Some(group)) = (self.objects.all[heir].group, self.objects.all[old].group) {
            self.objects.join(heir, group);
        }
        let (last, old) = (self.last_use(old), self.delete(old));
        if old.is_stored {
            self.history.bury(self.objects.hash(&old.key), last);
        }
        self.objects.list(heir);
        self.change(heir, |heir| {
            heir.lease_end = heir.lease_end.max(old.lease_end);
            heir.soft_pin_end = old.soft_pin_end;
            heir.is_hard_pinned |= old.is_hard_pinned;
        });
    }
}
