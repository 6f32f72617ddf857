//! Learning which objects are worth keeping.
//!
//! Time is measured in bytes stored, so the pace of requests does not matter. A key's *class* is
//! how often it was wanted again. For each class we count at what ages its keys are wanted, evicted
//! ones too, of which we keep *shadow entries*. That gives, for a class and an age, the hits to be
//! expected for the space and time that keeping the object would take: its *hit density*. Until
//! enough is learnt, all densities are equal, and the longest unused object goes.

pub(super) const CLASS_COUNT: usize = 4;
/// There are two buckets for each doubling of age.
const BUCKET_COUNT: usize = 128;

// The next three are divisors of the pool's capacity.
/// Uses that follow each other within this age count as one, such as a lookup and its reads.
const BURST_PARTS: u64 = 32;
/// An object is spared for this long after a use, whatever its hit density.
const GRACE_PARTS: u64 = 16;
const REVIEW_PARTS: u64 = 8;
/// What is left of the counts after a review. They halve in 16 turnovers of the pool.
const RETENTION: f64 = 0.9946;

/// Before this many turnovers, late hits have had no time to come.
const TURNOVER_COUNT_MIN: u64 = 2;
const HIT_COUNT_MIN: u64 = 256;

const SHADOW_SET_COUNT: usize = 1 << 20;
const SHADOW_SET_LEN: usize = 4;
/// A shadow entry is a word: from the top a part of its key's hash, its class, and its last use in
/// pages.
const SHADOW_TIME_BITS: u32 = 40;
const SHADOW_TAG_SHIFT: u32 = SHADOW_TIME_BITS + CLASS_COUNT.ilog2();
const PAGE_BITS: u32 = 12;

/// What is remembered of a key.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Use {
    pub(super) class: u8,
    pub(super) at: u64,
}

pub(super) struct History {
    clock: u64,
    reviewed_at: u64,
    hit_count: u64,
    classes: Vec<Class>,
    /// Empty until the first eviction. Zero is no entry.
    shadows: Vec<[u64; SHADOW_SET_LEN]>,
}

#[derive(Clone)]
struct Class {
    entry_count: f64,
    /// The hits in each bucket of age.
    hit_counts: [f64; BUCKET_COUNT],
    hit_densities: [f64; BUCKET_COUNT],
}

impl History {
    pub(super) fn age(&self, last: Use) -> u64 {
        self.clock.wrapping_sub(last.at)
    }

    pub(super) fn hit_density(&self, last: Use, capacity: u64) -> f64 {
        match self.age(last) {
            _ if self.hit_count < HIT_COUNT_MIN || self.clock / TURNOVER_COUNT_MIN < capacity => {
                0.0
            }
            age if age < capacity / GRACE_PARTS => f64::MAX,
            age => self.classes[usize::from(last.class)].hit_densities[bucket(age)],
        }
    }

    /// A stored key is wanted again.
    pub(super) fn reuse(&mut self, last: Use, capacity: u64) -> Use {
        let (age, mut class) = (self.age(last), last.class);
        if age >= capacity / BURST_PARTS {
            self.classes[usize::from(class)].hit_counts[bucket(age)] += 1.0;
            self.hit_count += 1;
            class += u8::from(usize::from(class) + 1 < CLASS_COUNT);
            self.classes[usize::from(class)].entry_count += 1.0;
        }
        self.now(class)
    }

    /// A key that is not stored is wanted.
    pub(super) fn miss(&mut self, hash: u64, capacity: u64) {
        if let Some(last) = self.take_shadow(hash) {
            let last = self.reuse(last, capacity);
            self.remember_evicted(hash, last);
        }
    }

    /// A key is stored with `len` bytes.
    pub(super) fn admit(&mut self, hash: u64, len: u64, capacity: u64) -> Use {
        let known = self.take_shadow(hash).map(|last| self.reuse(last, capacity));
        self.classes[0].entry_count += f64::from(known.is_none());
        self.clock = self.clock.wrapping_add(len);
        if self.clock.wrapping_sub(self.reviewed_at) >= capacity / REVIEW_PARTS {
            self.reviewed_at = self.clock;
            self.classes.iter_mut().for_each(Class::review);
        }
        self.now(known.map_or(0, |last| last.class))
    }

    /// A key is evicted. It takes the place of the oldest shadow entry of its set.
    pub(super) fn remember_evicted(&mut self, hash: u64, Use { class, at }: Use) {
        if self.shadows.is_empty() {
            self.shadows = vec![[0; SHADOW_SET_LEN]; SHADOW_SET_COUNT];
        }
        let (clock, set) = (self.clock, &mut self.shadows[shadow_set(hash)]);
        let staleness = |shadow: &&mut u64| (**shadow == 0, shadow_age(**shadow, clock));
        if let Some(oldest) = set.iter_mut().max_by_key(staleness) {
            let time = at >> PAGE_BITS & ((1 << SHADOW_TIME_BITS) - 1);
            *oldest =
                shadow_tag(hash) << SHADOW_TAG_SHIFT | u64::from(class) << SHADOW_TIME_BITS | time;
        }
    }

    /// A use that is later than every earlier one.
    pub(super) fn now(&mut self, class: u8) -> Use {
        self.clock = self.clock.wrapping_add(1);
        Use { class, at: self.clock }
    }

    fn take_shadow(&mut self, hash: u64) -> Option<Use> {
        let set = self.shadows.get_mut(shadow_set(hash))?;
        let is_it = |shadow: &&mut u64| **shadow >> SHADOW_TAG_SHIFT == shadow_tag(hash);
        let shadow = std::mem::take(set.iter_mut().find(is_it)?);
        let class = u8::try_from((shadow >> SHADOW_TIME_BITS) % CLASS_COUNT as u64).ok()?;
        Some(Use { class, at: self.clock.wrapping_sub(shadow_age(shadow, self.clock)) })
    }
}

impl Class {
    /// Recomputes the hit densities. That of an age assumes the best age to keep an object until.
    fn review(&mut self) {
        let mut waiting = self.entry_count.max(self.hit_counts.iter().sum());
        let costs: [f64; BUCKET_COUNT] = std::array::from_fn(|bucket| {
            waiting -= self.hit_counts[bucket];
            (waiting + self.hit_counts[bucket] / 2.0) * bucket_width(bucket)
        });
        let end = self.hit_counts.iter().rposition(|&count| count > 0.0).map_or(0, |last| last + 1);
        for (start, best) in self.hit_densities.iter_mut().enumerate().take(end) {
            let (mut hits, mut cost) = (0.0, 0.0);
            *best = (start..end).fold(0.0, |best: f64, bucket| {
                hits += self.hit_counts[bucket];
                cost += costs[bucket];
                if cost > 0.0 { best.max(hits / cost) } else { best }
            });
        }
        self.entry_count *= RETENTION;
        self.hit_counts.iter_mut().for_each(|count| *count *= RETENTION);
    }
}

impl Default for History {
    fn default() -> Self {
        let class = Class { entry_count: 0.0, hit_counts: [0.0; _], hit_densities: [0.0; _] };
        Self {
            clock: 0,
            reviewed_at: 0,
            hit_count: 0,
            classes: vec![class; CLASS_COUNT],
            shadows: Vec::new(),
        }
    }
}

fn bucket(age: u64) -> usize {
    let power = age.max(2).ilog2();
    2 * power as usize + usize::from(age >> (power - 1) & 1 == 1)
}

fn bucket_width(bucket: usize) -> f64 {
    (1u64 << (bucket / 2)) as f64 / 2.0
}

fn shadow_set(hash: u64) -> usize {
    usize::try_from(hash % SHADOW_SET_COUNT as u64).unwrap_or(0)
}

/// The part of a hash that a shadow entry keeps. It is never zero.
fn shadow_tag(hash: u64) -> u64 {
    (hash >> SHADOW_TAG_SHIFT).max(1)
}

fn shadow_age(shadow: u64, clock: u64) -> u64 {
    ((clock >> PAGE_BITS).wrapping_sub(shadow) & ((1 << SHADOW_TIME_BITS) - 1)) << PAGE_BITS
}
