//! The initiator's end of a loan: a peer's device region, mapped into this process.

use super::{Reply, Request, line::Line, wire::garbled};
use crate::{
    LocalAddr, Result, Span,
    device::{Device, Devices},
    error::from_fault,
};
use kvferry_hal::Export;
use std::{fmt::Display, sync::Arc};

/// What lets us borrow.
#[derive(Clone, Copy)]
pub(super) struct Trust {
    pub(super) secret: u64,
    pub(super) is_same_process: bool,
}

/// The peer keeps the memory until this is dropped.
pub(crate) struct Loan {
    line: Arc<Line>,
    device: Arc<Device>,
    number: u64,
    /// By the peer's addresses.
    region: Span,
    /// `None` within one process.
    import: Option<(Export, LocalAddr)>,
}

impl Loan {
    /// One of no memory, until it is opened.
    pub(super) fn new(line: Arc<Line>, device: Arc<Device>, number: u64) -> Self {
        Self { line, device, number, region: Span::new(0, 0), import: None }
    }

    pub(super) async fn open(
        mut self,
        start: u64,
        Trust { secret, is_same_process }: Trust,
    ) -> Result<Self> {
        let ask =
            || self.device.run(|driver, binding| driver.importer(binding).map_err(from_fault));
        let importer = if is_same_process { None } else { Some(ask().get().await?) };
        let borrow = Request::Borrow { loan: self.number, start, secret, importer };
        let Reply::Lent { region, export } = self.line.ask(&borrow).get().await? else {
            return Err(garbled());
        };
        self.region = Span::new(region.0, region.1);
        if is_same_process {
            return Ok(self);
        }
        let (key, (start, len)) = export.ok_or_else(garbled)?;
        let export =
            Export { key: key.try_into().or(Err(garbled()))?, allocation: Span::new(start, len) };
        if !export.allocation.contains(self.region) {
            return Err(garbled());
        }
        // The task has the loan, so that it cannot go back while it is being imported.
        let importing = self.device.clone().run(move |driver, binding| {
            self.import = Some((export, driver.import(binding, &export).map_err(from_fault)?));
            Ok(self)
        });
        importing.get().await
    }

    /// Where this process has the peer's `span`.
    pub(crate) fn address_of(&self, span: Span) -> Option<u64> {
        self.region.contains(span).then(|| match self.import {
            Some((export, start)) => start.0.wrapping_add(span.start - export.allocation.start),
            None => span.start,
        })
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let (line, number) = (self.line.clone(), self.number);
        let Some((export, start)) = self.import else { return line.give_back(number) };
        self.device.clean_up(move |driver, binding| {
            // SAFETY: each copy holds the loans that it uses.
            binding.inspect(|binding| unsafe { driver.close_import(binding, &export, start) });
            line.give_back(number);
        });
    }
}

pub(super) fn report(devices: &Devices, cause: impl Display) {
    devices.indirect_copies.warn(format_args!(
        "a device of this host is reached through host memory, which is slower: {cause}"
    ));
}
