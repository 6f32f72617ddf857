//! Learning which objects are worth keeping.
//!
//! For each *class* of keys we count at what ages they are wanted again. That gives, for a class
//! and an age, the hits to be expected for the space and time that keeping an object would take:
//! its *hit density*. Time is measured in bytes that enter memory, so the pace of requests does not
//! matter. A *turnover* is as many bytes as memory and disks hold together. Until enough is learnt
//! all densities are equal, and the longest unused object goes.
//!
//! The sources:
//! - Hit density by class and age: Beckmann, Chen and Cidon, "LHD", NSDI 2018.
//! - Keeping an object only up to the best age: Gittins' index, 1979.
//! - Counting the uses of evicted keys too: the ghost entries of Megiddo and Modha's ARC, FAST
//!   2003.
//! - The last gap between uses as a class: Jiang and Zhang's LIRS, SIGMETRICS 2002.
//! - A conversation's turn as a class: Wang et al., "KVCache Cache in the Wild", USENIX ATC 2025.

use super::{
    forecast::{Cohort, Forecast},
    shadows::{Shadow, Shadows},
};
use crate::protocol::Misses;
use std::sync::Arc;

const CLASS_COUNT: usize = 15;
/// There are two buckets for each doubling of age.
const BUCKET_COUNT: usize = 128;

// The next three are divisors of the pool's memory.
/// Uses that follow each other within this age count as one, such as a lookup and its reads.
const BURST_PARTS: u64 = 32;
/// The densities are computed anew once in each *period*, which is this age at most.
const PERIOD_PARTS: u64 = 16;
/// A put within this age of its key's miss belongs to the same request.
const REQUEST_PARTS: u64 = 4;
/// For each hit, this many more keys are assumed never to return. If nearly all of a class's keys
/// return, noise could otherwise make its oldest seem certain to return, so that unwanted keys
/// would stay.
const DOUBT: f64 = 0.25;
/// The counts halve in this many turnovers of the pool.
const HALF_LIFE: f64 = 16.0;

/// Before this many turnovers, late hits have had no time to come.
const TURNOVER_COUNT_MIN: u64 = 2;
const HIT_COUNT_MIN: u64 = 256;
/// Leaves room for the uses of objects that were stored before the term began.
const CLOCK_START: u64 = 1 << 62;

/// What is remembered of a key.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Use {
    pub(super) profile: Profile,
    pub(super) at: u64,
}

/// How a key has been used, in one byte: a [`Gap`], a turn and a count. The default is a new key's.
///
/// The count is how often the key was wanted again. The turn also counts the requests that came
/// before the key's first in its conversation, so that a conversation's blocks share a class.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Profile(pub(super) u8);

/// The time between a key's last two uses, against a turnover of the pool.
#[derive(Clone, Copy)]
enum Gap {
    /// There was one use.
    None,
    BelowAQuarter,
    BelowOne,
    BelowFour,
    Longer,
}

/// The sizes that ages are held against.
#[derive(Clone, Copy, Default)]
pub(super) struct Room {
    pub(super) memory: u64,
    /// Memory and disks.
    pub(super) total: u64,
}

pub(super) struct History {
    clock: u64,
    room: Room,
    hit_count: u64,
    classes: Vec<Class>,
    /// The time in which the classes' counts arose. It fades as they do.
    counted_time: f64,
    densities: Arc<Densities>,
    shadows: Shadows,
    forecast: Forecast,
}

/// The hit densities of one period.
#[derive(Default)]
pub(super) struct Densities {
    computed_at: u64,
    burst: u64,
    /// By class and bucket of age. Empty until enough is learnt.
    table: Vec<[f32; BUCKET_COUNT]>,
    /// By class: whether hits are rarer within a burst than just after it.
    is_quiet_at_first: Vec<bool>,
}

#[derive(Clone)]
struct Class {
    entry_count: f64,
    burst_hit_count: f64,
    /// The hits in each bucket of age.
    hit_counts: [f64; BUCKET_COUNT],
}

impl Profile {
    const TURN_MAX: u8 = 5;
    const COUNT_MAX: u8 = 4;

    fn new(gap: Gap, turn: u8, count: u8) -> Self {
        let turns = gap as u8 * (Self::TURN_MAX + 1) + turn.min(Self::TURN_MAX);
        Self(turns * (Self::COUNT_MAX + 1) + count.min(Self::COUNT_MAX))
    }

    fn count(self) -> u8 {
        self.0 % (Self::COUNT_MAX + 1)
    }

    fn turn(self) -> u8 {
        self.0 / (Self::COUNT_MAX + 1) % (Self::TURN_MAX + 1)
    }

    /// Each gap has three classes, for early, middle and late turns. Where densities are equal, the
    /// lower class is evicted first.
    pub(super) fn class(self) -> u8 {
        let gap = self.0 / (Self::COUNT_MAX + 1) / (Self::TURN_MAX + 1);
        3 * gap + u8::from(self.turn() >= 2) + u8::from(self.turn() == Self::TURN_MAX)
    }

    /// The turn of a new key that follows this one in a lookup. If a prefix was wanted often and
    /// has not grown, it is shared between conversations, as a system prompt is.
    fn turn_of_next(self) -> u8 {
        if self.count() < Self::COUNT_MAX { self.turn() } else { 0 }
    }
}

impl Densities {
    /// The density of an object of `class` that was last used `at`.
    pub(super) fn of(&self, class: u8, at: u64) -> f32 {
        let age = self.computed_at.saturating_sub(at).max(self.burst);
        self.table.get(usize::from(class)).map_or(0.0, |by_age| by_age[bucket(age)])
    }
}

impl Room {
    /// The base-2 logarithm of a period's length.
    pub(super) fn period_bits(self) -> u8 {
        (self.memory / PERIOD_PARTS).max(1).ilog2().try_into().expect("it is below 64")
    }
}

impl History {
    pub(super) fn set_room(&mut self, room: Room) {
        self.room = room;
    }

    pub(super) fn densities(&self) -> &Arc<Densities> {
        &self.densities
    }

    pub(super) fn age(&self, last: Use) -> u64 {
        self.clock.saturating_sub(last.at)
    }

    /// Whether an object goes only when no other can, since it is likely to be used again at once.
    pub(super) fn is_spared(&self, last: Use) -> bool {
        let class = usize::from(last.profile.class());
        self.is_in_burst(last) && self.densities.is_quiet_at_first.get(class) != Some(&true)
    }

    /// Whether another use now would count as part of the `last`.
    fn is_in_burst(&self, last: Use) -> bool {
        self.age(last) < self.room.memory / BURST_PARTS
    }

    /// A key is wanted again. Returns its new profile.
    pub(super) fn reuse(&mut self, last: Use) -> Profile {
        let (age, is_in_burst, profile) = (self.age(last), self.is_in_burst(last), last.profile);
        let class = &mut self.classes[usize::from(profile.class())];
        if is_in_burst {
            class.burst_hit_count += 1.0;
            return profile;
        }
        class.hit_counts[bucket(age)] += 1.0;
        self.hit_count += 1;
        let gap = match age.saturating_mul(4) / self.room.total.max(1) {
            0 => Gap::BelowAQuarter,
            1..4 => Gap::BelowOne,
            4..16 => Gap::BelowFour,
            _ => Gap::Longer,
        };
        self.enter(Profile::new(gap, profile.turn() + 1, profile.count() + 1))
    }

    /// A key that is not stored is wanted, after one with the profile `before`. Returns its own.
    /// The pool holds `stored_count` objects.
    pub(super) fn miss(
        &mut self,
        hash: u64,
        before: Option<Profile>,
        stored_count: u64,
    ) -> Profile {
        let shadow = self.shadows.take(hash, self.clock);
        self.count_miss(shadow, stored_count);
        let last = self.recall(shadow, before);
        self.shadows.insert_if_in_use(hash, Shadow { last, is_awaited: true }, self.clock);
        last.profile
    }

    /// A key is stored. If a miss has just asked for it, that miss counts as its use.
    pub(super) fn admit(&mut self, hash: u64) -> Use {
        let shadow = self.shadows.take(hash, self.clock);
        let last = self.recall(shadow, None);
        if last.profile.count() == 0 {
            self.enter(last.profile);
        }
        last
    }

    /// Some bytes have entered memory.
    pub(super) fn advance(&mut self, len: u64) {
        self.clock = self.clock.saturating_add(len);
        let elapsed = self.clock - self.densities.computed_at;
        if elapsed >> self.room.period_bits() == 0 {
            return;
        }
        let burst = self.room.memory / BURST_PARTS;
        let has_learnt = self.hit_count >= HIT_COUNT_MIN
            && (self.clock - CLOCK_START) / TURNOVER_COUNT_MIN >= self.room.total;
        let learnt = self.classes.iter().filter(|_| has_learnt);
        let table: Vec<_> = learnt.map(|class| class.densities(bucket(burst))).collect();
        let is_quiet = |(class, densities): (&Class, &[f32; _])| {
            class.burst_hit_count / class.entry_count / (burst as f64)
                <= densities[bucket(burst)].into()
        };
        let is_quiet_at_first = self.classes.iter().zip(&table).map(is_quiet).collect();
        self.densities =
            Arc::new(Densities { computed_at: self.clock, burst, table, is_quiet_at_first });
        let retention = 0.5f64.powf(elapsed as f64 / self.room.total as f64 / HALF_LIFE);
        self.counted_time = (self.counted_time + elapsed as f64) * retention;
        self.forecast.forget_ranking();
        for Class { entry_count, burst_hit_count, hit_counts } in &mut self.classes {
            hit_counts
                .iter_mut()
                .chain([entry_count, burst_hit_count])
                .for_each(|count| *count *= retention);
        }
    }

    pub(super) fn remember_evicted(&mut self, hash: u64, last: Use) {
        self.shadows.insert(hash, Shadow { last, is_awaited: false }, self.clock);
    }

    /// A use that is later than every earlier one.
    pub(super) fn now(&mut self, profile: Profile) -> Use {
        self.clock = self.clock.saturating_add(1);
        Use { profile, at: self.clock }
    }

    pub(super) fn misses(&self) -> Misses {
        self.forecast.misses()
    }

    fn count_miss(&mut self, shadow: Option<Shadow>, stored_count: u64) {
        match shadow {
            Some(Shadow { last, is_awaited: true }) if self.is_in_request(last) => return,
            Some(Shadow { last, is_awaited: false }) => {
                if !self.forecast.is_ranked() {
                    self.forecast.rank(self.cohorts());
                }
                let (class, bucket) = (last.profile.class().into(), bucket(self.age(last)));
                self.forecast.count_evicted(class, bucket, stored_count);
            }
            _ => {}
        }
        self.forecast.count_miss();
    }

    /// Covers each class up to the oldest age that has been seen.
    fn cohorts(&self) -> Vec<Cohort> {
        let (mut cohorts, time) = (Vec::<Cohort>::new(), self.counted_time.max(1.0));
        let (first, last) = (bucket(self.densities.burst), bucket(self.clock - CLOCK_START));
        for (class, counts) in self.classes.iter().enumerate() {
            let (by_age, mut hit_density) = (self.densities.table.get(class), f32::MAX);
            for (bucket, cost) in counts.costs(0.0).into_iter().enumerate().take(last + 1) {
                if first <= bucket {
                    // An object reaches an age only if it is kept at all earlier ones.
                    hit_density = hit_density.min(by_age.map_or(0.0, |it| it[bucket]));
                }
                let object_count = cost / time;
                let goes_on = |it: &&mut Cohort| {
                    it.class == class && it.hit_density == hit_density && hit_density > 0.0
                };
                if let Some(cohort) = cohorts.last_mut().filter(goes_on) {
                    cohort.buckets.end += 1;
                    cohort.object_count += object_count;
                } else {
                    let buckets = bucket..bucket + 1;
                    cohorts.push(Cohort { class, buckets, hit_density, object_count });
                }
            }
        }
        cohorts
    }

    /// Whether a use now belongs to the same request as the miss that was the `last`.
    fn is_in_request(&self, last: Use) -> bool {
        self.age(last) < self.room.memory / REQUEST_PARTS
    }

    /// Counts a use of the key that had `shadow`, unless an earlier miss has.
    fn recall(&mut self, shadow: Option<Shadow>, before: Option<Profile>) -> Use {
        let profile = match shadow {
            Some(Shadow { last, is_awaited: true }) if self.is_in_request(last) => return last,
            Some(Shadow { last, is_awaited: true }) => last.profile,
            Some(Shadow { last, .. }) => self.reuse(last),
            None => Profile::new(Gap::None, before.map_or(0, Profile::turn_of_next), 0),
        };
        self.now(profile)
    }

    fn enter(&mut self, profile: Profile) -> Profile {
        self.classes[usize::from(profile.class())].entry_count += 1.0;
        profile
    }
}

impl Class {
    /// For each bucket of age, the objects that pass through it times the time that they take. For
    /// each hit, `doubt` more keys are assumed never to return.
    fn costs(&self, doubt: f64) -> [f64; BUCKET_COUNT] {
        let hit_count: f64 = self.hit_counts.iter().sum();
        let mut waiting = self.entry_count.max(hit_count) + doubt * hit_count;
        std::array::from_fn(|bucket| {
            waiting -= self.hit_counts[bucket];
            (waiting + self.hit_counts[bucket] / 2.0) * bucket_width(bucket)
        })
    }

    /// From the bucket `first` on. Each age's density is the best over all later ages at which the
    /// object could be evicted.
    #[expect(clippy::cast_possible_truncation, reason = "a density is an estimate")]
    fn densities(&self, first: usize) -> [f32; BUCKET_COUNT] {
        let costs = self.costs(DOUBT);
        let end = self.hit_counts.iter().rposition(|&count| count > 0.0).map_or(0, |last| last + 1);
        let mut densities = [0.0; BUCKET_COUNT];
        for (start, best) in densities.iter_mut().enumerate().take(end).skip(first) {
            let (mut hits, mut cost) = (0.0, 0.0);
            *best = (start..end).fold(0.0, |best: f64, bucket| {
                hits += self.hit_counts[bucket];
                cost += costs[bucket];
                if cost > 0.0 { best.max(hits / cost) } else { best }
            }) as f32;
        }
        densities
    }
}

impl Default for History {
    fn default() -> Self {
        Self {
            clock: CLOCK_START,
            room: Room::default(),
            hit_count: 0,
            classes: vec![
                Class { entry_count: 0.0, burst_hit_count: 0.0, hit_counts: [0.0; _] };
                CLASS_COUNT
            ],
            densities: Arc::new(Densities { computed_at: CLOCK_START, ..Densities::default() }),
            counted_time: 0.0,
            shadows: Shadows::default(),
            forecast: Forecast::default(),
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
