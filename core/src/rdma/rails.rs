//! The health of the rails to one peer, and the choice among them.

use super::{Affinity, NIC_COUNT_MAX, NicSet};
use core::time::Duration;

const BACKOFF_MIN: Duration = Duration::from_millis(250);
/// Caps the back-off of a failed rail at 4 s.
const DOUBLING_COUNT_MAX: u8 = 4;

/// A connection from one of our NICs to one of the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rail {
    /// Our NIC.
    pub local: usize,
    /// The peer's NIC.
    pub remote: usize,
}

/// What to do with a slice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    /// Send it on this rail.
    Take(Rail),
    /// Keep it until a rail that is being opened is up, or has failed.
    Wait,
    /// Every rail that could carry it has failed.
    NoneLeft,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Closed,
    Opening,
    Up,
    /// The rail has failed, and backs off until this millisecond.
    BackingOff(u64),
    /// The rail is being opened after a back-off, and no slice waits for it.
    Returning,
}

/// Opens only the rails that slices need: one for each of our NICs that suits them.
#[derive(Clone, Debug)]
pub struct Rails {
    states: [[State; NIC_COUNT_MAX]; NIC_COUNT_MAX],
    /// How often each rail has failed since it last carried a slice.
    failure_counts: [[u8; NIC_COUNT_MAX]; NIC_COUNT_MAX],
    same_named: [Option<usize>; NIC_COUNT_MAX],
    salt: usize,
    turn: usize,
}

impl Rails {
    /// `same_name` gives the peer's NIC that has the same name as one of ours. Many networks join
    /// those by the fewest switches, and some join no others. `salt` spreads initiators over the
    /// rest.
    pub fn new(same_name: impl FnMut(usize) -> Option<usize>, salt: u8) -> Self {
        Self {
            states: Default::default(),
            failure_counts: Default::default(),
            same_named: core::array::from_fn(same_name),
            salt: salt.into(),
            turn: salt.into(),
        }
    }

    /// The least loaded of the nearest rails that are up, by the `load` of our NICs. Each rail that
    /// is given to `open` must come back to [`opened`](Self::opened) or [`failed`](Self::failed).
    pub fn choose(
        &mut self,
        (ours, theirs): (Affinity, Affinity),
        now: Duration,
        load: impl Fn(usize) -> u64,
        mut open: impl FnMut(Rail),
    ) -> Choice {
        self.turn = self.turn.wrapping_add(1);
        let (mut is_opening, mut has_failed) = (false, false);
        for locals in [ours.preferred, ours.others] {
            for remotes in [theirs.preferred, theirs.others] {
                // A rail can take seconds to fail, so after one failure we do not try
                // them one by one.
                let (mut best, may_open) = (None, !is_opening || has_failed);
                for (rank, local) in locals.iter().enumerate() {
                    for rail in self.partners(local, rank, remotes) {
                        match self.review(rail, may_open.then_some(now), &mut open) {
                            State::Up => {
                                // Equal loads take turns.
                                let turn = rank.wrapping_add(self.turn) % locals.len();
                                let merit = (load(local), turn);
                                best = best
                                    .filter(|&(least, _)| least < merit)
                                    .or(Some((merit, rail)));
                            }
                            State::Opening => is_opening = true,
                            State::Closed => continue,
                            State::BackingOff(_) | State::Returning => {
                                has_failed = true;
                                continue;
                            }
                        }
                        break;
                    }
                }
                if let Some((_, rail)) = best {
                    return Choice::Take(rail);
                }
            }
        }
        if is_opening { Choice::Wait } else { Choice::NoneLeft }
    }

    /// The rails from `local` to `remotes`, the first choice first.
    fn partners(
        &self,
        local: usize,
        rank: usize,
        remotes: NicSet,
    ) -> impl Iterator<Item = Rail> + use<> {
        let same_name = remotes.iter().position(|remote| Some(remote) == self.same_named[local]);
        let first = same_name.unwrap_or((rank + self.salt) % remotes.len().max(1));
        remotes
            .iter()
            .cycle()
            .skip(first)
            .take(remotes.len())
            .map(move |remote| Rail { local, remote })
    }

    /// The rail's state, after opening it if that is due at `now`.
    fn review(&mut self, rail: Rail, now: Option<Duration>, open: impl FnOnce(Rail)) -> State {
        let state = &mut self.states[rail.local][rail.remote];
        let has_failed = self.failure_counts[rail.local][rail.remote] > 0;
        *state = match (*state, now.map(millisecond)) {
            (State::BackingOff(end), Some(now)) if end <= now && has_failed => State::Returning,
            (State::BackingOff(end), Some(now)) if end <= now => State::Opening,
            (State::Closed, Some(_)) => State::Opening,
            (state, _) => return state,
        };
        open(rail);
        *state
    }

    /// Notes that `rail` is ready for slices.
    pub fn opened(&mut self, rail: Rail) {
        self.states[rail.local][rail.remote] = State::Up;
    }

    /// Notes that `rail` has carried a slice.
    pub fn carried(&mut self, rail: Rail) {
        self.failure_counts[rail.local][rail.remote] = 0;
    }

    /// Notes that `rail` was closed, and has not failed.
    pub fn closed(&mut self, rail: Rail) {
        self.states[rail.local][rail.remote] = State::Closed;
    }

    /// Notes that `rail` broke, or did not open. A rail that had worked is opened again at once,
    /// since the peer may only have dropped its end. Any other backs off, for longer each time.
    pub fn failed(&mut self, rail: Rail, now: Duration) {
        let state = &mut self.states[rail.local][rail.remote];
        let count = &mut self.failure_counts[rail.local][rail.remote];
        *state = match (*state, *count) {
            (State::Up, 0) => State::Closed,
            _ => State::BackingOff(millisecond(now + BACKOFF_MIN * (1 << *count))),
        };
        *count = DOUBLING_COUNT_MAX.min(*count + 1);
    }

    /// Backs off the rails that were not tried, since the peer takes no handshake.
    pub fn back_off_untried(&mut self, now: Duration) {
        let untried = self.states.as_flattened_mut().iter_mut().filter(|it| **it == State::Closed);
        untried.for_each(|state| *state = State::BackingOff(millisecond(now + BACKOFF_MIN)));
    }
}

fn millisecond(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests;
