//! Choosing each block's way, and gathering the blocks of one way into loads.

use super::{Locator, Order, load::Load};
use crate::{
    Block, Direction, LocalAddr, Path, RemoteAddr, Result,
    device::{
        desk::{Desk, FarRegion, Loan},
        slot::{Packer, SLOT_LEN},
        threads::Batch,
    },
    node::Node,
};
use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
    task::{Poll, Waker},
};

/// What the choice depends on.
pub(super) struct Ways<'a> {
    pub(super) node: &'a Arc<Node>,
    pub(super) desk: Option<&'a Desk>,
    pub(super) transport: Path,
    pub(super) uses_gpu_direct: bool,
}

/// For the blocks that go by the lane: the device of ours and of the peer's that must be staged, and
/// whether ours is left to the NICs. A lane may copy host memory itself, so the two never mix.
type Staging = (Option<u32>, Option<u32>, bool);
/// By our device, and the region's start.
type Loans = BTreeMap<(u32, u64), Poll<Option<Arc<Loan>>>>;

impl Ways<'_> {
    /// It is pending while a loan is being opened.
    pub(super) fn plan(&self, order: &Order, waker: &Waker) -> Poll<Result<Vec<Load>>> {
        let (registry, devices) = (&self.node.registry, &self.node.registry.devices);
        let mut locator = Locator::new(devices, registry.regions());
        let places: Vec<_> =
            order.blocks.iter().map(|block| locator.place(block.local_span())).collect();
        drop(locator);
        let survey = self.desk.and_then(Desk::survey).filter(|_| order.fencing_token.is_none());
        let alignment = devices.driver.map_or(1, |driver| driver.direct_alignment());
        let (mut loans, mut direct) = (Loans::new(), BTreeMap::<u32, Batch>::new());
        let mut by_lane = BTreeMap::<Staging, Vec<Block>>::new();
        for (&block, near) in order.blocks.iter().zip(places) {
            let far = survey.and_then(|survey| survey.find(block.remote_span()));
            if let Some((near, far)) = near.zip(far)
                && (block.local.0 | block.remote.0).is_multiple_of(alignment)
                && let Some(loan) = self.loan(&mut loans, (near.device, far), waker)?
                && let Some(there) = loan.address_of(block.remote_span())
            {
                let (here, batch) = (block.local.0, direct.entry(near.device).or_default());
                match order.direction {
                    Direction::Read => batch.push(there, here, block.len),
                    Direction::Write => batch.push(here, there, block.len),
                }
                continue;
            }
            let is_left = near.is_some_and(|it| it.is_direct && self.uses_gpu_direct);
            let near = near.filter(|_| !is_left).map(|it| it.device);
            let far = far.filter(|it| self.needs_window(it)).map(|it| it.device);
            by_lane.entry((near, far, is_left)).or_default().push(block);
        }
        if loans.values().any(Poll::is_pending) {
            return Poll::Pending;
        }

        let open = |loan| if let Poll::Ready(loan) = loan { loan } else { None };
        let (loans, mut loads): (Arc<[_]>, _) =
            (loans.into_values().filter_map(open).collect(), Vec::new());
        for (device, batch) in direct {
            loads.push(Load::direct(order, devices.stock(device)?, batch, loans.clone()));
        }
        for ((near, far, _), blocks) in by_lane {
            let stock = near.map(|device| devices.stock(device)).transpose()?;
            let lists = if near.or(far).is_some() { fit_slots(blocks) } else { vec![blocks] };
            loads.extend(
                lists.into_iter().map(|blocks| Load::by_lane(order, blocks, stock.clone(), far)),
            );
        }
        Poll::Ready(Ok(loads))
    }

    fn needs_window(&self, region: &FarRegion) -> bool {
        match self.transport {
            Path::Tcp => false,
            Path::Rdma => !region.is_direct,
            _ => true,
        }
    }

    /// `None` also while it is being opened, which `loans` then shows.
    fn loan<'a>(
        &self,
        loans: &'a mut Loans,
        (device, region): (u32, FarRegion),
        waker: &Waker,
    ) -> Result<Option<&'a Arc<Loan>>> {
        let (key, Some(desk)) = ((device, region.start), self.desk) else { return Ok(None) };
        let loan = match loans.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let stock = self.node.registry.devices.stock(device)?;
                new.insert(desk.poll_loan(self.node, (region, &stock.device), waker))
            }
        };
        Ok(if let Poll::Ready(loan) = loan { loan.as_ref() } else { None })
    }
}

/// Cuts `blocks` into lists, each of which a [`Packer`] lays into one slot.
fn fit_slots(blocks: Vec<Block>) -> Vec<Vec<Block>> {
    let (mut lists, mut list, mut packer) = (Vec::new(), Vec::new(), Packer::new(SLOT_LEN));
    for mut block in blocks {
        while block.len > 0 {
            let Some((_, len)) = packer.fit(block.len) else {
                lists.push(std::mem::take(&mut list));
                packer = Packer::new(SLOT_LEN);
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
