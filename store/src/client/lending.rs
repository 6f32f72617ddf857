//! Starting and ending the threads by which a client lends its memory and its disk.

use super::{
    connection::Dialer,
    copier::{Copier, CopySource},
    disk_worker,
    holder::Holder,
    replica_index::{MemoryEntries, ReplicaIndex},
};
use crate::{
    Result,
    disk::{Disk, DiskIndex, DiskParts},
    host::{Memory, Task},
    protocol::{DiskMount, Mount, Stamp},
};
use std::sync::Arc;

/// What a client lends to its pool.
pub struct Lending {
    /// The client's segment.
    pub memory: Arc<dyn Memory>,
    /// The client's disk, if it has one.
    pub disk: Option<DiskParts>,
}

/// The threads of a lending, which end once their dialer's host is closed.
#[derive(Default)]
pub(super) struct Lender {
    /// What drains the segment, once that is mounted.
    pub(super) source: Option<Arc<CopySource>>,
    joins: Vec<Task>,
}

impl Lender {
    /// `mount` has the holder's names and address. `is_member` asks the master of an id.
    pub(super) fn start(
        &mut self,
        dialer: &Dialer,
        Lending { memory, disk }: Lending,
        mut mount: Mount,
        is_member: impl FnOnce(Stamp) -> Result<bool>,
    ) -> Result<()> {
        if mount.is_loopback_only {
            log::warn!(
                "the master is on another host, where nobody can reach the segment {:?} at {:?}; \
                 name the engine after this host's address",
                mount.name,
                mount.address
            );
        }
        let copier = Copier::new(dialer.clone(), memory.clone(), disk.is_some());
        let source = copier.source.clone();
        // The disk goes first, so that the first put into the memory already waits for it.
        if let Some(parts) = disk {
            mount.pair = Some(kvferry_os::access::random()?);
            let disk = Arc::new(Disk::new(parts, dialer.host.clone(), memory.clone()));
            self.lend_disk(dialer, &disk, mount.clone(), is_member)?;
        }
        let index = ReplicaIndex::new(Box::<MemoryEntries>::default(), None, Stamp::default());
        self.joins.push(Holder::new(dialer.clone(), memory, mount, index, Some(copier)).start()?);
        self.source = Some(source);
        Ok(())
    }

    pub(super) fn wait(self) {
        self.joins.into_iter().for_each(|join| join());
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
