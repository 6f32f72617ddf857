//! The desk: a connection on which a target tells of its device regions, lends them to a process
//! of its host, and copies between them and a *window* that any lane can reach.
//!
//! Replies come in the order of the requests, and notices at any time.

mod client;
mod lent;
mod line;
mod loan;
mod office;
mod proof;
mod server;
mod window;
mod wire;

pub(super) use client::Desk;
pub(super) use loan::Loan;
pub(crate) use office::Office;
pub(crate) use server::serve;

use crate::Span;
use serde::{Deserialize, Serialize};

/// A start and a length.
type Range = (u64, u64);

#[derive(Serialize, Deserialize)]
enum Request {
    Survey,
    /// For the region that starts at `start`. Without an `importer`, the asker is the same process.
    Borrow {
        loan: u64,
        start: u64,
        secret: u64,
        importer: Option<i32>,
    },
    /// It has no reply.
    Return {
        loan: u64,
    },
    /// `device` is the one that most copies will be for.
    OpenWindow {
        device: u32,
    },
    /// Between one slot of the window and ranges of one device.
    Copy {
        is_write: bool,
        slot: u8,
        ranges: Vec<Range>,
        /// For a write, on the target's clock.
        expiry: Option<u64>,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Survey(Survey),
    /// The region, and unless it is for the same process its key and its allocation.
    Lent {
        region: Range,
        export: Option<(Vec<u8>, Range)>,
    },
    Window {
        start: u64,
        /// On the target's clock.
        time: u64,
    },
    Copied,
    Refused(String),
    Failed(String),
    /// A notice: the last survey is out of date.
    Changed,
    /// A notice: the region is being unregistered.
    Recall {
        loan: u64,
    },
    /// The copy was not made, since it could not start before its expiry. It may be asked for again.
    Expired {
        time: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Survey {
    /// In order of address.
    regions: Vec<FarRegion>,
    /// The target's kind of device.
    driver: String,
    /// If it lends regions: where a process that it trusts finds the secret.
    proof: Option<proof::Place>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct FarRegion {
    pub(super) start: u64,
    len: u64,
    pub(super) device: u32,
    /// Whether its NICs reach it.
    pub(super) is_direct: bool,
}

impl Survey {
    pub(super) fn find(&self, span: Span) -> Option<FarRegion> {
        let at = self.regions.partition_point(|it| it.start <= span.start).checked_sub(1)?;
        Some(self.regions[at]).filter(|it| Span::new(it.start, it.len).contains(span))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_2_keeps_its_bytes() {
        let requests = [
            Request::Survey,
            Request::Borrow { loan: 1, start: 2, secret: 3, importer: Some(2) },
            Request::Return { loan: 5 },
            Request::OpenWindow { device: 6 },
            Request::Copy { is_write: true, slot: 7, ranges: vec![(8, 9)], expiry: Some(2) },
        ];
        let bytes = [0, 1, 1, 2, 3, 1, 4, 2, 5, 3, 6, 4, 1, 7, 1, 8, 9, 1, 2];
        assert_eq!(postcard::to_allocvec(&requests).unwrap(), bytes);
        let regions = vec![FarRegion { start: 1, len: 2, device: 3, is_direct: true }];
        let replies = [
            Reply::Survey(Survey { regions, driver: "a".into(), proof: Some((4, 5)) }),
            Reply::Lent { region: (1, 2), export: Some((vec![3], (4, 5))) },
            Reply::Window { start: 6, time: 7 },
            Reply::Copied,
            Reply::Refused(String::new()),
            Reply::Failed(String::new()),
            Reply::Changed,
            Reply::Recall { loan: 9 },
            Reply::Expired { time: 1 },
        ];
        let bytes = b"\0\x01\x01\x02\x03\x01\x01a\x01\x04\x05\x01\x01\x02\x01\x01\x03\x04\x05\
                      \x02\x06\x07\x03\x04\0\x05\0\x06\x07\x09\x08\x01";
        assert_eq!(postcard::to_allocvec(&replies).unwrap(), bytes);
    }
}
