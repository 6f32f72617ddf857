//! Background transfers, and how an event loop learns of their end.

use crate::call::call;
use nix::sys::eventfd::{EfdFlags, EventFd};
use pyo3::prelude::*;
use std::{
    io,
    os::fd::{AsRawFd, RawFd},
    pin::{Pin, pin},
    sync::{Arc, Mutex, PoisonError},
    task::{Context, Wake, Waker},
};

#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct Transfer {
    // Fields drop in order, so the transfer lets go of the memory before its owner can free it.
    transfer: kvferry::Transfer,
    _owner: Py<PyAny>,
}

impl Transfer {
    pub(crate) fn new(transfer: kvferry::Transfer, owner: Py<PyAny>) -> Self {
        Self { transfer, _owner: owner }
    }
}

#[pymethods]
impl Transfer {
    fn done(&self) -> bool {
        self.transfer.outcome().is_some()
    }

    #[getter]
    fn path(&self) -> Option<&'static str> {
        self.transfer.path().map(kvferry::Path::name)
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.transfer.wait())
    }

    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.transfer.cancel());
    }

    /// Posts `id` to `notifier` when the transfer is done, which may be now.
    fn notify_when_done(&self, notifier: &Notifier, id: u64) {
        notifier.post_when_ready(pin!(&self.transfer), id);
    }
}

/// Keeps a wait alive until Python drops it.
#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct Watch {
    _wait: Mutex<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl Watch {
    pub(crate) fn start(
        wait: impl Future<Output = ()> + Send + 'static,
        notifier: &Notifier,
        id: u64,
    ) -> Self {
        let mut wait = Box::pin(wait);
        notifier.post_when_ready(wait.as_mut(), id);
        Self { _wait: Mutex::new(wait) }
    }
}

/// An fd that is readable while the ids of finished waits are unread. With it the engine's
/// threads, which serve every peer, never queue for the GIL.
#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct Notifier(Arc<Completions>);

struct Completions {
    event: EventFd,
    ids: Mutex<Vec<u64>>,
}

impl Notifier {
    /// For a future that is woken only when it is ready.
    fn post_when_ready(&self, future: Pin<&mut impl Future>, id: u64) {
        let waker = Waker::from(Arc::new(Notify { completions: self.0.clone(), id }));
        if future.poll(&mut Context::from_waker(&waker)).is_ready() {
            waker.wake();
        }
    }
}

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> io::Result<Self> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self(Arc::new(Completions { event, ids: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.event.as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        // The event is cleared first, so that an id that comes after this sets it again.
        let _ = self.0.event.read();
        std::mem::take(&mut self.0.ids.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

struct Notify {
    completions: Arc<Completions>,
    id: u64,
}

impl Wake for Notify {
    fn wake(self: Arc<Self>) {
        self.completions.ids.lock().unwrap_or_else(PoisonError::into_inner).push(self.id);
        // The write fails only when the count is full, and then the fd is readable already.
        let _ = self.completions.event.write(1);
    }
}
