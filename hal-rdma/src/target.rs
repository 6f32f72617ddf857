//! The queue pairs through which peers reach us, and their seats.

use crate::{
    completions::Completions,
    fencing::Seat,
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
        atomic::{Ordering, fence},
    },
};

/// No peer says when it leaves, so beyond this the oldest makes room. Its peer connects again.
const GUEST_COUNT_MAX: usize = 16_384;
const QUEUE_PAIR_COUNT_MAX: usize = 64;
const COMPLETION_COUNT_MAX: u32 = 1024;

pub(crate) struct Target {
    /// Queue pairs are destroyed under this lock, so one that is not in it is harmless.
    state: Mutex<State>,
    doors: Vec<Door>,
    seats: Words,
    guest_count_max: usize,
}

/// What the guests of one NIC share.
struct Door {
    nic: Arc<Nic>,
    /// Nobody waits on it, since they only respond.
    completions: Arc<Completions>,
    seats: Registration,
}

#[derive(Default)]
struct State {
    /// By our NIC and the name of the peer's end.
    guests: HashMap<(usize, String), Guest>,
    free_seats: Vec<usize>,
    admitted_count: u64,
    is_closed: bool,
}

struct Guest {
    pairs: Vec<QueuePair>,
    seat: usize,
    order: u64,
}

impl Target {
    pub(crate) fn new(nics: &[Arc<Nic>]) -> Result<Self, Fault> {
        let seats = Words::new(GUEST_COUNT_MAX)?;
        let door = |nic: &Arc<Nic>| {
            // With strict ordering, so that no write to a seat overtakes the data before it.
            let seats = Registration::new(nic, seats.span(), IBV_ACCESS_REMOTE_WRITE)?;
            let completions = Completions::new(nic, COMPLETION_COUNT_MAX.min(nic.limits.max_cqe))?;
            Ok(Door { nic: nic.clone(), completions: Arc::new(completions), seats })
        };
        let doors = nics.iter().map(door).collect::<Result<_, Fault>>()?;
        // Guests that have left must not keep a NIC's queue pairs from other programs.
        let shares = nics.iter().map(|nic| nic.limits.max_qp as usize / 4);
        let guest_count_max = shares.fold(GUEST_COUNT_MAX, usize::min).max(1);
        Ok(Self { state: Mutex::default(), doors, seats, guest_count_max })
    }

    pub(crate) fn accept(
        &self,
        nic: usize,
        name: &str,
        peer: &Endpoint,
        sequence: u32,
    ) -> Result<(Endpoint, Seat), Fault> {
        if !(1..=QUEUE_PAIR_COUNT_MAX).contains(&peer.queue_pairs.len()) {
            return Err(Fault::new(
                FaultKind::Protocol,
                "a handshake has from 1 to 64 queue pairs",
            ));
        }
        let door = &self.doors[nic];
        let port = door.nic.port(Some(peer.address.gid))?;
        let join = |&number| {
            let make = || QueuePair::new(&door.nic, door.completions.clone(), 1, 1);
            let pair = make().or_else(|_| {
                self.dismiss_oldest(&mut self.lock(), Some(nic));
                make()
            })?;
            pair.connect(port, (peer, number), sequence, true).map(|()| pair)
        };
        let pairs: Vec<_> = peer.queue_pairs.iter().map(join).collect::<Result<_, _>>()?;
        let queue_pairs = pairs.iter().map(QueuePair::number).collect();
        let seat = &self.seats.all()[self.admit((nic, name.into()), pairs)?];
        let seat = Seat { address: LocalAddr::of(seat.as_ptr()).0, key: door.seats.remote_key };
        Ok((Endpoint { address: port.address, queue_pairs, mtu: port.mtu }, seat))
    }

    /// An earlier guest of that name goes even if its numbers were the same. They may be those of a
    /// restarted peer, whose first writes an old pair would take for repeats, and acknowledge.
    fn admit(&self, name: (usize, String), pairs: Vec<QueuePair>) -> Result<usize, Fault> {
        let state = &mut *self.lock();
        if state.is_closed {
            return Err(Fault::new(FaultKind::Disconnected, "the engine is closed"));
        }
        self.dismiss_named(state, &name);
        if state.guests.len() == self.guest_count_max {
            self.dismiss_oldest(state, None);
        }
        let seat = state.free_seats.pop().unwrap_or(state.guests.len());
        state.admitted_count += 1;
        state.guests.insert(name, Guest { pairs, seat, order: state.admitted_count });
        Ok(seat)
    }

    pub(crate) fn see_off(&self, nic: usize, name: &str) {
        self.dismiss_named(&mut self.lock(), &(nic, name.into()));
    }

    pub(crate) fn cut_off(&self, words: Span) {
        // Between the caller's change of the words and our look at the seats. See `fencing`.
        fence(Ordering::SeqCst);
        let shown = |guest: &Guest| self.seats.all()[guest.seat].load(Ordering::Relaxed);
        self.dismiss_those(&mut self.lock(), |guest| words.contains(Span::new(shown(guest), 1)));
    }

    pub(crate) fn set_closed(&self, is_closed: bool) {
        let mut state = self.lock();
        state.is_closed = is_closed;
        if is_closed {
            self.dismiss_those(&mut state, |_| true);
        }
    }

    fn dismiss_named(&self, state: &mut State, name: &(usize, String)) {
        if let Some(guest) = state.guests.remove(name) {
            self.dismiss(guest, &mut state.free_seats);
        }
    }

    fn dismiss_oldest(&self, state: &mut State, nic: Option<usize>) {
        let candidates = state.guests.iter().filter(|(name, _)| nic.is_none_or(|it| it == name.0));
        let oldest = candidates.map(|(_, guest)| guest.order).min();
        self.dismiss_those(state, |guest| Some(guest.order) == oldest);
    }

    fn dismiss_those(&self, state: &mut State, is_due: impl Fn(&Guest) -> bool) {
        for (_, guest) in state.guests.extract_if(|_, guest| is_due(guest)) {
            self.dismiss(guest, &mut state.free_seats);
        }
    }

    fn dismiss(&self, Guest { pairs, seat, .. }: Guest, free_seats: &mut Vec<usize>) {
        drop(pairs);
        self.seats.all()[seat].store(0, Ordering::Relaxed);
        free_seats.push(seat);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unpoisoned()
    }
}
