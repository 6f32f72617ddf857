//! The master's decisions, apart from its I/O. It is told of requests, closed connections and the
//! time, and answers with replies and actions. Read [`MasterCore`] first.
//!
//! An *object* has a *replica* in each of some segments. An operation has a reference to each
//! replica whose bytes it moves. A replica's space is free once its object is gone and it has no
//! reference, so an object can always be removed at once.
//!
//! A holder's disk is a segment too, and its memory's *sibling*. Clients move bytes only to and
//! from memory, so a replica on disk is *loaded* before it is read.
//!
//! Each module here is one *part* of the master, which alone changes its fields. [`state`] puts the
//! parts together, and has the requests that span them.

mod copies;
mod disks;
mod events;
mod eviction;
mod forecast;
mod history;
mod holders;
mod loads;
mod member_list;
mod objects;
mod operations;
mod pattern;
mod persistence;
mod placement;
mod pool;
mod queues;
mod recovery;
mod removals;
mod replica_log;
mod shadows;
mod state;
mod status;
mod table;
mod waits;
mod zones;

pub use events::{Event, Events};
pub use member_list::Probe;
pub(crate) use objects::SHARD_COUNT;
pub use persistence::{InitialState, Save};
pub use status::{Call, CallCounts, Counters, SegmentStatus, Status};

use crate::{
    Result,
    protocol::{Refusal, Reply, Request, encoder},
};
use state::State;
use std::time::Duration;

/// A term's clock skips the rest of a longer pause of its master, which could hear nobody in it.
const CLOCK_STEP_MAX: Duration = Duration::from_millis(200);

/// Nanoseconds on a term's own clock.
type Time = u64;
/// Names a connection.
pub type ConnectionId = u64;

/// What the server is to do with a connection, other than to answer the request in hand.
#[derive(Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "nearly every action is a reply")]
pub(crate) enum Action {
    Send(Reply),
    Close,
}

/// How long the master keeps what, and when it evicts.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Policy {
    /// How long a lookup's promise holds, and how long a read keeps its objects in place while it
    /// moves no bytes. 10 s by default. With zero, a read has as long as a put.
    pub lease: Duration,
    /// How long a put keeps its space while its client is silent. 30 s by default.
    pub put_timeout: Duration,
    /// How long a silent holder's objects count as unavailable, before they count as lost and are
    /// rebuilt from other replicas. They still return if it does. 10 s by default.
    pub holder_timeout: Duration,
    /// How long a soft pin lasts unless the put says otherwise. 30 min by default.
    pub soft_pin: Duration,
    /// The longest soft pin that a put may ask for. 24 h by default.
    pub soft_pin_max: Duration,
    /// Whether objects are evicted at all. If not, a put into a full pool fails. On by default.
    pub evicts: bool,
    /// Whether soft-pinned objects go when nothing else can. On by default.
    pub evicts_soft_pinned: bool,
    /// The most bytes a second that are copied to replace lost replicas. 256 MiB by default.
    pub rebuild_rate: u64,
    /// When to evict ahead of need. By default objects are evicted only when a put needs their
    /// space.
    pub watermark: Option<Watermark>,
    /// How many events may wait for `Master::take_events`. With zero, the default, there are none.
    #[doc(hidden)]
    pub event_count_max: usize,
}

/// Eviction ahead of need. Both are shares of the pool's capacity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Watermark {
    /// Eviction starts above this fill.
    pub high: f64,
    /// Eviction stops at this fill.
    pub low: f64,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            lease: Duration::from_secs(10),
            put_timeout: Duration::from_secs(30),
            holder_timeout: Duration::from_secs(10),
            soft_pin: Duration::from_secs(30 * 60),
            soft_pin_max: Duration::from_secs(24 * 3600),
            evicts: true,
            evicts_soft_pinned: true,
            rebuild_rate: 256 << 20,
            watermark: None,
            event_count_max: 0,
        }
    }
}

/// All of a master but its I/O. Its times are those of a clock that runs on while it is frozen.
pub struct MasterCore {
    policy: Policy,
    term: Option<Term>,
    connection_count: ConnectionId,
    actions: Vec<(ConnectionId, Action)>,
}

/// The time for which this master leads, and its state in that time.
struct Term {
    state: State,
    /// Earlier connections were meant for another leader.
    first_connection: ConnectionId,
    /// Another master may lead from then on.
    end: Duration,
    /// Whether the term is about to end, and so answers no more requests.
    is_ending: bool,
    /// The term's own clock, and the caller's time when that was last advanced.
    time: Time,
    advanced_at: Duration,
}

impl MasterCore {
    /// A master that does not lead yet.
    pub fn new(policy: Policy) -> Self {
        Self { policy, term: None, connection_count: 0, actions: Vec::new() }
    }

    /// Leads from `now` to `end`.
    pub fn begin_term(&mut self, now: Duration, initial: InitialState, end: Duration) {
        self.end_term();
        let (epoch, count) = (initial.epoch, initial.members.members.len());
        match initial.earlier_epoch {
            0 => log::info!("leads, in epoch {epoch}, with no state of an earlier master"),
            _ => log::info!("leads, in epoch {epoch}, and takes over {count} holders"),
        }
        let (state, first_connection) =
            (State::new(self.policy.clone(), initial), self.connection_count);
        self.term = Some(Term {
            state,
            first_connection,
            end,
            is_ending: false,
            time: 0,
            advanced_at: now,
        });
    }

    /// Leads until `end`. Returns false if the term is over already.
    pub fn extend_term(&mut self, now: Duration, end: Duration) -> bool {
        let Some(term) = self.term_at(now) else { return false };
        term.end = term.end.max(end);
        true
    }

    /// Forgets every object, and hangs up on the holders and on the clients that wait.
    pub fn end_term(&mut self) {
        if let Some(Term { state, .. }) = self.term.take() {
            self.actions.extend(state.open_connections().map(|it| (it, Action::Close)));
        }
    }

    /// Stops serving, and sends the holders all their log records. Returns whether the term could
    /// now end with nothing lost.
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

    /// Reports how the latest save has ended.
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
        if let Some(term) = self.term_at(now) {
            term.state.handle_refusal(probe);
        }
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
        // A term that is about to end still lets the disks write what is only in memory.
        let is_call = request.has_reply() && !matches!(request, Request::DiskPoll(_));
        let serves =
            |it: &&mut Term| it.first_connection <= connection && !(it.is_ending && is_call);
        match self.term_at(now).filter(serves) {
            Some(term) => term.state.handle(term.time, connection, request),
            None => request.has_reply().then_some(Refusal::Standby.into()),
        }
    }

    /// The connection has closed.
    pub fn handle_close(&mut self, now: Duration, connection: ConnectionId) {
        if let Some(term) = self.term_at(now) {
            term.state.handle_close(term.time, connection);
        }
    }

    /// Call this some twenty times a second. Returns whether there is more to do at once.
    pub fn handle_time(&mut self, now: Duration) -> bool {
        self.term_at(now).is_some_and(|term| term.state.handle_time(term.time))
    }

    pub(crate) fn take_actions(&mut self) -> impl Iterator<Item = (ConnectionId, Action)> {
        let of_term = self.term.as_mut().map(|term| term.state.take_actions());
        self.actions.drain(..).chain(of_term.into_iter().flatten())
    }

    /// Handles an encoded request, for a server that deals in bytes. The reply joins the actions.
    pub fn handle_bytes(&mut self, now: Duration, connection: ConnectionId, request: &[u8]) {
        let action = match minicbor::decode(request) {
            Ok(request) => self.handle(now, connection, request).map(Action::Send),
            Err(_) => Some(Action::Close),
        };
        self.actions.extend(action.map(|action| (connection, action)));
    }

    /// The actions, for a server that deals in bytes: a message to send, or `None` to close.
    pub fn take_bytes(&mut self) -> Vec<(ConnectionId, Option<Vec<u8>>)> {
        let encode = |(connection, action)| match action {
            Action::Send(reply) => (connection, Some(encoder(&reply)(Vec::new()))),
            Action::Close => (connection, None),
        };
        self.take_actions().map(encode).collect()
    }

    /// The state, if this master leads.
    pub(crate) fn state(&mut self, now: Duration) -> Option<&State> {
        self.term_at(now).map(|term| &term.state)
    }

    /// The events since the last call, if this master leads.
    pub(crate) fn take_events(&mut self, now: Duration) -> Option<Events> {
        Some(self.term_at(now)?.state.take_events())
    }

    /// The pool as it is now, which is empty unless this master leads.
    pub fn status(&mut self, now: Duration) -> Status {
        self.state(now).map(State::status).unwrap_or_default()
    }

    /// Every event passes here, so a master that was frozen past its term does nothing more.
    fn term_at(&mut self, now: Duration) -> Option<&mut Term> {
        if self.term.as_ref().is_some_and(|term| term.end <= now) {
            log::warn!("no longer leads: its lease in etcd ran out");
            self.end_term();
        }
        let term = self.term.as_mut()?;
        term.time = later(term.time, CLOCK_STEP_MAX.min(now.saturating_sub(term.advanced_at)));
        term.advanced_at = now.max(term.advanced_at);
        Some(term)
    }
}

fn invalid(cause: impl Into<String>) -> Refusal {
    Refusal::Invalid(cause.into())
}

fn later(time: Time, delay: Duration) -> Time {
    time.saturating_add(delay.as_nanos().try_into().unwrap_or(Time::MAX))
}
