//! How a put places and keeps its objects.

use super::INVALID;
use crate::{
    boundary::{Failure, Result},
    pointers::{Text, list},
};
use kvferry_store::{PutOptions, SoftPin};
use std::{ffi::c_int, time::Duration};

/// Keeps a soft pin that the key has.
pub const MOONCAKE_SOFT_PIN_PRESERVE: c_int = 0;
/// The object is evicted only when no other can be.
pub const MOONCAKE_SOFT_PIN_ENABLE: c_int = 1;
pub const MOONCAKE_SOFT_PIN_DISABLE: c_int = 2;

/// The options of a put. Null, or one that is all zeros, asks for one replica with no pin.
#[repr(C)]
pub struct mooncake_replicate_config<'a> {
    pub replica_num: usize,
    /// The object is never evicted.
    pub with_hard_pin: c_int,
    /// The names of the segments to try first.
    pub preferred_segments: *mut Text<'a>,
    pub preferred_segments_count: usize,
    pub soft_pin_action: c_int,
    /// Whether `soft_pin_ttl_ms` counts. Otherwise a soft pin lasts for the master's default.
    pub has_soft_pin_ttl: c_int,
    pub soft_pin_ttl_ms: u64,
}

pub type mooncake_replicate_config_t<'a> = mooncake_replicate_config<'a>;

pub(super) fn options_of(config: Option<&mooncake_replicate_config<'_>>) -> Result<PutOptions> {
    let mut options = PutOptions::default();
    let Some(config) = config else { return Ok(options) };
    let (names, count) = (config.preferred_segments, config.preferred_segments_count);
    // SAFETY: only the caller makes a config, and it vouches for the list.
    let names = unsafe { list(names, count, "list of segments") }?.iter();
    options.preferred_segments =
        names.map(|name| name.get("segment's name").map(String::from)).collect::<Result<_>>()?;
    options.replica_count = config.replica_num.max(1);
    options.is_hard_pinned = config.with_hard_pin != 0;
    let time =
        (config.has_soft_pin_ttl != 0).then(|| Duration::from_millis(config.soft_pin_ttl_ms));
    options.soft_pin = match (config.soft_pin_action, time) {
        (MOONCAKE_SOFT_PIN_ENABLE, time) => SoftPin::On(time),
        (MOONCAKE_SOFT_PIN_PRESERVE, None) => SoftPin::Inherited,
        (MOONCAKE_SOFT_PIN_DISABLE, None) => SoftPin::Off,
        (MOONCAKE_SOFT_PIN_PRESERVE | MOONCAKE_SOFT_PIN_DISABLE, Some(_)) => {
            return Err(Failure::new(INVALID, "soft_pin_ttl_ms needs MOONCAKE_SOFT_PIN_ENABLE"));
        }
        (other, _) => return Err(Failure::invalid(format!("{other} is no soft_pin_action"))),
    };
    Ok(options)
}
