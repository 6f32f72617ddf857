//! Memory that is lent to a store.

use super::{Buffer, mapping::Inherit, permits::WORD_LEN, populate::HUGE_PAGE_LEN};
use crate::{Engine, Error, ErrorKind, Result, Span, access, node::Node};
use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering},
};

/// A region of payload, and behind it a table of fencing tokens, one for each *slot*.
pub struct Segment {
    node: Arc<Node>,
    payload: Span,
    table: Span,
    _buffer: Buffer,
}

impl Segment {
    /// Takes all its memory now. A forked child gets none of it.
    pub fn allocate(engine: &Engine, len: u64, slot_count: u32) -> Result<Self> {
        let too_long = || Error::new(ErrorKind::Exhausted, "no machine has that much memory");
        let table_offset = Some(len).filter(|&len| len < 1 << 56).ok_or_else(too_long)?;
        let table_offset = table_offset.next_multiple_of(WORD_LEN);
        let table_len = u64::from(slot_count) * WORD_LEN;
        let total = usize::try_from(table_offset + table_len).map_err(|_| too_long())?;
        let total = total.next_multiple_of(HUGE_PAGE_LEN);

        let node = engine.node()?.clone();
        let buffer = engine
            .change_regions(|node| Buffer::allocate_as(&node.heap, total, Inherit::Nothing))?;
        let payload = Span::new(buffer.address().0, len);
        let table = Span::new(payload.start + table_offset, table_len);
        // SAFETY: the table is in `buffer`, which goes after our drop has removed it.
        unsafe { node.registry.permits.add(table) };
        Ok(Self { node, payload, table, _buffer: buffer })
    }

    /// Where objects go.
    pub fn payload(&self) -> Span {
        self.payload
    }

    /// Where the word of slot 0 is.
    pub fn table_start(&self) -> u64 {
        self.table.start
    }

    /// Revokes every fencing token by giving all words one random value, which it returns.
    pub fn reset(&self) -> Result<u64> {
        let value = access::random()?;
        self.node.registry.permits.change(self.table, |_| value);
        self.node.fabric.cut_off(self.table);
        Ok(value)
    }

    /// Revokes the fencing token of `slot` by adding one to its word.
    pub fn revoke(&self, slot: u32) {
        let word = self.words(slot..slot.saturating_add(1));
        if self.table.contains(word) {
            self.node.registry.permits.change(word, |value| value.wrapping_add(1));
            self.node.fabric.cut_off(word);
        }
    }

    /// Whether no write goes on under the revoked fencing tokens of `slots`. Only a process of this host
    /// that is stopped in the middle of a copy keeps that from being so at once.
    pub fn is_cut_off(&self, slots: Range<u32>) -> bool {
        self.node.same_host.check_revoked(self.words(slots)).is_ok()
    }

    /// Whether its engine is still open.
    pub fn is_served(&self) -> bool {
        !self.node.callers.is_closed()
    }

    /// Whether another engine has taken the name of its own.
    pub fn is_displaced(&self) -> bool {
        self.node.is_displaced.load(Ordering::Relaxed)
    }

    fn words(&self, slots: Range<u32>) -> Span {
        let start = self.table.start + u64::from(slots.start) * WORD_LEN;
        Span::new(start, slots.len() as u64 * WORD_LEN)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if self.node.owner.check().is_ok() {
            self.node.registry.permits.remove(self.table);
        }
    }
}
