//! Acting on rails that open or break, and on a peer that has changed.

use super::RdmaLink;
use crate::{
    Direction, Error, Result,
    discovery::Contact,
    error::from_fault,
    fabric::{errands::News, parcel::Parcel, view::restarted},
};
use kvferry_core::rdma::rails::Rail;
use kvferry_hal::{Fault, FaultKind};
use std::{collections::VecDeque, sync::Arc, time::Instant};

/// A path whose MTU is too small passes the empty write that opens a rail, and no payload.
const WRECK_COUNT_MAX: u32 = 3;

impl RdmaLink {
    /// Reads all even after an error, since each rail that is being opened must be heard of.
    pub(super) fn read_news(&mut self) -> Result<()> {
        self.errands.take_news().into_iter().map(|news| self.hear(news)).fold(Ok(()), Result::and)
    }

    fn hear(&mut self, news: News) -> Result<()> {
        match news {
            News::Opened(rail, mut lane, contact) => {
                self.follow(contact)?;
                lane.set_keys(self.view.keys.clone());
                self.tracks.add(rail, lane)?;
                self.rails.opened(rail);
                log::debug!("opened {} of {:?}", self.name(rail), self.errands.peer);
            }
            News::Failed(rail, error) => {
                let (name, peer) = (self.name(rail), &self.errands.peer);
                self.shared.failures.warn(format_args!("cannot open {name} of {peer:?}: {error}"));
                self.note_loss(rail, &error);
            }
            News::Unanswered(rail, error) => {
                self.note_loss(rail, &error);
                self.rails.rest_untried(self.opened_at.elapsed());
            }
            News::Left(result) => {
                self.leaving_count -= 1;
                if self.leaving_count == 0 {
                    self.leaving.clear();
                }
                // A put that fails is fenced by its holder, and so cannot spoil a later object.
                if self.waiting.iter().any(|parcel| parcel.fencing_token.is_some()) {
                    result?;
                }
            }
            News::Alarm => {}
            News::Viewed(viewed) => {
                self.is_viewing = false;
                let (view, contact) = viewed?;
                if !view.profile.is_like(&self.view.profile) {
                    return Err(restarted());
                }
                self.follow(contact)?;
                self.tracks.set_keys(&view.keys);
                self.view = view;
            }
        }
        Ok(())
    }

    /// A Mooncake peer that has moved is another process, which lacks what we have delivered.
    fn follow(&mut self, contact: Arc<Contact>) -> Result<()> {
        if (&contact.host, contact.port) != (&self.contact.host, self.contact.port) {
            if self.has_delivered {
                return Err(restarted());
            }
            for (rail, parcels) in self.tracks.close(true) {
                self.rails.closed(rail);
                self.take_back(parcels);
            }
            (self.contact, self.view.as_of) = (contact, None);
            self.waiting.iter_mut().for_each(|parcel| parcel.doubts_keys = true);
        }
        Ok(())
    }

    /// For a rail that broke, and the slices that it had, the oldest first.
    pub(super) fn recover(
        &mut self,
        rail: Rail,
        fault: Fault,
        mut parcels: VecDeque<Parcel>,
    ) -> Result<()> {
        if fault.kind == FaultKind::Disconnected {
            let (name, peer, cause) = (self.name(rail), &self.errands.peer, from_fault(fault));
            self.shared.losses.warn(format_args!("lost {name} of {peer:?}: {cause}"));
            self.note_loss(rail, &cause);
            if parcels[0].direction == Direction::Write {
                self.leave(rail);
            }
            if self.tracks.wreck_count >= WRECK_COUNT_MAX {
                self.shunned_at = Some(Instant::now());
            }
        } else {
            self.rails.closed(rail);
            // The peer may only have registered the range anew, under another key.
            let is_denial = fault.kind == FaultKind::Refused && fault != Fault::REVOKED;
            if !is_denial || parcels[0].had_late_keys {
                return Err(from_fault(fault));
            }
            parcels.iter_mut().for_each(|parcel| parcel.doubts_keys = true);
        }
        self.take_back(parcels);
        Ok(())
    }

    fn take_back(&mut self, parcels: VecDeque<Parcel>) {
        self.retry_count += parcels.len();
        parcels.into_iter().rev().for_each(|parcel| self.waiting.push_front(parcel));
    }

    fn note_loss(&mut self, rail: Rail, cause: &Error) {
        let loss = Error::new(cause.kind(), format!("{}: {cause}", self.name(rail)));
        log::debug!("{:?}: {loss}", self.errands.peer);
        self.last_loss = Some(loss);
        self.rails.failed(rail, self.opened_at.elapsed());
    }

    fn name(&self, Rail { local, remote }: Rail) -> String {
        format!(
            "the rail from {:?} to {:?}",
            self.shared.rdma.nics()[local].0,
            self.view.profile.nics[remote].0
        )
    }
}
