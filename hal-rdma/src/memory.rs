//! This process's regions, registered with every NIC.

use crate::{
    keys::{KeyTable, Keyed},
    machine::{Matrix, SYSFS, gpu_location, location_of},
    nic::Nic,
    registration::Registration,
    sys::{IBV_ACCESS_RELAXED_ORDERING, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE},
};
use kvferry_core::{
    address::{LocalAddr, Span},
    rdma::Affinity,
};
use kvferry_hal::{Fault, NicAccess, PeerAccess, Region};
use kvferry_os::panic::Unpoisoned;
use std::{
    collections::BTreeMap,
    mem,
    path::Path,
    sync::{Arc, Mutex, RwLock, RwLockReadGuard},
};

/// Memory that is registered, but that no lane or peer is told of yet.
pub(crate) struct Pinned {
    span: Span,
    peer_access: PeerAccess,
    pieces: Vec<Piece>,
}

/// A part of a region that is within the NICs' length limit, and lies on one NUMA node if it can.
struct Piece {
    span: Span,
    location: String,
    affinity: Affinity,
    /// One for each NIC.
    registrations: Vec<Registration>,
}

/// What a descriptor says of one registered range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct KeyedRegion {
    /// Its addresses.
    pub(crate) span: Span,
    /// Its row in the [`Matrix`], or `*`.
    pub(crate) location: String,
    /// For each NIC, the key of local use.
    pub(crate) local_keys: Vec<u32>,
    /// For each NIC, the key that peers need.
    pub(crate) remote_keys: Vec<u32>,
}

#[derive(Default)]
pub(crate) struct PinnedMemory {
    state: RwLock<State>,
    /// Held through a deregistration, which is slow, so that a second caller also waits for it.
    releasing: Mutex<()>,
}

#[derive(Default)]
struct State {
    keys: KeyTable,
    regions: BTreeMap<u64, Pinned>,
    is_closed: bool,
}

impl Pinned {
    /// If a `gpu` gives no dma-buf, or a NIC refuses that, the NIC is given the address alone,
    /// which needs the module `nvidia-peermem`.
    pub(crate) fn new(
        nics: &[Arc<Nic>],
        matrix: &Matrix,
        region: &Region,
        gpu: Option<&NicAccess>,
    ) -> Result<Self, Fault> {
        let (span, peer_access) = (region.span(), region.peer_access());
        let limit = |nic: &Arc<Nic>| nic.limits.max_mr_size.min(nic.settings.region_len_max);
        let piece_len = nics.iter().map(limit).fold(region.stripe_len(), u64::min).max(1);
        // Without relaxed ordering, many PCIe roots reach only part of a link's speed.
        let is_relaxed = nics.iter().all(|nic| nic.settings.has_relaxed_ordering);
        let access = if is_relaxed { IBV_ACCESS_RELAXED_ORDERING } else { 0 }
            | match peer_access {
                PeerAccess::None => 0,
                PeerAccess::Read => IBV_ACCESS_REMOTE_READ,
                PeerAccess::ReadWrite => IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
            };
        let names: Vec<_> = nics.iter().map(|nic| nic.name.as_str()).collect();
        let gpu_location = gpu.map(|gpu| gpu_location(Path::new(SYSFS), gpu.pci_address()));
        let register = |index| {
            let offset = index * piece_len;
            let piece = Span::new(span.start + offset, piece_len.min(span.len - offset));
            let each = nics.iter().map(|nic| {
                let as_file = |file| Registration::of_dma_buf(nic, piece, access, file).ok();
                let registered = gpu.and_then(|gpu| gpu.dma_buf).and_then(as_file);
                registered.map_or_else(|| Registration::new(nic, piece, access), Ok)
            });
            let registrations = each.collect::<Result<_, Fault>>()?;
            // Only after the registration does the whole piece have pages.
            let location = gpu_location.clone().unwrap_or_else(|| location_of(piece));
            let affinity = matrix.affinity(&location, &names);
            Ok(Piece { span: piece, location, affinity, registrations })
        };
        let pieces = (0..span.len.div_ceil(piece_len)).map(register).collect::<Result<_, _>>();
        let pieces = pieces.map_err(|fault: Fault| fault.with_span(Some(span)))?;
        Ok(Self { span, peer_access, pieces })
    }

    fn keyed_regions(&self) -> impl Iterator<Item = KeyedRegion> {
        let keyed_region = |Piece { span, location, registrations, .. }: &Piece| KeyedRegion {
            span: *span,
            location: location.clone(),
            local_keys: registrations.iter().map(|it| it.local_key).collect(),
            remote_keys: registrations.iter().map(|it| it.remote_key).collect(),
        };
        self.pieces.iter().filter(|_| self.peer_access != PeerAccess::None).map(keyed_region)
    }
}

impl State {
    fn region_at(&self, address: u64) -> Option<&Pinned> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        region.span.contains(Span::new(address, 1)).then_some(region)
    }
}

impl PinnedMemory {
    pub(crate) fn add(&self, pinned: Pinned) {
        let keyed = |Piece { span, affinity, registrations, .. }: &Piece| Keyed {
            span: *span,
            affinity: *affinity,
            keys: registrations.iter().map(|it| it.local_key).collect(),
        };
        let mut state = self.state.write().unpoisoned();
        if !state.is_closed {
            state.keys.insert(pinned.pieces.iter().map(keyed).collect());
            state.regions.insert(pinned.span.start, pinned);
        }
    }

    pub(crate) fn remove(&self, LocalAddr(start): LocalAddr) {
        self.release(|State { keys, regions, .. }| {
            regions.remove(&start).inspect(|it| keys.remove(it.span))
        });
    }

    pub(crate) fn close(&self) {
        self.release(|state| mem::replace(state, State { is_closed: true, ..State::default() }));
    }

    fn release<T>(&self, take: impl FnOnce(&mut State) -> T) {
        let _releasing = self.releasing.lock();
        let taken = take(&mut self.state.write().unpoisoned());
        drop(taken);
    }

    pub(crate) fn with_keys<T>(&self, work: impl FnOnce(&KeyTable) -> T) -> T {
        work(&self.read().keys)
    }

    /// At most `count_max` of the ranges that peers may reach, from the one at or after `start` on.
    pub(crate) fn keyed_regions(&self, start: u64, count_max: usize) -> Vec<KeyedRegion> {
        let state = self.read();
        let first = state.regions.range(..=start).next_back().map_or(0, |it| *it.0);
        let all = state.regions.range(first..).flat_map(|it| it.1.keyed_regions());
        all.filter(|it| it.span.start >= start).take(count_max).collect()
    }

    pub(crate) fn keyed_regions_of(&self, address: u64) -> Vec<KeyedRegion> {
        self.read().region_at(address).into_iter().flat_map(Pinned::keyed_regions).collect()
    }

    fn read(&self) -> RwLockReadGuard<'_, State> {
        self.state.read().unpoisoned()
    }
}
