//! The first phase of a put.

use super::{
    LineId, State, commit::Put, invalid, objects::Object, operations::Draft, placement::Wish,
};
use crate::protocol::{
    Item, KEY_LEN_MAX, Outcome, PREFERENCE_COUNT_MAX, Placed, Placement, PutOptions, SoftPin,
};

impl State {
    pub(super) fn reserve(
        &mut self,
        line: LineId,
        items: &[Item<'_>],
        options: &PutOptions,
        writer: &str,
    ) -> Outcome<Placement> {
        let mut draft = self.start_draft(line)?;
        self.check(options)?;
        let mut wish = self.wish(options, writer);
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

    fn check(&self, options: &PutOptions) -> Outcome<()> {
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
        Ok(())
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
            wish.forget_refusals();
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
}
