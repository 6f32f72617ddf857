//! An engine's transports, as one ranked list.

use kvferry_core::address::{Direction, Span};
use kvferry_hal::{Capabilities, Fault, Staging, Transport};
use std::sync::Arc;

pub(crate) struct Transports {
    /// The best first, and TCP last.
    ranked: Vec<(Arc<dyn Transport>, Capabilities)>,
    /// `None` in a build without it. It is in `ranked` too, to hear of regions.
    pub(crate) staging: Option<Arc<dyn Staging>>,
    /// Whether a transfer fails rather than take TCP.
    pub(crate) forbids_tcp: bool,
}

impl Transports {
    /// `ranked` must not be empty, and its last must reach every kvferry peer.
    pub(crate) fn new(ranked: Vec<Arc<dyn Transport>>, staging: Option<Arc<dyn Staging>>) -> Self {
        let all = staging.iter().map(|it| it.clone() as Arc<dyn Transport>).chain(ranked);
        let with_capabilities = |transport: Arc<dyn Transport>| {
            let capabilities = transport.capabilities();
            (transport, capabilities)
        };
        Self { ranked: all.map(with_capabilities).collect(), staging, forbids_tcp: false }
    }

    pub(crate) fn get(&self, rank: usize) -> (&dyn Transport, Capabilities) {
        let (transport, capabilities) = &self.ranked[rank];
        (&**transport, *capabilities)
    }

    pub(crate) fn last_rank(&self) -> usize {
        self.ranked.len() - 1
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &dyn Transport> {
        self.matching(|_| true)
    }

    pub(crate) fn matching(
        &self,
        is_wanted: impl Fn(&Capabilities) -> bool,
    ) -> impl Iterator<Item = &dyn Transport> {
        self.ranked.iter().filter(move |it| is_wanted(&it.1)).map(|it| &*it.0)
    }

    /// Those that [pin memory](Capabilities::pins_memory).
    pub(crate) fn pinning(&self) -> impl Iterator<Item = &dyn Transport> {
        self.matching(|capabilities| capabilities.pins_memory)
    }

    /// Calls every transport, even after one has failed. So does `close`.
    pub(crate) fn fence(&self, words: Span) -> Result<(), Fault> {
        self.all().map(|transport| transport.fence(words)).fold(Ok(()), Result::and)
    }

    pub(crate) fn close(&self) -> Result<(), Fault> {
        self.all().map(Transport::close).fold(Ok(()), Result::and)
    }

    pub(crate) fn served_len(&self, direction: Direction) -> u64 {
        self.all().map(|transport| transport.served_len(direction)).fold(0, u64::wrapping_add)
    }
}
