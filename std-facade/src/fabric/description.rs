//! The RDMA part of our descriptor.

use super::VERSION;
use crate::{
    LocalAddr,
    control::descriptor::{BUFFER_LEN_MAX, Buffer, Descriptor, json_len},
    memory::Registry,
};
use kvferry_hal_rdma::Listing;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::collections::HashSet;

/// The JSON of a buffer's location, and of the names of its two lists of keys.
const LABELS_LEN_MAX: u64 = 36;
const KEY_LEN_MAX: u64 = 11;

#[derive(Serialize, Deserialize)]
pub(super) struct Device {
    pub(super) name: String,
    pub(super) lid: u16,
    pub(super) gid: String,
}

/// Adds about `room` bytes at most: the buffers `from` an address on, or else the oldest.
pub(crate) fn describe(
    descriptor: &mut Descriptor,
    registry: &Registry,
    from: Option<u64>,
    room: u64,
) {
    let Some(shared) = &registry.fabric.shared else { return };
    let rdma = &shared.rdma;
    let devices = rdma.nics().iter().map(|(name, it)| Device {
        name: name.clone(),
        lid: it.lid,
        gid: it.gid.to_string(),
    });
    descriptor.protocol = "rdma".into();
    descriptor.devices = json!(devices.collect::<Vec<_>>());
    descriptor.priority_matrix = json!(rdma.matrix().0);

    let room =
        room.saturating_sub(json_len(&descriptor.devices) + json_len(&descriptor.priority_matrix));
    let buffer_len = BUFFER_LEN_MAX + LABELS_LEN_MAX + 2 * KEY_LEN_MAX * rdma.nics().len() as u64;
    let count_max = usize::try_from(room / buffer_len).unwrap_or(0);
    let mut listings: Vec<_> = match from {
        Some(start) => rdma.listings(start, count_max + 1),
        None => {
            // The blocks of an arena have one listing between them.
            let mut listed = HashSet::new();
            registry
                .oldest(usize::MAX)
                .flat_map(|span| rdma.listings_of(LocalAddr(span.start)))
                .filter(|listing| listed.insert(listing.span.start))
                .take(count_max + 1)
                .collect()
        }
    };
    let unlisted = listings.drain(count_max.min(listings.len())..).next();
    if from.is_none() && unlisted.is_some() {
        let warn = || {
            log::warn!(
                "Mooncake peers reach only the first {count_max} regions, which fill a descriptor"
            )
        };
        shared.unlisted_warning.call_once(warn);
    }
    descriptor.buffers = listings.into_iter().map(buffer).collect();
    if let Some(extension) = &mut descriptor.kvferry {
        extension.rdma_versions = vec![VERSION];
        extension.next_buffer = from.and(unlisted).map(|it| it.span.start);
    }
}

fn buffer(Listing { span, location, local_keys, remote_keys, .. }: Listing) -> Buffer {
    let [lkey, rkey] =
        [local_keys, remote_keys].map(|keys| keys.into_iter().map(u64::from).collect());
    Buffer { name: location, addr: span.start, length: span.len, rkey, lkey }
}
