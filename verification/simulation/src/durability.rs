//! The promise: once faults stop, an object that was acknowledged, and neither evicted nor removed,
//! can be read if its holders live. The one excuse is a ledger that was dropped, and counted,
//! because the masters' state was lost.
//!
//! Each client keeps some pinned objects under keys that no other client uses.

use crate::{
    workload::{put_values, read, remove},
    world::{Pid, World, ms, now, random, world},
};
use kvferry_store::{PutOptions, SoftPin, Store};
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

const KEY_COUNT_MAX: usize = 16;
pub(crate) const VALUE_LEN: usize = 24;

#[derive(Default)]
pub(crate) struct Debts {
    pub(crate) keys: Vec<String>,
    by_key: BTreeMap<String, Debt>,
    /// When each holder last had its ledger dropped.
    pub(crate) dropped_at: BTreeMap<Pid, Duration>,
    pub(crate) was_state_lost: bool,
    pub(crate) term_began_at: Duration,
}

/// An object that the pool owes its writer.
struct Debt {
    /// The value that was acknowledged, and those of later upserts that failed.
    values: Vec<Vec<u8>>,
    /// Those whose memory has had one of them.
    holders: BTreeSet<Pid>,
    since: Duration,
    /// A plain put need not outlast its master.
    is_durable: bool,
}

/// One call of a client, whose own `keys` are few.
pub(crate) fn call(store: &Store, keys: &mut Vec<String>) {
    let (mut options, since) = (PutOptions::default(), now());
    options.replaces = !keys.is_empty() && random(|it| it.bool());
    if !options.replaces {
        let Some(key) = world(World::new_key) else { return };
        keys.push(key);
    }
    let at = if options.replaces { random(|it| it.usize(..keys.len())) } else { keys.len() - 1 };
    // If the client dies in the call, nobody knows what became of the object.
    let (key, earlier) = (keys[at].clone(), world(|it| it.debts.by_key.remove(&keys[at])));
    if options.replaces && random(|it| it.u8(..4) == 0) {
        return remove(store, &[keys.swap_remove(at)]);
    }
    (options.is_hard_pinned, options.replica_count) = random(|it| (it.bool(), it.usize(1..3)));
    options.soft_pin = SoftPin::On(Some(ms(3_600_000)));
    let values = vec![world(|it| it.new_value(&key, VALUE_LEN))];
    let is_stored = put_values(store, std::slice::from_ref(&key), &values, &options) == 1;
    let is_durable = options.is_hard_pinned || options.replaces;
    let debt = match earlier {
        _ if is_stored => Debt { values, holders: BTreeSet::new(), since, is_durable },
        Some(earlier) => Debt { values: [earlier.values, values].concat(), ..earlier },
        None => return,
    };
    world(|it| it.add_debt(key, debt));
}

pub(crate) fn check_that_nothing_is_lost(store: &Store) {
    for (key, debt) in world(|it| std::mem::take(&mut it.debts.by_key)) {
        if !world(|it| it.excuses(&debt)) {
            assert_eq!(
                read(store, std::slice::from_ref(&key)),
                1,
                "{key} of {:?} is lost",
                debt.since
            );
            world(|it| it.count("kept", 1));
        }
    }
}

impl World {
    fn new_key(&mut self) -> Option<String> {
        let key = format!("p{}", self.debts.keys.len());
        (self.debts.keys.len() < KEY_COUNT_MAX).then(|| self.debts.keys.push(key.clone()))?;
        Some(key)
    }

    fn add_debt(&mut self, key: String, mut debt: Debt) {
        let holders =
            self.segments.iter().filter(|it| debt.values.iter().any(|value| it.1.has_had(value)));
        debt.holders.extend(holders.map(|it| *it.0));
        self.debts.by_key.insert(key, debt);
    }

    /// The holder says that others have all its objects, so its end excuses nothing.
    pub(crate) fn note_drained(&mut self, holder: Pid) {
        self.count("drained", 1);
        self.segments.get_mut(&holder).into_iter().for_each(|it| it.wipe());
        for (key, mut debt) in std::mem::take(&mut self.debts.by_key) {
            if self.debts.dropped_at.is_empty() {
                debt.holders.remove(&holder);
            }
            self.add_debt(key, debt);
        }
    }

    fn excuses(&self, debt: &Debt) -> bool {
        let Debts { dropped_at, was_state_lost, term_began_at, .. } = &self.debts;
        let was_dropped =
            |pid| *was_state_lost && dropped_at.get(pid).is_some_and(|&it| debt.since < it);
        debt.holders.iter().any(|pid| self.processes[*pid].is_dead || was_dropped(pid))
            || !debt.is_durable && debt.since < *term_began_at
    }
}
