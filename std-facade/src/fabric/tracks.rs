//! The open rails of one link, with their parcels, and sleeping on all of them at once.

use super::parcel::Parcel;
use crate::{Error, ErrorKind, Result};
use kvferry_core::rdma::rails::Rail;
use kvferry_hal::{Fault, FaultKind, Lane, Step, Wait};
use kvferry_hal_rdma::{KeyTable, RdmaLane};
use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
    eventfd::EventFd,
};
use std::{
    collections::VecDeque,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::Arc,
};

pub(super) struct Tracks {
    all: Vec<Track>,
    /// Where a look starts. A rail that is not looked at seems loaded, and would get no more.
    turn: usize,
    /// How often in a row rails broke under their first slice. Those that were tried together count
    /// as one.
    pub(super) wreck_count: u32,
    /// Edge-triggered, so that an idle rail's old event wakes us only once.
    events: Epoll,
}

struct Track {
    rail: Rail,
    /// Before `parcels`, whose memory it may touch until it is dropped.
    lane: Box<RdmaLane>,
    parcels: VecDeque<Parcel>,
    has_carried: bool,
    /// The count of wrecks when it was last given a slice while it had none.
    earlier_wreck_count: u32,
}

/// What a look at the rails has found.
pub(super) enum Finding {
    Carried(Rail, Parcel),
    /// The rail is closed, and has let go of these.
    Broken(Rail, Fault, VecDeque<Parcel>),
    Progress,
    Nothing,
}

impl Tracks {
    /// `bell` wakes a sleeper too.
    pub(super) fn new(bell: &EventFd) -> Result<Self> {
        let events = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(unwatched)?;
        let tracks = Self { all: Vec::new(), turn: 0, wreck_count: 0, events };
        tracks.watch(bell).map(|()| tracks)
    }

    fn watch(&self, source: impl AsFd) -> Result<()> {
        self.events
            .add(source, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))
            .map_err(unwatched)
    }

    pub(super) fn add(&mut self, rail: Rail, lane: Box<RdmaLane>) -> Result<()> {
        // SAFETY: the descriptor is the lane's.
        self.watch(unsafe { BorrowedFd::borrow_raw(lane.event().handle) })?;
        self.all.push(Track {
            rail,
            lane,
            parcels: VecDeque::new(),
            has_carried: false,
            earlier_wreck_count: 0,
        });
        Ok(())
    }

    pub(super) fn set_keys(&mut self, keys: &Arc<KeyTable>) {
        self.all.iter_mut().for_each(|track| track.lane.set_keys(keys.clone()));
    }

    /// Moves the first of `waiting` to `rail`, unless it lacks a key.
    pub(super) fn send(
        &mut self,
        rail: Rail,
        waiting: &mut VecDeque<Parcel>,
    ) -> std::result::Result<(), Fault> {
        let track =
            self.all.iter_mut().find(|track| track.rail == rail).expect("a rail that is up");
        // SAFETY: the parcel joins the track, and leaves it only once it has completed or the lane
        // is dropped.
        unsafe { track.lane.try_submit(waiting[0].op()) }?;
        if track.parcels.is_empty() {
            track.earlier_wreck_count = self.wreck_count;
        }
        track.parcels.extend(waiting.pop_front());
        Ok(())
    }

    pub(super) fn is_busy(&self) -> bool {
        self.all.iter().any(|track| !track.parcels.is_empty())
    }

    /// If it `may_sleep` and finds nothing, [`event`](Self::event) tells when to look again.
    pub(super) fn look(&mut self, may_sleep: bool) -> Finding {
        let (count, turn) = (self.all.len(), self.turn);
        for at in (0..count).map(|step| (turn + step) % count) {
            let track = &mut self.all[at];
            if track.parcels.is_empty() {
                continue;
            }
            let step = match may_sleep {
                true => track.lane.poll(),
                false => track.lane.advance().map(|done| done.map_or(Step::Idle, Step::Completed)),
            };
            match step {
                Ok(Step::Completed(_)) => {
                    let parcel = track.parcels.pop_front().expect("one for each operation");
                    (track.has_carried, self.turn, self.wreck_count) = (true, at + 1, 0);
                    return Finding::Carried(track.rail, parcel);
                }
                Ok(Step::Progress) => return Finding::Progress,
                Ok(Step::Blocked(_) | Step::Idle) => {}
                Err(fault) => {
                    if !track.has_carried && fault.kind == FaultKind::Disconnected {
                        self.wreck_count = self.wreck_count.max(track.earlier_wreck_count + 1);
                    }
                    let (rail, parcels) = self.all.swap_remove(at).close();
                    return Finding::Broken(rail, fault, parcels);
                }
            }
        }
        Finding::Nothing
    }

    /// Closes the rails that have parcels, or with `idle_too` all.
    pub(super) fn close(&mut self, idle_too: bool) -> Vec<(Rail, VecDeque<Parcel>)> {
        self.all
            .extract_if(.., |track| idle_too || !track.parcels.is_empty())
            .map(Track::close)
            .collect()
    }

    /// Forgets the events so far. To be called before the last look for news and completions.
    pub(super) fn hush(&self) {
        let mut events = [EpollEvent::empty(); 16];
        while self.events.wait(&mut events, EpollTimeout::ZERO) == Ok(events.len()) {}
    }

    pub(super) fn event(&self) -> Wait {
        Wait::readable(self.events.0.as_raw_fd())
    }
}

impl Track {
    fn close(self) -> (Rail, VecDeque<Parcel>) {
        drop(self.lane);
        (self.rail, self.parcels)
    }
}

fn unwatched(error: nix::Error) -> Error {
    Error::os(ErrorKind::Exhausted, "cannot wait for completions", error)
}
