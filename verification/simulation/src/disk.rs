//! A holder's disk, which outlasts its processes. It is slow, it sometimes fails, and a power cut
//! loses any of the sectors that were written since the last sync.

use crate::{
    tasks::sleep,
    world::{Node, World, ms, world},
};
use fastrand::Rng;
use kvferry_store::internal::{DiskFiles, DiskParts, File, list_entries};
use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

const SECTOR_LEN: usize = 512;
/// Eight zones, of three objects each.
const DISK_LEN: u64 = 512 << 10;
const OBJECT_COUNT: u64 = 24;

type Sectors = BTreeMap<u64, Vec<u8>>;

/// The contents of one file.
#[derive(Clone, Default)]
pub(crate) struct Contents {
    /// What reads see, and its length.
    cached: Sectors,
    len: u64,
    /// What a power cut cannot take, and its length.
    synced: Sectors,
    synced_len: u64,
    /// The sectors that the next sync will write.
    dirty: Vec<u64>,
}

#[derive(Clone, Copy)]
struct SimulatedFile {
    node: Node,
    position: usize,
    /// For the checkers, which see only what is synced, and never wait or fail.
    is_synced_view: bool,
}

struct Files([SimulatedFile; 2]);

/// As a real holder does, this first syncs the files and drops them from the page cache.
pub(crate) fn parts(node: Node) -> DiskParts {
    for file in Files::of(node, false).0 {
        file.with(|file, rng| {
            file.write_back(|_| true, rng);
            file.cached = file.synced.clone();
        });
    }
    DiskParts {
        files: Arc::new(Files::of(node, false)),
        name: node.name(),
        len: DISK_LEN,
        daily_write_len: u64::MAX,
        object_count: OBJECT_COUNT,
    }
}

/// Whether the node's disk would have this value under this key after a power cut.
pub(crate) fn has_for_good(node: Node, key: &str, value: &[u8]) -> bool {
    let (files, mut bytes) = (Files::of(node, true), vec![0; value.len()]);
    list_entries(&files).unwrap().into_iter().any(|(listed, start)| {
        listed == key.as_bytes() && files.data().read(&mut bytes, start).is_ok() && bytes == value
    })
}

impl World {
    pub(crate) fn cut_power(&mut self, node: Node) {
        for file in self.disks.get_mut(&node).into_iter().flatten() {
            *self.checker.tally.entry("torn").or_default() += u64::from(!file.dirty.is_empty());
            file.write_back(|rng| rng.bool(), &mut self.rng);
            (file.cached, file.len) = (file.synced.clone(), file.synced_len);
        }
    }

    /// Changes a byte in some blocks of one of the files.
    pub(crate) fn damage_disk(&mut self, node: Node) {
        let Some(files) = self.disks.get_mut(&node) else { return };
        let file = &mut files[self.rng.usize(..2)];
        // A block's later sectors are mostly padding.
        let used: Vec<_> = file.synced.keys().copied().filter(|it| it % 8 == 0).collect();
        for sector in used {
            let (at, change) = (self.rng.usize(..SECTOR_LEN / 2), self.rng.u8(..2));
            for sectors in [&mut file.synced, &mut file.cached] {
                sectors.entry(sector).and_modify(|bytes| bytes[at] ^= change);
            }
        }
        self.durability.has_disk_failed = true;
    }
}

impl Contents {
    /// Makes those changes last that `survives` picks, and forgets that the others are dirty.
    fn write_back(&mut self, survives: fn(&mut Rng) -> bool, rng: &mut Rng) {
        if survives(rng) {
            self.synced_len = self.len;
        }
        for sector in self.dirty.drain(..).filter(|_| survives(rng)) {
            match self.cached.get(&sector) {
                Some(bytes) => self.synced.insert(sector, bytes.clone()),
                None => self.synced.remove(&sector),
            };
        }
        self.synced.split_off(&self.synced_len.div_ceil(SECTOR_LEN as u64));
    }
}

impl Files {
    fn of(node: Node, is_synced_view: bool) -> Self {
        Self([0, 1].map(|position| SimulatedFile { node, position, is_synced_view }))
    }
}

impl DiskFiles for Files {
    fn data(&self) -> &dyn File {
        &self.0[0]
    }

    fn index(&self) -> &dyn File {
        &self.0[1]
    }

    fn grow_data(&self, len: u64) -> io::Result<()> {
        self.0[0].wait()?;
        self.0[0].with(|file, _| file.len = file.len.max(len));
        Ok(())
    }

    fn wall_time(&self) -> Duration {
        world(|it| it.now)
    }
}

impl SimulatedFile {
    fn with<T>(&self, look: impl FnOnce(&mut Contents, &mut Rng) -> T) -> T {
        world(|it| look(&mut it.disks.entry(self.node).or_default()[self.position], &mut it.rng))
    }

    /// Takes the time of one change. While there are faults it may stall, or fail.
    fn wait(&self) -> io::Result<()> {
        let (time, fails) = world(|it| {
            let has_faults = !it.network.delay_max.is_zero();
            let time_max = if has_faults && it.rng.u16(..300) == 0 { 8000 } else { 20 };
            let fails = has_faults && it.disks_fail && it.rng.u8(..50) == 0;
            it.durability.has_disk_failed |= fails;
            (
                if has_faults { ms(it.rng.u64(..time_max)) } else { Duration::from_micros(100) },
                fails,
            )
        });
        sleep(time);
        if fails { Err(io::Error::other("the disk fails")) } else { Ok(()) }
    }
}

impl File for SimulatedFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.with(|file, _| if self.is_synced_view { file.synced_len } else { file.len }))
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        if !self.is_synced_view {
            sleep(Duration::from_micros(100));
        }
        let len = usize::try_from(self.size()?.saturating_sub(offset)).unwrap().min(buffer.len());
        self.with(|file, _| {
            let sectors = if self.is_synced_view { &file.synced } else { &file.cached };
            for (sector, start, range) in cut(offset, len) {
                let part = &mut buffer[range];
                match sectors.get(&sector) {
                    Some(bytes) => part.copy_from_slice(&bytes[start..][..part.len()]),
                    None => part.fill(0),
                }
            }
        });
        Ok(len)
    }

    /// A write that fails has changed some of its sectors.
    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let result = self.wait();
        self.with(|file, rng| {
            for (sector, start, range) in
                cut(offset, bytes.len()).filter(|_| result.is_ok() || rng.bool())
            {
                file.len = file.len.max(offset + range.end as u64);
                let cached = file.cached.entry(sector).or_insert_with(|| vec![0; SECTOR_LEN]);
                cached[start..][..range.len()].copy_from_slice(&bytes[range]);
                file.dirty.push(sector);
            }
        });
        result
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.wait()?;
        self.with(|file, _| {
            file.len = len;
            file.dirty.extend(file.cached.split_off(&len.div_ceil(SECTOR_LEN as u64)).into_keys());
        });
        Ok(())
    }

    /// As in Linux, a sync that fails leaves its sectors readable, and no later one writes them.
    fn sync(&self) -> io::Result<()> {
        let result = self.wait();
        self.with(|file, rng| {
            file.write_back(if result.is_ok() { |_| true } else { Rng::bool }, rng)
        });
        result
    }
}

/// For each sector of `len` bytes at `offset`: its number, where they start in it, and which they
/// are.
fn cut(offset: u64, len: usize) -> impl Iterator<Item = (u64, usize, std::ops::Range<usize>)> {
    let (offset, mut done) = (usize::try_from(offset).unwrap(), 0);
    std::iter::from_fn(move || {
        let (sector, start) = ((offset + done) / SECTOR_LEN, (offset + done) % SECTOR_LEN);
        let range = done..len.min(done + SECTOR_LEN - start);
        done = range.end;
        (!range.is_empty()).then_some((sector as u64, start, range))
    })
}
