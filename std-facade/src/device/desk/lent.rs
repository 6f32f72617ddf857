//! The target's end of a loan.

use super::Reply;
use crate::{
    Result,
    device::{Device, pending::Pending},
    error::from_fault,
};
use kvferry_hal::{Export, Fault, Region};
use std::sync::{Arc, OnceLock};

/// It holds the region's in-flight guard, since the memory must not be freed while another process maps it.
pub(super) struct Lent {
    region: Arc<Region>,
    device: Arc<Device>,
    export: OnceLock<Export>,
}

impl Lent {
    pub(super) fn new(region: Arc<Region>, device: Arc<Device>) -> Result<Arc<Self>> {
        if !region.in_flight.enter() {
            return Err(from_fault(Fault::MEMORY_GONE));
        }
        Ok(Arc::new(Self { region, device, export: OnceLock::new() }))
    }

    pub(super) fn is_wanted_back(&self) -> bool {
        self.region.in_flight.is_closed()
    }

    pub(super) fn export(self: &Arc<Self>, importer: Option<i32>) -> Pending<Reply> {
        let (lent, span) = (self.clone(), self.region.span);
        let region = (span.start, span.len);
        let Some(importer) = importer else {
            return Pending::ready(Ok(Reply::Lent { region, export: None }));
        };
        self.device.run(move |driver, binding| {
            let export = driver.export(binding, span, importer).map_err(from_fault)?;
            let Export { key, allocation } = lent.export.get_or_init(|| export);
            Ok(Reply::Lent {
                region,
                export: Some((key.into(), (allocation.start, allocation.len))),
            })
        })
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let (region, export) = (self.region.clone(), self.export.take());
        self.device.clean_up(move |driver, binding| {
            binding.zip(export).inspect(|(binding, export)| driver.close_export(binding, export));
            region.in_flight.leave();
        });
    }
}
