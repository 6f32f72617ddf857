//! The TCP transport: [`TcpLane`] starts transfers, and [`Session`] serves them.
//!
//! Only the kernel copies payload, straight between the socket and its place in memory. So there
//! is no staging buffer, a bad address is an error rather than a crash, and no memory is in use
//! between two calls.

mod exchange;
mod expiries;
mod fault;
mod grant;
mod lane;
mod segments;
mod session;
pub mod socket;

pub use expiries::{Barred, Enrolment, Expiries, Expiry, Running};
pub use grant::{Grant, Grantor};
pub use lane::TcpLane;
pub use session::{Activity, Session};

use kvferry_core::address::RemoteAddr;
use kvferry_hal::{Fault, Region, Transport};
use std::net::SocketAddr;

/// The transport. It has no state: a [`Session`] looks up each region as it is asked for.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Tcp;

/// Where a peer takes data connections, and what it speaks there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Its data port.
    pub address: SocketAddr,
    /// Its protocol.
    pub dialect: Dialect,
}

/// A data protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    /// kvferry's own.
    Native {
        /// The number that the peer's [`Session`]s were given.
        instance: u64,
    },
    /// Mooncake's, with statuses.
    MooncakeV2,
    /// Mooncake's, without statuses.
    MooncakeV1 {
        /// A byte that the peer has registered, if any. Reading it twice shows whether the peer
        /// serves more than one request on a connection.
        readable: Option<RemoteAddr>,
    },
}

impl Transport for Tcp {
    type Route = Route;
    type Lane = TcpLane;

    /// Device memory is left to the owner of each session, by [`Activity::Relay`].
    fn expose(&self, _: &Region) -> Result<(), Fault> {
        Ok(())
    }

    /// Sessions hold the region's in-flight guard for each copy, so the closed in-flight guard is all it takes.
    fn withdraw(&self, _: &Region) -> Result<(), Fault> {
        Ok(())
    }

    fn open(&self, route: &Route) -> Result<TcpLane, Fault> {
        Ok(TcpLane::over(socket::start_connect(route.address).map_err(fault::fault)?, route))
    }
}
