//! The threads that own HIXL's objects, whose calls block and need the NPU's context.

use kvferry_core::address::Span;
use kvferry_hal::{Error, ErrorKind, Fault, FaultKind, Result};
use kvferry_os::{
    executor::{self, Callers},
    panic::{Unpoisoned, spawn},
};
use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    task::Waker,
    time::{Duration, Instant},
};

/// Each thread may have a server or a client, which takes some of the NPU's memory and streams.
const COUNT_MAX: usize = 1024;

/// All the threads of one engine.
#[derive(Default)]
pub(super) struct Threads(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    running: HashMap<u64, Entry>,
    started_count: u64,
    is_closed: bool,
}

#[derive(Default)]
struct Entry {
    waker: Option<Waker>,
    /// The address of the fencing word under which the thread's peer is writing.
    fencing_word: Option<u64>,
}

/// A thread's own handle. The thread counts as running until this is dropped.
pub(super) struct Thread {
    state: Arc<Mutex<State>>,
    number: u64,
}

impl Threads {
    pub(super) fn spawn(&self, work: impl AsyncFnOnce(&Thread) + Send + 'static) -> Result<()> {
        let (callers, mut state) = (Callers::new(None)?, self.0.lock().unpoisoned());
        if state.is_closed {
            return Err(closed());
        } else if state.running.len() >= COUNT_MAX {
            let cause = format!("HIXL has {COUNT_MAX} clients and servers in this engine");
            return Err(Error::new(ErrorKind::Exhausted, cause));
        }
        state.started_count += 1;
        let thread = Thread { state: self.0.clone(), number: state.started_count };
        state.running.insert(thread.number, Entry::default());
        drop(state);
        let run = move || {
            callers.block_on(async {
                let waker = executor::waker().await;
                thread.update(|entry| entry.waker = Some(waker));
                work(&thread).await;
                Ok(())
            })
        };
        let spawned = spawn("kvferry-hixl", run);
        spawned.map(drop).map_err(|error| Error::os(ErrorKind::Exhausted, "no threads", error))
    }

    /// Has each thread look whether it should let go of its object.
    pub(super) fn wake_all(&self) {
        let state = self.0.lock().unpoisoned();
        state.running.values().flat_map(|entry| &entry.waker).for_each(Waker::wake_by_ref);
    }

    /// Busy while a peer is writing under one of `words`.
    pub(super) fn check_fenced(&self, words: Span) -> Result<(), Fault> {
        let state = self.0.lock().unpoisoned();
        let mut shown = state.running.values().filter_map(|entry| entry.fencing_word);
        if shown.any(|word| words.contains(Span::new(word, 1))) { Err(BUSY) } else { Ok(()) }
    }

    /// Tells all to end. Busy until they have.
    pub(super) fn close(&self) -> Result<(), Fault> {
        self.0.lock().unpoisoned().is_closed = true;
        self.wake_all();
        if self.0.lock().unpoisoned().running.is_empty() { Ok(()) } else { Err(BUSY) }
    }
}

impl Thread {
    pub(super) fn is_closed(&self) -> bool {
        self.state.lock().unpoisoned().is_closed
    }

    /// Says under which fencing word the peer may be writing. Check the word only after this: its
    /// holder changes the word and then calls `check_fenced`, so one of the two sees the other.
    pub(super) fn show_fencing_word(&self, word: Option<u64>) {
        self.update(|entry| entry.fencing_word = word);
    }

    /// The output of `work`, unless that takes longer than `timeout` or the engine closes.
    pub(super) async fn within<T>(
        &self,
        timeout: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let deadline = Instant::now() + timeout;
        let goes_on = |_: &_| Instant::now() < deadline && !self.is_closed();
        executor::as_long_as(deadline, goes_on, work).await.unwrap_or_else(|| {
            let late = || Error::new(ErrorKind::TimedOut, "the peer has not answered in time");
            Err(if self.is_closed() { closed() } else { late() })
        })
    }

    fn update(&self, change: impl FnOnce(&mut Entry)) {
        self.state.lock().unpoisoned().running.entry(self.number).and_modify(change);
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.state.lock().unpoisoned().running.remove(&self.number);
    }
}

const BUSY: Fault =
    Fault::new(FaultKind::Busy, "a batch of HIXL's is under way, or its peer is frozen");

fn closed() -> Error {
    Error::new(ErrorKind::Cancelled, "the engine was closed")
}
