//! The entries of a disk's replica index. They live in the index file, and memory has only their
//! positions.
//!
//! An entry is erased where it lies, with zeros. So damage to the file can lose entries, but can
//! never bring one back, as it could if removals were records of their own.

use super::{
    DATA_START, Disk, check_readable,
    format::{ENTRY_ALIGNMENT, FRAME_LEN_MAX, Found, Header},
    format::{decode_entry, encode_entry, entry_len, is_zero},
};
use crate::{
    Error, ErrorKind, Result,
    client::{Entries, PART_LEN},
    host::DiskFiles,
    protocol::{BLOCK_LEN, IndexEntry, MountGrant, Stamp, encoder},
};
use kvferry_core::address::word;
use std::{
    collections::{BTreeMap, BTreeSet},
    io, iter, mem,
    sync::Arc,
    time::Duration,
};

/// The index file's first block is its header.
const INDEX_START: u64 = BLOCK_LEN;
/// Damaged bytes are erased in slots of at most this length.
const SLOT_LEN_MAX: u64 = 1 << 20;

pub(crate) struct DiskIndex {
    disk: Arc<Disk>,
    /// The header to write next.
    header: Header,
    /// The header that both files are known to have.
    saved_header: Option<Header>,
    /// By the offset of the replica.
    slots: BTreeMap<u64, Slot>,
    /// Zeroed parts of the file, each a length and a position.
    holes: BTreeSet<(u64, u64)>,
    /// No slot reaches beyond this.
    end: u64,
    /// The entries that are yet to be written, by position, each with its replica's offset.
    unwritten: BTreeMap<u64, (u64, Vec<u8>)>,
    /// The slots that are yet to be zeroed.
    unerased: Vec<Slot>,
    damaged_count: u64,
}

/// A part of the index file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Slot {
    position: u64,
    len: u64,
}

/// What a part of the index file has.
enum Content<'a> {
    Entry(IndexEntry<'a>),
    Zeros,
    Damage,
}

impl DiskIndex {
    /// Reads the index file, and no byte of an object. `master` names the holder's pool.
    pub(crate) fn open(disk: Arc<Disk>, master: &str) -> Result<Self> {
        let files = disk.parts.files.clone();
        let mut index = Self {
            disk,
            header: Header::default(),
            saved_header: None,
            slots: BTreeMap::new(),
            holes: BTreeSet::new(),
            end: INDEX_START,
            unwritten: BTreeMap::new(),
            unerased: Vec::new(),
            damaged_count: 0,
        };
        index.load(&*files).map_err(|error| index.failure(&error))?;
        index.header.master = master.into();
        Ok(index)
    }

    /// The member id and the latest epoch that the files have, unless they are new.
    pub(crate) fn saved(&self) -> Option<(Stamp, u64)> {
        (self.header.number > 0).then_some((self.header.member, self.header.epoch))
    }

    fn load(&mut self, files: &dyn DiskFiles) -> io::Result<()> {
        let Found::Header(header) = Found::in_files([files.index(), files.data()])? else {
            return Ok(());
        };
        let (data_len, mut found_count) = (files.data().size()?.saturating_sub(DATA_START), 0);
        let (mut zeros, mut damage) = (Vec::new(), Vec::new());
        self.end = scan(files, header.member, |slot, content| match content {
            Content::Zeros => extend(&mut zeros, slot, u64::MAX),
            Content::Damage => extend(&mut damage, slot, SLOT_LEN_MAX),
            Content::Entry(IndexEntry { extent, more_extents, .. }) => {
                found_count += 1;
                let mut ends =
                    iter::once(&extent).chain(&more_extents).map(|it| it.0.checked_add(it.1));
                let is_whole = ends.all(|end| end.is_some_and(|end| end <= data_len));
                if is_whole && !self.slots.contains_key(&extent.0) {
                    self.slots.insert(extent.0, slot);
                } else {
                    self.unerased.push(slot);
                }
            }
        })?;
        self.damaged_count =
            self.unerased.len() as u64 + header.entry_count.saturating_sub(found_count);
        self.holes = zeros.into_iter().map(|slot| (slot.len, slot.position)).collect();
        self.unerased.extend(damage);
        let mut condition = self.disk.condition();
        condition.member = header.member;
        if condition.day == header.day {
            condition.written_len = header.written_len;
        }
        self.header = header;
        Ok(())
    }

    /// The shortest hole that is long enough, or else the end of the file.
    fn allocate(&mut self, len: u64) -> Slot {
        let Some(&(hole_len, position)) = self.holes.range((len, 0)..).next() else {
            self.end += len;
            return Slot { position: self.end - len, len };
        };
        self.holes.remove(&(hole_len, position));
        if len < hole_len {
            self.holes.insert((hole_len - len, position + len));
        }
        Slot { position, len }
    }

    fn write_changes(&mut self) -> io::Result<()> {
        let files = self.disk.parts.files.clone();
        let mut condition = self.disk.condition();
        // After a worker's failure, writing the headers tells whether the disk is to leave the
        // pool.
        self.saved_header.take_if(|_| mem::take(&mut condition.has_failed));
        (self.header.day, self.header.written_len) = (condition.day, condition.written_len);
        drop(condition);
        // The new entries are counted the next time, since a crash may come before they are
        // written.
        self.header.entry_count = (self.slots.len() - self.unwritten.len()) as u64;
        let is_unchanged = self.unwritten.is_empty() && self.unerased.is_empty();
        if is_unchanged && self.saved_header.as_ref() == Some(&self.header) {
            return Ok(());
        }
        // The bytes of a replica are safe before its entry is, and one header is safe at all times.
        self.header.number += 1;
        self.header.write(files.data())?;
        files.data().sync()?;
        self.header.write(files.index())?;
        let (mut runs, file_len) = (Vec::new(), files.index().size()?);
        self.unerased.sort_unstable();
        self.unerased.iter().for_each(|&slot| extend(&mut runs, slot, SLOT_LEN_MAX));
        for Slot { position, len } in runs.into_iter().filter(|run| run.position < file_len) {
            files.index().write(&vec![0; word(len.min(file_len - position))], position)?;
        }
        let mut entries = self.unwritten.iter().peekable();
        while let Some((&position, (_, first))) = entries.next() {
            let mut run = first.clone();
            while let Some((_, (_, next))) =
                entries.next_if(|it| *it.0 == position + run.len() as u64)
            {
                run.extend(next);
            }
            files.index().write(&run, position)?;
        }
        files.index().sync()?;
        self.unwritten.clear();
        self.holes.extend(self.unerased.drain(..).map(|slot| (slot.len, slot.position)));
        self.saved_header = Some(self.header.clone());
        Ok(())
    }

    fn failure(&self, error: &io::Error) -> Error {
        self.disk.report_failure(error, 0);
        let cause = format!("cannot use {}: {error}", self.disk.parts.name);
        Error::new(ErrorKind::Engine(kvferry::ErrorKind::Service), cause)
    }
}

impl Entries for DiskIndex {
    fn len(&self) -> usize {
        self.slots.len()
    }

    /// The file has the end of a soft pin, as a time since the Unix epoch.
    fn insert(&mut self, mut entry: IndexEntry<'_>, _: Duration) {
        if !entry.soft_pin.is_zero() {
            entry.soft_pin = entry.soft_pin.saturating_add(self.disk.parts.files.wall_time());
        }
        let (offset, body) = (entry.extent.0, encoder(&entry)(Vec::new()));
        self.remove(offset);
        let slot = self.allocate(entry_len(&body));
        self.slots.insert(offset, slot);
        self.unwritten.insert(
            slot.position,
            (offset, encode_entry(&body, self.header.member, slot.position)),
        );
    }

    fn remove(&mut self, offset: u64) {
        if let Some(slot) = self.slots.remove(&offset) {
            self.unwritten.remove(&slot.position);
            self.unerased.push(slot);
        }
    }

    /// The old entries need no erasing to be void, since their checksums are another member's.
    fn restart(&mut self, grant: &MountGrant) -> Result<()> {
        (self.slots, self.holes, self.unwritten, self.unerased) = Default::default();
        self.end = INDEX_START;
        (self.header.member, self.header.saves_state) = (grant.member, grant.saves_state);
        self.disk.condition().member = grant.member;
        self.persist(grant.member)?;
        let files = &self.disk.parts.files;
        let truncated = files.index().truncate(INDEX_START).and(files.data().truncate(DATA_START));
        truncated.map_err(|error| self.failure(&error))
    }

    fn persist(&mut self, stamp: Stamp) -> Result<()> {
        // A master reads the epoch as proof that the erasures are synced. Headers are written
        // before erasures, so only the next header gets it.
        let written = self.write_changes().map(|()| self.header.epoch = stamp.epoch);
        written.map_err(|error| {
            // After a failed sync nobody knows whether the new replicas' bytes were written.
            for (offset, _) in mem::take(&mut self.unwritten).into_values() {
                self.remove(offset);
            }
            self.saved_header = None;
            self.failure(&error)
        })
    }

    fn take_damaged_count(&mut self) -> u64 {
        mem::take(&mut self.damaged_count)
    }

    fn inventory(
        &mut self,
        _: Duration,
        send: &mut dyn FnMut(Vec<IndexEntry<'_>>) -> Result<()>,
    ) -> Result<()> {
        let (files, mut damaged) = (self.disk.parts.files.clone(), Vec::new());
        let (mut rest, mut bytes, mut part) =
            (self.slots.iter().peekable(), Vec::new(), Vec::new());
        while rest.peek().is_some() {
            while bytes.len() < PART_LEN
                && let Some((&offset, &slot)) = rest.next()
            {
                let start = bytes.len();
                bytes.resize(start + word(slot.len), 0);
                read_or_spoil(&*files, &mut bytes[start..], slot.position)
                    .map_err(|it| self.failure(&it))?;
                part.push((offset, slot.position, start));
            }
            let (mut entries, wall_time) = (Vec::new(), files.wall_time());
            for (offset, position, start) in part.drain(..) {
                match decode_entry(&bytes[start..], self.header.member, position) {
                    Some((entry, _)) => entries.push(IndexEntry {
                        soft_pin: entry.soft_pin.saturating_sub(wall_time),
                        ..entry
                    }),
                    None => damaged.push(offset),
                }
            }
            send(entries)?;
            bytes.clear();
        }
        self.damaged_count += damaged.len() as u64;
        damaged.into_iter().for_each(|offset| self.remove(offset));
        Ok(())
    }
}

/// The key of each entry of a disk's index, and where its bytes start in the data file. It changes
/// nothing.
pub fn list_entries(files: &dyn DiskFiles) -> io::Result<Vec<(Vec<u8>, u64)>> {
    let mut entries = Vec::new();
    if let Found::Header(header) = Found::in_files([files.index(), files.data()])? {
        scan(files, header.member, |_, content| {
            if let Content::Entry(entry) = content {
                entries.push((entry.key.to_vec(), entry.extent.0.saturating_add(DATA_START)));
            }
        })?;
    }
    Ok(entries)
}

/// Shows `visit` every part of the index file, in order, and returns where the last ends.
fn scan(
    files: &dyn DiskFiles,
    member: Stamp,
    mut visit: impl FnMut(Slot, Content<'_>),
) -> io::Result<u64> {
    let (file_len, mut position) = (files.index().size()?, INDEX_START);
    let mut buffer = vec![0; word(file_len).min(4 * FRAME_LEN_MAX)];
    while position < file_len {
        let (start, len) = (position, word(file_len - position).min(buffer.len()));
        let chunk = &mut buffer[..len];
        read_or_spoil(files, chunk, start)?;
        // An entry that starts near the chunk's end may go on beyond it.
        let is_last = start + len as u64 == file_len;
        let end = start + (if is_last { len } else { len - FRAME_LEN_MAX }) as u64;
        while position < end {
            let bytes = &chunk[word(position - start)..];
            let (content, len) = if is_zero(&bytes[..word(ENTRY_ALIGNMENT).min(bytes.len())]) {
                (Content::Zeros, ENTRY_ALIGNMENT)
            } else if let Some((entry, len)) = decode_entry(bytes, member, position) {
                (Content::Entry(entry), len)
            } else {
                (Content::Damage, ENTRY_ALIGNMENT)
            };
            visit(Slot { position, len }, content);
            position += len;
        }
    }
    Ok(position)
}

/// Blocks that cannot be read count as damage, and are erased, since a later read might succeed.
fn read_or_spoil(files: &dyn DiskFiles, buffer: &mut [u8], start: u64) -> io::Result<()> {
    let read = |buffer: &mut [u8], start| {
        files.index().read(buffer, start).is_ok_and(|len| len == buffer.len())
    };
    if !read(buffer, start) {
        for (block, start) in
            buffer.chunks_mut(word(BLOCK_LEN)).zip((start..).step_by(word(BLOCK_LEN)))
        {
            if !read(block, start) {
                check_readable(files)?;
                block.fill(u8::MAX);
            }
        }
    }
    Ok(())
}

/// Adds `slot` to the last of `runs` if it follows that, and the two have at most `len_max` bytes.
fn extend(runs: &mut Vec<Slot>, slot: Slot, len_max: u64) {
    match runs.last_mut() {
        Some(last)
            if last.position + last.len == slot.position && last.len + slot.len <= len_max =>
        {
            last.len += slot.len;
        }
        _ => runs.push(slot),
    }
}
