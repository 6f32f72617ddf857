//! A disk's fencing tokens. Only its own workers write to a disk, so the tokens are plain numbers.

use super::Disk;
use crate::{Result, host::Memory};
use hashbrown::HashMap;
use kvferry::Span;
use kvferry_os::sync::Unpoisoned;
use std::{ops::Range, sync::MutexGuard};

/// The master takes a token's address to be its token index times this.
const WORD_LEN: u64 = 8;

#[derive(Default)]
pub(super) struct FencingTable {
    /// The value of each token that was never revoked.
    base: u64,
    /// By address.
    revocation_counts: HashMap<u64, u64>,
    /// The addresses of the tokens under which workers are writing.
    writers: Vec<u64>,
}

/// Keeps a job from counting as fenced, until it is dropped.
pub(super) struct Writing<'a> {
    disk: &'a Disk,
    address: u64,
}

impl Disk {
    /// Fails if the fencing token is revoked.
    pub(super) fn begin_writing(&self, (address, value): (u64, u64)) -> Option<Writing<'_>> {
        let mut table = self.table();
        let count = table.revocation_counts.get(&address).copied().unwrap_or(0);
        if table.base.wrapping_add(count) != value {
            return None;
        }
        table.writers.push(address);
        Some(Writing { disk: self, address })
    }

    fn table(&self) -> MutexGuard<'_, FencingTable> {
        self.fencing_table.lock().unpoisoned()
    }
}

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        let writers = &mut self.disk.table().writers;
        if let Some(position) = writers.iter().position(|&address| address == self.address) {
            writers.swap_remove(position);
        }
    }
}

impl Memory for Disk {
    fn payload(&self) -> Span {
        Span::new(0, self.parts.len)
    }

    fn fencing_table_start(&self) -> u64 {
        0
    }

    fn reset(&self) -> Result<u64> {
        let mut table = self.table();
        let count_max = table.revocation_counts.drain().map(|(_, count)| count).max();
        table.base += count_max.unwrap_or(0) + 1;
        Ok(table.base)
    }

    fn revoke(&self, token_index: u32) {
        *self.table().revocation_counts.entry(WORD_LEN * u64::from(token_index)).or_default() += 1;
    }

    fn is_fenced(&self, Range { start, end }: Range<u32>) -> bool {
        let addresses = WORD_LEN * u64::from(start)..WORD_LEN * u64::from(end);
        !self.table().writers.iter().any(|address| addresses.contains(address))
    }

    fn is_served(&self) -> bool {
        self.memory.is_served()
    }

    fn is_displaced(&self) -> bool {
        self.memory.is_displaced()
    }
}
