//! The thread that writes the master's state, so that no request waits for a disk under the lock.

use super::shared_core::SharedCore;
use crate::{
    Error, ErrorKind, Result,
    election::save_once,
    host::Task,
    machine::{self, Folder},
    master::{InitialState, MasterCore},
};
use std::{
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, Thread},
};

#[derive(Default)]
pub(super) struct Saver {
    thread: OnceLock<Thread>,
    is_closed: AtomicBool,
}

/// The folder of a lone master on `port`, and what it has. Only the default one may be unusable.
pub(super) fn inherit(
    named: Option<PathBuf>,
    port: u16,
    epoch: u64,
) -> Result<(Option<Folder>, InitialState)> {
    let restore = |path: PathBuf| {
        let folder = Folder::open(&path)?;
        InitialState::restore(&folder, epoch).map(|initial| (Some(folder), initial))
    };
    match named {
        Some(path) => restore(path),
        // No holder can have known it, or can find its successor.
        None if port == 0 => Ok((None, InitialState::none(epoch))),
        None => Folder::default_path(port).and_then(restore).or_else(|error: Error| {
            if error.kind() == ErrorKind::InvalidInput {
                return Err(error);
            }
            // A successor must not trust a state that lacks this master's removals.
            let _ = Folder::default_path(port)
                .and_then(|path| InitialState::invalidate(&Folder::open(&path)?));
            log::warn!("{error}; a restart may lose objects, so name a folder with --state_dir");
            Ok((None, InitialState::unknown(epoch)))
        }),
    }
}

impl Saver {
    /// Runs `work`, which parks whenever it has nothing to save.
    pub(super) fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<Task> {
        let saver = self.clone();
        let run = move || {
            _ = saver.thread.set(thread::current());
            work();
        };
        machine::spawn(name, Box::new(run))
    }

    pub(super) fn save_to(
        self: &Arc<Self>,
        folder: Folder,
        shared_core: Arc<SharedCore>,
    ) -> Result<Task> {
        let saver = self.clone();
        self.spawn("kvferry-saver", move || {
            while !saver.is_closed.load(Ordering::SeqCst) {
                if !save_once(&*shared_core, &folder) {
                    // With a timeout, since it may have been woken before it was known.
                    thread::park_timeout(super::TICK * 10);
                }
            }
        })
    }

    /// To be called after anything that may have changed the state.
    pub(super) fn review(&self, core: &MasterCore) {
        if core.wants_save() {
            self.wake();
        }
    }

    pub(super) fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        self.wake();
    }

    fn wake(&self) {
        self.thread.get().into_iter().for_each(Thread::unpark);
    }
}
