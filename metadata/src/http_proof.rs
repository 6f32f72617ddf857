//! Proving the token to an HTTP server of ours.
//!
//! Each response has a challenge. A request answers a recent one with a random number of its own,
//! which the server takes only once, and a proof that covers its method and its query.

use base64::{Engine, prelude::BASE64_STANDARD};
use kvferry_core::access::{Challenge, Purpose, Side, WORD_LEN};
use kvferry_hal::Result;
use kvferry_os::{
    access::{Token, challenge},
    sync::{Mutex, Unpoisoned},
};
use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

/// The header of a response. Its number is the version of this exchange.
pub const CHALLENGE_HEADER: &str = "kvferry-challenge-1";
/// The header of a request.
pub const PROOF_HEADER: &str = "kvferry-proof-1";

const CHALLENGE_LIFETIME: Duration = Duration::from_secs(60);
/// A challenge is the server's random name, and then the milliseconds for which it has run.
const NAME_LEN: usize = WORD_LEN - size_of::<u64>();

/// A server's side.
pub struct Verifier {
    token: Token,
    name: Challenge,
    started: Instant,
    /// Of each proof that was accepted: the time of its challenge, and the client's random number.
    used: Mutex<BTreeSet<(u64, Challenge)>>,
}

impl Verifier {
    /// A verifier that takes no proof that was made for another verifier.
    pub fn new(token: Token) -> Result<Self> {
        Ok(Self { token, name: challenge()?, started: Instant::now(), used: Mutex::default() })
    }

    /// The value of [`CHALLENGE_HEADER`].
    pub fn challenge(&self) -> String {
        let time = millis(self.started.elapsed()).to_le_bytes();
        BASE64_STANDARD.encode([&self.name[..NAME_LEN], &time].concat())
    }

    /// Whether `header`, the value of [`PROOF_HEADER`], is fresh and was made for this request.
    pub fn accepts(&self, header: &[u8], method: &str, query: &str) -> bool {
        let bytes = BASE64_STANDARD.decode(header).unwrap_or_default();
        let ([ours, theirs, proof], []) = bytes.as_chunks() else { return false };
        let time = u64::from_le_bytes(std::array::from_fn(|at| ours[NAME_LEN + at]));
        let key = self.token.secret().key(Purpose::Http, theirs, ours);
        if ours[..NAME_LEN] != self.name[..NAME_LEN]
            || !key.accepts(Side::Initiator, &message(method, query), proof)
        {
            return false;
        }
        let mut used = self.used.lock().unpoisoned();
        let earliest = millis(self.started.elapsed().saturating_sub(CHALLENGE_LIFETIME));
        while used.first().is_some_and(|&(time, _)| time < earliest) {
            used.pop_first();
        }
        time >= earliest && used.insert((time, *theirs))
    }
}

/// The value of [`PROOF_HEADER`] that answers `header`, unless that is no challenge.
pub(crate) fn prove(token: &Token, header: &[u8], method: &str, query: &str) -> Option<String> {
    let theirs: Challenge = BASE64_STANDARD.decode(header).ok()?.try_into().ok()?;
    let ours = challenge().ok()?;
    let key = token.secret().key(Purpose::Http, &ours, &theirs);
    Some(
        BASE64_STANDARD
            .encode([theirs, ours, key.prove(Side::Initiator, &message(method, query))].concat()),
    )
}

/// What a proof covers. It leaves the path out, since a proxy may change that.
fn message(method: &str, query: &str) -> Vec<u8> {
    format!("{method} {query}").into()
}

fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verifier() -> Verifier {
        Verifier::new("token".parse().unwrap()).unwrap()
    }

    fn proof(token: &str, verifier: &Verifier) -> Vec<u8> {
        let challenge = verifier.challenge();
        prove(&token.parse().unwrap(), challenge.as_bytes(), "GET", "key=a").unwrap().into()
    }

    #[test]
    fn proof_holds_once_and_only_for_its_own_server_and_request() {
        let ours = verifier();
        let good = proof("token", &ours);
        assert!(!ours.accepts(&good, "PUT", "key=a") && !ours.accepts(&good, "GET", "key=b"));
        assert!(!verifier().accepts(&good, "GET", "key=a"));
        assert!(!ours.accepts(&proof("other", &ours), "GET", "key=a"));
        assert!(ours.accepts(&good, "GET", "key=a"));
        assert!(!ours.accepts(&good, "GET", "key=a"));
    }

    #[test]
    fn answer_to_an_old_challenge_is_refused() {
        let mut ours = verifier();
        let late = proof("token", &ours);
        ours.started -= 2 * CHALLENGE_LIFETIME;
        assert!(!ours.accepts(&late, "GET", "key=a"));
    }
}
