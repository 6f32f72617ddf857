//! The target's end of a ring: checking one request against the regions, and copying it.
//!
//! The initiator can change the ring at any moment. So a request is copied out before it is read,
//! and only that copy is checked and used.

use crate::{
    ring::{Flow, Ring, SLOT},
    socket::GARBLED,
    writable::WritableMemory,
};
use kvferry_core::{
    address::{Direction, FencingToken, Span},
    frame::{
        HEAD_LEN,
        native::{Request, Status},
    },
    in_flight::InFlightGuard,
};
use kvferry_hal::{Fault, Memory, Region};
use std::sync::Arc;

/// One request at a time. Its lists are used again and again.
pub(crate) struct RingReader {
    pub(crate) direction: Direction,
    pub(crate) fencing_token: Option<FencingToken>,
    pub(crate) spans: Vec<Span>,
    /// The sum of the spans' lengths, which fits a slot.
    pub(crate) len: u64,
    bytes: Vec<u8>,
    regions: Vec<Arc<Region>>,
}

impl RingReader {
    pub(crate) fn new() -> Self {
        let (spans, bytes, regions) = Default::default();
        Self { direction: Direction::Read, fencing_token: None, spans, len: 0, bytes, regions }
    }

    /// Takes the request that has this `number`.
    pub(crate) fn read(&mut self, ring: &Ring, number: u32) -> Result<(), Fault> {
        let mut head = [0; HEAD_LEN];
        ring.request(number, HEAD_LEN).ok_or(GARBLED)?.copy_to(&mut head);
        let request = Request::decode(&head).map_err(|_| GARBLED)?;
        self.bytes.resize(HEAD_LEN + request.rest_len(), 0);
        ring.request(number, self.bytes.len()).ok_or(GARBLED)?.copy_to(&mut self.bytes);
        let fencing_token = request.decode_rest(&self.bytes[HEAD_LEN..], &mut self.spans);
        self.fencing_token = fencing_token.map_err(|_| GARBLED)?;
        self.direction = request.direction;
        self.len = self.spans.iter().map(|span| span.len).fold(0, u64::saturating_add);
        if self.len <= SLOT.len_max { Ok(()) } else { Err(GARBLED) }
    }

    /// Copies the request that was read last, if `find` gives a region of host memory for each span.
    pub(crate) fn serve(
        &mut self,
        (ring, number): (&Ring, u32),
        find: impl Fn(Span) -> Option<Arc<Region>>,
        writable: &WritableMemory,
    ) -> Status {
        self.regions.clear();
        for (index, &span) in (0..).zip(&self.spans) {
            if self.regions.last().is_none_or(|region| !region.span().contains(span)) {
                let is_allowed = |it: &Arc<Region>| {
                    it.allows(self.direction, span) && it.memory() == Memory::Host
                };
                let Some(region) = find(span).filter(is_allowed) else {
                    return Status::OutOfRange(index);
                };
                self.regions.push(region);
            }
        }
        let flow = if self.direction == Direction::Read { Flow::IntoSlot } else { Flow::OutOfSlot };
        // SAFETY: each span lies in a region of host memory that allows this access, and the copy
        // runs inside those regions' in-flight guards.
        let copy = || unsafe { ring.copy((number, flow), &self.spans, writable) };
        match InFlightGuard::while_open(self.regions.iter().map(|it| it.in_flight()), copy) {
            Some(Ok(())) => Status::Ok,
            Some(Err(_)) | None => Status::MemoryGone,
        }
    }
}

/// Serves `input` as a request that an initiator has written into a ring. Panics if a byte outside
/// the regions is read or written. The regions lie at fixed addresses, so that inputs can name them.
#[cfg(feature = "_fuzzing")]
pub fn fuzz(input: &[u8]) {
    use kvferry_core::address::{pointer, word};
    use kvferry_hal::{PeerAccess, VolatileSlice};
    use nix::libc;
    use std::sync::LazyLock;

    const MAPPING: Span = Span::new(0x2000_0000, 0x1000);
    const WRITABLE: Span = Span::new(0x2000_0400, 0x100);
    const READ_ONLY: Span = Span::new(0x2000_0500, 0x100);
    const CANARY: u8 = 0xa5;
    static RIG: LazyLock<(Ring, WritableMemory)> = LazyLock::new(|| {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        let (start, access) = (pointer(MAPPING.start), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the mapping replaces nothing.
        assert_eq!(unsafe { libc::mmap(start, word(MAPPING.len), access, flags, -1, 0) }, start);
        (Ring::create().expect("a ring"), WritableMemory::new())
    });

    let (ring, writable) = &*RIG;
    // SAFETY: the rig has mapped the range for good, and no reference is made into it.
    let memory = unsafe { VolatileSlice::new(MAPPING) };
    let mut expected = [CANARY; word(MAPPING.len)];
    expected[0x400..0x600].fill(1);
    memory.copy_from(&expected);
    let regions = [(WRITABLE, PeerAccess::ReadWrite), (READ_ONLY, PeerAccess::Read)]
        // SAFETY: the regions lie in the rig's mapping.
        .map(|(span, it)| {
            Arc::new(unsafe { Region::new(span, Memory::Host) }.with_peer_access(it))
        });
    let mut payload = vec![2; word(SLOT.len_max)];
    let whole = [Span::new(payload.as_mut_ptr().expose_provenance() as u64, SLOT.len_max)];
    // SAFETY: the span is `payload`, which nothing else uses meanwhile.
    let copy_payload = |flow| unsafe { ring.copy((0, flow), &whole, writable) }.expect("a copy");
    copy_payload(Flow::IntoSlot);
    let mut request = [0; 4096];
    request.iter_mut().zip(input).for_each(|(byte, given)| *byte = *given);
    ring.request(0, request.len()).expect("a slot's request").copy_from(&request);

    let mut reader = RingReader::new();
    if reader.read(ring, 0).is_ok() {
        let find = |span| regions.iter().find(|it| it.span().contains(span)).cloned();
        reader.serve((ring, 0), find, writable);
    }
    copy_payload(Flow::OutOfSlot);
    assert!(!payload.contains(&CANARY), "a peer read outside the regions");
    let mut found = expected;
    memory.copy_to(&mut found);
    found[0x400..0x500].fill(1);
    assert!(found == expected, "a peer wrote outside the writable region");
}
