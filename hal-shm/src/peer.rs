//! Another process's board and memory, shared by all the lanes to it.

use crate::{
    board::{self, Board, SeatLock},
    catalog::Listing,
    cross_memory::CrossMemory,
    fault::IMPOSTOR,
    file,
    mapping::Mapping,
    offer::Offer,
    view::{Known, View},
};
use kvferry_core::address::{Block, Direction, LocalAddr, RemoteAddr, Span};
use kvferry_hal::{Fault, RegionFile};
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
    /// By the id of the file. The regions of one file share a mapping.
    mappings: Mutex<HashMap<u64, Weak<Mapping>>>,
}

impl Peers {
    pub(crate) fn attach(&self, offer: &Offer) -> Result<Arc<Peer>, Fault> {
        let mut peers = self.0.lock().unpoisoned();
        if let Some(peer) = peers.get(offer).and_then(Weak::upgrade) {
            return Ok(peer);
        }
        let board = without_forks(|| Mapping::new(&open_board(offer)?, board::LEN))?;
        let (view, mappings) = Default::default();
        let peer = Arc::new(Peer { offer: offer.clone(), board, view, mappings });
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
        // Another process may have opened the board, and offer it as its own.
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

    /// Where this process has the region, if it is shared memory. `known` keeps it there.
    pub(crate) fn map(&self, known: &Known) -> Result<Option<LocalAddr>, Fault> {
        let Listing { span, file: Some(file), .. } = known.listing else { return Ok(None) };
        let mapping = match known.mapping.get() {
            Some(mapping) => mapping,
            None => {
                let mapping = self.map_file(file)?;
                if !Span::new(file.start, mapping.len()).contains(span) {
                    return Err(IMPOSTOR);
                }
                known.mapping.get_or_init(|| mapping)
            }
        };
        Ok(Some(LocalAddr(LocalAddr::of(mapping.start()).0 + (span.start - file.start))))
    }

    fn map_file(
        &self,
        RegionFile { descriptor, id, .. }: RegionFile,
    ) -> Result<Arc<Mapping>, Fault> {
        let mut mappings = self.mappings.lock().unpoisoned();
        if let Some(mapping) = mappings.get(&id).and_then(Weak::upgrade) {
            return Ok(mapping);
        }
        let name = file::memory_name(self.offer.secret, id);
        // A child that had the open file would keep the memory after the peer's death.
        let mapping = Arc::new(without_forks(|| {
            let file = file::open_remote(&self.offer, descriptor, &name)?;
            Mapping::new(&file, file.metadata().map_err(|_| IMPOSTOR)?.len())
        })?);
        mappings.retain(|_, mapping| mapping.strong_count() > 0);
        mappings.insert(id, Arc::downgrade(&mapping));
        Ok(mapping)
    }
}
