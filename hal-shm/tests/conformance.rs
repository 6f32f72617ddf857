//! The conformance suite on both kinds of memory, and the transport's limits. What needs a second
//! process is in `tests/`.

use kvferry_core::address::{LocalAddr, RemoteAddr, Span};
use kvferry_hal::{
    FaultKind, Lane, Memory, Region, Transport, Wait,
    conformance::{Rig, check_all},
};
use kvferry_hal_shm::{MemoryFile, Shm, ShmLane};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use std::{collections::HashMap, num::NonZero, slice};

struct Neighbours {
    target: Shm,
    initiator: Shm,
    is_mapped: bool,
    regions: HashMap<RemoteAddr, (Region, *mut u8, Option<MemoryFile>)>,
}

impl Neighbours {
    fn new(secret: u64, is_mapped: bool) -> Self {
        let [target, initiator] = [secret, !secret].map(|secret| Shm::new(secret).unwrap());
        Self { target, initiator, is_mapped, regions: HashMap::new() }
    }
}

impl Rig for Neighbours {
    type Lane = ShmLane;

    fn open(&mut self) -> ShmLane {
        self.initiator.open(self.target.offer()).unwrap()
    }

    fn share(&mut self, bytes: &[u8]) -> RemoteAddr {
        // One more, so that no other region starts where this one ends.
        let len = NonZero::new(bytes.len() + 1).unwrap();
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses a free address.
        let start = unsafe { mmap_anonymous(None, len, access, MapFlags::MAP_PRIVATE) }.unwrap();
        let start = start.cast::<u8>().as_ptr();
        let span = Span::new(LocalAddr::of(start).0, bytes.len() as u64);
        // SAFETY: the mapping is new.
        let file = self.is_mapped.then(|| unsafe { self.target.share(span) }.unwrap());
        // SAFETY: the mapping has room, and is never unmapped.
        unsafe { start.copy_from(bytes.as_ptr(), bytes.len()) };
        let mut region = Region::new(span, Memory::Host);
        region.file = file.as_ref().map(MemoryFile::listing);
        self.target.expose(&region).unwrap();
        self.regions.insert(RemoteAddr(span.start), (region, start, file));
        RemoteAddr(span.start)
    }

    fn unshare(&mut self, start: RemoteAddr) {
        self.target.withdraw(&self.regions[&start].0).unwrap();
    }

    fn contents(&mut self, start: RemoteAddr) -> Vec<u8> {
        let (region, start, _) = &self.regions[&start];
        // SAFETY: `share` mapped this memory, and no transfer is under way.
        unsafe { slice::from_raw_parts(*start, region.span.len.try_into().unwrap()) }.to_vec()
    }

    fn wait(&mut self, _: Wait) {
        panic!("this lane has nothing to wait for");
    }
}

#[test]
fn cross_memory() {
    check_all(&mut Neighbours::new(1, false));
}

#[test]
fn shared_memory() {
    check_all(&mut Neighbours::new(2, true));
}

#[test]
fn seats_have_a_limit_and_are_used_again() {
    let mut rig = Neighbours::new(3, false);
    let mut lanes: Vec<_> = (0..4096).map(|_| rig.open()).collect();
    let refusal = rig.initiator.open(rig.target.offer()).err().unwrap();
    assert!(refusal.kind == FaultKind::Unsupported && refusal.cause.contains("4,096"));
    lanes.swap_remove(1234);
    assert!(rig.open().is_reusable());
}

#[test]
fn too_many_regions_send_peers_elsewhere() {
    let mut rig = Neighbours::new(4, false);
    let lane = rig.open();
    let expose = |start| rig.target.expose(&Region::new(Span::new(start, 1), Memory::Host));
    (1..=1 << 20).try_for_each(expose).unwrap();
    assert!(lane.is_reusable());
    expose(1 << 30).unwrap();
    assert!(!lane.is_reusable());
    let refusal = rig.initiator.open(rig.target.offer()).err().unwrap();
    assert!(refusal.kind == FaultKind::Unsupported && refusal.cause.contains("1,048,576"));
}
