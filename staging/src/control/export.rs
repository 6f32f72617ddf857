//! The target's end of device IPC.

use super::{Reply, socket::MessageSocket};
use crate::device::Device;
use kvferry_hal::{Export, Fault, Region, Result};
use kvferry_os::{
    pending::Pending,
    sync::{AtomicUsize, Mutex, Unpoisoned},
};
use std::sync::{Arc, OnceLock};

/// A region that another process may map. The export holds the region's in-flight guard, since the
/// memory must not be freed meanwhile.
pub(crate) struct IpcExport {
    region: Arc<Region>,
    device: Arc<Device>,
    export: OnceLock<Export>,
}

/// What all the control channels of a target have given out.
#[derive(Default)]
pub(crate) struct ExportTable {
    pub(crate) ring_count: AtomicUsize,
    /// The channels that still had exports when the engine closed.
    orphans: Mutex<Vec<(MessageSocket, Vec<Arc<IpcExport>>)>>,
}

impl IpcExport {
    pub(crate) fn new(region: Arc<Region>, device: Arc<Device>) -> Result<Arc<Self>> {
        if !region.in_flight().enter() {
            return Err(Fault::MEMORY_GONE.into());
        }
        Ok(Arc::new(Self { region, device, export: OnceLock::new() }))
    }

    pub(crate) fn is_being_unregistered(&self) -> bool {
        self.region.in_flight().is_closed()
    }

    /// The reply for `importer`, which is `None` for this very process.
    pub(crate) fn reply(self: &Arc<Self>, importer: Option<i32>) -> Pending<Reply> {
        let (this, span) = (self.clone(), self.region.span());
        let region = (span.start, span.len);
        let Some(importer) = importer else {
            return Pending::ready(Ok(Reply::Exported { region, export: None }));
        };
        self.device.run(move |library, binding| {
            let export = library.export(binding, span, importer)?;
            let Export { key, allocation } = this.export.get_or_init(|| export);
            let export = Some((key.clone(), (allocation.start, allocation.len)));
            Ok(Reply::Exported { region, export })
        })
    }
}

impl Drop for IpcExport {
    fn drop(&mut self) {
        let (region, export) = (self.region.clone(), self.export.take());
        self.device.clean_up(move |library, binding| {
            if let Some((binding, export)) = binding.zip(export) {
                library.close_export(binding, &export);
            }
            region.in_flight().leave();
        });
    }
}

impl ExportTable {
    /// Keeps `exports` until their importer has hung up on `socket`.
    pub(crate) fn orphan(&self, socket: MessageSocket, exports: Vec<Arc<IpcExport>>) {
        socket.stop_sending();
        self.orphans.lock().unpoisoned().push((socket, exports));
    }

    pub(crate) fn forget_ended(&self) {
        self.orphans.lock().unpoisoned().retain(|(socket, _)| !socket.has_ended());
    }
}
