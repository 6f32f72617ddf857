//! What takes the place of `fabric.rs` without the `rdma` feature: RDMA is always off.

use crate::{
    Config, Error, ErrorKind, LocalAddr, Protocol, Result, Span, control::Descriptor,
    diagnosis::Nic, discovery::Contact, memory::Registry, node::Node, transfer::Link,
};
use serde_json::{Value, json};
use std::sync::Arc;

const ABSENT: &str = "this engine has no RDMA transport";

pub(crate) struct Fabric;

pub(crate) enum Pinned {}

impl Fabric {
    pub(crate) fn start(Config { protocol, force_tcp, .. }: &Config) -> Result<Self> {
        if ![Protocol::TCP, Protocol::ASCEND].contains(protocol) && !force_tcp {
            log::warn!(
                "this build lacks {protocol}, so transfers between hosts use TCP, which is slower"
            );
        }
        Ok(Self)
    }

    pub(crate) fn is_on(&self) -> bool {
        false
    }

    pub(crate) fn loads(&self) -> Vec<(String, u64)> {
        Vec::new()
    }

    pub(crate) fn reaches(&self, _: &Descriptor) -> bool {
        false
    }

    pub(crate) fn report_outsider(&self, _: &str) {}

    pub(crate) fn pin(&self, _: Span) -> Result<Option<Pinned>> {
        Ok(None)
    }

    #[cfg(feature = "_device")]
    pub(crate) fn pin_device(&self, _: Span, _: kvferry_hal::NicAccess) -> Result<Pinned> {
        Err(Error::new(ErrorKind::Unsupported, ABSENT))
    }

    #[cfg(feature = "_device")]
    pub(crate) fn add_local(&self, _: Span) -> Result<()> {
        Ok(())
    }

    #[cfg(feature = "_device")]
    pub(crate) fn has(&self, _: Span) -> bool {
        false
    }

    pub(crate) fn expose(&self, _: Pinned) {}

    pub(crate) fn check_local(&self, _: impl Iterator<Item = Span>) -> Result<()> {
        Ok(())
    }

    pub(crate) fn remove(&self, _: LocalAddr) {}

    pub(crate) fn cut_off(&self, _: Span) {}

    pub(crate) fn set_paused(&self, _: bool) {}

    pub(crate) fn close(&self) {}
}

pub(crate) fn describe(_: &mut Descriptor, _: &Registry, _: Option<u64>, _: u64) {}

pub(crate) async fn answer(_: &Node, _: &[u8]) -> Result<Value> {
    Ok(json!({"reply_msg": ABSENT}))
}

pub(crate) async fn open(
    _: &Arc<Node>,
    _: &str,
    _: Arc<Contact>,
    _: Descriptor,
    _: Option<Box<dyn Link>>,
) -> Result<Box<dyn Link>> {
    Err(Error::new(ErrorKind::Unsupported, ABSENT))
}

/// The priority matrix, as JSON.
pub fn topology(_: &Config) -> Result<String> {
    Ok("{}".into())
}

pub(crate) fn survey(_: &Config) -> Result<std::result::Result<Vec<Nic>, String>> {
    Ok(Err("this build lacks RDMA".into()))
}
