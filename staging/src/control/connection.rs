//! An initiator's connection to a control channel. A worker listens on it, so that an import can be
//! revoked while its lane is idle.

use super::{
    Import, Reply, Request,
    socket::{MessageSocket, garbled, gone, queue},
};
use crate::{EngineInfo, Shared, cancelled};
use kvferry_core::{
    access::Purpose,
    frame::native::{DEVICE_CONTROL_VERSION, Hello},
};
use kvferry_hal::{Error, ErrorKind, Result, Wait};
use kvferry_os::{
    access, executor,
    frame::FrameWriter,
    net,
    pending::{Completer, Pending},
    sync::{Mutex, Unpoisoned},
};
use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    mem,
    net::SocketAddr,
    sync::Arc,
    task::{Poll, Waker},
};

/// Enough for a region list of over a million regions.
const REPLY_LEN_MAX: u32 = 32 << 20;

/// A region's start, and our device.
type ImportKey = (u64, u32);

/// Hanging up releases every import, so the socket stays open for as long as an import holds this.
/// An import uses the lock as it drops, and so must be dropped without it.
pub(crate) struct Connection(Mutex<State>);

#[derive(Default)]
struct State {
    socket: Option<MessageSocket>,
    outbox: FrameWriter,
    listener: Option<Waker>,
    completers: VecDeque<Completer<Reply>>,
    /// Why the connection is of no more use.
    end: Option<Error>,
    has_changed: bool,
    import_count: u64,
    imports: BTreeMap<ImportKey, ImportState>,
    keys_by_number: HashMap<u64, ImportKey>,
}

enum ImportState {
    Asked(Waker),
    Open(Arc<Import>),
    Failed,
}

impl Connection {
    pub(crate) fn open(shared: &Arc<Shared>, address: SocketAddr, instance: u64) -> Arc<Self> {
        let outbox = FrameWriter::starting_with(
            &Hello { version: DEVICE_CONTROL_VERSION, instance }.encode(),
        );
        let connection = Arc::new(Self(Mutex::new(State { outbox, ..State::default() })));
        let (listener, for_task) = (Listener(connection.clone()), shared.clone());
        shared.engine.workers.spawn(async move {
            let Listener(connection) = &listener;
            let Err(error) = connection.listen(&for_task.engine, address, instance).await;
            connection.end(error);
        });
        connection
    }

    pub(crate) fn check(&self) -> Result<()> {
        let state = self.0.lock().unpoisoned();
        let has_ended = state.socket.as_ref().is_some_and(MessageSocket::has_ended);
        state.end.clone().or_else(|| has_ended.then(gone)).map_or(Ok(()), Err)
    }

    pub(crate) fn end(&self, error: Error) {
        let mut state = self.0.lock().unpoisoned();
        let error = state.end.get_or_insert(error).clone();
        let (completers, imports) =
            (mem::take(&mut state.completers), mem::take(&mut state.imports));
        state.keys_by_number.clear();
        // A copy that is given up must not reach the peer later. A connection with imports is
        // kept, since they need it; it is within one host, where no network can delay a request.
        if let Some(socket) = &state.socket
            && !completers.is_empty()
            && state.import_count == 0
        {
            socket.reset();
        }
        if let Some(listener) = state.listener.take() {
            listener.wake();
        }
        drop(state);
        completers.into_iter().for_each(|completer| completer.complete(Err(error.clone())));
        imports.into_values().for_each(ImportState::give_up);
    }

    pub(crate) fn ask(&self, request: &Request) -> Pending<Reply> {
        let mut state = self.0.lock().unpoisoned();
        if let Some(error) = &state.end {
            return Pending::ready(Err(error.clone()));
        }
        let (completer, pending) = Pending::new();
        state.completers.push_back(completer);
        state.send(request);
        pending
    }

    pub(crate) fn release(&self, import: u64) {
        self.tell(&Request::Release { import });
    }

    /// Sends a request that has no reply.
    pub(crate) fn tell(&self, request: &Request) {
        self.0.lock().unpoisoned().send(request);
    }

    /// Whether the peer has told of a change since the last call. Failed imports are
    /// then tried anew.
    pub(crate) fn take_change(&self) -> bool {
        let state = &mut *self.0.lock().unpoisoned();
        if state.has_changed {
            state.imports.retain(|_, it| !matches!(it, ImportState::Failed));
        }
        mem::take(&mut state.has_changed)
    }

    pub(crate) fn has_import(&self, start: u64) -> bool {
        let imports = &self.0.lock().unpoisoned().imports;
        imports.range((start, 0)..=(start, u32::MAX)).any(|it| matches!(it.1, ImportState::Open(_)))
    }

    /// If the import is new, `open` gets its number, and must see to it that it is
    /// [finished](Self::finish_import).
    pub(crate) fn poll_import(
        &self,
        key: ImportKey,
        waker: &Waker,
        open: impl FnOnce(u64),
    ) -> Poll<Option<Arc<Import>>> {
        let mut state = self.0.lock().unpoisoned();
        if state.end.is_some() {
            return Poll::Ready(None);
        }
        match state.imports.get_mut(&key) {
            Some(ImportState::Open(import)) => return Poll::Ready(Some(import.clone())),
            Some(ImportState::Failed) => return Poll::Ready(None),
            Some(ImportState::Asked(asker)) => asker.clone_from(waker),
            None => {
                state.import_count += 1;
                let number = state.import_count;
                state.imports.insert(key, ImportState::Asked(waker.clone()));
                state.keys_by_number.insert(number, key);
                drop(state);
                open(number);
            }
        }
        Poll::Pending
    }

    /// An import that was revoked meanwhile goes straight back.
    pub(crate) fn finish_import(&self, key: ImportKey, number: u64, import: Option<Import>) {
        let mut state = self.0.lock().unpoisoned();
        if !state.keys_by_number.contains_key(&number) {
            return drop(state);
        }
        if import.is_none() {
            state.keys_by_number.remove(&number);
        }
        let outcome = import.map_or(ImportState::Failed, |import| ImportState::Open(import.into()));
        let asked = state.imports.insert(key, outcome);
        drop(state);
        if let Some(asked) = asked {
            asked.give_up();
        }
    }

    async fn listen(
        &self,
        engine: &EngineInfo,
        address: SocketAddr,
        instance: u64,
    ) -> Result<std::convert::Infallible> {
        let connect = async |address| {
            let stream = net::connect(address).await?;
            access::enter(&stream, &engine.access, Purpose::Data { instance }).await?;
            Ok(stream)
        };
        let stream = net::first_to_answer(vec![address], engine.connect_timeout, connect).await?;
        let waker = executor::waker().await;
        {
            let mut state = self.0.lock().unpoisoned();
            state.socket = Some(MessageSocket::new(stream, REPLY_LEN_MAX));
            state.listener = Some(waker);
        }
        loop {
            match self.handle_message()? {
                Some(event) => executor::until(event).await,
                None => executor::yield_now().await,
            }
        }
    }

    /// Acts on one message, or else tells what to wait for.
    fn handle_message(&self) -> Result<Option<Wait>> {
        let mut guard = self.0.lock().unpoisoned();
        let state = &mut *guard;
        let socket = state.socket.as_mut().filter(|_| state.end.is_none()).ok_or_else(gone)?;
        socket.flush(&mut state.outbox)?;
        let says = |kind, text: String| Err(Error::new(kind, format!("the peer says {text:?}")));
        let reply = match socket.receive()? {
            None => return Ok(Some(socket.event(true, &state.outbox))),
            Some(Reply::Changed) => {
                state.has_changed = true;
                return Ok(None);
            }
            Some(Reply::Revoke { import }) => {
                let revoked =
                    state.keys_by_number.remove(&import).and_then(|key| state.imports.remove(&key));
                drop(guard);
                if let Some(revoked) = revoked {
                    revoked.give_up();
                }
                return Ok(None);
            }
            Some(Reply::Refused(text)) => says(ErrorKind::Refused, text),
            Some(Reply::Failed(text)) => says(ErrorKind::Device, text),
            Some(reply) => Ok(reply),
        };
        state.completers.pop_front().ok_or_else(garbled)?.complete(reply);
        Ok(None)
    }
}

impl State {
    /// Sends `request` from this thread if it can. Otherwise the listener does, or finds the error.
    fn send(&mut self, request: &Request) {
        queue(&mut self.outbox, request);
        if let Some(socket) = &self.socket {
            let _ = socket.flush(&mut self.outbox);
        }
        if let Some(listener) = self.listener.as_ref().filter(|_| !self.outbox.is_empty()) {
            listener.wake_by_ref();
        }
    }
}

impl ImportState {
    fn give_up(self) {
        if let Self::Asked(asker) = self {
            asker.wake();
        }
    }
}

/// Ends the connection if the engine closes under its task.
struct Listener(Arc<Connection>);

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.end(cancelled());
    }
}
