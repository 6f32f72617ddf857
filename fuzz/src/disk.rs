//! The reader of a disk's index, on a stored folder with any damage.

use kvferry_store::internal::{DiskFiles, File, list_entries};
use std::{io, time::Duration};

const DATA: &[u8] = include_bytes!("../../tests/stored/format-1/disk/kvferry-0.data");
const INDEX: &[u8] = include_bytes!("../../tests/stored/format-1/disk/kvferry-0.index");
const HEADER_LEN: usize = 4096;
/// The index is damaged in parts of this length, and no entry shares one with another.
const PART_LEN: usize = 64;

struct Bytes(Vec<u8>);

struct Files(Bytes, Bytes);

/// The first two bytes give the index file's length. Each later message overwrites a part of it.
pub fn disk_index(input: &[u8]) {
    let Some((&len, input)) = input.split_first_chunk() else { return };
    let whole = list_entries(&Files::with(INDEX.into())).unwrap();
    let mut index = INDEX.to_vec();
    index.resize(u16::from_le_bytes(len).into(), 0);
    for (tag, message) in crate::messages(input) {
        let start = usize::from(tag % 2) * HEADER_LEN + usize::from(tag / 2) * 8;
        index.iter_mut().skip(start).zip(message).for_each(|(byte, new)| *byte = *new);
    }
    let is_damaged =
        |&start: &usize| index.get(start..start + PART_LEN) != INDEX.get(start..start + PART_LEN);
    let damaged_count = (HEADER_LEN..INDEX.len()).step_by(PART_LEN).filter(is_damaged).count();
    let found = list_entries(&Files::with(index)).unwrap();
    assert!(found.iter().all(|entry| whole.contains(entry)), "an entry was made up");
    assert!(whole.len() <= found.len() + damaged_count, "an entry was lost that is not damaged");
}

impl Files {
    fn with(index: Vec<u8>) -> Self {
        Self(Bytes(DATA[..HEADER_LEN].into()), Bytes(index))
    }
}

impl DiskFiles for Files {
    fn data(&self) -> &dyn File {
        &self.0
    }

    fn index(&self) -> &dyn File {
        &self.1
    }

    fn grow_data(&self, _: u64) -> io::Result<()> {
        panic!("a reader changes nothing")
    }

    fn wall_time(&self) -> Duration {
        Duration::ZERO
    }
}

impl File for Bytes {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.len() as u64)
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        io::Read::read(&mut self.0.get(offset as usize..).unwrap_or_default(), buffer)
    }

    fn write(&self, _: &[u8], _: u64) -> io::Result<()> {
        panic!("a reader changes nothing")
    }

    fn truncate(&self, _: u64) -> io::Result<()> {
        panic!("a reader changes nothing")
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
