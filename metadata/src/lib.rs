//! The clients of etcd, Redis and HTTP metadata services, each behind a feature of its name.
//!
//! Read [`Service`] first: engines keep their records in one. The masters of a store hold an
//! [`Election`] in etcd. What the records mean is left to those two.

mod election;
#[cfg(feature = "http")]
pub mod http_proof;
mod service;

pub use election::Election;
pub use service::{EXPIRES_HEADER, ElectionOp, RECORD_LIFETIME, Request, Service};

use kvferry_os::access::Token;
use std::path::PathBuf;

const ETCD_PORT_DEFAULT: u16 = 2379;

/// How to log in to a service, where its URL does not say. It holds passwords, and so does not
/// print.
#[derive(Clone, Default)]
pub struct Login {
    /// The user, for any kind of service.
    pub username: Option<String>,
    /// That user's password.
    pub password: Option<String>,
    /// The user for Redis, if there is no `username`.
    pub redis_username: Option<String>,
    /// The password for Redis, if there is no `password`.
    pub redis_password: Option<String>,
    /// The number of the Redis database.
    pub redis_database: u32,
    /// A PEM file of those who may sign the server's certificate.
    pub authorities: Option<PathBuf>,
    /// The PEM files of our certificate and of its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// What is proved to an HTTP server of kvferry's.
    pub token: Option<Token>,
}
