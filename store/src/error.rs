//! The one error type of the store.

use crate::protocol::Refusal;
use std::borrow::Cow;

/// The result of a store's call, or of one key of it.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure. Its text names the cause and any remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    /// The text is borrowed for a miss, which is common.
    message: Cow<'static, str>,
}

/// What kind of failure an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is wrong.
    InvalidInput,
    /// No object has the key.
    Missing,
    /// The key's object is still being written.
    Unfinished,
    /// The object is promised to a caller that looked it up.
    Leased,
    /// A read outlasted its lease, and was fenced.
    LeaseExpired,
    /// No segment has space, and nothing can be evicted to make it.
    NoSpace,
    /// The bytes could not be moved to or from their holder, or that holder does not answer.
    Transfer,
    /// The master failed in this way. The store finds it again by itself.
    Master(kvferry::ErrorKind),
    /// This process's own engine failed in this way, or the store is closed.
    Engine(kvferry::ErrorKind),
}

impl Error {
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Engine(kvferry::ErrorKind::Closed), "the store is closed")
    }

    /// Says which master failed, if one did.
    pub(crate) fn at_master(self, master: &str) -> Self {
        match self.kind {
            ErrorKind::Master(_) => {
                Self::new(self.kind, format!("cannot use the master at {master:?}: {self}"))
            }
            _ => self,
        }
    }

    /// Whether the master cannot be reached, or is silent.
    pub(crate) fn is_outage(&self) -> bool {
        use kvferry::ErrorKind::{TimedOut, UnknownHost, Unreachable};
        matches!(self.kind, ErrorKind::Master(Unreachable | UnknownHost | TimedOut))
    }

    /// Whether the master, or the service that lists engines, may only be yet to start.
    #[doc(hidden)]
    pub fn is_early(&self) -> bool {
        use kvferry::ErrorKind::{Service, UnknownHost};
        self.is_outage() || matches!(self.kind, ErrorKind::Engine(Service | UnknownHost))
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl From<kvferry::Error> for Error {
    fn from(error: kvferry::Error) -> Self {
        Self::new(ErrorKind::Engine(error.kind()), error.to_string())
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let (kind, message) = match refusal {
            Refusal::Invalid(cause) => return Self::invalid(cause),
            Refusal::Missing => (ErrorKind::Missing, "no object has this key"),
            Refusal::Unfinished => (ErrorKind::Unfinished, "the object is still being written"),
            Refusal::Leased => (ErrorKind::Leased, "the object is leased; wait, or use force"),
            Refusal::NoSegment => {
                (ErrorKind::NoSpace, "no holder that answers has so large a segment")
            }
            Refusal::NoSpace => (
                ErrorKind::NoSpace,
                "pinned, leased or unfinished objects leave no space, or eviction is off",
            ),
            Refusal::Unavailable => {
                (ErrorKind::Transfer, "a holder that may have this key does not answer; call again")
            }
            Refusal::Later => (
                ErrorKind::Transfer,
                "its holder's disk does not deliver it, or pinned objects leave no memory for it",
            ),
            Refusal::Damaged => (
                ErrorKind::Missing,
                "the object was damaged on its holder's disk, and is discarded",
            ),
            Refusal::Lost => (
                ErrorKind::Transfer,
                "its writer was silent for too long, or its holder or key went meanwhile",
            ),
            Refusal::Busy => (
                ErrorKind::Master(kvferry::ErrorKind::Exhausted),
                "the master has 65,536 reads and puts under way",
            ),
            Refusal::NotYet => (
                ErrorKind::Master(kvferry::ErrorKind::TimedOut),
                "the master still waits for a holder, or cannot save its state; call again",
            ),
            Refusal::Standby => {
                (ErrorKind::Master(kvferry::ErrorKind::Unreachable), "it is not the leader")
            }
        };
        Self::new(kind, message)
    }
}
