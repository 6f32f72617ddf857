//! Closing engines when the process ends, which takes them off their metadata service.

use super::{Instance, transfer_engine_t};
use crate::boundary::{Failure, code};
use kvferry_os::process::PerProcess;
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
    low_level::{emulate_default_handler, exit, register},
};
use std::{
    ffi::c_int,
    io, process,
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{AtomicU32, Ordering},
    },
    thread,
};

/// The engines that `enableGracefulShutdown` was called for.
static CHOSEN: PerProcess<Mutex<Vec<Weak<Instance>>>> = PerProcess::new(Mutex::default);
/// The id of the process that has a thread for signals.
static WATCHER: AtomicU32 = AtomicU32::new(0);

fn is_watched() -> bool {
    WATCHER.load(Ordering::Relaxed) == process::id()
}

extern "C" fn close_chosen() {
    let chosen = CHOSEN.lock().unwrap_or_else(PoisonError::into_inner).clone();
    for instance in chosen.iter().filter_map(Weak::upgrade) {
        code(|| Ok(instance.engine_for_good().close()?));
    }
}

fn die_of(signal: c_int) {
    // The first process of a container cannot be ended by its own signal.
    if process::id() == 1 { exit(128 + signal) } else { _ = emulate_default_handler(signal) }
}

fn watch() -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    thread::Builder::new().name("kvferry-signals".into()).spawn(move || {
        for signal in &mut signals {
            close_chosen();
            die_of(signal);
        }
    })?;
    WATCHER.store(process::id(), Ordering::Relaxed);
    for signal in [SIGINT, SIGTERM] {
        // A forked child has no such thread, and would otherwise ignore the signal.
        let end_child = move || {
            if !is_watched() {
                die_of(signal);
            }
        };
        // SAFETY: `end_child` makes only calls that are safe in a signal handler.
        unsafe { register(signal, end_child) }?;
    }
    // SAFETY: the function cannot unwind, and the library is never unloaded.
    unsafe { nix::libc::atexit(close_chosen) };
    Ok(())
}

/// Closes the engine at exit, and on SIGINT and SIGTERM, which then end the process.
#[unsafe(no_mangle)]
pub extern "C" fn enableGracefulShutdown(engine: transfer_engine_t) {
    code(|| {
        let instance = Arc::downgrade(&Instance::of(engine)?);
        let mut chosen = CHOSEN.lock().unwrap_or_else(PoisonError::into_inner);
        if !is_watched() {
            watch().map_err(|error| Failure::invalid(format!("cannot handle signals: {error}")))?;
        }
        chosen.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&instance));
        chosen.push(instance);
        Ok(())
    });
}
