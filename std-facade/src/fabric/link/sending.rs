//! Finding a way for each waiting slice.

use super::RdmaLink;
use crate::{Error, ErrorKind, Result, error::from_fault};
use kvferry_core::rdma::{Affinity, rails::Choice};
use kvferry_hal::{Fault, FaultKind};
use std::time::{Duration, Instant};

/// Once a rail has failed, a slice waits this long for another before it takes TCP.
const STALL_MAX: Duration = Duration::from_secs(2);
const SHUNNING_TIME: Duration = Duration::from_secs(60);

impl RdmaLink {
    /// Sends slices in order until one has to wait. True if any went on a rail.
    pub(super) fn send_waiting(&mut self) -> Result<bool> {
        let mut has_sent = false;
        while let Some(parcel) = self.waiting.front_mut().filter(|_| self.leaving_count == 0) {
            parcel.had_late_keys = self.view.as_of > Some(parcel.submitted_at);
            if parcel.doubts_keys && !parcel.had_late_keys {
                if !std::mem::replace(&mut self.is_viewing, true) {
                    self.errands.refresh_view();
                }
                break;
            }
            // A block that has no key is found out on the rail.
            let (first, rdma) = (parcel.blocks[0], &self.shared.rdma);
            let ours = rdma.affinity(first.local).unwrap_or(Affinity::any(rdma.nics().len()));
            let theirs = self
                .view
                .keys
                .find(first.remote.0)
                .map_or(self.view.usual_affinity, |it| it.affinity);
            match self.choose((ours, theirs)) {
                // Never both at once, since we could sleep on only one.
                Choice::Take(_) if !self.tcp_parcels.is_empty() => break,
                Choice::Take(rail) => match self.tracks.send(rail, &mut self.waiting) {
                    Ok(()) => (has_sent, self.is_on_tcp) = (true, false),
                    Err(fault) => self.mend(fault)?,
                },
                Choice::Wait if !self.is_on_tcp => break,
                Choice::Wait | Choice::NoneLeft if self.send_by_tcp()? => {}
                Choice::Wait | Choice::NoneLeft => break,
            }
        }
        if has_sent {
            self.stirred_at = Instant::now();
        }
        Ok(has_sent)
    }

    pub(super) fn choose(&mut self, memory: (Affinity, Affinity)) -> Choice {
        let has_tcp = self.tcp.is_some();
        if has_tcp && self.shunned_at.is_some_and(|time| time.elapsed() < SHUNNING_TIME) {
            return Choice::NoneLeft;
        }
        let open = |rail| self.errands.open(rail, self.view.profile.clone());
        let load = |nic| self.shared.rdma.load(nic);
        let choice = self.rails.choose(memory, self.opened_at.elapsed(), load, open);
        if choice != Choice::Wait {
            self.stalled_at = None;
            return choice;
        }
        if !has_tcp || self.last_loss.is_none() {
            return choice;
        }
        let stalled_at = self.stalled_at.get_or_insert_with(|| {
            let now = Instant::now();
            self.errands.set_alarm(STALL_MAX);
            now
        });
        if stalled_at.elapsed() >= STALL_MAX { Choice::NoneLeft } else { choice }
    }

    /// For the first waiting slice, which lacks a key.
    fn mend(&mut self, fault: Fault) -> Result<()> {
        let parcel = &mut self.waiting[0];
        match fault.kind {
            FaultKind::Refused if !parcel.had_late_keys => parcel.doubts_keys = true,
            FaultKind::BadLocalMemory if self.may_stage && !parcel.is_staged() => {
                parcel.stage(&self.shared).map_err(from_fault)?;
            }
            FaultKind::BadLocalMemory => {
                return Err(
                    from_fault(fault).with_hint("register it, or have the engine allocate it")
                );
            }
            _ => return Err(from_fault(fault)),
        }
        Ok(())
    }

    /// False if the first waiting slice has to wait for others.
    fn send_by_tcp(&mut self) -> Result<bool> {
        let Some(tcp) = &mut self.tcp else { return Err(self.no_rail_left()) };
        let is_on_gpu = self.shared.rdma.is_on_gpu(self.waiting[0].blocks[0].local);
        // The link survives an error only with nothing else under way.
        let room = if is_on_gpu { 1 } else { tcp.limits().op_count_max };
        if self.tracks.is_busy() || self.tcp_parcels.len() >= room {
            return Ok(false);
        }
        if is_on_gpu {
            return Err(Error::new(ErrorKind::Device, "TCP cannot reach a GPU's memory"));
        }
        // SAFETY: the parcel joins `tcp_parcels`, and leaves only once it has completed or the lane
        // is dropped.
        unsafe { tcp.submit(self.waiting[0].op()) };
        self.tcp_parcels.extend(self.waiting.pop_front());
        self.is_on_tcp = true;
        Ok(true)
    }

    pub(super) fn no_rail_left(&self) -> Error {
        match &self.last_loss {
            Some(loss) => {
                Error::new(loss.kind(), format!("no RDMA rail works; the last to fail was {loss}"))
            }
            None => Error::new(ErrorKind::Unreachable, "the peer lists no NIC"),
        }
    }
}
