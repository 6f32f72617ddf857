//! The threads that have a device's context, and make every call that needs it.

use crate::{
    Library,
    write_order::{Turn, WriteOrder},
};
use kvferry_core::in_flight::InFlightGuard;
use kvferry_hal::{Binding, CopyKind, DeviceCopy, Error, ErrorKind, Fault, Region, Result};
use kvferry_os::{
    expiry::Expiry,
    panic,
    pending::Pending,
    sync::{Mutex, Unpoisoned, is_this_thread},
};
use std::{
    convert::Infallible,
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

/// While one thread waits for its batch, the other queues the next.
const THREAD_COUNT: usize = 2;

type Task = Box<dyn FnOnce(Result<&mut Binding, Fault>) + Send>;

/// Dropping it waits for the tasks that are queued, but no longer than its timeout.
pub(crate) struct Device {
    pub(crate) library: Library,
    pub(crate) index: u32,
    timeout: Duration,
    awaits_default_stream: bool,
    /// Locked from taking a turn until its task is queued, so that both have one order.
    writes: Mutex<Arc<WriteOrder>>,
    // Fields drop in order, so the queue ends before the threads are joined.
    tasks: Sender<Task>,
    _threads: Threads,
}

struct Threads {
    handles: Vec<JoinHandle<()>>,
    /// Disconnected once all the threads have ended.
    running: Mutex<Receiver<Infallible>>,
    timeout: Duration,
}

/// Copies to be made together. Only the vendor's library merges neighbours, since no copy may span
/// two allocations.
#[derive(Clone, Default)]
pub(crate) struct CopyList {
    copies: Vec<DeviceCopy>,
    /// The regions whose in-flight guards are held during the copies. If one is closed,
    /// nothing is copied.
    regions: Vec<Arc<Region>>,
    /// For a peer's write. After the expiry nothing is copied, and the error is
    /// [`ErrorKind::TimedOut`].
    pub(crate) expiry: Option<Expiry>,
}

impl CopyList {
    pub(crate) fn byte_count(&self) -> u64 {
        self.copies.iter().map(|copy| copy.len).sum()
    }

    pub(crate) fn push(&mut self, from: u64, to: u64, len: u64) {
        self.copies.push(DeviceCopy { from, to, len });
    }

    pub(crate) fn guard(&mut self, region: &Arc<Region>) {
        if !self.regions.last().is_some_and(|last| Arc::ptr_eq(last, region)) {
            self.regions.push(region.clone());
        }
    }
}

impl Device {
    /// The threads take the context that this one has for the device.
    pub(crate) fn start(
        library: Library,
        index: u32,
        timeout: Duration,
        awaits_default_stream: bool,
    ) -> Result<Arc<Self>> {
        let (context, (tasks, queue)) = (library.context(index), mpsc::channel());
        let queue = Arc::new(Mutex::new(queue));
        let (is_running, running) = mpsc::channel();
        let spawn = |_| {
            let is_running = is_running.clone();
            let (queue, name) = (queue.clone(), format!("kvferry-{}{index}", library.name()));
            panic::spawn(name, move || {
                work(library, context, &queue);
                drop(is_running);
            })
        };
        let threads = (0..THREAD_COUNT).map(spawn).collect::<std::io::Result<_>>();
        let threads = threads.map_err(|e| Error::os(ErrorKind::Exhausted, "no threads", e))?;
        Ok(Arc::new(Self {
            library,
            index,
            timeout,
            awaits_default_stream,
            writes: Mutex::default(),
            tasks,
            _threads: Threads { handles: threads, running: Mutex::new(running), timeout },
        }))
    }

    pub(crate) fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(Library, &mut Binding) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        self.run_after(false, work)
    }

    /// As `run`, but if it `awaits_default_stream`, `work` follows what is queued there. It can
    /// still be cancelled during that wait.
    pub(crate) fn run_after<T: Send + 'static>(
        &self,
        awaits_default_stream: bool,
        work: impl FnOnce(Library, &mut Binding) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        let (library, timeout, (completer, pending)) = (self.library, self.timeout, Pending::new());
        self.send(move |mut binding| {
            if awaits_default_stream {
                let start = Instant::now();
                let is_given_up = || completer.is_cancelled() || start.elapsed() > timeout;
                binding = binding
                    .and_then(|it| library.await_default_stream(it, &is_given_up).map(|()| it));
            }
            if completer.start() {
                completer.complete(
                    binding.map_err(Error::from).and_then(|binding| work(library, binding)),
                );
            }
        });
        pending
    }

    /// For a destructor: nobody waits for `work`. Without a binding, the driver is gone.
    pub(crate) fn clean_up(&self, work: impl FnOnce(Library, Option<&Binding>) + Send + 'static) {
        let library = self.library;
        self.send(move |binding| work(library, binding.ok().as_deref()));
    }

    fn send(&self, task: impl FnOnce(Result<&mut Binding, Fault>) + Send + 'static) {
        self.tasks.send(Box::new(task)).expect("the threads run until the sender is dropped");
    }

    /// `owner` is kept until the copies are over.
    ///
    /// # Safety
    /// As for [`DeviceMemory::copy`](kvferry_hal::DeviceMemory::copy). Each range must be
    /// `owner`'s, lie in one of the list's regions, or stay valid until the result is ready or
    /// [cancelled](Pending::cancel_and_wait).
    pub(crate) unsafe fn copy(
        &self,
        kind: CopyKind,
        CopyList { copies, regions, expiry }: CopyList,
        owner: impl Send + 'static,
    ) -> Pending<()> {
        let (timeout, name, index) = (self.timeout, self.library.name(), self.index);
        let writes = expiry.is_some().then(|| self.writes.lock().unpoisoned());
        let turn = writes.as_ref().map(|writes| writes.take_turn(&copies));
        self.run_after(self.awaits_default_stream, move |library, binding| {
            turn.iter().for_each(Turn::wait);
            let running = expiry.as_ref().map(Expiry::start_device_copy).transpose();
            let _running =
                running.map_err(|_| Error::new(ErrorKind::TimedOut, "it has expired"))?;
            // SAFETY: the regions' guards are held, and the caller keeps all other ranges valid.
            let copy = || unsafe { library.copy(binding, kind, &copies, timeout) };
            let guards = regions.iter().map(|region| region.in_flight());
            let result = InFlightGuard::while_open(guards, copy).unwrap_or(Err(Fault::MEMORY_GONE));
            drop(owner);
            result.map_err(|fault| Error::from(fault).during(format!("copy on {name}:{index}")))
        })
    }
}

fn work(library: Library, context: kvferry_hal::Context, queue: &Mutex<Receiver<Task>>) {
    let mut binding = None;
    loop {
        let Ok(task) = queue.lock().unpoisoned().recv() else { break };
        // A failure is not kept, so the next task tries afresh.
        let bound = binding.take().map_or_else(|| library.bind(context), Ok);
        task(bound.map(|bound| binding.insert(bound)));
    }
    if let Some(binding) = binding {
        library.unbind(binding);
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        // A task may hold the last reference, and the other thread may be waiting for its own.
        if self.handles.iter().any(is_this_thread) {
            return;
        }
        match self.running.lock().unpoisoned().recv_timeout(self.timeout) {
            Err(RecvTimeoutError::Timeout) => {
                log::warn!("left behind a thread that is stuck in a device")
            }
            _ => self.handles.drain(..).for_each(|it| _ = it.join()),
        }
    }
}
