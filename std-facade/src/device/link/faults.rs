//! What a link does when something fails, and when it is dropped.

use super::{DeviceLink, STAGED, load::Load};
use crate::{Error, ErrorKind, transfer::hold};
use kvferry_hal::{Fault, FaultKind, Step};
use std::mem;

impl DeviceLink {
    pub(super) fn poll_lane(&mut self) -> Result<Step, Fault> {
        let Some(lane) = &mut self.lane else { return Ok(Step::Idle) };
        let fault = match lane.poll() {
            Ok(step) => {
                self.path = lane.path();
                return Ok(step);
            }
            Err(fault) => fault,
        };
        let (error, survives) = (lane.explain(fault), lane.survives_faults());
        self.detour = lane.detour().filter(|_| fault.kind == FaultKind::Unsupported);
        self.wants_retry = survives
            && match error.kind() {
                // The range may be in a device, which the lane cannot reach by itself.
                ErrorKind::Refused => mem::take(&mut self.job.may_resurvey),
                ErrorKind::Device => mem::take(&mut self.job.uses_gpu_direct),
                _ => false,
            };
        self.abandon(survives);
        self.error = Some(error);
        if self.wants_retry {
            self.job.limits = self.job.limits.or(Some(STAGED));
            self.survey(true);
        }
        Err(fault)
    }

    /// For an error that is not the lane's.
    pub(super) fn fail(&mut self, error: Error) -> Fault {
        self.abandon(!self.loads.iter().any(Load::is_on_lane));
        self.error = Some(error);
        let kind = if self.detour.is_some() { FaultKind::Exhausted } else { FaultKind::Device };
        Fault::new(kind, "a transfer of device memory has failed")
    }

    /// Lets go of every operation. That waits for the copies that have started.
    pub(super) fn abandon(&mut self, keeps_lane: bool) {
        self.lane.take_if(|_| !keeps_lane);
        if let Some(end) = self.loads.iter().filter_map(Load::granted_until).max() {
            hold((&self.node, &self.job.handle), end, |_| async { false });
        }
        // The peer may yet use the window on behalf of these loads.
        self.desk.take_if(|desk| desk.has_window() && !self.loads.is_empty());
        self.loads.iter_mut().for_each(Load::call_off);
        self.loads.clear();
        self.orders.clear();
    }
}

impl Drop for DeviceLink {
    fn drop(&mut self) {
        // A forked child has none of the threads that these would wait for.
        if self.owner.check().is_err() {
            return mem::forget((mem::take(&mut self.loads), self.desk.take()));
        }
        self.abandon(false);
    }
}
