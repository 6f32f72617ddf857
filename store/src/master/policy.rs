//! The master's settings.

use std::time::Duration;

/// How long the master keeps what, and when it evicts.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Policy {
    /// How long a lookup's promise holds, and how long a read keeps its objects in place while it
    /// moves no bytes. 10 s by default. With zero, a read has as long as a put.
    pub lease: Duration,
    /// How long a put keeps its space while its client is silent. 30 s by default.
    pub put_timeout: Duration,
    /// How long a silent holder's objects count as unavailable, before they count as lost and are
    /// rebuilt from other replicas. They still return if it does. 10 s by default.
    pub holder_timeout: Duration,
    /// How long a soft pin lasts unless the put says otherwise. 30 min by default.
    pub soft_pin: Duration,
    /// The most that a put may ask for. 24 h by default.
    pub soft_pin_max: Duration,
    /// Whether objects are evicted at all. If not, a put into a full pool fails. On by default.
    pub evicts: bool,
    /// Whether soft-pinned objects go when nothing else can. On by default.
    pub evicts_soft_pinned: bool,
    /// The most bytes a second that are copied to replace lost replicas. 256 MiB by default.
    pub rebuild_rate: u64,
    /// With none, which is the default, objects are evicted only when a put needs their space.
    pub watermark: Option<Watermark>,
}

/// Eviction ahead of need. Both are shares of the pool's capacity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Watermark {
    /// Eviction starts above this.
    pub high: f64,
    /// It stops at this.
    pub low: f64,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            lease: Duration::from_secs(10),
            put_timeout: Duration::from_secs(30),
            holder_timeout: Duration::from_secs(10),
            soft_pin: Duration::from_secs(30 * 60),
            soft_pin_max: Duration::from_secs(24 * 3600),
            evicts: true,
            evicts_soft_pinned: true,
            rebuild_rate: 256 << 20,
            watermark: None,
        }
    }
}
