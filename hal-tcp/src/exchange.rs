//! One operation, written out in a dialect: the bytes to send and the bytes to expect.

use crate::iovecs::Iovecs;
use kvferry_core::{
    access::Denial,
    address::{Block, Direction, RemoteAddr, Span},
    frame::{
        HEAD_LEN, STATUS_LEN,
        mooncake::{self, Version},
        native::{self, Amendment, Welcome},
    },
};
use kvferry_hal::{Fault, FaultKind, Op};
use kvferry_os::grant::Grant;
use std::net::TcpStream;

const OUT_OF_RANGE: Fault = Fault::new(
    FaultKind::Refused,
    "the peer refused a range that is not inside one of its registered regions",
);
const MEMORY_GONE: Fault =
    Fault::new(FaultKind::Refused, "the peer's memory is unmapped, or was unregistered meanwhile");
const DEVICE_FAILED: Fault =
    Fault::new(FaultKind::Device, "a copy failed in the peer's device; its log has the cause");
const WRONG_INSTANCE: Fault =
    Fault::new(FaultKind::Disconnected, "another engine answers on the peer's data port");
const WRONG_VERSION: Fault =
    Fault::new(FaultKind::Protocol, "the peer does not speak the version that it announced");
const GARBLED: Fault = Fault::new(FaultKind::Protocol, "the peer's answer is not a status");

/// How to read the statuses that an exchange expects.
#[derive(Clone, Copy)]
enum Statuses {
    /// One status for all blocks.
    Native,
    /// One status for each block.
    Mooncake,
}

/// The bytes of one operation. `outgoing` and `incoming` point into the heap memory of `heads` and
/// `replies`, which therefore never grow once they are built.
pub(crate) struct Exchange {
    outgoing: Iovecs,
    incoming: Iovecs,
    heads: Vec<u8>,
    replies: Vec<[u8; STATUS_LEN]>,
    blocks: Vec<Block>,
    statuses: Statuses,
    /// For each status, how many bytes have come in when it is whole.
    status_ends: Vec<u64>,
    checked_count: usize,
    /// The time granted to a write that has an expiry.
    pub(crate) grant: Option<Grant>,
    /// The target's time, if the target has said that the write is expiring since this was taken.
    pub(crate) expiring_at: Option<u64>,
}

impl Exchange {
    pub(crate) fn hello(version: u64, instance: u64) -> Self {
        let hello = native::Hello { version, instance };
        let mut exchange = Self::new(Statuses::Native, hello.encode().into(), 3, Vec::new());
        exchange.send_heads(0, HEAD_LEN);
        exchange.expect_status(0);
        exchange
            .incoming
            .push_raw(exchange.replies.as_mut_ptr().wrapping_add(1).cast(), Welcome::LEN);
        exchange
    }

    /// What a hello got in reply, once that has come whole.
    pub(crate) fn welcome(&self) -> Option<Welcome> {
        self.replies[1..].as_flattened().first_chunk().map(Welcome::decode)
    }

    pub(crate) fn amendment(amendment: Amendment) -> Self {
        let mut exchange = Self::new(Statuses::Native, amendment.encode().into(), 1, Vec::new());
        exchange.send_heads(0, HEAD_LEN);
        exchange.expect_status(0);
        exchange
    }

    pub(crate) fn native(op: Op<'_>, grant: Option<Grant>, may_use_pattern: bool) -> Self {
        let Op { direction, pieces, fencing_token, .. } = op;
        let (mut heads, blocks) = (Vec::new(), pieces.clone().collect());
        let conditions = (fencing_token, grant.map(|grant| grant.expiry));
        native::Request::encode_whole(&mut heads, direction, pieces, conditions, may_use_pattern);
        let mut exchange = Self { grant, ..Self::new(Statuses::Native, heads, 1, blocks) };
        exchange.send_heads(0, exchange.heads.len());
        exchange.expect_status(0);
        for index in 0..exchange.blocks.len() {
            exchange.carry(direction, index);
        }
        exchange
    }

    pub(crate) fn mooncake_v2(direction: Direction, blocks: Vec<Block>) -> Self {
        let heads = mooncake_heads(Version::V2, direction, &blocks);
        let mut exchange = Self::new(Statuses::Mooncake, heads, blocks.len(), blocks);
        let mut payload_len = 0;
        for index in 0..exchange.blocks.len() {
            exchange.send_heads(index * HEAD_LEN, HEAD_LEN);
            exchange.expect_status(payload_len);
            payload_len += exchange.carry(direction, index);
        }
        exchange
    }

    /// Version 1 has no status. But a target serves in order, so once it has answered a read of
    /// one byte at each of `flushes`, all that came before is done.
    pub(crate) fn mooncake_v1(
        direction: Direction,
        blocks: Vec<Block>,
        flushes: &[RemoteAddr],
    ) -> Self {
        let mut heads = mooncake_heads(Version::V1, direction, &blocks);
        let flush =
            |at: &RemoteAddr| mooncake_head(Version::V1, Direction::Read, Span::new(at.0, 1));
        heads.extend(flushes.iter().flat_map(flush));
        let mut exchange = Self::new(Statuses::Mooncake, heads, flushes.len(), blocks);
        for index in 0..exchange.blocks.len() {
            exchange.send_heads(index * HEAD_LEN, HEAD_LEN);
            exchange.carry(direction, index);
        }
        if !flushes.is_empty() {
            exchange.send_heads(exchange.blocks.len() * HEAD_LEN, flushes.len() * HEAD_LEN);
            exchange.incoming.push_raw(exchange.replies.as_mut_ptr().cast(), flushes.len());
        }
        exchange
    }

    fn new(statuses: Statuses, heads: Vec<u8>, reply_count: usize, blocks: Vec<Block>) -> Self {
        Self {
            outgoing: Iovecs::default(),
            incoming: Iovecs::default(),
            heads,
            replies: vec![[0; STATUS_LEN]; reply_count],
            blocks,
            statuses,
            status_ends: Vec::new(),
            checked_count: 0,
            grant: None,
            expiring_at: None,
        }
    }

    fn send_heads(&mut self, offset: usize, len: usize) {
        self.outgoing.push_raw(self.heads.as_mut_ptr().wrapping_add(offset), len);
    }

    /// Expects a status after the earlier ones and `payload_len` bytes of payload.
    fn expect_status(&mut self, payload_len: u64) {
        let index = self.status_ends.len();
        self.incoming.push_raw(self.replies.as_mut_ptr().wrapping_add(index).cast(), STATUS_LEN);
        self.status_ends.push(payload_len + ((index + 1) * STATUS_LEN) as u64);
    }

    /// Adds the payload of one block, and returns how much of it is incoming.
    fn carry(&mut self, direction: Direction, index: usize) -> u64 {
        let span = self.blocks[index].local_span();
        match direction {
            Direction::Read => self.incoming.push(span),
            Direction::Write => self.outgoing.push(span),
        }
        if direction == Direction::Read { span.len } else { 0 }
    }

    pub(crate) fn is_sent(&self) -> bool {
        self.outgoing.is_done()
    }

    pub(crate) fn has_sent_any(&self) -> bool {
        self.outgoing.moved() > 0
    }

    /// The bytes sent and received so far.
    pub(crate) fn moved(&self) -> u64 {
        self.outgoing.moved() + self.incoming.moved()
    }

    pub(crate) fn has_received_any(&self) -> bool {
        self.incoming.moved() > 0
    }

    pub(crate) fn is_received(&self) -> bool {
        self.incoming.is_done()
    }

    /// # Safety
    /// The blocks' local ranges must be as [`kvferry_hal::Lane::submit`] requires.
    pub(crate) unsafe fn send(&mut self, socket: &TcpStream) -> Result<bool, Fault> {
        // SAFETY: the ranges are in `heads` or in the blocks, which the caller keeps valid.
        unsafe { self.outgoing.send(socket) }
    }

    /// Fails as soon as a status says so. No payload follows such a status.
    ///
    /// # Safety
    /// As for [`Exchange::send`].
    pub(crate) unsafe fn receive(&mut self, socket: &TcpStream) -> Result<bool, Fault> {
        // SAFETY: the ranges are in `replies` or in the blocks, which the caller keeps valid.
        let progressed = unsafe { self.incoming.receive(socket) }?;
        while self.status_ends.get(self.checked_count).is_some_and(|&e| e <= self.incoming.moved())
        {
            if let Ok(native::Status::Expiring(time)) = native::Status::decode(&self.replies[0])
                && self.grant.is_some()
            {
                // A write expects nothing but its status, and that is still to come.
                self.expiring_at = Some(time);
                self.incoming.clear();
                self.status_ends.clear();
                self.expect_status(0);
                break;
            }
            self.check_status(self.checked_count)?;
            self.checked_count += 1;
        }
        Ok(progressed)
    }

    fn check_status(&self, index: usize) -> Result<(), Fault> {
        let out_of_range = |index| {
            OUT_OF_RANGE
                .with_span(self.blocks.get(index).map(|b: &Block| b.remote_span().for_peer()))
        };
        let bytes = &self.replies[index];
        match self.statuses {
            Statuses::Mooncake => match mooncake::Status::decode(bytes).map_err(|_| GARBLED)? {
                mooncake::Status::Ok => Ok(()),
                mooncake::Status::Refused => Err(out_of_range(index)),
            },
            Statuses::Native => match native::Status::decode(bytes) {
                Ok(native::Status::Ok) => Ok(()),
                Ok(native::Status::OutOfRange(index)) => Err(out_of_range(index.into())),
                Ok(native::Status::MemoryGone) => Err(MEMORY_GONE),
                Ok(native::Status::WrongInstance) => Err(WRONG_INSTANCE),
                Ok(native::Status::WrongVersion) => Err(WRONG_VERSION),
                Ok(native::Status::Revoked) => Err(Fault::REVOKED),
                Ok(native::Status::DeviceFailed) => Err(DEVICE_FAILED),
                _ => Err(Denial::decode(bytes)
                    .map_or(GARBLED, |it| Fault::new(FaultKind::Denied, it.for_initiator()))),
            },
        }
    }
}

fn mooncake_head(version: Version, direction: Direction, span: Span) -> [u8; HEAD_LEN] {
    mooncake::Request { version, direction, span }.encode()
}

fn mooncake_heads(version: Version, direction: Direction, blocks: &[Block]) -> Vec<u8> {
    blocks
        .iter()
        .flat_map(|block| mooncake_head(version, direction, block.remote_span().for_peer()))
        .collect()
}
