//! The first phase of a put.

use super::{
    LineId, State,
    commit::Put,
    invalid,
    objects::Object,
    operations::{Draft, Purpose},
    placement::Wish,
};
use crate::protocol::{Item, KEY_LEN_MAX, Outcome, Placed, Placement, PutOptions, SoftPin};

impl State {
    pub(super) fn reserve(
        &mut self,
        line: LineId,
        items: &[Item<'_>],
        options: &PutOptions,
        mut wish: Wish,
    ) -> Outcome<Placement> {
        let mut draft = self.start_draft(line)?;
        let pin_max = self.policy.soft_pin_max;
        if matches!(options.soft_pin, SoftPin::On(Some(time)) if time > pin_max) {
            return Err(invalid(format!("a soft pin may last {pin_max:?} at most")));
        }
        let replaced = items.iter().filter(|_| options.replaces);
        let replaced = replaced.map(|item| self.objects.hash(item.key)).collect();
        let mut put = Put { replica_counts: Vec::new(), soft_pin: options.soft_pin, replaced };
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
        draft.operation.purpose = Purpose::Put(put);
        Ok(self.start(line, draft, self.policy.put_timeout))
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
        let first = self.objects.find(key).filter(|_| !options.replaces);
        if let Some(id) = first.filter(|&id| !self.is_hidden(id)) {
            self.touch(id);
            return Ok(Placed { len, replicas: Vec::new() });
        }
        let own_group = self.objects.group(group);
        let mut replicas = self.allocate_replicas(len, own_group, wish);
        let old = replicas.is_err().then(|| self.objects.find(key)).flatten();
        let old = old.filter(|&old| self.would_free(old, len, wish));
        let id = self.objects.all.insert(Object::new(key, len));
        if !group.is_empty() {
            self.objects.join_named(id, group);
        }
        // A replacement has no key until it is whole, unless it needs the old object's very room.
        if let Some(old) = old {
            self.succeed(id, old);
            wish.forget_refusals();
            replicas = self.allocate_replicas(len, self.objects.all[id].group, wish);
        }
        let replicas = replicas.inspect_err(|_| drop(self.delete(id)))?;
        let object = &mut self.objects.all[id];
        object.is_hard_pinned |= options.is_hard_pinned;
        object.replica_count = replicas.len().try_into().unwrap_or(u8::MAX);
        replicas.iter().for_each(|&replica| self.add_replica(id, replica));
        if !options.replaces {
            // To the writer, a hidden value is none.
            if let Some(hidden) = first.and_then(|_| self.objects.find(key)) {
                self.delete(hidden);
            }
            self.objects.list(id);
        }
        draft.operation.held.extend(&replicas);
        Ok(self.place_in(draft, len, replicas.into_iter()))
    }
}
