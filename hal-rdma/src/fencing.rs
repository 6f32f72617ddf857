//! Enforcing a fencing token, with no help from the target's CPU.
//!
//! A reader reads the fencing token's word once the last of its queued reads has completed. A
//! memory fence behind each read would do too, but would keep the queue pair idle for a round trip.
//!
//! A writer shows the word's address on its *hazard slot* at the target, and then reads the word
//! before its first byte and behind each operation. The target changes the word, and then destroys
//! the rails whose hazard slots show it. So one of the two sees the other.

use crate::{
    chain::Chain,
    nic::Nic,
    rail::OP_COUNT_MAX,
    registration::Registration,
    send_queue::SendQueue,
    sys::{IBV_SEND_FENCE, ibv_sge},
    words::Words,
};
use kvferry_core::address::{Direction, FencingToken, LocalAddr};
use kvferry_hal::Fault;
use std::sync::{Arc, atomic::Ordering};

/// The most fencing requests in a queue: to clear the hazard slot, to show a word and to read it.
pub(crate) const REQUEST_COUNT_MAX: u64 = 3;

// Indexes into `Fencing::words`. The first word stays zero, and the last are one per operation.
const NOTHING: usize = 0;
const SHOWN: usize = 1;
const FIRST_READING: usize = 2;
const LAST_READINGS: usize = 3;

/// The word at a target in which one rail shows the fencing word that it writes under.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HazardSlot {
    /// Its address in the target.
    pub(crate) address: u64,
    /// Its remote key.
    pub(crate) key: u32,
}

/// A fencing token, with the remote key of its word.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct KeyedToken(pub(crate) FencingToken, pub(crate) u32);

#[derive(Clone, Copy, PartialEq, Eq)]
enum TokenState {
    Nothing,
    /// The word has been read once this many requests have retired.
    Asked(KeyedToken, u64),
    Granted(KeyedToken),
}

pub(crate) struct Fencing {
    hazard: HazardSlot,
    token_state: TokenState,
    chain: Chain,
    registration: Registration,
    words: Words,
}

impl Fencing {
    /// The result must outlive the send queues that it is used with.
    pub(crate) fn new(nic: &Arc<Nic>, hazard: HazardSlot) -> Result<Self, Fault> {
        let words = Words::new(LAST_READINGS + OP_COUNT_MAX)?;
        let registration = Registration::new(nic, words.span(), 0)?;
        Ok(Self {
            hazard,
            token_state: TokenState::Nothing,
            chain: Chain::default(),
            registration,
            words,
        })
    }

    /// Adds a read of the fencing word for the operation that has `number`. It follows the earlier
    /// writes of its queue pair, but may overtake earlier reads.
    pub(crate) fn append_check(&self, chain: &mut Chain, fencing_token: KeyedToken, number: usize) {
        let reading = self.part(LAST_READINGS + number % OP_COUNT_MAX);
        chain.push(Direction::Read, reading, (fencing_token.0.word.0, fencing_token.1), 0);
    }

    /// Fails unless that read, which has retired, found the token current.
    pub(crate) fn verify_check(
        &self,
        fencing_token: KeyedToken,
        number: usize,
    ) -> Result<(), Fault> {
        self.check(LAST_READINGS + number % OP_COUNT_MAX, fencing_token)
    }

    pub(crate) fn has_granted(&self, fencing_token: KeyedToken) -> bool {
        self.token_state == TokenState::Granted(fencing_token)
    }

    /// Whether writes under `fencing_token` may be posted, on any pair of the rail. If not, ask
    /// again when more has retired. `queue` must always be the same, here and in `leave`.
    pub(crate) fn admits(
        &mut self,
        queue: &mut SendQueue,
        fencing_token: KeyedToken,
    ) -> Result<bool, Fault> {
        match self.token_state {
            TokenState::Granted(shown) if shown == fencing_token => return Ok(true),
            TokenState::Asked(shown, count) if count <= queue.retired_count => {
                self.check(FIRST_READING, shown)?;
                self.token_state = TokenState::Granted(shown);
                return self.admits(queue, fencing_token);
            }
            TokenState::Asked(..) => {}
            TokenState::Nothing | TokenState::Granted(_) => {
                self.words.all()[SHOWN].store(fencing_token.0.word.0, Ordering::Release);
                self.show(queue, SHOWN, Some(fencing_token))?;
                self.token_state = TokenState::Asked(fencing_token, queue.posted_count);
            }
        }
        Ok(false)
    }

    /// Clears the hazard slot unless it shows `next`. The same fencing word may go to another
    /// writer, whose revocation should not cost us our rail.
    pub(crate) fn leave(
        &mut self,
        queue: &mut SendQueue,
        next: Option<KeyedToken>,
    ) -> Result<(), Fault> {
        if matches!(self.token_state, TokenState::Granted(shown) if Some(shown) != next) {
            self.token_state = TokenState::Nothing;
            self.show(queue, NOTHING, None)?;
        }
        Ok(())
    }

    fn show(
        &mut self,
        queue: &mut SendQueue,
        word: usize,
        then: Option<KeyedToken>,
    ) -> Result<(), Fault> {
        self.chain.clear();
        // Fenced, so that the write waits for the last read of the word that was shown before.
        let hazard = (self.hazard.address, self.hazard.key);
        self.chain.push(Direction::Write, self.part(word), hazard, IBV_SEND_FENCE);
        if let Some(KeyedToken(fencing_token, key)) = then {
            self.chain.push(
                Direction::Read,
                self.part(FIRST_READING),
                (fencing_token.word.0, key),
                0,
            );
        }
        // SAFETY: the words are ours, are atomic, and outlive the queue.
        unsafe { queue.post(&mut self.chain, 0) }.map(drop)
    }

    fn check(&self, reading: usize, fencing_token: KeyedToken) -> Result<(), Fault> {
        // The poll that retired the reading orders this after the NIC's write.
        let holds = self.words.all()[reading].load(Ordering::Relaxed) == fencing_token.0.value;
        if holds { Ok(()) } else { Err(Fault::REVOKED) }
    }

    fn part(&self, word: usize) -> Option<ibv_sge> {
        let addr = LocalAddr::of(self.words.all()[word].as_ptr()).0;
        Some(ibv_sge { addr, length: u64::BITS / 8, lkey: self.registration.local_key })
    }
}
