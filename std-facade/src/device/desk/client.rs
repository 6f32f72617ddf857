//! The initiator's end of a desk.

use super::{
    FarRegion, Loan, Range, Reply, Request, Survey,
    line::Line,
    loan::{self, Trust},
    proof,
    wire::{garbled, gone},
};
use crate::{
    Error, ErrorKind, Result,
    device::{Device, pending::Pending},
    node::Node,
};
use kvferry_hal_tcp::{Grant, Grantor};
use std::{
    net::SocketAddr,
    sync::Arc,
    task::{Poll, Waker, ready},
    time::Instant,
};

/// Dropping it gives up its copies, its window and its loans.
pub(crate) struct Desk {
    line: Arc<Line>,
    /// Its address, if we may borrow from it.
    lender: Option<SocketAddr>,
    survey: Option<(Survey, Option<Trust>)>,
    surveying: Option<Pending<Reply>>,
    /// Where it starts, and what gives expiries to the writes through it.
    window: Option<(u64, Grantor)>,
    opening_window: Option<Pending<Reply>>,
}

impl Desk {
    pub(crate) fn open(
        node: &Arc<Node>,
        address: SocketAddr,
        instance: u64,
        is_near: bool,
    ) -> Self {
        let line = Line::open(node, address, instance);
        Self {
            line,
            lender: is_near.then_some(address),
            survey: None,
            surveying: None,
            window: None,
            opening_window: None,
        }
    }

    /// Fails if the peer is gone, and so may not have seen a copy into its memory.
    pub(crate) fn check(&self) -> Result<()> {
        self.line.check()
    }

    /// The last survey, however old.
    pub(crate) fn survey(&self) -> Option<&Survey> {
        self.survey.as_ref().map(|it| &it.0)
    }

    /// Asks for a new survey if `is_doubted`, or if the peer has told of a change.
    pub(crate) fn refresh(&mut self, is_doubted: bool) {
        let has_changed = self.line.take_change();
        if is_doubted || has_changed || self.survey.is_none() {
            self.surveying = Some(self.line.ask(&Request::Survey));
        }
    }

    /// Ready once the survey that was last asked for has come.
    pub(crate) fn poll_survey(&mut self, node: &Node, waker: &Waker) -> Poll<Result<()>> {
        let Some(surveying) = &mut self.surveying else { return Poll::Ready(Ok(())) };
        let reply = ready!(surveying.poll(waker));
        self.surveying = None;
        let Reply::Survey(survey) = reply? else { return Poll::Ready(Err(garbled())) };
        let devices = &node.registry.devices;
        let is_alike = devices.driver.is_some_and(|driver| driver.name() == survey.driver);
        let trust = self.lender.zip(survey.proof).filter(|_| is_alike).and_then(|(desk, place)| {
            let secret = proof::read(desk, place);
            if secret.is_none() && !survey.regions.is_empty() {
                loan::report(devices, "the peer is another user's, or in another pid namespace");
            }
            Some(Trust { secret: secret?, is_same_process: place.0 == std::process::id() })
        });
        self.survey = Some((survey, trust));
        Poll::Ready(Ok(()))
    }

    pub(crate) fn has_window(&self) -> bool {
        self.window.is_some() || self.opening_window.is_some()
    }

    /// Where the window starts.
    pub(crate) fn poll_window(&mut self, device: u32, waker: &Waker) -> Poll<Result<u64>> {
        if let Some((start, _)) = self.window {
            return Poll::Ready(Ok(start));
        }
        let open = || self.line.ask(&Request::OpenWindow { device });
        let reply = ready!(self.opening_window.get_or_insert_with(open).poll(waker))?;
        // Offsets are added to the start, so it must leave room for them.
        let Reply::Window { start: start @ ..=0x7fff_ffff_ffff_ffff, time } = reply else {
            return Poll::Ready(Err(garbled()));
        };
        self.window = Some((start, Grantor::new(time, Instant::now())));
        Poll::Ready(Ok(start))
    }

    /// The window must be open. A write is granted time, up to `deadline`.
    pub(crate) fn copy(
        &self,
        is_write: bool,
        (slot, ranges): (u8, Vec<Range>),
        deadline: Instant,
    ) -> (Pending<Reply>, Option<Grant>) {
        let grantor = self.window.filter(|_| is_write).map(|(_, grantor)| grantor);
        let grant = grantor.map(|grantor| grantor.grant(Instant::now(), deadline));
        let expiry = grant.map(|grant| grant.expiry);
        (self.line.ask(&Request::Copy { is_write, slot, ranges, expiry }), grant)
    }

    /// Whether the copy that got `reply` was made. If not, it is to be asked for again.
    pub(crate) fn is_copied(&mut self, reply: &Reply, grant: Option<Grant>) -> bool {
        let Some(((_, grantor), grant)) = self.window.as_mut().zip(grant) else { return true };
        match *reply {
            Reply::Expired { time } => grantor.note_expiring(time, Instant::now()),
            _ => grantor.note_success(grant.start.elapsed()),
        }
        !matches!(reply, Reply::Expired { .. })
    }

    /// The region as `device` reaches it, if it does.
    pub(crate) fn poll_loan(
        &self,
        node: &Arc<Node>,
        (region, device): (FarRegion, &Arc<Device>),
        waker: &Waker,
    ) -> Poll<Option<Arc<Loan>>> {
        // Within a process there is no import to give one device access to another.
        let is_usable = |it: &Trust| !it.is_same_process || region.device == device.index;
        let trust = self.survey.as_ref().and_then(|it| it.1).filter(is_usable);
        let Some(trust) = trust else { return Poll::Ready(None) };
        let key = (region.start, device.index);
        self.line.poll_loan(key, waker, |number| {
            let (line, shared) = (self.line.clone(), node.clone());
            let opening = Loan::new(line.clone(), device.clone(), number).open(region.start, trust);
            node.workers.spawn(async move {
                let report = |error: Error| {
                    // Otherwise the transfer fails on every path.
                    if error.kind() != ErrorKind::Refused && line.check().is_ok() {
                        loan::report(&shared.registry.devices, error);
                    }
                };
                line.settle(key, number, opening.await.map_err(report).ok());
            });
        })
    }

    /// Whether any of our devices has a loan of `region`.
    pub(crate) fn has_loan(&self, region: FarRegion) -> bool {
        self.line.has_loan(region.start)
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        self.line.end(gone());
    }
}
