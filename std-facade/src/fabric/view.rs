//! What we know of a peer's NICs and keys.

use super::description::Device;
use crate::{
    Config, Error, ErrorKind, Result, Span,
    control::{Descriptor, client, descriptor::Buffer, malformed},
    discovery::Contact,
};
use kvferry_core::{
    frame::control::Kind,
    rdma::{Affinity, NIC_COUNT_MAX, gid::Gid},
};
use kvferry_hal_rdma::{KeyTable, Keyed, Matrix};
use serde::Deserialize;
use serde_json::json;
use std::{collections::HashMap, sync::Arc, time::Instant};

/// Far more than NICs can register, so only a peer that is broken has more.
const BUFFER_COUNT_MAX: usize = 1 << 22;

/// What stays the same while a peer runs.
pub(super) struct Profile {
    /// What handshakes call it.
    pub(super) name: String,
    /// `None` for Mooncake.
    pub(super) instance: Option<u64>,
    pub(super) nics: Vec<(String, Gid)>,
}

pub(super) struct View {
    pub(super) profile: Arc<Profile>,
    pub(super) keys: Arc<KeyTable>,
    /// That of its first buffer.
    pub(super) usual_affinity: Affinity,
    /// It has every region that was registered before this, if that is known.
    pub(super) as_of: Option<Instant>,
}

impl View {
    /// `descriptor` is the peer's, and was asked for `as_of` some time.
    pub(super) async fn fetch(
        config: &Config,
        peer: &Contact,
        descriptor: Descriptor,
        as_of: Option<Instant>,
    ) -> Result<Self> {
        let Some(instance) = descriptor.kvferry.as_ref().map(|it| it.instance) else {
            return Self::read(descriptor, as_of);
        };
        // Asked of the peer itself, since its records may lag and may lack some buffers.
        let (as_of, mut buffers, mut from) = (Some(Instant::now()), Vec::new(), 0);
        loop {
            let request = json!({"kvferry_from": from});
            let (mut page, _) =
                client::ask::<Descriptor>(config, peer, Kind::Metadata, request).await?;
            let extension =
                page.kvferry.as_ref().filter(|it| it.instance == instance).ok_or_else(restarted)?;
            buffers.append(&mut page.buffers);
            match extension.next_buffer {
                Some(next) if next > from && buffers.len() < BUFFER_COUNT_MAX => from = next,
                Some(_) => return Err(malformed("its list of buffers has no end")),
                None => {
                    page.buffers = buffers;
                    return Self::read(page, as_of);
                }
            }
        }
    }

    pub(super) fn read(descriptor: Descriptor, as_of: Option<Instant>) -> Result<Self> {
        let devices = Vec::<Device>::deserialize(&descriptor.devices).map_err(malformed)?;
        let nic = |Device { name, gid, .. }| Ok((name, gid.parse().map_err(malformed)?));
        let nics: Vec<_> =
            devices.into_iter().take(NIC_COUNT_MAX).map(nic).collect::<Result<_>>()?;
        let matrix = Option::deserialize(&descriptor.priority_matrix).map_err(malformed)?;
        let (matrix, mut affinities) = (Matrix(matrix.unwrap_or_default()), HashMap::new());
        let names: Vec<_> = nics.iter().map(|nic| nic.0.as_str()).collect();
        let keyed = |Buffer { name, addr, length, rkey, .. }| {
            let keys: Box<[_]> =
                rkey.into_iter().map(|key| key.try_into().ok()).collect::<Option<_>>()?;
            let affinity =
                *affinities.entry(name).or_insert_with_key(|name| matrix.affinity(name, &names));
            // One without keys is for the peer's own use.
            (keys.len() >= names.len()).then_some(Keyed {
                span: Span::new(addr, length),
                affinity,
                keys,
            })
        };
        let ranges: Vec<_> = descriptor.buffers.into_iter().filter_map(keyed).collect();
        let usual_affinity = ranges.first().map_or(Affinity::any(nics.len()), |it| it.affinity);
        let name = Some(descriptor.rdma_server_name)
            .filter(|it| !it.is_empty())
            .unwrap_or(descriptor.name);
        let profile =
            Arc::new(Profile { name, instance: descriptor.kvferry.map(|it| it.instance), nics });
        Ok(Self { profile, keys: Arc::new(ranges.into_iter().collect()), usual_affinity, as_of })
    }
}

impl Profile {
    /// Whether rails to the one suit the other. Mooncake has nothing that tells a restart.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.instance == other.instance
            && self.nics.iter().map(|it| &it.0).eq(other.nics.iter().map(|it| &it.0))
    }
}

pub(super) fn restarted() -> Error {
    Error::new(ErrorKind::Unreachable, "the peer has restarted")
}
