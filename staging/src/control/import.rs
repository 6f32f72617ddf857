//! The initiator's end of device IPC: a peer's device region, mapped into this process.

use super::{Reply, Request, connection::Connection, socket::garbled};
use crate::{Shared, device::Device};
use kvferry_core::address::{LocalAddr, RemoteAddr, RemoteSpan, Span};
use kvferry_hal::{Error, Export, Result};
use std::{fmt::Display, sync::Arc};

/// Our proof that we may import from a peer.
#[derive(Clone, Copy)]
pub(crate) struct Credentials {
    pub(crate) secret: u64,
    pub(crate) is_same_process: bool,
}

/// The peer keeps the memory until this is dropped.
pub(crate) struct Import {
    connection: Arc<Connection>,
    device: Arc<Device>,
    number: u64,
    region: RemoteSpan,
    /// `None` within one process.
    mapping: Option<(Export, LocalAddr)>,
}

impl Import {
    /// An import with no memory until it is opened.
    pub(crate) fn new(connection: Arc<Connection>, device: Arc<Device>, number: u64) -> Self {
        Self {
            connection,
            device,
            number,
            region: RemoteSpan::new(RemoteAddr(0), 0),
            mapping: None,
        }
    }

    pub(crate) async fn open(
        mut self,
        start: u64,
        Credentials { secret, is_same_process }: Credentials,
    ) -> Result<Self> {
        let ask =
            || self.device.run(|library, binding| library.importer(binding).map_err(Error::from));
        let importer = if is_same_process { None } else { Some(ask().get().await?) };
        let request = Request::Export { import: self.number, start, secret, importer };
        let Reply::Exported { region, export } = self.connection.ask(&request).get().await? else {
            return Err(garbled());
        };
        self.region = RemoteSpan::new(RemoteAddr(region.0), region.1);
        if is_same_process {
            return Ok(self);
        }
        let (key, (start, len)) = export.ok_or_else(garbled)?;
        let export = Export { key, allocation: Span::new(start, len) };
        if !export.allocation.contains(self.region.for_peer()) {
            return Err(garbled());
        }
        // The task holds the import, so that it is not released while it is being opened.
        let importing = self.device.clone().run(move |library, binding| {
            let start = library.import(binding, &export)?;
            self.mapping = Some((export, start));
            Ok(self)
        });
        importing.get().await
    }

    /// Where this process has the peer's `span`.
    pub(crate) fn address_of(&self, span: RemoteSpan) -> Option<LocalAddr> {
        self.region.offset_of(span)?;
        let address = span.for_peer().start;
        Some(LocalAddr(match &self.mapping {
            Some((export, start)) => start.0.wrapping_add(address - export.allocation.start),
            None => address,
        }))
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        let (connection, number) = (self.connection.clone(), self.number);
        let Some((export, start)) = self.mapping.take() else { return connection.release(number) };
        self.device.clean_up(move |library, binding| {
            // SAFETY: each copy holds the imports that it uses.
            binding.inspect(|binding| unsafe { library.close_import(binding, &export, start) });
            connection.release(number);
        });
    }
}

pub(crate) fn report(shared: &Shared, cause: impl Display) {
    let effect = "a device of this host is reached through host memory, which is slower";
    shared.warnings.warn(effect, format_args!("{effect}: {cause}"));
}
