//! Whether this master leads, and the state of its present *term*.

use super::{Action, ConnectionId, InitialState, Policy, Probe, Save, State, Time, later};
use crate::{
    Result,
    protocol::{Refusal, Reply, Request, encoder},
};
use std::time::Duration;

/// A term's clock skips the rest of a longer pause of its master, which could hear nobody in it.
const CLOCK_STEP_MAX: Duration = Duration::from_millis(200);

/// All of a master but its I/O. Its times are those of a clock that runs on while it is frozen.
pub struct MasterCore {
    policy: Policy,
    term: Option<Term>,
    connection_count: ConnectionId,
    actions: Vec<(ConnectionId, Action)>,
}

struct Term {
    state: State,
    /// Earlier connections were meant for another leader.
    first_connection: ConnectionId,
    /// Another master may lead from then on.
    end: Duration,
    /// Whether it is about to end, and so answers no more requests.
    is_ending: bool,
    /// The time of the state, and when that was.
    clock: (Time, Duration),
}

impl MasterCore {
    /// It does not lead yet.
    pub fn new(policy: Policy) -> Self {
        Self { policy, term: None, connection_count: 0, actions: Vec::new() }
    }

    /// Leads from `now` to `end`.
    pub fn begin_term(&mut self, now: Duration, initial: InitialState, end: Duration) {
        self.end_term();
        let (epoch, count) = (initial.epoch, initial.member_list.members.len());
        match initial.earlier_epoch {
            0 => log::info!("leads, in epoch {epoch}, with no state of an earlier master"),
            _ => log::info!("leads, in epoch {epoch}, and takes over {count} holders"),
        }
        let state = State::new(self.policy.clone(), initial);
        let first_connection = self.connection_count;
        self.term = Some(Term { state, first_connection, end, is_ending: false, clock: (0, now) });
    }

    /// Fails if the term is over.
    pub fn extend_term(&mut self, now: Duration, end: Duration) -> bool {
        self.term_at(now).map(|term| term.end = term.end.max(end)).is_some()
    }

    /// Forgets every object, and hangs up on the holders and on the clients that wait.
    pub fn end_term(&mut self) {
        if let Some(Term { state, .. }) = self.term.take() {
            let connections = state.members.connections().chain(state.waits.connections());
            let queued = state.actions.iter().map(|it| it.0);
            self.actions
                .extend(connections.chain(queued).map(|connection| (connection, Action::Close)));
        }
    }

    /// Stops serving, and sends the holders all their log records. Gives whether the term could now end
    /// with nothing lost.
    pub fn prepare_to_stop(&mut self, now: Duration) -> bool {
        self.term_at(now).is_none_or(|term| {
            term.is_ending = true;
            term.state.flush()
        })
    }

    /// Whether `take_save` would give something.
    pub fn wants_save(&self) -> bool {
        self.term.as_ref().is_some_and(|term| term.state.wants_save())
    }

    /// What to write to the storage now. The result must go to `handle_save`, in the same term.
    pub fn take_save(&mut self, now: Duration) -> Option<Save> {
        self.term_at(now)?.state.take_save()
    }

    /// How the latest save has ended.
    pub fn handle_save(&mut self, now: Duration, result: Result<()>) {
        if let Some(term) = self.term_at(now) {
            term.state.handle_save(result);
        }
    }

    /// The addresses to connect to now. A refusal goes to `handle_refusal`.
    pub fn take_probes(&mut self, now: Duration) -> Vec<Probe> {
        self.term_at(now).map(|term| term.state.take_probes()).unwrap_or_default()
    }

    /// Nothing listens at the probe's address.
    pub fn handle_refusal(&mut self, now: Duration, probe: &Probe) {
        self.term_at(now).into_iter().for_each(|term| term.state.handle_refusal(probe));
    }

    /// Names a new connection.
    pub fn open_connection(&mut self) -> ConnectionId {
        self.connection_count += 1;
        self.connection_count - 1
    }

    pub(crate) fn handle(
        &mut self,
        now: Duration,
        connection: ConnectionId,
        request: Request<'_>,
    ) -> Option<Reply> {
        let serves = |it: &&mut Term| {
            it.first_connection <= connection && !(it.is_ending && request.has_reply())
        };
        match self.term_at(now).filter(serves) {
            Some(term) => term.state.handle(term.clock.0, connection, request),
            None => request.has_reply().then_some(Refusal::Standby.into()),
        }
    }

    /// The connection has closed.
    pub fn handle_close(&mut self, now: Duration, connection: ConnectionId) {
        self.term_at(now)
            .into_iter()
            .for_each(|term| term.state.handle_close(term.clock.0, connection));
    }

    /// To be called some twenty times a second. Returns whether it has more to do at once.
    pub fn handle_time(&mut self, now: Duration) -> bool {
        self.term_at(now).is_some_and(|term| term.state.handle_time(term.clock.0))
    }

    pub(crate) fn take_actions(&mut self) -> impl Iterator<Item = (ConnectionId, Action)> {
        let of_term = self.term.as_mut().map(|term| term.state.take_actions());
        self.actions.drain(..).chain(of_term.into_iter().flatten())
    }

    /// For a server that deals in bytes. Its reply joins the orders.
    pub fn handle_bytes(&mut self, now: Duration, connection: ConnectionId, request: &[u8]) {
        let action = match minicbor::decode(request) {
            Ok(request) => self.handle(now, connection, request).map(Action::Send),
            Err(_) => Some(Action::Close),
        };
        self.actions.extend(action.map(|action| (connection, action)));
    }

    /// For the same: each order is a message to send, or else the connection is to close.
    pub fn take_bytes(&mut self) -> Vec<(ConnectionId, Option<Vec<u8>>)> {
        let encode = |(connection, action)| match action {
            Action::Send(reply) => (connection, Some(encoder(&reply)(Vec::new()))),
            Action::Close => (connection, None),
        };
        self.take_actions().map(encode).collect()
    }

    /// Nothing unless it leads.
    pub(crate) fn state(&mut self, now: Duration) -> Option<&State> {
        self.term_at(now).map(|term| &term.state)
    }

    /// The pool as it is now, which is empty unless it leads.
    pub fn status(&mut self, now: Duration) -> super::Status {
        self.state(now).map(State::status).unwrap_or_default()
    }

    /// Every event passes here, so a master that was frozen past its term does nothing more.
    fn term_at(&mut self, now: Duration) -> Option<&mut Term> {
        if self.term.as_ref().is_some_and(|term| term.end <= now) {
            log::warn!("no longer leads: its lease in etcd ran out");
            self.end_term();
        }
        let term = self.term.as_mut()?;
        let (time, then) = term.clock;
        term.clock = (later(time, CLOCK_STEP_MAX.min(now.saturating_sub(then))), now.max(then));
        Some(term)
    }
}
