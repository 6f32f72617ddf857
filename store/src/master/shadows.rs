//! *Shadow entries*: what is remembered of four million keys that are not stored, in a word each.

use super::history::{Profile, Use};

const SET_COUNT: usize = 1 << 20;
const SET_LEN: usize = 4;

// From the top, a word has a part of its key's hash, a flag, a profile, and a time in pages.
const TIME_BITS: u32 = 38;
const TIME_MASK: u64 = (1 << TIME_BITS) - 1;
const AWAITED_SHIFT: u32 = TIME_BITS + u8::BITS;
const TAG_SHIFT: u32 = AWAITED_SHIFT + 1;
const PAGE_BITS: u32 = 12;

#[derive(Clone, Copy)]
pub(super) struct Shadow {
    pub(super) last: Use,
    /// Whether the last use was a miss, which the key's put is expected to follow.
    pub(super) is_awaited: bool,
}

/// Empty until the first eviction. Zero is no entry.
#[derive(Default)]
pub(super) struct Shadows(Vec<[u64; SET_LEN]>);

impl Shadows {
    pub(super) fn insert(&mut self, hash: u64, shadow: Shadow, now: u64) {
        if self.0.is_empty() {
            self.0 = vec![[0; SET_LEN]; SET_COUNT];
        }
        self.insert_if_in_use(hash, shadow, now);
    }

    /// The entry takes the place of the oldest of its set.
    pub(super) fn insert_if_in_use(&mut self, hash: u64, shadow: Shadow, now: u64) {
        let staleness = |word: &&mut u64| (**word == 0, age(**word, now));
        let set = self.0.get_mut(set_of(hash));
        if let Some(oldest) = set.and_then(|set| set.iter_mut().max_by_key(staleness)) {
            *oldest = tag(hash) << TAG_SHIFT
                | u64::from(shadow.is_awaited) << AWAITED_SHIFT
                | u64::from(shadow.last.profile.0) << TIME_BITS
                | shadow.last.at >> PAGE_BITS & TIME_MASK;
        }
    }

    pub(super) fn take(&mut self, hash: u64, now: u64) -> Option<Shadow> {
        let set = self.0.get_mut(set_of(hash))?;
        let word = std::mem::take(set.iter_mut().find(|word| **word >> TAG_SHIFT == tag(hash))?);
        let [profile, ..] = (word >> TIME_BITS).to_le_bytes();
        let last =
            Use { profile: Profile(profile), at: (now >> PAGE_BITS << PAGE_BITS) - age(word, now) };
        Some(Shadow { last, is_awaited: word >> AWAITED_SHIFT & 1 == 1 })
    }
}

fn set_of(hash: u64) -> usize {
    usize::try_from(hash % SET_COUNT as u64).unwrap_or(0)
}

/// The part of a hash that an entry keeps. It is never zero.
fn tag(hash: u64) -> u64 {
    (hash >> TAG_SHIFT).max(1)
}

fn age(word: u64, now: u64) -> u64 {
    ((now >> PAGE_BITS).wrapping_sub(word) & TIME_MASK) << PAGE_BITS
}
