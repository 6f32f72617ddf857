//! Choosing each block's way, and gathering the blocks of one way into chunks.

use super::chunk::Chunk;
use crate::{
    Shared,
    bounce::{BUFFER_LEN, Packer},
    control::{ControlClient, Import, RemoteRegion},
    device::CopyList,
    locator::{Locator, Residence, is_pinned},
};
use kvferry_core::address::{Block, Direction, LocalAddr, RemoteAddr};
use kvferry_hal::{DeviceReach, OwnedOp, Regions, Result};
use std::{
    collections::{BTreeMap, btree_map::Entry},
    mem,
    sync::Arc,
    task::{Poll, Waker},
};

/// A driver spends about 0.5 µs on each copy of a batch, and a NIC about a fifth of that on a
/// request. So where NICs reach both devices, they are the faster for copies below this length. The
/// figures are other projects', and have not been measured here.
const IPC_COPY_LEN_MIN: u64 = 16 << 10;
/// Up to this many copies are quick by IPC, whatever their length.
const IPC_COPY_COUNT_SMALL: u64 = 32;

/// What the choice depends on.
pub(super) struct Planner<'a> {
    pub(super) shared: &'a Shared,
    pub(super) control: Option<&'a ControlClient>,
    pub(super) device_reach: DeviceReach,
    pub(super) stages_host_memory: bool,
}

/// How a block's local memory gets to the inner lane. A lane may copy host memory with the CPU, so
/// `Host` and `DirectDevice` never share a chunk.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Local {
    Host,
    DirectDevice,
    /// Through a bounce buffer of this device's pool, or else of the host's.
    Staged(Option<u32>),
}

/// By our device, and the start of the peer's region.
type Imports = BTreeMap<(u32, u64), Poll<Option<Arc<Import>>>>;

impl Planner<'_> {
    /// Pending while an import is being opened.
    pub(super) fn plan(&self, op: &OwnedOp, waker: &Waker) -> Poll<Result<Vec<Chunk>>> {
        let regions = self.shared.regions()?;
        let mut locator = Locator::new(self.shared, &*regions);
        let list = self.control.and_then(ControlClient::region_list);
        let list = list.filter(|_| op.fencing_token.is_none());
        let alignment = self.shared.engine.library.map_or(1, |library| library.direct_alignment());
        let mut imports = Imports::new();
        let prefers_nics = self.device_reach == DeviceReach::Direct && is_fragmented(&op.blocks);
        // By our device and the peer's.
        let mut by_ipc = BTreeMap::<(u32, u32), CopyList>::new();
        // By the local way, and the peer's device if the blocks pass through its bounce ring.
        let mut by_lane = BTreeMap::<(Local, Option<u32>), Vec<Block>>::new();
        for &block in &op.blocks {
            let local = locator.residence(block.local_span());
            let remote = list.and_then(|list| list.find(block.remote_span()));
            if let Some((local, remote)) = local.zip(remote)
                && !(prefers_nics && local.is_direct && remote.is_direct)
                && (block.local.0 | block.remote.0).is_multiple_of(alignment)
                && let Some(import) = self.import(&mut imports, (local.device, remote), waker)?
                && let Some(LocalAddr(there)) = import.address_of(block.remote_span())
            {
                let here = block.local.0;
                let copies = by_ipc.entry((local.device, remote.device)).or_default();
                match op.direction {
                    Direction::Read => copies.push(there, here, block.len),
                    Direction::Write => copies.push(here, there, block.len),
                }
                continue;
            }
            let remote = remote.filter(|region| self.needs_ring(region)).map(|it| it.device);
            by_lane
                .entry((self.local_way(&*regions, block, local), remote))
                .or_default()
                .push(block);
        }
        if imports.values().any(Poll::is_pending) {
            return Poll::Pending;
        }

        let open = |import| if let Poll::Ready(import) = import { import } else { None };
        let imports: Arc<[_]> = imports.into_values().filter_map(open).collect();
        let mut chunks = Vec::new();
        for ((ours, theirs), copies) in by_ipc {
            let awaited = list.is_some_and(|it| it.awaits_default_stream).then_some(theirs);
            let devices = (self.shared.device(ours)?, awaited);
            chunks.push(Chunk::by_ipc(op, devices, copies, imports.clone()));
        }
        for ((local, remote), blocks) in by_lane {
            let pool = if let Local::Staged(device) = local {
                Some(self.shared.pool(device)?)
            } else {
                None
            };
            let is_staged = pool.is_some() || remote.is_some();
            let room = pool.as_ref().map_or(BUFFER_LEN, |pool| pool.buffer_len());
            let lists = if is_staged { cut_to_fit(blocks, room) } else { vec![blocks] };
            for blocks in lists {
                let chunk = chunks.push_mut(Chunk::by_lane(op, blocks, pool.clone(), remote));
                // The peer does not see what a NIC moves through its bounce ring.
                if remote.is_some() && self.device_reach == DeviceReach::Direct {
                    chunk.add_report();
                }
            }
        }
        Poll::Ready(Ok(chunks))
    }

    fn local_way(
        &self,
        regions: &dyn Regions,
        block: Block,
        residence: Option<Residence>,
    ) -> Local {
        match residence {
            Some(Residence { is_direct: true, .. }) if self.device_reach == DeviceReach::Direct => {
                Local::DirectDevice
            }
            Some(Residence { device, .. }) => Local::Staged(Some(device)),
            None if self.stages_host_memory && !is_pinned(regions, block.local_span()) => {
                Local::Staged(None)
            }
            None => Local::Host,
        }
    }

    fn needs_ring(&self, region: &RemoteRegion) -> bool {
        match self.device_reach {
            DeviceReach::Relayed => false,
            DeviceReach::Direct => !region.is_direct,
            _ => true,
        }
    }

    /// `None` also while the import is being opened, which `imports` then shows.
    fn import<'a>(
        &self,
        imports: &'a mut Imports,
        (device, region): (u32, RemoteRegion),
        waker: &Waker,
    ) -> Result<Option<&'a Arc<Import>>> {
        let Some(control) = self.control else { return Ok(None) };
        let import = match imports.entry((device, region.start)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(control.poll_import(region, &self.shared.device(device)?, waker))
            }
        };
        Ok(if let Poll::Ready(import) = import { import.as_ref() } else { None })
    }
}

/// Whether `blocks` are many short copies, even with their neighbours merged.
fn is_fragmented(blocks: &[Block]) -> bool {
    let follows =
        |a: &Block, b: &Block| (a.local.0 + a.len, a.remote.0 + a.len) == (b.local.0, b.remote.0);
    let copy_count = blocks.chunk_by(follows).count() as u64;
    copy_count > IPC_COPY_COUNT_SMALL
        && blocks.iter().map(|block| block.len).sum::<u64>() / copy_count < IPC_COPY_LEN_MIN
}

/// Cuts `blocks` into lists, each of which a [`Packer`] lays into a bounce buffer of `room` bytes.
fn cut_to_fit(blocks: Vec<Block>, room: u64) -> Vec<Vec<Block>> {
    let (mut lists, mut list, mut packer) = (Vec::new(), Vec::new(), Packer::new(room));
    for mut block in blocks {
        while block.len > 0 {
            let Some((_, len)) = packer.fit(block.len) else {
                lists.push(mem::take(&mut list));
                packer = Packer::new(room);
                continue;
            };
            list.push(Block { len, ..block });
            let (local, remote) =
                (LocalAddr(block.local.0 + len), RemoteAddr(block.remote.0 + len));
            block = Block { local, remote, len: block.len - len };
        }
    }
    lists.push(list);
    lists
}
