//! An initiator's connection to a desk. A worker listens on it, so that a loan can be recalled
//! while its lane is idle.

use super::{
    Loan, Reply, Request,
    wire::{Outbox, Wire, garbled, gone},
};
use crate::{
    Error, ErrorKind, Result, access,
    device::pending::{Pending, Promise},
    node::Node,
    runtime::{self, net},
    sync::{Mutex, Unpoisoned},
};
use kvferry_core::{
    access::Purpose,
    frame::native::{DESK_VERSION, Hello},
};
use kvferry_hal::Wait;
use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    mem,
    net::SocketAddr,
    sync::Arc,
    task::{Poll, Waker},
};

/// A survey of over a million regions.
const REPLY_LEN_MAX: u32 = 32 << 20;

/// A region's start, and our device.
type LoanKey = (u64, u32);

/// To hang up returns every loan, so the socket stays open for as long as a loan holds this. A loan
/// uses the lock as it drops, and so must be dropped without it.
pub(super) struct Line(Mutex<State>);

#[derive(Default)]
struct State {
    wire: Option<Wire>,
    outbox: Outbox,
    listener: Option<Waker>,
    promises: VecDeque<Promise<Reply>>,
    /// Why it is of no more use.
    end: Option<Error>,
    has_changed: bool,
    loan_count: u64,
    loans: BTreeMap<LoanKey, Borrowing>,
    keys_by_number: HashMap<u64, LoanKey>,
}

enum Borrowing {
    Asked(Waker),
    Open(Arc<Loan>),
    Failed,
}

impl Line {
    pub(super) fn open(node: &Arc<Node>, address: SocketAddr, instance: u64) -> Arc<Self> {
        let outbox = Outbox::starting_with(&Hello { version: DESK_VERSION, instance }.encode());
        let line = Arc::new(Self(Mutex::new(State { outbox, ..State::default() })));
        let (listener, shared) = (Listener(line.clone()), node.clone());
        node.workers.spawn(async move {
            let Listener(line) = &listener;
            let Err(error) = line.listen(&shared, address, instance).await;
            line.end(error);
        });
        line
    }

    pub(super) fn check(&self) -> Result<()> {
        let state = self.0.lock().unpoisoned();
        let has_ended = state.wire.as_ref().is_some_and(Wire::has_ended);
        state.end.clone().or_else(|| has_ended.then(gone)).map_or(Ok(()), Err)
    }

    pub(super) fn end(&self, error: Error) {
        let mut state = self.0.lock().unpoisoned();
        let error = state.end.get_or_insert(error).clone();
        let (promises, loans) = (mem::take(&mut state.promises), mem::take(&mut state.loans));
        state.keys_by_number.clear();
        // A copy that is given up must not reach the peer later. Loans need the line, and have no
        // network on which it could be held up.
        if !promises.is_empty() && state.loan_count == 0 {
            state.wire.iter().for_each(Wire::reset);
        }
        state.listener.take().into_iter().for_each(Waker::wake);
        drop(state);
        promises.into_iter().for_each(|promise| promise.keep(Err(error.clone())));
        loans.into_values().for_each(Borrowing::give_up);
    }

    pub(super) fn ask(&self, request: &Request) -> Pending<Reply> {
        let mut state = self.0.lock().unpoisoned();
        if let Some(error) = &state.end {
            return Pending::ready(Err(error.clone()));
        }
        let (promise, pending) = Pending::new();
        state.promises.push_back(promise);
        state.send(request);
        pending
    }

    pub(super) fn give_back(&self, loan: u64) {
        self.0.lock().unpoisoned().send(&Request::Return { loan });
    }

    /// Whether the peer has told of a change since the last call. Failed loans are then tried anew.
    pub(super) fn take_change(&self) -> bool {
        let state = &mut *self.0.lock().unpoisoned();
        if state.has_changed {
            state.loans.retain(|_, it| !matches!(it, Borrowing::Failed));
        }
        mem::take(&mut state.has_changed)
    }

    pub(super) fn has_loan(&self, start: u64) -> bool {
        let loans = &self.0.lock().unpoisoned().loans;
        loans.range((start, 0)..=(start, u32::MAX)).any(|it| matches!(it.1, Borrowing::Open(_)))
    }

    /// If the loan is new, `borrow` gets its number, and must see to it that it is
    /// [settled](Self::settle).
    pub(super) fn poll_loan(
        &self,
        key: LoanKey,
        waker: &Waker,
        borrow: impl FnOnce(u64),
    ) -> Poll<Option<Arc<Loan>>> {
        let mut state = self.0.lock().unpoisoned();
        if state.end.is_some() {
            return Poll::Ready(None);
        }
        match state.loans.get_mut(&key) {
            Some(Borrowing::Open(loan)) => return Poll::Ready(Some(loan.clone())),
            Some(Borrowing::Failed) => return Poll::Ready(None),
            Some(Borrowing::Asked(asker)) => asker.clone_from(waker),
            None => {
                state.loan_count += 1;
                let number = state.loan_count;
                state.loans.insert(key, Borrowing::Asked(waker.clone()));
                state.keys_by_number.insert(number, key);
                drop(state);
                borrow(number);
            }
        }
        Poll::Pending
    }

    /// A loan that was recalled meanwhile goes straight back.
    pub(super) fn settle(&self, key: LoanKey, number: u64, loan: Option<Loan>) {
        let mut state = self.0.lock().unpoisoned();
        if !state.keys_by_number.contains_key(&number) {
            return drop(state);
        }
        if loan.is_none() {
            state.keys_by_number.remove(&number);
        }
        let outcome = loan.map_or(Borrowing::Failed, |loan| Borrowing::Open(loan.into()));
        let asked = state.loans.insert(key, outcome);
        drop(state);
        asked.into_iter().for_each(Borrowing::give_up);
    }

    async fn listen(
        &self,
        node: &Node,
        address: SocketAddr,
        instance: u64,
    ) -> Result<std::convert::Infallible> {
        let connect = async |address| {
            let stream = net::connect(address).await?;
            access::enter(&stream, &node.config.access(), Purpose::Data { instance }).await?;
            Ok(stream)
        };
        let stream =
            net::first_to_answer(vec![address], node.config.connect_timeout, connect).await?;
        let waker = runtime::waker().await;
        {
            let mut state = self.0.lock().unpoisoned();
            (state.wire, state.listener) = (Some(Wire::new(stream, REPLY_LEN_MAX)), Some(waker));
        }
        loop {
            match self.hear()? {
                Some(event) => runtime::until(event).await,
                None => runtime::yield_now().await,
            }
        }
    }

    /// Acts on one message, or else tells what to wait for.
    fn hear(&self) -> Result<Option<Wait>> {
        let mut guard = self.0.lock().unpoisoned();
        let state = &mut *guard;
        let wire = state.wire.as_mut().filter(|_| state.end.is_none()).ok_or_else(gone)?;
        wire.flush(&mut state.outbox)?;
        let says = |kind, text: String| Err(Error::new(kind, format!("the peer says {text:?}")));
        let reply = match wire.receive()? {
            None => return Ok(Some(wire.event(true, &state.outbox))),
            Some(Reply::Changed) => {
                state.has_changed = true;
                return Ok(None);
            }
            Some(Reply::Recall { loan }) => {
                let recalled =
                    state.keys_by_number.remove(&loan).and_then(|key| state.loans.remove(&key));
                drop(guard);
                recalled.into_iter().for_each(Borrowing::give_up);
                return Ok(None);
            }
            Some(Reply::Refused(text)) => says(ErrorKind::Refused, text),
            Some(Reply::Failed(text)) => says(ErrorKind::Device, text),
            Some(reply) => Ok(reply),
        };
        state.promises.pop_front().ok_or_else(garbled)?.keep(reply);
        Ok(None)
    }
}

impl State {
    /// Sends it from this thread if it can. Otherwise the listener does, or finds the error.
    fn send(&mut self, request: &Request) {
        self.outbox.push(request);
        let _ = self.wire.as_ref().map(|wire| wire.flush(&mut self.outbox));
        self.listener.iter().filter(|_| !self.outbox.is_empty()).for_each(Waker::wake_by_ref);
    }
}

impl Borrowing {
    fn give_up(self) {
        if let Self::Asked(asker) = self {
            asker.wake();
        }
    }
}

/// Ends the line if the engine closes under its task.
struct Listener(Arc<Line>);

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.end(Error::new(ErrorKind::Cancelled, "the engine was closed"));
    }
}
