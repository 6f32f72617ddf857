//! Sequences of calls, against the models of `verification`.

use kvferry_core::{
    address::{Block, LocalAddr, RemoteAddr},
    buddy::Buddy,
    slice::SliceLimits,
};
use kvferry_verification::{
    allocators::{self, Action, Exact},
    batch::{self, Event},
};

pub fn allocators(input: &[u8]) {
    let Some((power, calls)) = input.split_first() else { return };
    let capacity = 4 << (power % 7);
    let mut buddy = allocators::Pair::<Buddy<_>>::new(capacity);
    let mut exact = allocators::Pair::<Exact>::new(capacity);
    for &[kind, first, second] in calls.as_chunks().0.iter().take(256) {
        let (first, second) = (u64::from(first), u64::from(second));
        let action = match kind % 5 {
            0 => Action::Allocate(first),
            1 => Action::Allocate(first.rotate_right(second as u32)),
            2 => Action::FreeOne(first as usize),
            3 => Action::FreeAnything(first, second),
            _ => Action::FreeAnything(!first, !second),
        };
        buddy.apply(action);
        exact.apply(action);
    }
}

pub fn batch(input: &[u8]) {
    let Some((lens, events)) = input.split_first_chunk::<6>() else { return };
    // The first ends at the top of the address space.
    let block = |(at, &len): (u64, &u8)| {
        let start = u64::MAX - u64::from(len) - 1000 * at;
        Block { local: LocalAddr(start), remote: RemoteAddr(1000 * at), len: len.into() }
    };
    let mut pair = batch::Pair::new((0..).zip(lens).map(block).collect());
    for &[kind, number] in events.as_chunks().0.iter().take(512) {
        pair.apply(match kind {
            ..128 => Event::Claim(SliceLimits {
                piece_count_max: usize::from(kind % 8) + 1,
                len_max: u64::from(number) + 1,
            }),
            128..250 => Event::Complete(number.into(), Ok(())),
            250..252 => Event::Complete(number.into(), Err(kind)),
            252 => Event::Cancel,
            253.. => Event::Time(u64::from(number / 16)),
        });
    }
}
