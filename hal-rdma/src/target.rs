//! The queue pairs through which peers reach us, and their hazard slots.

use crate::{
    completions::Completions,
    fencing::HazardSlot,
    nic::Nic,
    queue_pair::{Endpoint, QueuePair},
    registration::Registration,
    sys::IBV_ACCESS_REMOTE_WRITE,
    words::Words,
};
use kvferry_core::address::{LocalAddr, Span};
use kvferry_hal::{Fault, FaultKind};
use kvferry_os::panic::Unpoisoned;
use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{self, Ordering},
    },
};

/// No peer says when it leaves, so beyond this count the oldest responder is dropped. Its peer
/// connects again.
const RESPONDER_COUNT_MAX: usize = 16_384;
const QUEUE_PAIR_COUNT_MAX: usize = 64;
const COMPLETION_COUNT_MAX: u32 = 1024;

pub(crate) struct Target {
    /// Responders are destroyed under this lock, so one that has left the map takes no more
    /// packets.
    state: Mutex<State>,
    by_nic: Vec<NicResources>,
    hazards: Words,
    /// For all responders together.
    pair_count_max: usize,
}

/// What the responders of one NIC share.
struct NicResources {
    nic: Arc<Nic>,
    /// Nobody waits on this queue, since responders post no requests.
    completions: Arc<Completions>,
    hazards: Registration,
}

#[derive(Default)]
struct State {
    /// By our NIC and the name of the peer's end.
    responders: HashMap<(usize, String), Responder>,
    free_hazards: Vec<usize>,
    admitted_count: u64,
    is_closed: bool,
}

struct Responder {
    pairs: Vec<QueuePair>,
    hazard: usize,
    order: u64,
}

impl Target {
    pub(crate) fn new(nics: &[Arc<Nic>]) -> Result<Self, Fault> {
        let hazards = Words::new(RESPONDER_COUNT_MAX)?;
        let resources = |nic: &Arc<Nic>| {
            // With strict ordering, so that no write to a hazard slot overtakes the data before it.
            let hazards = Registration::new(nic, hazards.span(), IBV_ACCESS_REMOTE_WRITE)?;
            let completions = Completions::new(nic, COMPLETION_COUNT_MAX.min(nic.limits.max_cqe))?;
            Ok(NicResources { nic: nic.clone(), completions: Arc::new(completions), hazards })
        };
        let by_nic = nics.iter().map(resources).collect::<Result<_, Fault>>()?;
        // The responders of peers that have left must not use up a NIC's queue pairs.
        let shares = nics.iter().map(|nic| nic.limits.max_qp as usize / 4);
        let pair_count_max = shares.fold(usize::MAX, usize::min);
        Ok(Self { state: Mutex::default(), by_nic, hazards, pair_count_max })
    }

    /// The target's side of a handshake, which replaces any earlier one of `name` on `nic`. It
    /// blocks while the kernel looks for the peer's NIC, for a second if that does not answer.
    pub(crate) fn accept(
        &self,
        nic: usize,
        name: &str,
        peer: &Endpoint,
        sequence: u32,
    ) -> Result<(Endpoint, HazardSlot), Fault> {
        if !(1..=QUEUE_PAIR_COUNT_MAX).contains(&peer.queue_pairs.len()) {
            return Err(Fault::new(
                FaultKind::Protocol,
                "a handshake has from 1 to 64 queue pairs",
            ));
        }
        let resources = &self.by_nic[nic];
        let port = resources.nic.port(Some(peer.address.gid))?;
        let make = || QueuePair::new(&resources.nic, resources.completions.clone(), 1, 1);
        let make_room = |_| {
            self.destroy_oldest(&mut self.lock(), Some(nic));
            make()
        };
        let pairs = peer.queue_pairs.iter().map(|_| make().or_else(make_room));
        let pairs: Vec<_> = pairs.collect::<Result<_, _>>()?;
        QueuePair::initialize_together(&resources.nic, pairs.iter(), true)?;
        for (pair, &number) in pairs.iter().zip(&peer.queue_pairs) {
            pair.connect(port, (peer, number), sequence)?;
        }
        let queue_pairs = pairs.iter().map(QueuePair::number).collect();
        let hazard = &self.hazards.all()[self.admit((nic, name.into()), pairs)?];
        let hazard = HazardSlot {
            address: LocalAddr::of(hazard.as_ptr()).0,
            key: resources.hazards.remote_key,
        };
        Ok((Endpoint { address: port.address, queue_pairs, mtu: port.mtu }, hazard))
    }

    /// An earlier responder of that name goes even if its numbers were the same. They may be those
    /// of a restarted peer, whose first writes an old pair would take for repeats, and acknowledge.
    fn admit(&self, name: (usize, String), pairs: Vec<QueuePair>) -> Result<usize, Fault> {
        let state = &mut *self.lock();
        if state.is_closed {
            return Err(Fault::new(FaultKind::Disconnected, "the engine is closed"));
        }
        self.destroy_named(state, &name);
        let is_full = |State { responders, .. }: &State| {
            let pair_count: usize = responders.values().map(|it| it.pairs.len()).sum();
            responders.len() == RESPONDER_COUNT_MAX
                || pair_count + pairs.len() > self.pair_count_max
        };
        while !state.responders.is_empty() && is_full(state) {
            self.destroy_oldest(state, None);
        }
        let hazard = state.free_hazards.pop().unwrap_or(state.responders.len());
        state.admitted_count += 1;
        state.responders.insert(name, Responder { pairs, hazard, order: state.admitted_count });
        Ok(hazard)
    }

    /// Undoes `accept`. On return, no packet of that peer has any effect.
    pub(crate) fn disconnect(&self, nic: usize, name: &str) {
        self.destroy_named(&mut self.lock(), &(nic, name.into()));
    }

    pub(crate) fn fence(&self, words: Span) {
        // Between the caller's change of the words and our look at the hazard slots. See `fencing`.
        atomic::fence(Ordering::SeqCst);
        let shown =
            |responder: &Responder| self.hazards.all()[responder.hazard].load(Ordering::Relaxed);
        self.destroy_those(&mut self.lock(), |responder| {
            words.contains(Span::new(shown(responder), 1))
        });
    }

    pub(crate) fn set_closed(&self, is_closed: bool) {
        let mut state = self.lock();
        state.is_closed = is_closed;
        if is_closed {
            self.destroy_those(&mut state, |_| true);
        }
    }

    fn destroy_named(&self, state: &mut State, name: &(usize, String)) {
        if let Some(responder) = state.responders.remove(name) {
            self.destroy(responder, &mut state.free_hazards);
        }
    }

    fn destroy_oldest(&self, state: &mut State, nic: Option<usize>) {
        let candidates =
            state.responders.iter().filter(|(name, _)| nic.is_none_or(|it| it == name.0));
        let oldest = candidates.map(|(_, responder)| responder.order).min();
        self.destroy_those(state, |responder| Some(responder.order) == oldest);
    }

    fn destroy_those(&self, state: &mut State, is_due: impl Fn(&Responder) -> bool) {
        for (_, responder) in state.responders.extract_if(|_, responder| is_due(responder)) {
            self.destroy(responder, &mut state.free_hazards);
        }
    }

    fn destroy(&self, Responder { pairs, hazard, .. }: Responder, free_hazards: &mut Vec<usize>) {
        drop(pairs);
        self.hazards.all()[hazard].store(0, Ordering::Relaxed);
        free_hazards.push(hazard);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unpoisoned()
    }
}
