//! The RDMA transport: one-sided reads and writes on reliable queue pairs, through a libibverbs
//! that is opened at run time. It has run on Soft-RoCE only.
//!
//! A lane is one *rail*, from one NIC of ours to one of the peer's. The handshake's messages, and
//! striping and failover across rails, are left to the caller. Read [`Rdma`] first.

mod chain;
mod completions;
mod fencing;
mod handle;
mod keys;
mod lane;
mod machine;
mod memory;
mod nic;
mod queue_pair;
mod registration;
mod selection;
mod send_queue;

mod sys;
mod target;
mod verbs;
mod words;

pub use fencing::Seat;
pub use keys::{KeyTable, Keyed};
pub use lane::RdmaLane;
pub use machine::Matrix;
pub use memory::{Gpu, Listing, Pinned, Reach};
pub use nic::{Address, Port};
pub use queue_pair::Endpoint;
pub use selection::Selection;

use kvferry_core::{
    address::{LocalAddr, Span},
    rdma::{Affinity, gid::Gid, rails::Rail},
};
use kvferry_hal::{Fault, Region, Transport};
use memory::Memory;
use nic::Nic;
use std::sync::{Arc, atomic::Ordering};
use target::Target;

/// How the NICs are used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The port of each NIC, from 1 on.
    pub port: u8,
    /// The GID to use, in place of the best.
    pub gid_index: Option<u8>,
    /// The most payload in a packet, if the link takes as much.
    pub mtu: u32,
    /// For the fabric's priorities, on RoCE.
    pub traffic_class: u8,
    /// The same, on InfiniBand.
    pub service_level: u8,
    /// How often a packet is sent again before its rail fails. At 7, Soft-RoCE never gives up.
    pub retry_count: u8,
    /// A longer region is registered in pieces, as is one above a NIC's own limit.
    pub region_len_max: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            port: 1,
            gid_index: None,
            mtu: 4096,
            traffic_class: 0,
            service_level: 0,
            retry_count: 6,
            region_len_max: u64::MAX,
        }
    }
}

/// The transport. It has no thread. A NIC is known by its position in [`nics`](Rdma::nics).
pub struct Rdma {
    target: Target,
    memory: Arc<Memory>,
    nics: Vec<Arc<Nic>>,
    names_and_addresses: Vec<(String, Address)>,
    matrix: Matrix,
}

impl Rdma {
    /// Gets ready for peers.
    pub fn new(Selection { nics, matrix, .. }: Selection) -> Result<Self, Fault> {
        let describe = |nic: &Arc<Nic>| {
            (nic.name.clone(), nic.port(None).map(|it| it.address).unwrap_or_default())
        };
        let names_and_addresses = nics.iter().map(describe).collect();
        Ok(Self {
            target: Target::new(&nics)?,
            memory: Arc::default(),
            nics,
            names_and_addresses,
            matrix,
        })
    }

    /// The name of each NIC, and the address that it had at the start.
    pub fn nics(&self) -> &[(String, Address)] {
        &self.names_and_addresses
    }

    /// Which of them suit which memory.
    pub fn matrix(&self) -> &Matrix {
        &self.matrix
    }

    /// The bytes that all lanes have under way on a NIC.
    pub fn load(&self, nic: usize) -> u64 {
        self.nics[nic].load.load(Ordering::Relaxed)
    }

    /// The slow half of [`expose`](Transport::expose).
    pub fn pin(&self, span: Span, reach: Reach) -> Result<Pinned, Fault> {
        Pinned::new(&self.nics, &self.matrix, span, reach, None)
    }

    /// The same for a GPU's memory, which peers may then reach.
    pub fn pin_on_gpu(&self, span: Span, gpu: Gpu<'_>) -> Result<Pinned, Fault> {
        Pinned::new(&self.nics, &self.matrix, span, Reach::Peers, Some(gpu))
    }

    /// Whether the memory at `address` was added as a GPU's.
    pub fn is_on_gpu(&self, address: LocalAddr) -> bool {
        self.memory.is_on_gpu(address.0)
    }

    /// The other half of either. The memory must overlap none that was added before.
    pub fn add(&self, pinned: Pinned) {
        self.memory.add(pinned);
    }

    /// Undoes [`add`](Rdma::add). On return, no NIC touches the memory at `start`.
    pub fn remove(&self, start: LocalAddr) {
        self.memory.remove(start.0);
    }

    /// That of the memory at `address`, if it was added.
    pub fn affinity(&self, address: LocalAddr) -> Option<Affinity> {
        self.memory.with_keys(|keys| keys.find(address.0).map(|it| it.affinity))
    }

    /// Fails as a lane would, unless all of `spans` were added.
    pub fn check_local(&self, mut spans: impl Iterator<Item = Span>) -> Result<(), Fault> {
        let stray = self.memory.with_keys(|keys| spans.find(|&span| !keys.covers(span)));
        stray.map(chain::unregistered).map_or(Ok(()), Err)
    }

    /// At most `count_max` of the ranges that peers may reach, in order of address from `start` on.
    pub fn listings(&self, start: u64, count_max: usize) -> Vec<Listing> {
        self.memory.listings(start, count_max)
    }

    /// The ranges of the region that holds `address`.
    pub fn listings_of(&self, address: LocalAddr) -> Vec<Listing> {
        self.memory.listings_of(address.0)
    }

    /// The target's side of a handshake. It replaces any earlier one of `name` on `nic`. It blocks
    /// while the kernel looks for the peer's NIC, for a second if that does not answer.
    pub fn accept(
        &self,
        nic: usize,
        name: &str,
        peer: &Endpoint,
        sequence: u32,
    ) -> Result<(Endpoint, Seat), Fault> {
        self.target.accept(nic, name, peer, sequence)
    }

    /// Undoes [`accept`](Rdma::accept). On return, no packet of that peer has any effect.
    pub fn see_off(&self, nic: usize, name: &str) {
        self.target.see_off(nic, name);
    }

    /// To be called after the fencing tokens in `words` were changed. On return, no write goes on under
    /// their old values.
    pub fn cut_off(&self, words: Span) {
        self.target.cut_off(words);
    }

    /// Pausing cuts off all peers, and turns new ones away.
    pub fn set_paused(&self, is_paused: bool) {
        self.target.set_closed(is_paused);
    }

    /// Cuts off all peers, and lets go of all memory for good.
    pub fn close(&self) {
        self.target.set_closed(true);
        self.memory.close();
    }
}

impl Transport for Rdma {
    /// A rail, and the GID that the peer's descriptor has for its end.
    type Route = (Rail, Gid);
    type Lane = RdmaLane;

    fn expose(&self, region: &Region) -> Result<(), Fault> {
        self.pin(region.span, Reach::Peers).map(|pinned| self.add(pinned))
    }

    fn withdraw(&self, region: &Region) -> Result<(), Fault> {
        self.remove(LocalAddr(region.span.start));
        Ok(())
    }

    /// The lane must yet be [connected](RdmaLane::connect).
    fn open(&self, &(rail, peer): &Self::Route) -> Result<RdmaLane, Fault> {
        RdmaLane::new(&self.nics[rail.local], self.memory.clone(), rail, peer)
    }
}
