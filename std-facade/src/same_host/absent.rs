//! What takes the place of `same_host.rs` without the `shm` feature: the path is always off.

use crate::{Config, Direction, Span, transfer::Link};
use kvferry_hal::{Fault, Region, RegionFile};
use kvferry_hal_tcp::Route;
use serde_json::Value;
use std::sync::Arc;

pub(crate) struct SameHost;

pub(crate) enum MemoryFile {}

impl MemoryFile {
    pub(crate) fn listing(&self) -> RegionFile {
        match *self {}
    }
}

impl SameHost {
    pub(crate) fn start(_: &Config) -> Self {
        Self
    }

    pub(crate) fn offer(&self) -> Option<Value> {
        None
    }

    pub(crate) fn open(&self, _: &str, _: &Value, _: Route) -> Option<Box<dyn Link>> {
        None
    }

    pub(crate) fn obstacle(&self, _: &Value) -> Option<String> {
        Some("this build lacks it".into())
    }

    pub(crate) fn report_fallback(&self, _: &str, _: Fault) {}

    pub(crate) unsafe fn share(&self, _: Span) -> crate::Result<Option<MemoryFile>> {
        Ok(None)
    }

    pub(crate) fn expose(&self, _: &Region) {}

    pub(crate) fn withdraw(&self, _: &Region) -> Result<(), Fault> {
        Ok(())
    }

    pub(crate) fn check_revoked(&self, _: Span) -> Result<(), Fault> {
        Ok(())
    }

    pub(crate) fn served(&self, _: Direction) -> u64 {
        0
    }

    pub(crate) fn set_paused(&self, _: bool) {}

    pub(crate) async fn beat_forever(self: Arc<Self>) {}

    pub(crate) fn close(&self) -> Result<(), Fault> {
        Ok(())
    }
}
