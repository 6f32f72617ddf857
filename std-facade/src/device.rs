//! GPU and NPU memory, for every vendor and every transport.
//!
//! A [`Device`]'s threads make all copies. An initiator's lane is wrapped in a `link`, which moves
//! bytes through pinned `slot`s, or from device to device. A target takes part through a `relay` on
//! a TCP connection, and through its `desk` for the lanes that otherwise need no help from it.

mod desk;
mod driver;
mod first_time;
mod link;
mod pending;
mod pinned;
mod relay;
mod slot;
mod threads;
mod writes;

pub(crate) use desk::{Office, serve as serve_desk};
pub(crate) use driver::survey;
pub(crate) use link::wrap;
pub(crate) use relay::Relay;

use crate::{
    Block, Config, Error, ErrorKind, Result, Span,
    fabric::{Fabric, Pinned},
    memory::Registry,
    runtime::{self, Callers},
    sync::{Mutex, Unpoisoned},
};
use driver::Driver;
use first_time::FirstTime;
use kvferry_hal::{Memory, Region};
use slot::Stock;
use std::{collections::HashMap, sync::Arc, time::Duration};
use threads::Device;

pub(crate) struct Devices {
    /// `None` if all memory is the host's.
    driver: Option<Driver>,
    /// Those that were needed so far. `None` once the engine is closed.
    open: Mutex<Option<HashMap<u32, Arc<Stock>>>>,
    fabric: Arc<Fabric>,
    timeout: Duration,
    pub(crate) office: Office,
    indirect_rdma: FirstTime,
    indirect_copies: FirstTime,
    missing_window: FirstTime,
}

impl Devices {
    pub(crate) fn start(config: &Config, fabric: Arc<Fabric>) -> Self {
        let driver = driver::choose(config);
        driver.inspect(|driver| log::info!("{} memory can be transferred", driver.name()));
        Self {
            driver,
            open: Mutex::new(Some(HashMap::new())),
            fabric,
            timeout: config.timeout,
            office: Office::default(),
            indirect_rdma: FirstTime::new(),
            indirect_copies: FirstTime::new(),
            missing_window: FirstTime::new(),
        }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.driver.is_some()
    }

    /// The device that has the byte at `address`, by the driver's word.
    pub(crate) fn locate(&self, address: u64) -> Option<u32> {
        self.driver?.locate(address)
    }

    /// `location` is what Mooncake's callers say of the memory. It counts only if it names an NPU,
    /// since older releases of ACL cannot tell.
    pub(crate) fn region(&self, span: Span, location: &str) -> Result<Region> {
        let last = span.start.saturating_add(span.len.saturating_sub(1));
        let found = self.locate(span.start);
        if found.is_some() && found != self.locate(last) {
            return Err(Error::invalid(format!("{span} goes beyond the device's memory")));
        }
        let named = location.trim().strip_prefix("npu:").and_then(|it| it.trim().parse().ok());
        if named.is_some() && self.driver.is_none_or(|driver| driver.name() != "npu") {
            let cause = "this engine has no ACL; start it with the protocol \"ascend\"";
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        let Some(index) = found.or(named) else { return Ok(Region::new(span, Memory::Host)) };
        // Now, since this thread has the application's context.
        self.stock(index).map(|_| Region::new(span, Memory::Device(index)))
    }

    /// Whether any of the blocks' local memory is a device's.
    pub(crate) fn have_any(&self, registry: &Registry, blocks: &[Block]) -> bool {
        self.is_on() && {
            let mut locator = link::Locator::new(self, registry.regions());
            blocks.iter().any(|it| it.len > 0 && locator.place(it.local_span()).is_some())
        }
    }

    /// Registers a device's memory with the NICs, if they take it.
    pub(crate) fn pin(&self, index: u32, span: Span) -> Result<Option<Pinned>> {
        if !self.fabric.is_on() {
            return Ok(None);
        }
        let (stock, fabric) = (self.stock(index)?, self.fabric.clone());
        let pinning = stock.device.run(move |driver, binding| {
            Ok(driver.nic_access(binding, span).map(|access| fabric.pin_device(span, access)))
        });
        let report = |error| {
            self.indirect_rdma.warn(format_args!(
                "RDMA reaches GPU memory through host memory, which is slower; for GPUDirect, use \
                 the open kernel modules or load nvidia-peermem: {error}"
            ));
        };
        let stuck = || Err(Error::new(ErrorKind::TimedOut, "the device is stuck in earlier work"));
        let pinned =
            async { runtime::within(self.timeout, pinning.get()).await.unwrap_or_else(stuck) };
        Ok(Callers::new(None)?.block_on(pinned)?.and_then(|pinned| pinned.map_err(report).ok()))
    }

    /// A device's threads end when the last transfer has let go of it.
    pub(crate) fn close(&self) {
        let open = self.open.lock().unpoisoned().take();
        drop(open);
    }

    fn stock(&self, index: u32) -> Result<Arc<Stock>> {
        let closed = || Error::new(ErrorKind::Closed, "the engine is closed");
        let mut open = self.open.lock().unpoisoned();
        let (open, driver) = open.as_mut().zip(self.driver).ok_or_else(closed)?;
        if let Some(known) = open.get(&index) {
            return Ok(known.clone());
        }
        let stock = Stock::new(Device::start(driver, index, self.timeout)?, self.fabric.clone());
        Ok(open.entry(index).or_insert(stock.into()).clone())
    }
}
