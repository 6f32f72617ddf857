//! The promise: a read gives exactly the bytes that were put under its key, and never a value that
//! was removed or replaced before the read began.

use crate::world::World;
use fastrand::Rng;
use std::{collections::BTreeMap, time::Duration};

/// How often each kind of event happened.
pub(crate) type Tally = BTreeMap<&'static str, u64>;

#[derive(Default)]
pub(crate) struct Checker {
    values: Vec<Value>,
    pub(crate) tally: Tally,
    /// The faults so far, to show after a failure.
    pub(crate) faults: Vec<String>,
}

struct Value {
    key: String,
    bytes: Vec<u8>,
    /// When the value's put succeeded, or it was first read. A failed put's value may arrive at any
    /// time.
    known_at: Option<Duration>,
    /// When its put returned, or its writer died. Until then the put may store it a second time.
    put_ended_at: Option<Duration>,
    /// When a removal that began after both succeeded.
    gone_at: Option<Duration>,
}

impl World {
    pub(crate) fn count(&mut self, event: &'static str, count: u64) {
        *self.checker.tally.entry(event).or_default() += count;
    }

    /// Makes bytes that no other value has. They begin with the value's number.
    pub(crate) fn new_value(&mut self, key: &str, len: usize) -> Vec<u8> {
        let number = self.checker.values.len();
        let mut bytes = vec![0; len];
        Rng::with_seed(number as u64).fill(&mut bytes);
        bytes[..size_of::<usize>()].copy_from_slice(&number.to_le_bytes());
        let value = Value {
            key: key.into(),
            bytes: bytes.clone(),
            known_at: None,
            put_ended_at: None,
            gone_at: None,
        };
        self.checker.values.push(value);
        bytes
    }

    pub(crate) fn record_put(&mut self, key: &str, bytes: &[u8]) {
        let now = self.now;
        self.value(key, bytes).known_at.get_or_insert(now);
    }

    pub(crate) fn record_end_of_put(&mut self, key: &str, bytes: &[u8]) {
        let now = self.now;
        self.value(key, bytes).put_ended_at = Some(now);
    }

    pub(crate) fn record_read(&mut self, key: &str, bytes: &[u8], began_at: Duration) {
        self.record_put(key, bytes);
        let Value { known_at, gone_at, .. } = self.value(key, bytes);
        assert!(
            gone_at.is_none_or(|gone_at| began_at <= gone_at),
            "{key} gave a value from {known_at:?} at {began_at:?}, which went at {gone_at:?}"
        );
        self.count("read", 1);
    }

    /// A call that began at `began_at` has removed or replaced the values of some keys.
    pub(crate) fn record_removal(&mut self, is_among: impl Fn(&str) -> bool, began_at: Duration) {
        let is_hit = |value: &&mut Value| {
            [value.known_at, value.put_ended_at].iter().all(|it| it.is_some_and(|it| it < began_at))
                && (value.gone_at.is_none() && is_among(&value.key))
        };
        self.checker.values.iter_mut().filter(is_hit).for_each(|it| it.gone_at = Some(self.now));
    }

    fn value(&mut self, key: &str, bytes: &[u8]) -> &mut Value {
        let number = bytes.first_chunk().map(|head| usize::from_le_bytes(*head));
        let value = number.and_then(|number| self.checker.values.get_mut(number));
        let value = value.filter(|value| value.key == key && value.bytes == bytes);
        value.unwrap_or_else(|| panic!("{key} gave bytes that were never put under it"))
    }
}
