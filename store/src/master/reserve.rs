//! The first phase of a put.

use super::{
    ConnectionId, State,
    commit::Put,
    invalid,
    objects::Object,
    operations::{Draft, Purpose},
    placement::Preferences,
    waits::Barrier,
};
use crate::protocol::{
    Item, KEY_LEN_MAX, Outcome, Placed, PutOptions, Refusal, Reply, SoftPin, Stamp,
};

impl State {
    pub(super) fn reserve(
        &mut self,
        connection: ConnectionId,
        items: &[Item<'_>],
        options: &PutOptions,
        mut preferences: Preferences,
    ) -> Outcome<(Reply, Barrier)> {
        let mut draft = self.start_draft(connection)?;
        let pin_max = self.policy.soft_pin_max;
        if matches!(options.soft_pin, SoftPin::On(Some(time)) if time > pin_max) {
            return Err(invalid(format!("a soft pin may last {pin_max:?} at most")));
        }
        let replaced = items.iter().filter(|_| options.replaces);
        let mut put = Put {
            replica_counts: Vec::new(),
            soft_pin: options.soft_pin,
            replaced: replaced.map(|item| self.objects.hash(item.key)).collect(),
            is_durable: options.is_hard_pinned || options.replaces || !self.policy.evicts,
        };
        // The present values of its keys must not make space for this very batch, which may fail.
        let there = items.iter().filter_map(|it| self.objects.find(it.key));
        let there: Vec<_> =
            there.flat_map(|id| self.pool.chain(self.objects.all[id].first_replica)).collect();
        there.iter().for_each(|&replica| self.hold(replica));
        // A durable put that finds a value succeeds on the strength of that value's records.
        let relied_on = there.iter().filter(|_| put.is_durable && !options.replaces);
        let relied_on = relied_on.filter_map(|&it| self.pool.replicas[it].segment).collect();
        self.futile_step_count = 0;
        let stamp = self.next_stamp();
        for item in items {
            let placed = self.reserve_item(&mut draft, (item, stamp), options, &mut preferences);
            put.replica_counts.extend(placed.iter().map(|it| it.replicas.len()).filter(|&n| n > 0));
            draft.placement.objects.push(placed);
        }
        there.into_iter().rev().for_each(|replica| self.let_go(replica));
        draft.operation.purpose = Purpose::Put(put);
        Ok((
            Reply::Placed(self.start(connection, draft, self.policy.put_timeout)),
            Barrier::Space(relied_on),
        ))
    }

    /// `stamp` names the put.
    fn reserve_item(
        &mut self,
        draft: &mut Draft,
        (&Item { key, len, group }, stamp): (&Item<'_>, Stamp),
        options: &PutOptions,
        preferences: &mut Preferences,
    ) -> Outcome<Placed> {
        if key.is_empty() || len == 0 || key.len().max(group.len()) > KEY_LEN_MAX {
            return Err(invalid("a value must have bytes, and a key from 1 byte to 1 MiB"));
        }
        let first = self.objects.find(key);
        // Another's unfinished put may yet fail, so this one writes a value of its own.
        let is_relied_on = |it: &Object| !options.replaces && (it.is_stored || it.version == stamp);
        if let Some(id) = first.filter(|&id| is_relied_on(&self.objects.all[id])) {
            if !self.is_hidden(id) {
                self.touch(id);
                return Ok(Placed { len, replicas: Vec::new() });
            }
            self.may_supersede(id).then_some(()).ok_or(Refusal::Unavailable)?;
        } else if !options.replaces && self.member_list.awaited_count() > 0 {
            // A holder that has yet to come may have a value, which must stay.
            return Err(Refusal::Unavailable);
        }
        // The master and the holder each keep the key, so long keys must count against the pool.
        let space = len.max((key.len() + group.len()) as u64);
        let replicas = self.allocate_replicas(space, self.objects.group(group), preferences)?;
        let id = self.objects.all.insert(Object::new(key, len));
        if !group.is_empty() {
            self.objects.join_named(id, group);
        }
        let object = &mut self.objects.all[id];
        (object.version, object.is_hard_pinned) = (stamp, options.is_hard_pinned);
        object.replica_count = replicas.len().try_into().unwrap_or(u8::MAX);
        replicas.iter().for_each(|&replica| self.add_replica(id, replica));
        if first.is_none() && !options.replaces {
            self.objects.list(id);
        }
        draft.operation.held.extend(&replicas);
        Ok(self.place_in(draft, len, replicas.into_iter()))
    }
}
