//! Registering and unregistering regions.

use super::permits::Permits;
use crate::{
    Error, ErrorKind, LocalAddr, Result, Span,
    device::Devices,
    error::from_fault,
    fabric::Fabric,
    same_host::SameHost,
    sync::{RwLock, RwLockReadGuard, Unpoisoned, thread},
};
use kvferry_core::{
    address::FencingToken,
    region::{RegionError, RegionTable},
};
use kvferry_hal::{Fault, FaultKind, Memory, Region, RegionSource, Transport};
use kvferry_hal_tcp::Tcp;
use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

/// A region is held for one copy of at most a megabyte, which takes about this long.
const DRAIN_PAUSE: Duration = Duration::from_micros(100);
const DRAIN_PAUSE_MAX: Duration = Duration::from_millis(10);

/// Who registered a region, and so alone may unregister it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    Caller,
    /// The heap, for a mapping of its own.
    Heap,
    /// The heap, for a block of an arena that the NICs already have.
    Arena,
    #[cfg(feature = "_device")]
    Window,
}

pub(crate) struct Registry {
    state: RwLock<State>,
    pub(super) permits: Permits,
    tcp: Tcp,
    same_host: Arc<SameHost>,
    pub(crate) fabric: Arc<Fabric>,
    pub(crate) devices: Devices,
}

/// The regions, which do not change while this is held.
pub(crate) struct Regions<'a>(RwLockReadGuard<'a, State>);

#[derive(Default)]
struct State {
    table: RegionTable<BTreeMap<u64, (Span, Entry)>>,
    registered_count: u64,
    removed_count: u64,
}

struct Entry {
    region: Arc<Region>,
    holder: Holder,
    /// How many were registered before it.
    order: u64,
}

impl Registry {
    pub(crate) fn new(same_host: Arc<SameHost>, fabric: Arc<Fabric>, devices: Devices) -> Self {
        Self {
            state: RwLock::default(),
            permits: Permits::default(),
            tcp: Tcp::default(),
            same_host,
            fabric,
            devices,
        }
    }

    /// Adds all of `regions` or none. Peers see none of them before all are in.
    ///
    /// # Safety
    /// As for [`Engine::register`](crate::Engine::register).
    pub(crate) unsafe fn register(&self, regions: Vec<Region>, holder: Holder) -> Result<()> {
        let regions: Vec<_> = regions.into_iter().map(Arc::new).collect();
        // To pin is slow, so it is done without the lock, and not for a call that is bound to fail.
        let check = |region: &Arc<Region>| self.state.read().unpoisoned().table.check(region.span);
        regions.iter().try_for_each(check).map_err(unfit)?;
        let pin = |region: &Arc<Region>| match region.memory {
            Memory::Device(index) => self.devices.pin(index, region.span),
            _ if holder == Holder::Arena => Ok(None),
            _ => self.fabric.pin(region.span),
        };
        let pinned: Vec<_> =
            regions.iter().filter_map(|it| pin(it).transpose()).collect::<Result<_>>()?;
        let mut state = self.state.write().unpoisoned();
        for (index, region) in regions.iter().enumerate() {
            if let Err(error) = self.add(&mut state, region, holder) {
                state.registered_count -= index as u64;
                for added in &regions[..index] {
                    state.table.remove(added.span.start);
                    // The first error is the one to report.
                    let _ = self.withdraw(added, holder);
                }
                return Err(error);
            }
        }
        // Last, since these peers do not wait for our lock.
        regions.iter().for_each(|region| self.same_host.expose(region));
        pinned.into_iter().for_each(|pinned| self.fabric.expose(pinned));
        self.announce(&regions);
        Ok(())
    }

    fn announce<'a>(&self, changed: impl IntoIterator<Item = &'a Arc<Region>>) {
        if changed.into_iter().any(|region| region.memory != Memory::Host) {
            self.devices.office.announce_change();
        }
    }

    fn add(&self, state: &mut State, region: &Arc<Region>, holder: Holder) -> Result<()> {
        let entry = Entry { region: region.clone(), holder, order: state.registered_count };
        state.table.insert(region.span, entry).map_err(unfit)?;
        self.tcp.expose(region).map_err(|fault| {
            state.table.remove(region.span.start);
            from_fault(fault)
        })?;
        state.registered_count += 1;
        Ok(())
    }

    /// Removes every region of `starts` that it can, even if it then reports an error: a caller
    /// that ignores the error must not be left with memory exposed.
    pub(crate) fn unregister(
        &self,
        starts: &[LocalAddr],
        holder: Holder,
        timeout: Duration,
    ) -> Result<()> {
        let deadline = Instant::now() + timeout;
        let closed: Vec<_> = starts.iter().map(|&start| self.close(start, holder)).collect();
        self.announce(closed.iter().flatten());
        let errors = closed.into_iter().filter_map(|region| {
            region.and_then(|region| self.remove(&region, holder, deadline)).err()
        });
        // No other error may hide the one that says to keep the memory.
        errors.min_by_key(|error| error.kind() != ErrorKind::TimedOut).map_or(Ok(()), Err)
    }

    fn close(&self, start: LocalAddr, holder: Holder) -> Result<Arc<Region>> {
        let state = self.state.read().unpoisoned();
        let Some(entry) = state.table.get(start.0).filter(|entry| entry.holder == holder) else {
            let message = format!("no region was registered at {:#x}", start.0);
            return Err(Error::new(ErrorKind::NotRegistered, message));
        };
        // If it is still in use, `remove` waits.
        let _ = self.withdraw(&entry.region, holder);
        Ok(entry.region.clone())
    }

    /// The region stays in the table until it has drained, so that a failed call can be repeated.
    fn remove(&self, region: &Arc<Region>, holder: Holder, deadline: Instant) -> Result<()> {
        let attempt = || {
            let State { table, removed_count, .. } = &mut *self.state.write().unpoisoned();
            // Another thread may have removed it meanwhile, and even registered the range anew.
            let entry = table.get(region.span.start);
            if entry.is_some_and(|entry| Arc::ptr_eq(&entry.region, region)) {
                self.withdraw(region, holder)
                    .map_err(|fault| fault.with_span(Some(region.span)))?;
                table.remove(region.span.start);
                *removed_count += 1;
            }
            Ok(())
        };
        drain(deadline, attempt)
    }

    fn withdraw(&self, region: &Region, holder: Holder) -> std::result::Result<(), Fault> {
        region.in_flight.close();
        if holder != Holder::Arena {
            self.fabric.remove(LocalAddr(region.span.start));
        }
        self.tcp.withdraw(region).and(self.same_host.withdraw(region))?;
        check_drained(region)
    }

    /// Turns peers away from all device memory, and waits until they have let go of it.
    pub(crate) fn close_devices(&self, deadline: Instant) -> Result<()> {
        let regions = self.device_regions();
        regions.iter().for_each(|region| region.in_flight.close());
        self.announce(&regions);
        drain(deadline, || {
            self.devices.office.sweep();
            regions.iter().try_for_each(|region| check_drained(region))
        })
    }

    /// In order of address.
    pub(crate) fn device_regions(&self) -> Vec<Arc<Region>> {
        let state = self.state.read().unpoisoned();
        let regions = state.table.iter().map(|(_, entry)| &entry.region);
        regions.filter(|region| region.memory != Memory::Host).cloned().collect()
    }

    pub(crate) fn regions(&self) -> Regions<'_> {
        Regions(self.state.read().unpoisoned())
    }

    /// How many regions have come or gone so far, and how many there are.
    pub(crate) fn revision_and_count(&self) -> (u64, u64) {
        let State { registered_count, removed_count, .. } = *self.state.read().unpoisoned();
        (registered_count + removed_count, registered_count - removed_count)
    }

    /// At most `count_max` regions, in the order in which they were registered. A window is
    /// one peer's alone, and is left out.
    pub(crate) fn oldest(&self, count_max: usize) -> impl Iterator<Item = Span> {
        let state = self.state.read().unpoisoned();
        let listed = state.table.iter().filter(|(_, entry)| {
            matches!(entry.holder, Holder::Caller | Holder::Heap | Holder::Arena)
        });
        let mut regions: Vec<_> = listed.map(|(span, entry)| (entry.order, *span)).collect();
        drop(state);
        regions.sort_unstable_by_key(|&(order, _)| order);
        regions.into_iter().take(count_max).map(|(_, span)| span)
    }
}

impl Regions<'_> {
    /// The one that holds all of `span`.
    pub(crate) fn find(&self, span: Span) -> Option<&Arc<Region>> {
        self.0.table.find(span).map(|entry| &entry.region)
    }
}

fn check_drained(region: &Region) -> std::result::Result<(), Fault> {
    let cause = match region.memory {
        Memory::Host => "a copy for a peer is still under way",
        _ => "a frozen process of this host maps the memory, or a copy is stuck in the device",
    };
    if region.in_flight.is_drained() { Ok(()) } else { Err(Fault::new(FaultKind::Busy, cause)) }
}

fn unfit(error: RegionError) -> Error {
    match error {
        RegionError::Overlap { .. } => Error::new(ErrorKind::Overlap, error),
        _ => Error::invalid(error),
    }
}

/// Repeats `attempt` while a peer keeps it busy.
pub(crate) fn drain(
    deadline: Instant,
    attempt: impl Fn() -> std::result::Result<(), Fault>,
) -> Result<()> {
    let mut pause = DRAIN_PAUSE;
    loop {
        match attempt() {
            Err(fault) if fault.kind == FaultKind::Busy && Instant::now() > deadline => {
                return Err(from_fault(fault).with_hint("keep the memory, and try again"));
            }
            Err(fault) if fault.kind == FaultKind::Busy => thread::sleep(pause),
            result => return result.map_err(from_fault),
        }
        pause = DRAIN_PAUSE_MAX.min(2 * pause);
    }
}

/// The registry as transports see it.
pub(crate) struct Exposed(pub(crate) Arc<Registry>);

// SAFETY: the caller of `register` keeps a region's memory accessible until `unregister` succeeds,
// which is after its in-flight guard has drained, or until the engine is closed, which ends every session.
unsafe impl RegionSource for Exposed {
    type Handle = Arc<Region>;

    fn find(&self, span: Span) -> Option<Arc<Region>> {
        self.0.regions().find(span).cloned()
    }

    fn while_permitted<T>(
        &self,
        fencing_token: FencingToken,
        copy: impl FnOnce() -> T,
    ) -> Option<T> {
        self.0.permits.while_permitted(fencing_token, copy)
    }
}
