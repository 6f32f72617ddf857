//! Frames come back as they were sent, and the two data protocols cannot be confused.

use kvferry_core::{
    address::{Direction, Span},
    frame::{control::Prefix, mooncake, native},
};
use proptest::prelude::*;

fn span() -> impl Strategy<Value = Span> {
    any::<(u64, u64)>().prop_map(|(start, len)| Span::new(start, len))
}

fn direction() -> impl Strategy<Value = Direction> {
    prop_oneof![Just(Direction::Read), Just(Direction::Write)]
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn mooncake_request_has_its_layout(span in span(), direction in direction(), is_v2: bool) {
        let version = if is_v2 { mooncake::Version::V2 } else { mooncake::Version::V1 };
        let request = mooncake::Request { version, direction, span };
        let opcode = 0x80 * u64::from(is_v2) + u64::from(direction == Direction::Write);
        let expected = [span.len, span.start, opcode].map(u64::to_le_bytes).concat();
        prop_assert_eq!(&request.encode()[..], expected);
        prop_assert_eq!(mooncake::Request::decode(&request.encode()), request);
        prop_assert!(span.len >> 63 == 1 || native::Hello::decode(&request.encode()).is_none());
    }

    #[test]
    fn native_frames_come_back(first in span(), direction in direction(), index in 0..2000u16, has_fencing_token: bool, has_pattern: bool, expiry in proptest::option::of(1..=native::TIME_MAX)) {
        let request = native::Request { direction, first, more: index.into(), has_pattern, has_fencing_token, expiry };
        let amendment = native::Amendment { session: first.start, request_count: first.len, expiry };
        prop_assert_eq!(native::Amendment::decode(&amendment.encode()), Some(amendment));
        prop_assert_eq!(native::Amendment::decode(&request.encode()), None);
        let expected = Some(request).filter(|request| request.more < native::SPAN_COUNT_MAX);
        prop_assert_eq!(native::Request::decode(&request.encode()).ok(), expected);
        prop_assert_eq!(native::decode_span(&native::encode_span(first)), first);
        let status = expiry.map_or(native::Status::OutOfRange(index), native::Status::Expiring);
        prop_assert_eq!(native::Status::decode(&status.encode()), Ok(status));
        let hello = native::Hello { version: first.start, instance: first.len };
        prop_assert_eq!(native::Hello::decode(&hello.encode()), Some(hello));
    }

    #[test]
    fn control_prefix_is_taken_only_within_its_limits(
        len in prop_oneof![0..20u64, any::<u64>()],
        kind in 0..6u8,
    ) {
        let mut bytes = [kind; 9];
        bytes[..8].copy_from_slice(&len.to_le_bytes());
        let again = Prefix::decode(&bytes, 10).and_then(|prefix| prefix.encode(10));
        prop_assert_eq!(again.ok(), ((2..=10).contains(&len) && kind < 4).then_some(bytes));
    }
}
