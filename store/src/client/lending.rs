//! Starting and ending the threads by which a client lends its memory and its disk.

use super::{
    connection::Dialer,
    copier::{Copier, CopySource},
    disk_worker,
    holder::Holder,
    replica_index::{MemoryEntries, ReplicaIndex},
};
use crate::{
    Error, Result,
    disk::{Disk, DiskIndex, DiskParts},
    host::{Memory, Task},
    protocol::{DISK_NUMBER, DiskMount, Mount, Scope, Stamp},
};
use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
};

/// What a client lends to its pool.
pub struct Lending {
    /// The client's segment.
    pub memory: Arc<dyn Memory>,
    /// The client's disk, if it has one.
    pub disk: Option<DiskParts>,
}

/// The threads that lend a client's segments. They end once their dialer's host is closed.
#[derive(Default)]
pub(super) struct Lender {
    /// The holder's names and address, and the number of its latest segment.
    mount: Mount,
    /// What drains the first segment, once that is mounted.
    source: Option<Arc<CopySource>>,
    joins: Vec<Task>,
    /// The segments that were mounted later, by number.
    later: BTreeMap<u32, (Arc<CopySource>, Task)>,
}

impl Lender {
    /// `mount` has the holder's names and address.
    pub(super) fn new(mount: Mount) -> Self {
        Self { mount: Mount { number: DISK_NUMBER, ..mount }, ..Self::default() }
    }

    /// `is_member` asks the master of an id.
    pub(super) fn start(
        &mut self,
        dialer: &Dialer,
        Lending { memory, disk }: Lending,
        is_member: impl FnOnce(Stamp) -> Result<bool>,
    ) -> Result<()> {
        let mut mount = self.mount.clone();
        if mount.is_loopback_only {
            log::warn!(
                "the master is on another host, where nobody can reach the segment {:?} at {:?}; \
                 name the engine after this host's address",
                mount.name,
                mount.address
            );
        }
        let has_disk = disk.is_some();
        // The disk goes first, so that the first put into the memory already waits for it.
        if let Some(parts) = disk {
            mount.pair = Some(kvferry_os::access::random()?);
            let disk = Arc::new(Disk::new(parts, dialer.host.clone(), memory.clone()));
            self.lend_disk(dialer, &disk, mount.clone(), is_member)?;
        }
        let (source, join) = lend_memory(dialer, memory, Mount { number: 0, ..mount }, has_disk)?;
        self.source = Some(source);
        self.joins.push(join);
        Ok(())
    }

    /// Returns the new segment's number.
    pub(super) fn mount(&mut self, dialer: &Dialer, memory: Arc<dyn Memory>) -> Result<u32> {
        self.mount.number += 1;
        self.later
            .insert(self.mount.number, lend_memory(dialer, memory, self.mount.clone(), false)?);
        Ok(self.mount.number)
    }

    pub(super) fn unmount(&mut self, number: u32, moves_all: bool) -> Result<()> {
        let (source, join) = self
            .later
            .remove(&number)
            .ok_or_else(|| Error::invalid("no such segment is mounted"))?;
        if moves_all && let Err(error) = source.drain(Scope::All) {
            log::warn!("cannot drain a segment of {:?}: {error}", self.mount.name);
        }
        source.drain_before_leaving(&self.mount.name);
        source.is_unmounted.store(true, Ordering::Relaxed);
        join();
        Ok(())
    }

    /// Whether the first segment is mounted now, or there is none to mount.
    pub(super) fn is_in_pool(&self) -> bool {
        self.source.as_ref().is_none_or(|source| source.is_in_pool.load(Ordering::Relaxed))
    }

    /// What drains each segment of memory.
    pub(super) fn sources(&self) -> Vec<Arc<CopySource>> {
        self.source.iter().chain(self.later.values().map(|it| &it.0)).cloned().collect()
    }

    pub(super) fn wait(self) {
        self.joins
            .into_iter()
            .chain(self.later.into_values().map(|it| it.1))
            .for_each(|join| join());
    }

    fn lend_disk(
        &mut self,
        dialer: &Dialer,
        disk: &Arc<Disk>,
        mount: Mount,
        is_member: impl FnOnce(Stamp) -> Result<bool>,
    ) -> Result<()> {
        // The failure has been logged, and the holder goes on with its memory.
        let Ok(entries) = DiskIndex::open(disk.clone(), &dialer.master) else { return Ok(()) };
        let (member, epoch) = entries.saved().unzip();
        // A master takes an epoch later than its own to show that its state is out of date, so it
        // must not hear the epoch of another pool.
        let is_known = member.map(is_member).transpose()? == Some(true);
        let stamp = Stamp { epoch: epoch.filter(|_| is_known).unwrap_or(0), sequence: 0 };
        let index = ReplicaIndex::new(Box::new(entries), member, stamp);
        let mount =
            Mount { disk: Some(DiskMount { object_count_max: disk.parts.object_count }), ..mount };
        self.joins.push(Holder::new(dialer.clone(), disk.clone(), mount, index, None).start()?);
        disk_worker::start(dialer, disk, &mut self.joins)
    }
}

/// Returns what drains the segment, and what waits for the lending to end.
fn lend_memory(
    dialer: &Dialer,
    memory: Arc<dyn Memory>,
    mount: Mount,
    has_disk: bool,
) -> Result<(Arc<CopySource>, Task)> {
    let copier = Copier::new(dialer.clone(), memory.clone(), has_disk);
    let source = copier.source.clone();
    let index = ReplicaIndex::new(Box::<MemoryEntries>::default(), None, Stamp::default());
    Ok((source, Holder::new(dialer.clone(), memory, mount, index, Some(copier)).start()?))
}
