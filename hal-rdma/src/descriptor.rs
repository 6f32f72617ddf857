//! The RDMA part of a descriptor: writing ours, and reading a peer's NICs and keys.

use crate::{
    PROTOCOL, Shared, VERSION, VERSIONS_KEY,
    keys::{KeyTable, Keyed},
    machine::Matrix,
    memory::KeyedRegion,
};
use kvferry_core::{
    address::Span,
    rdma::{Affinity, NIC_COUNT_MAX, gid::Gid},
};
use kvferry_hal::{
    Control, Descriptor, DescriptorRequest, Error, ErrorKind, ListedBuffer, Lookup, Result, Value,
    json_len,
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Instant,
};

/// The descriptor's key for where the buffers start that did not fit a page.
const NEXT_BUFFER_KEY: &str = "next_buffer";
/// The JSON of a buffer's location, and of the names of its two lists of keys.
const LABELS_LEN_MAX: u64 = 36;
const KEY_LEN_MAX: u64 = 11;
/// Far more than NICs can register, so only a peer that is broken has more.
const BUFFER_COUNT_MAX: usize = 1 << 22;

#[derive(Serialize, Deserialize)]
struct ListedNic {
    name: String,
    lid: u16,
    gid: String,
}

/// What stays the same while a peer runs.
pub(crate) struct PeerNics {
    /// What handshakes call the peer.
    pub(crate) name: String,
    /// `None` for Mooncake.
    pub(crate) instance: Option<u64>,
    pub(crate) nics: Vec<(String, Gid)>,
}

/// A peer's NICs, and its keys as of some time.
pub(crate) struct PeerKeys {
    pub(crate) peer: Arc<PeerNics>,
    pub(crate) keys: Arc<KeyTable>,
    /// The affinity of the peer's first buffer.
    pub(crate) usual_affinity: Affinity,
    /// The table has every region that was registered before this, if that is known.
    pub(crate) as_of: Option<Instant>,
}

pub(crate) fn describe(
    shared: &Shared,
    descriptor: &mut Descriptor,
    request: &DescriptorRequest<'_>,
) {
    let nics = shared.nics.iter().zip(&shared.addresses).map(|(nic, address)| ListedNic {
        name: nic.name.clone(),
        lid: address.lid,
        gid: address.gid.to_string(),
    });
    descriptor.protocol = PROTOCOL.into();
    descriptor.devices = json!(nics.collect::<Vec<_>>());
    descriptor.priority_matrix = json!(shared.matrix.0);
    descriptor.set(VERSIONS_KEY, [VERSION]);

    let nics_len = json_len(&descriptor.devices) + json_len(&descriptor.priority_matrix);
    let keys_len = 2 * KEY_LEN_MAX * shared.nics.len() as u64;
    let buffer_len = ListedBuffer::BARE_LEN_MAX + LABELS_LEN_MAX + keys_len;
    let count_max =
        usize::try_from(request.room.saturating_sub(nics_len) / buffer_len).unwrap_or(0);
    let mut keyed_regions: Vec<_> = match request.buffers_from {
        Some(start) => shared.memory.keyed_regions(start, count_max + 1),
        None => {
            // The buffers of an arena share one registration, which is listed once.
            let mut listed = HashSet::new();
            let all =
                request.regions.iter().flat_map(|span| shared.memory.keyed_regions_of(span.start));
            all.filter(|keyed_region| listed.insert(keyed_region.span.start))
                .take(count_max + 1)
                .collect()
        }
    };
    match (keyed_regions.get(count_max), request.buffers_from) {
        (Some(next), Some(_)) => descriptor.set(NEXT_BUFFER_KEY, next.span.start),
        (Some(_), None) => shared.warnings.warn(
            "full descriptor",
            format_args!(
                "Mooncake peers reach only the first {count_max} regions, which fill a descriptor"
            ),
        ),
        (None, _) => {}
    }
    keyed_regions.truncate(count_max);
    descriptor.buffers = keyed_regions.into_iter().map(list).collect();
}

fn list(KeyedRegion { span, location, local_keys, remote_keys }: KeyedRegion) -> ListedBuffer {
    let [lkey, rkey] =
        [local_keys, remote_keys].map(|keys| keys.into_iter().map(u64::from).collect());
    ListedBuffer { name: location, addr: span.start, length: span.len, rkey, lkey }
}

impl PeerKeys {
    /// `descriptor` is that of the peer at `control`, and was asked for `as_of` some time.
    pub(crate) async fn fetch(
        control: &dyn Control,
        descriptor: &Descriptor,
        as_of: Option<Instant>,
    ) -> Result<Self> {
        if descriptor.kvferry.is_none() {
            return Self::read(descriptor, as_of);
        }
        // A kvferry peer is asked itself, since its records may lag and may lack some buffers.
        let (as_of, mut buffers, mut from) = (Some(Instant::now()), Vec::new(), 0);
        loop {
            let mut page = control.describe(Lookup::Never, Some(from)).await?.body;
            if page.instance() != descriptor.instance() {
                return Err(restarted());
            }
            buffers.append(&mut page.buffers);
            match page.get(NEXT_BUFFER_KEY).and_then(Value::as_u64) {
                Some(next) if next > from && buffers.len() < BUFFER_COUNT_MAX => from = next,
                Some(_) => return Err(Error::malformed("its list of buffers has no end")),
                None => {
                    page.buffers = buffers;
                    return Self::read(&page, as_of);
                }
            }
        }
    }

    fn read(descriptor: &Descriptor, as_of: Option<Instant>) -> Result<Self> {
        let listed =
            Vec::<ListedNic>::deserialize(&descriptor.devices).map_err(Error::malformed)?;
        let nic = |ListedNic { name, gid, .. }| Ok((name, gid.parse().map_err(Error::malformed)?));
        let nics: Vec<_> =
            listed.into_iter().take(NIC_COUNT_MAX).map(nic).collect::<Result<_>>()?;
        let matrix = Option::deserialize(&descriptor.priority_matrix).map_err(Error::malformed)?;
        let matrix = Matrix(matrix.unwrap_or_default());
        let names: Vec<_> = nics.iter().map(|nic| nic.0.as_str()).collect();
        let mut affinities = HashMap::new();
        let ranges: Vec<_> = (descriptor.buffers.iter())
            .filter_map(|ListedBuffer { name, addr, length, rkey, .. }| {
                let keys: Box<[_]> =
                    rkey.iter().map(|&key| key.try_into().ok()).collect::<Option<_>>()?;
                let affinity =
                    *affinities.entry(name).or_insert_with(|| matrix.affinity(name, &names));
                // A buffer without keys is for the peer's own use.
                let span = Span::new(*addr, *length);
                (keys.len() >= names.len()).then_some(Keyed { span, affinity, keys })
            })
            .collect();
        let usual_affinity = ranges.first().map_or(Affinity::any(nics.len()), |it| it.affinity);
        let name = match &*descriptor.rdma_server_name {
            "" => descriptor.name.clone(),
            name => name.into(),
        };
        let peer = Arc::new(PeerNics { name, instance: descriptor.instance(), nics });
        Ok(Self { peer, keys: Arc::new(ranges.into_iter().collect()), usual_affinity, as_of })
    }
}

impl PeerNics {
    /// Whether rails to this peer also suit `other`. Mooncake gives no sign of a restart.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.instance == other.instance
            && self.nics.iter().map(|it| &it.0).eq(other.nics.iter().map(|it| &it.0))
    }
}

pub(crate) fn restarted() -> Error {
    Error::new(ErrorKind::Unreachable, "the peer has restarted")
}

/// Reads `json` as a handshake and as a descriptor. Panics if what it takes is unsound.
#[cfg(feature = "_fuzzing")]
pub fn fuzz(json: &[u8]) {
    if let Ok(message) = serde_json::from_slice::<crate::handshake::Message>(json) {
        let _ = message.endpoint();
    }
    let Ok(descriptor) = serde_json::from_slice::<Descriptor>(json) else { return };
    let Ok(known) = PeerKeys::read(&descriptor, None) else { return };
    let ends = descriptor.buffers.iter().flat_map(|it| [it.addr, it.addr.wrapping_add(it.length)]);
    for address in ends.flat_map(|end| [end.wrapping_sub(1), end]) {
        if let Some(range) = known.keys.find(address) {
            assert!(range.span.contains(Span::new(address, 1)));
            assert!(range.keys.len() >= known.peer.nics.len());
        }
    }
}
