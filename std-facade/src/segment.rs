//! Memory that a holder gives to a store, and the fencing of writes to it.
//!
//! Each read and put has a fencing token: a word in a table of the holder's, which peers can only
//! read, and the value that the word must have. The holder revokes a token by changing its word.
//!
//! | Path | Who checks the fencing token | A writer that is frozen in a copy |
//! |---|---|---|
//! | TCP, and a ring | The holder, before each copy, also into a device | Delays nothing |
//! | A direct copy on one host | The client, before and after each copy. A writer also shows the token in its hazard slot | Keeps that put's space until it resumes or dies |
//! | An NPU's RoCE port | The holder, before and after each batch | The same |
//! | RDMA | The client, which reads the word. A writer also shows the token on each rail | Delays nothing, since the holder destroys the rails that show it |

use crate::{
    engine::{Engine, Parts},
    memory::{Buffer, Purpose},
};
use kvferry_core::address::Span;
use kvferry_hal::{Error, ErrorKind, Result};
use kvferry_os::{access, memory::HUGE_PAGE_LEN};
use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

const WORD_LEN: u64 = size_of::<AtomicU64>() as u64;

/// A region of payload, and a table of fencing words that peers may only read.
pub struct Segment {
    engine: Arc<Parts>,
    payload: Span,
    /// `None` if the payload is the caller's.
    _buffer: Option<Buffer>,
    table: Buffer,
}

impl Segment {
    /// Takes all its memory now. A forked child gets none of it.
    pub fn allocate(engine: &Engine, len: u64, word_count: u32) -> Result<Self> {
        let too_long = || Error::new(ErrorKind::Exhausted, "no machine has that much memory");
        let mapped_len =
            usize::try_from(len).ok().filter(|&len| len < 1 << 56).ok_or_else(too_long)?;
        let buffer =
            allocate(engine, mapped_len.max(1).next_multiple_of(HUGE_PAGE_LEN), Purpose::Segment)?;
        let payload = Span::new(buffer.address().0, len);
        Ok(Self { _buffer: Some(buffer), ..Self::over(engine, payload, word_count)? })
    }

    /// A segment whose payload is a region that the caller has registered.
    pub fn over(engine: &Engine, payload: Span, word_count: u32) -> Result<Self> {
        let table_len = word_count.max(1) as usize * size_of::<AtomicU64>();
        let table = allocate(engine, table_len, Purpose::FencingTable)?;
        Ok(Self { engine: engine.open_parts()?.clone(), payload, _buffer: None, table })
    }

    /// Where objects go.
    pub fn payload(&self) -> Span {
        self.payload
    }

    /// The address of the word at index 0.
    pub fn table_start(&self) -> u64 {
        self.table.address().0
    }

    /// Revokes every fencing token by giving all words one random value, which it returns.
    pub fn reset(&self) -> Result<u64> {
        let value = access::random()?;
        (0..).map_while(|index| self.word(index)).for_each(|word| word.store(value, Relaxed));
        // A write that goes on all the same is found by `is_fenced`.
        let _ = self.engine.node.transports.fence(self.table.view().span());
        Ok(value)
    }

    /// Revokes the fencing token at `index` by adding one to its word.
    pub fn revoke(&self, index: u32) {
        if let Some(word) = self.word(index) {
            word.fetch_add(1, Relaxed);
            self.is_fenced(index..index + 1);
        }
    }

    /// Cuts off the writes under the revoked tokens at `indexes`, which must have no new ones, and
    /// gives whether none goes on. That holds at once, unless a process of this host is stopped in
    /// the middle of a copy, or a device is still copying.
    pub fn is_fenced(&self, indexes: Range<u32>) -> bool {
        let start = self.table_start() + u64::from(indexes.start) * WORD_LEN;
        self.engine.node.transports.fence(Span::new(start, indexes.len() as u64 * WORD_LEN)).is_ok()
    }

    /// Whether its engine is still open.
    pub fn is_served(&self) -> bool {
        !self.engine.initiator.callers.is_closed()
    }

    /// Whether another engine has taken the name of this segment's engine.
    pub fn is_displaced(&self) -> bool {
        self.engine.node.is_displaced()
    }

    fn word(&self, index: u32) -> Option<&AtomicU64> {
        self.table.view().word(u64::from(index) * WORD_LEN)
    }
}

fn allocate(engine: &Engine, len: usize, purpose: Purpose) -> Result<Buffer> {
    engine.change_regions(|it| Buffer::allocate(&it.heap, len, purpose))
}
