//! Another process's board and memory, shared by all the lanes to it.

use crate::{
    board::{self, Board, SeatLock},
    cross_memory::CrossMemory,
    fault::IMPOSTOR,
    file,
    mapping::Mapping,
    offer::Offer,
    view::{Known, View},
};
use kvferry_core::address::{Block, Direction, LocalAddr, RemoteAddr, Span};
use kvferry_hal::Fault;
use kvferry_os::{fork::without_forks, panic::Unpoisoned};
use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex, RwLock, Weak, atomic::Ordering::SeqCst},
    time::Instant,
};

#[derive(Default)]
pub(crate) struct Peers(Mutex<HashMap<Offer, Weak<Peer>>>);

pub(crate) struct Peer {
    pub(crate) offer: Offer,
    board: Mapping,
    view: RwLock<View>,
}

impl Peers {
    pub(crate) fn attach(&self, offer: &Offer) -> Result<Arc<Peer>, Fault> {
        let mut peers = self.0.lock().unpoisoned();
        if let Some(peer) = peers.get(offer).and_then(Weak::upgrade) {
            return Ok(peer);
        }
        let board = Mapping::new(&open_board(offer)?, board::LEN)?;
        let peer = Arc::new(Peer { offer: offer.clone(), board, view: RwLock::default() });
        peers.retain(|_, peer| peer.strong_count() > 0);
        peers.insert(offer.clone(), Arc::downgrade(&peer));
        Ok(peer)
    }
}

fn open_board(offer: &Offer) -> Result<std::fs::File, Fault> {
    file::open_remote(offer, offer.descriptor, &file::board_name(offer.secret))
}

impl Peer {
    pub(crate) fn board(&self) -> &Board {
        // SAFETY: the mapping starts at a page, has a board's size, and any bytes make a board.
        unsafe { &*self.board.start().cast() }
    }

    /// Takes a seat, and proves on it that the process with the offer's id has this very board, and
    /// that the kernel lets us read and write that process.
    pub(crate) fn sit_down(&self) -> Result<SeatLock, Fault> {
        let board = self.board();
        board.admits()?;
        // The owner's children have its descriptor, and may map its board too.
        if board.owner_pid.load(SeqCst) != u64::from(self.offer.pid) {
            return Err(IMPOSTOR);
        }
        // A child that had the open file would keep the seat's lock after our death.
        let seat = without_forks(|| board.take_seat(open_board(&self.offer)?))?;
        let (challenge, remote) =
            (&board.seat(seat.index).challenge, self.challenge_address(&seat));
        let copy = |direction, word: &mut u64| {
            let mut batch = CrossMemory::default();
            batch.push(Block { local: LocalAddr::of(&raw mut *word), remote, len: 8 });
            // SAFETY: the local range is `word`.
            unsafe { batch.copy(self.offer.pid, direction) }
        };

        let (word, mut echo) = (RandomState::new().hash_one(Instant::now()), 0);
        challenge.store(word, SeqCst);
        copy(Direction::Read, &mut echo)?;
        // A stranger's memory must not be written.
        if echo != word {
            return Err(IMPOSTOR);
        }
        copy(Direction::Write, &mut !word)?;
        if challenge.load(SeqCst) == !word { Ok(seat) } else { Err(IMPOSTOR) }
    }

    /// Where the peer has the seat's challenge.
    pub(crate) fn challenge_address(&self, seat: &SeatLock) -> RemoteAddr {
        let offset =
            self.board().seat(seat.index).challenge.as_ptr().addr() - self.board.start().addr();
        RemoteAddr(self.board().address.load(SeqCst).wrapping_add(offset as u64))
    }

    /// The region that holds all of `span` now.
    pub(crate) fn find(&self, span: Span) -> Option<Arc<Known>> {
        let catalog = &self.board().catalog;
        let look_up = |view: &View| {
            view.find(span).filter(|known| catalog.is_listed(&known.listing)).cloned()
        };
        let known = look_up(&self.view.read().unpoisoned());
        known.or_else(|| {
            let view = &mut *self.view.write().unpoisoned();
            view.seen = catalog.catch_up(view.seen, |listing| view.learn(listing));
            look_up(view)
        })
    }

    /// Our mapping of the region, if it is shared memory.
    pub(crate) fn map<'a>(&self, known: &'a Known) -> Result<Option<&'a Mapping>, Fault> {
        let Some(descriptor) = known.listing.file else { return Ok(None) };
        if known.mapping.get().is_none() {
            let span = known.listing.span;
            let name = file::region_name(self.offer.secret, span.start);
            let file = file::open_remote(&self.offer, descriptor, &name)?;
            let _ = known.mapping.set(Mapping::new(&file, span.len)?);
        }
        Ok(known.mapping.get())
    }
}
