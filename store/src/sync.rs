//! What `server/shared_core.rs` is built on. The loom models compile that file against their own `sync`.

pub(crate) use kvferry_os::panic::Unpoisoned;
pub(crate) use std::sync::{Mutex, MutexGuard};
