//! The device control channel: a connection on which a target lists its device regions,
//! exports them to a process of its host, and copies between them and a *bounce ring* that any
//! lane can reach.
//!
//! Replies come in the order of the requests, and notices at any time.

mod client;
mod connection;
mod export;
mod import;
mod proof;
mod ring;
mod server;
mod socket;

pub(crate) use client::ControlClient;
pub(crate) use export::ExportTable;
pub(crate) use import::Import;
pub(crate) use server::serve;

use kvferry_core::address::{RemoteSpan, Span};
use serde::{Deserialize, Serialize};

/// A start and a length.
type Range = (u64, u64);

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    ListRegions,
    /// For the region that starts at `start`. Without an `importer`, the asker is the same process.
    Export {
        import: u64,
        start: u64,
        secret: u64,
        importer: Option<i32>,
    },
    /// Ends an export, and has no reply.
    Release {
        import: u64,
    },
    /// `device` is the one that most copies will be for.
    OpenRing {
        device: u32,
    },
    /// Between one buffer of the bounce ring and ranges of one device.
    Copy {
        is_write: bool,
        index: u8,
        ranges: Vec<Range>,
        /// For a write, on the target's clock.
        expiry: Option<u64>,
    },
    /// Is answered with `Copied` once the work on the device's default stream is done.
    AwaitStream {
        device: u32,
    },
    /// Tells of bytes that have moved without the target's seeing them. It has no reply.
    Served {
        is_write: bool,
        len: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    RegionList(RegionList),
    /// The region, and unless it is for the same process its key and its allocation.
    Exported {
        region: Range,
        export: Option<(Vec<u8>, Range)>,
    },
    BounceRing {
        start: u64,
        /// On the target's clock.
        time: u64,
    },
    Copied,
    Refused(String),
    Failed(String),
    /// A notice: the last region list is out of date.
    Changed,
    /// A notice: the region is being unregistered.
    Revoke {
        import: u64,
    },
    /// The copy was not made, since it could not start before its expiry. It may be
    /// asked for again.
    Expired {
        time: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RegionList {
    /// In order of address.
    regions: Vec<RemoteRegion>,
    /// The target's kind of device.
    library: String,
    /// If it exports regions: where a process that it trusts finds the secret.
    proof: Option<proof::ProcessFd>,
    /// Whether each copy by IPC is to follow an [`AwaitStream`](Request::AwaitStream).
    pub(crate) awaits_default_stream: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct RemoteRegion {
    pub(crate) start: u64,
    len: u64,
    pub(crate) device: u32,
    /// Whether its NICs reach it.
    pub(crate) is_direct: bool,
}

impl RegionList {
    pub(crate) fn find(&self, span: RemoteSpan) -> Option<RemoteRegion> {
        let span = span.for_peer();
        let at = self.regions.partition_point(|it| it.start <= span.start).checked_sub(1)?;
        Some(self.regions[at]).filter(|it| Span::new(it.start, it.len).contains(span))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_3_keeps_its_bytes() {
        let requests = [
            Request::ListRegions,
            Request::Export { import: 1, start: 2, secret: 3, importer: Some(2) },
            Request::Release { import: 5 },
            Request::OpenRing { device: 6 },
            Request::Copy { is_write: true, index: 7, ranges: vec![(8, 9)], expiry: Some(2) },
            Request::AwaitStream { device: 3 },
            Request::Served { is_write: true, len: 4 },
        ];
        let bytes = [0, 1, 1, 2, 3, 1, 4, 2, 5, 3, 6, 4, 1, 7, 1, 8, 9, 1, 2, 5, 3, 6, 1, 4];
        assert_eq!(postcard::to_allocvec(&requests).unwrap(), bytes);
        let regions = vec![RemoteRegion { start: 1, len: 2, device: 3, is_direct: true }];
        let replies = [
            Reply::RegionList(RegionList {
                regions,
                library: "a".into(),
                proof: Some((4, 5)),
                awaits_default_stream: false,
            }),
            Reply::Exported { region: (1, 2), export: Some((vec![3], (4, 5))) },
            Reply::BounceRing { start: 6, time: 7 },
            Reply::Copied,
            Reply::Refused(String::new()),
            Reply::Failed(String::new()),
            Reply::Changed,
            Reply::Revoke { import: 9 },
            Reply::Expired { time: 1 },
        ];
        let bytes = b"\0\x01\x01\x02\x03\x01\x01a\x01\x04\x05\0\x01\x01\x02\x01\x01\x03\x04\x05\
                      \x02\x06\x07\x03\x04\0\x05\0\x06\x07\x09\x08\x01";
        assert_eq!(postcard::to_allocvec(&replies).unwrap(), bytes);
    }
}
