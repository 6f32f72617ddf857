//! What `server/shared_core.rs` is built on. Loom compiles that file against its own `sync`.

pub(crate) use kvferry_os::sync::Unpoisoned;
pub(crate) use std::sync::{Mutex, MutexGuard};
