//! What takes the place of `device.rs` without the features `ascend` and `cuda`: all memory is the
//! host's, and a peer's device memory is reached only by TCP.

use crate::{
    Block, Config, Protocol, Result, Span,
    fabric::{Fabric, Pinned},
    memory::{Exposed, Registry},
    node::Node,
    transfer::Link,
};
use kvferry_hal::{Fault, Memory, Region};
use kvferry_hal_tcp::{Route, Session, socket::Stream};
use std::{net::SocketAddr, sync::Arc};

pub(crate) struct Devices {
    pub(crate) office: Office,
}

pub(crate) struct Office;

#[derive(Default)]
pub(crate) struct Relay {}

impl Devices {
    pub(crate) fn start(config: &Config, _: Arc<Fabric>) -> Self {
        if config.protocol == Protocol::ASCEND && !config.force_tcp {
            log::warn!(
                "this build lacks ascend, so only host memory moves, by TCP or the named NICs"
            );
        }
        Self { office: Office }
    }

    pub(crate) fn is_on(&self) -> bool {
        false
    }

    pub(crate) fn locate(&self, _: u64) -> Option<u32> {
        None
    }

    pub(crate) fn region(&self, span: Span, _: &str) -> Result<Region> {
        Ok(Region::new(span, Memory::Host))
    }

    pub(crate) fn have_any(&self, _: &Registry, _: &[Block]) -> bool {
        false
    }

    pub(crate) fn pin(&self, _: u32, _: Span) -> Result<Option<Pinned>> {
        Ok(None)
    }

    pub(crate) fn close(&self) {}
}

impl Office {
    pub(crate) fn announce_change(&self) {}

    pub(crate) fn sweep(&self) {}
}

impl Relay {
    pub(crate) async fn step(&mut self, _: &Node, session: &mut Session<Exposed>) {
        session.conclude(Err(Fault::MEMORY_GONE));
    }
}

pub(crate) fn wrap(_: &Arc<Node>, _: &str, lane: Box<dyn Link>, _: Option<Route>) -> Box<dyn Link> {
    lane
}

pub(crate) async fn serve_desk(_: &Arc<Node>, _: Stream, _: SocketAddr) {}

pub(crate) fn survey() -> Vec<(&'static str, Option<String>)> {
    Vec::new()
}
