//! Whether this master leads, and the state of its present *term*.

use super::{Inheritance, LineId, Order, Policy, Probe, Save, State, Time, later};
use crate::{
    Result,
    protocol::{Refusal, Reply, Request, encoder},
};
use std::time::Duration;

/// A term's clock skips the rest of a longer pause of its master, which could hear nobody in it.
const CLOCK_STEP_MAX: Duration = Duration::from_millis(200);

/// All of a master but its I/O. Its times are those of a clock that runs on while it is frozen.
pub struct Office {
    policy: Policy,
    term: Option<Term>,
    line_count: LineId,
    orders: Vec<(LineId, Order)>,
}

struct Term {
    state: State,
    /// Earlier lines were meant for another leader.
    first_line: LineId,
    /// Another master may lead from then on.
    end: Duration,
    /// Whether it is about to end, and so answers no more requests.
    is_ending: bool,
    /// The time of the state, and when that was.
    clock: (Time, Duration),
}

impl Office {
    /// It does not lead yet.
    pub fn new(policy: Policy) -> Self {
        Self { policy, term: None, line_count: 0, orders: Vec::new() }
    }

    /// Leads from `now` to `end`.
    pub fn begin_term(&mut self, now: Duration, inheritance: Inheritance, end: Duration) {
        self.end_term();
        let (epoch, count) = (inheritance.epoch, inheritance.roster.members.len());
        match inheritance.earlier_epoch {
            0 => log::info!("leads, in epoch {epoch}, with no state of an earlier master"),
            _ => log::info!("leads, in epoch {epoch}, and takes over {count} holders"),
        }
        let state = State::new(self.policy.clone(), inheritance);
        let first_line = self.line_count;
        self.term = Some(Term { state, first_line, end, is_ending: false, clock: (0, now) });
    }

    /// Fails if the term is over.
    pub fn extend_term(&mut self, now: Duration, end: Duration) -> bool {
        self.term_at(now).map(|term| term.end = term.end.max(end)).is_some()
    }

    /// Forgets every object, and hangs up on the holders and on the clients that wait.
    pub fn end_term(&mut self) {
        if let Some(Term { state, .. }) = self.term.take() {
            let lines = state.members.lines().chain(state.waits.lines());
            let ordered = state.orders.iter().map(|it| it.0);
            self.orders.extend(lines.chain(ordered).map(|line| (line, Order::Close)));
        }
    }

    /// Stops serving, and sends the holders all their notes. Gives whether the term could now end
    /// with nothing lost.
    pub fn wind_down(&mut self, now: Duration) -> bool {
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
    pub fn open_line(&mut self) -> LineId {
        self.line_count += 1;
        self.line_count - 1
    }

    pub(crate) fn handle(
        &mut self,
        now: Duration,
        line: LineId,
        request: Request<'_>,
    ) -> Option<Reply> {
        let serves =
            |it: &&mut Term| it.first_line <= line && !(it.is_ending && request.has_reply());
        match self.term_at(now).filter(serves) {
            Some(term) => term.state.handle(term.clock.0, line, request),
            None => request.has_reply().then_some(Refusal::Standby.into()),
        }
    }

    /// The line has closed.
    pub fn handle_close(&mut self, now: Duration, line: LineId) {
        self.term_at(now).into_iter().for_each(|term| term.state.handle_close(term.clock.0, line));
    }

    /// To be called some twenty times a second. Returns whether it has more to do at once.
    pub fn handle_time(&mut self, now: Duration) -> bool {
        self.term_at(now).is_some_and(|term| term.state.handle_time(term.clock.0))
    }

    pub(crate) fn take_orders(&mut self) -> impl Iterator<Item = (LineId, Order)> {
        let of_term = self.term.as_mut().map(|term| term.state.take_orders());
        self.orders.drain(..).chain(of_term.into_iter().flatten())
    }

    /// For a server that deals in bytes. Its reply joins the orders.
    pub fn handle_bytes(&mut self, now: Duration, line: LineId, request: &[u8]) {
        let order = match minicbor::decode(request) {
            Ok(request) => self.handle(now, line, request).map(Order::Send),
            Err(_) => Some(Order::Close),
        };
        self.orders.extend(order.map(|order| (line, order)));
    }

    /// For the same: each order is a message to send, or else the line is to close.
    pub fn take_bytes(&mut self) -> Vec<(LineId, Option<Vec<u8>>)> {
        let encode = |(line, order)| match order {
            Order::Send(reply) => (line, Some(encoder(&reply)(Vec::new()))),
            Order::Close => (line, None),
        };
        self.take_orders().map(encode).collect()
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
