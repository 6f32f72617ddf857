//! The smallest lane that passes the conformance suite. Its peer is memory of this very process.
//!
//! `cargo run -p kvferry-hal --features conformance --example in_process`

use kvferry_core::{
    address::{Block, Direction, LocalAddr, RemoteAddr, Span, pointer, word},
    batch::OpId,
    slice::SliceLimits,
};
use kvferry_hal::{
    Fault, FaultKind, Lane, LaneLimits, Op, Step, Wait,
    conformance::{self, Rig},
};
use std::{cell::RefCell, ptr, rc::Rc};

/// What the peer has registered.
type Regions = Rc<RefCell<Vec<Span>>>;

struct Copier {
    regions: Regions,
    queued: Option<(OpId, Direction, Vec<Block>)>,
}

impl Lane for Copier {
    fn limits(&self) -> LaneLimits {
        LaneLimits { slice: SliceLimits { piece_count_max: 64, len_max: 1 << 20 }, op_count_max: 1 }
    }

    unsafe fn submit(&mut self, op: Op<'_>) {
        // A lane that cannot check fencing tokens must refuse them, and so gets no pieces.
        let pieces = op.pieces.filter(|_| op.fencing_token.is_none());
        self.queued = Some((op.op_id, op.direction, pieces.collect()));
    }

    fn poll(&mut self) -> Result<Step, Fault> {
        let Some((op_id, direction, pieces)) = self.queued.take() else { return Ok(Step::Idle) };
        let regions = self.regions.borrow();
        let is_inside = |piece: &Block| regions.iter().any(|it| it.contains(piece.remote_span()));
        if pieces.is_empty() || !pieces.iter().all(is_inside) {
            return Err(Fault::new(FaultKind::Refused, "the peer does not allow this range"));
        }
        for Block { local: LocalAddr(local), remote: RemoteAddr(remote), len } in pieces {
            let (from, to) =
                if direction == Direction::Read { (remote, local) } else { (local, remote) };
            // SAFETY: the remote range is registered, and `submit`'s caller vouches for the other.
            unsafe { ptr::copy(pointer::<u8>(from), pointer(to), word(len)) };
        }
        Ok(Step::Completed(op_id))
    }

    fn is_reusable(&self) -> bool {
        true
    }
}

#[derive(Default)]
struct Peer {
    regions: Regions,
    buffers: Vec<Vec<u8>>,
}

impl Rig for Peer {
    type Lane = Copier;

    fn open(&mut self) -> Copier {
        Copier { regions: self.regions.clone(), queued: None }
    }

    fn share(&mut self, bytes: &[u8]) -> RemoteAddr {
        // The spare room keeps it apart from the next.
        let mut buffer = Vec::with_capacity(bytes.len() + 64);
        buffer.extend_from_slice(bytes);
        let start = LocalAddr::of(buffer.as_mut_ptr()).0;
        self.regions.borrow_mut().push(Span::new(start, bytes.len() as u64));
        self.buffers.push(buffer);
        RemoteAddr(start)
    }

    fn unshare(&mut self, start: RemoteAddr) {
        self.regions.borrow_mut().retain(|region| region.start != start.0);
    }

    fn contents(&mut self, start: RemoteAddr) -> Vec<u8> {
        let buffer = self.buffers.iter().find(|buffer| LocalAddr::of(buffer.as_ptr()).0 == start.0);
        buffer.expect("it was shared").clone()
    }

    fn wait(&mut self, _: Wait) {
        unreachable!("a copier is never blocked");
    }
}

fn main() {
    conformance::check_all(&mut Peer::default());
}
