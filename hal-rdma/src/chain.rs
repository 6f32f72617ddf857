//! Turning blocks into a list of work requests.

use crate::{keys::Finder, sys::*};
use kvferry_core::address::{Block, Direction, Span};
use kvferry_hal::{Fault, FaultKind};
use std::ptr;

/// The requests of one operation. It is used again and again, so it soon allocates nothing.
#[derive(Default)]
pub(crate) struct Chain {
    requests: Vec<ibv_send_wr>,
    /// The local parts of all requests, in order.
    parts: Vec<ibv_sge>,
    taken_request_count: usize,
    taken_part_count: usize,
}

// SAFETY: the pointers in `requests` lead into the chain itself, and `take` sets them anew.
unsafe impl Send for Chain {}

impl Chain {
    pub(crate) fn clear(&mut self) {
        self.requests.clear();
        self.parts.clear();
        (self.taken_request_count, self.taken_part_count) = (0, 0);
    }

    /// Fills an empty chain, and returns the number of bytes. Blocks are cut where a key
    /// ends. Those that follow each other at the peer share a request, of at most
    /// `part_count_max` local parts.
    pub(crate) fn fill(
        &mut self,
        direction: Direction,
        blocks: impl Iterator<Item = Block>,
        (mut ours, mut theirs): (Finder<'_>, Finder<'_>),
        part_count_max: u32,
    ) -> Result<u64, Fault> {
        let (mut total, mut remote_end) = (0, 0);
        for block in blocks {
            let mut offset = 0;
            while offset < block.len {
                let (addr, remote) = (block.local.0 + offset, block.remote.0 + offset);
                let (lkey, local_room) =
                    ours.find(addr).ok_or_else(|| unregistered(block.local_span()))?;
                let (rkey, remote_room) = theirs.find(remote).ok_or_else(|| refused(block))?;
                let len = (block.len - offset).min(local_room).min(remote_room);
                let length = len.try_into().unwrap_or(u32::MAX);
                let part = ibv_sge { addr, length, lkey };
                if remote != remote_end || !self.extend_last(part, rkey, part_count_max) {
                    self.push(direction, Some(part), (remote, rkey), 0);
                }
                offset += u64::from(length);
                remote_end = remote + u64::from(length);
            }
            total += block.len;
        }
        Ok(total)
    }

    fn extend_last(&mut self, part: ibv_sge, rkey: u32, part_count_max: u32) -> bool {
        let request = self.requests.last_mut().filter(|request| request.rkey == rkey);
        let Some((request, last)) = request.zip(self.parts.last_mut()) else { return false };
        if (last.addr + u64::from(last.length), last.lkey) == (part.addr, part.lkey) {
            last.length += part.length;
        } else if request.num_sge < part_count_max {
            request.num_sge += 1;
            self.parts.push(part);
        } else {
            return false;
        }
        true
    }

    /// Adds a request of its own. With no part it moves nothing.
    pub(crate) fn push(
        &mut self,
        direction: Direction,
        part: Option<ibv_sge>,
        (remote_addr, rkey): (u64, u32),
        send_flags: u32,
    ) {
        let opcode =
            if direction == Direction::Read { IBV_WR_RDMA_READ } else { IBV_WR_RDMA_WRITE };
        let num_sge = part.is_some().into();
        self.requests.push(ibv_send_wr {
            num_sge,
            opcode,
            send_flags,
            remote_addr,
            rkey,
            ..Default::default()
        });
        self.parts.extend(part);
    }

    /// How many requests are yet to be taken.
    pub(crate) fn len(&self) -> usize {
        self.requests.len() - self.taken_request_count
    }

    /// Links the next `count` requests, at least one, and returns the first. Only the last will
    /// have a completion, which has `id`. The list is valid until the chain is used again.
    pub(crate) fn take(&mut self, count: usize, id: u64) -> *mut ibv_send_wr {
        let taken = &mut self.requests[self.taken_request_count..][..count];
        self.taken_request_count += count;
        let last = &mut taken[count - 1];
        (last.wr_id, last.send_flags) = (id, last.send_flags | IBV_SEND_SIGNALED);
        let (first, parts) = (taken.as_mut_ptr(), self.parts.as_mut_ptr());
        for at in 0..count {
            // SAFETY: `at` is inside `taken`, and no other reference to that request is in use.
            let request = unsafe { &mut *first.add(at) };
            request.next =
                if at + 1 < count { first.wrapping_add(at + 1) } else { ptr::null_mut() };
            request.sg_list = parts.wrapping_add(self.taken_part_count);
            self.taken_part_count += request.num_sge as usize;
        }
        first
    }
}

pub(crate) fn unregistered(span: Span) -> Fault {
    let cause = "RDMA needs the local buffer to be registered, and it is not";
    Fault::new(FaultKind::BadLocalMemory, cause).with_span(Some(span))
}

fn refused(block: Block) -> Fault {
    let cause = "the peer's range is not inside its registered regions";
    Fault::new(FaultKind::Refused, cause).with_span(Some(block.remote_span().for_peer()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::{KeyTable, Keyed};
    use kvferry_core::{
        address::{LocalAddr, RemoteAddr},
        rdma::Affinity,
    };

    /// A request's remote address, and the start and length of each local part.
    type Request = (u64, Vec<(u64, u32)>);

    /// At both ends, 100..200 and 200..300 have a key each.
    fn chain(blocks: &[(u64, u64, u64)]) -> Result<Chain, Fault> {
        let range = |key: u32| Keyed {
            span: Span::new((100 * key).into(), 100),
            affinity: Affinity::any(1),
            keys: [key].into(),
        };
        let (table, mut chain) = (KeyTable::from_iter([2, 1].map(range)), Chain::default());
        let block = |&(local, remote, len)| Block {
            local: LocalAddr(local),
            remote: RemoteAddr(remote),
            len,
        };
        let finders = (Finder::new(&table, 0), Finder::new(&table, 0));
        chain.fill(Direction::Write, blocks.iter().map(block), finders, 2).map(|_| chain)
    }

    fn take(chain: &mut Chain, count: usize) -> Vec<Request> {
        let (mut next, mut requests) = (chain.take(count, 7), Vec::new());
        // SAFETY: the list is valid, since the chain is not used meanwhile.
        while let Some(request) = unsafe { next.as_ref() } {
            // SAFETY: the request's parts are in the chain, which is not used meanwhile.
            let parts =
                unsafe { std::slice::from_raw_parts(request.sg_list, request.num_sge as usize) };
            assert_eq!(u64::from(request.rkey), request.remote_addr / 100);
            assert!(parts.iter().all(|part| u64::from(part.lkey) == part.addr / 100));
            next = request.next;
            assert_eq!(
                (request.send_flags == IBV_SEND_SIGNALED, request.wr_id == 7),
                (next.is_null(), next.is_null())
            );
            requests
                .push((request.remote_addr, parts.iter().map(|it| (it.addr, it.length)).collect()));
        }
        requests
    }

    fn requests(blocks: &[(u64, u64, u64)]) -> Vec<Request> {
        let mut chain = chain(blocks).unwrap();
        let count = chain.len();
        take(&mut chain, count)
    }

    #[test]
    fn adjacent_blocks_become_one_request() {
        assert_eq!(
            requests(&[(100, 210, 5), (105, 215, 5), (110, 220, 1)]),
            [(210, vec![(100, 11)])]
        );
    }

    #[test]
    fn blocks_adjacent_only_at_the_peer_are_gathered_up_to_the_limit() {
        let gathered = requests(&[(100, 110, 5), (120, 115, 5), (140, 120, 5), (145, 150, 5)]);
        assert_eq!(
            gathered,
            [(110, vec![(100, 5), (120, 5)]), (120, vec![(140, 5)]), (150, vec![(145, 5)])]
        );
    }

    #[test]
    fn block_is_cut_where_either_key_ends() {
        assert_eq!(
            requests(&[(190, 180, 30)]),
            [(180, vec![(190, 10), (200, 10)]), (200, vec![(210, 10)])]
        );
    }

    #[test]
    fn each_share_of_a_chain_signals_its_last_request() {
        let mut chain =
            chain(&[(100, 100, 1), (110, 101, 1), (120, 120, 1), (130, 130, 1)]).unwrap();
        assert_eq!(take(&mut chain, 1), [(100, vec![(100, 1), (110, 1)])]);
        assert_eq!(take(&mut chain, 2), [(120, vec![(120, 1)]), (130, vec![(130, 1)])]);
    }

    #[test]
    fn byte_without_a_key_is_refused_by_its_end() {
        let kind = |block| chain(&[block]).err().map(|fault| fault.kind);
        assert_eq!(kind((295, 100, 6)), Some(FaultKind::BadLocalMemory));
        assert_eq!(kind((100, 99, 2)), Some(FaultKind::Refused));
    }
}
