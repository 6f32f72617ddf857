//! Registering and unregistering regions, with every transport.

use crate::transports::Transports;
use kvferry_core::{
    address::{LocalAddr, Span},
    region::{RegionError, RegionTable},
};
use kvferry_hal::{
    Capabilities, DeviceReach, Error, ErrorKind, Fault, FaultKind, Memory, NicAccess, Publish,
    Region, Regions, Result,
};
use kvferry_os::sync::{Instant, RwLock, Unpoisoned, thread};
use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

/// A peer's access to a region is one copy of at most a megabyte, which takes about this long.
const DRAIN_PAUSE: Duration = Duration::from_micros(100);
const DRAIN_PAUSE_MAX: Duration = Duration::from_millis(10);

/// Who registered a region, and so alone may unregister it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Caller,
    /// The heap, for a mapping of its own.
    Heap,
    /// The heap, for a block of an arena. The transports that pin memory have the whole arena.
    Arena,
    /// The engine, for its own use. No descriptor lists the region.
    Unlisted,
}

#[derive(Default)]
pub(crate) struct Registry {
    state: RwLock<State>,
    /// Set after the registry is made, since the engine's own transports need the registry.
    transports: OnceLock<Arc<Transports>>,
}

#[derive(Default)]
struct State {
    table: RegionTable<BTreeMap<u64, (Span, Entry)>>,
    registered_count: u64,
    removed_count: u64,
}

struct Entry {
    region: Arc<Region>,
    origin: Origin,
    /// How many regions were registered before this one.
    order: u64,
}

impl Origin {
    fn concerns(self, transport: &Capabilities) -> bool {
        !(self == Self::Arena && transport.pins_memory)
    }
}

impl Registry {
    /// To be called once, before any region is registered.
    pub(crate) fn attach(&self, transports: Arc<Transports>) {
        assert!(self.transports.set(transports).is_ok(), "a registry has one list of transports");
    }

    pub(crate) fn transports(&self) -> &Transports {
        self.transports.get().expect("the engine attaches them as it starts")
    }

    /// Adds all of `regions` or none. Peers see none of them before all are in.
    pub(crate) fn register(&self, regions: Vec<Region>, origin: Origin) -> Result<()> {
        let regions: Vec<_> = regions.into_iter().map(Arc::new).collect();
        // To pin is slow, so it is done without the lock, and not for a call that is bound to fail.
        let check =
            |region: &Arc<Region>| self.state.read().unpoisoned().table.check(region.span());
        regions.iter().try_for_each(check).map_err(unfit)?;
        let mut prepared = Vec::new();
        for region in &regions {
            self.prepare(region, origin, &mut prepared)?;
        }
        let mut state = self.state.write().unpoisoned();
        for (index, region) in regions.iter().enumerate() {
            let order = state.registered_count + index as u64;
            let entry = Entry { region: region.clone(), origin, order };
            if let Err(error) = state.table.insert(region.span(), entry) {
                for added in &regions[..index] {
                    state.table.remove(added.span().start);
                }
                return Err(unfit(error));
            }
        }
        state.registered_count += regions.len() as u64;
        // Published last, since the peers of some transports do not wait for our lock.
        prepared.into_iter().for_each(|publish| publish());
        Ok(())
    }

    fn prepare<'a>(
        &'a self,
        region: &'a Arc<Region>,
        origin: Origin,
        prepared: &mut Vec<Publish<'a>>,
    ) -> Result<()> {
        let transports = self.transports();
        let mut register = |nic_access: Option<&NicAccess>| {
            for transport in transports.matching(|it| origin.concerns(it)) {
                prepared.push(transport.register(region, nic_access)?);
            }
            Ok(())
        };
        let has_direct =
            transports.matching(|it| it.device_reach == DeviceReach::Direct).next().is_some();
        match &transports.staging {
            Some(staging) if has_direct => staging.with_nic_access(region, &mut register),
            _ => register(None),
        }
    }

    /// Removes every region of `starts` that it can, even if it then reports an error: a caller
    /// that ignores the error must not be left with memory exposed.
    pub(crate) fn unregister(
        &self,
        starts: &[LocalAddr],
        origin: Origin,
        timeout: Duration,
    ) -> Result<()> {
        let deadline = Instant::now() + timeout;
        let closed: Vec<_> = starts.iter().map(|&start| self.close(start, origin)).collect();
        let errors = closed.into_iter().filter_map(|region| {
            region.and_then(|region| self.remove(&region, origin, deadline)).err()
        });
        // No other error may hide the one that says to keep the memory.
        errors.min_by_key(|error| error.kind() != ErrorKind::TimedOut).map_or(Ok(()), Err)
    }

    fn close(&self, start: LocalAddr, origin: Origin) -> Result<Arc<Region>> {
        let state = self.state.read().unpoisoned();
        let Some(entry) = state.table.get(start.0).filter(|entry| entry.origin == origin) else {
            let message = format!("no region was registered at {:#x}", start.0);
            return Err(Error::new(ErrorKind::NotRegistered, message));
        };
        // If the region is still in use, `remove` waits.
        let _ = self.cut_off(&entry.region, origin);
        Ok(entry.region.clone())
    }

    /// The region stays in the table until it has drained, so that a failed call can be repeated.
    fn remove(&self, region: &Arc<Region>, origin: Origin, deadline: Instant) -> Result<()> {
        let span = region.span();
        drain(deadline, || {
            let State { table, removed_count, .. } = &mut *self.state.write().unpoisoned();
            // Another thread may have removed it meanwhile, and even registered the range anew.
            if table.get(span.start).is_some_and(|entry| Arc::ptr_eq(&entry.region, region)) {
                self.cut_off(region, origin).map_err(|fault| fault.with_span(Some(span)))?;
                table.remove(span.start);
                *removed_count += 1;
            }
            Ok(())
        })
    }

    fn cut_off(&self, region: &Region, origin: Origin) -> Result<(), Fault> {
        region.in_flight().close();
        let transports = self.transports().matching(|it| origin.concerns(it));
        transports.map(|it| it.unregister(region)).fold(Ok(()), Result::and)?;
        region.check_drained()
    }

    /// Closes the in-flight guard of every region, for an engine that is closing. Busy until all
    /// have drained.
    pub(crate) fn close_all(&self) -> Result<(), Fault> {
        let state = self.state.read().unpoisoned();
        state.table.iter().for_each(|(_, entry)| entry.region.in_flight().close());
        state.table.iter().try_for_each(|(_, entry)| entry.region.check_drained())
    }

    /// Whether all of `span` is in a buffer that the engine has allocated.
    pub(crate) fn is_allocated(&self, span: Span) -> bool {
        let state = self.state.read().unpoisoned();
        state.table.find(span).is_some_and(|it| matches!(it.origin, Origin::Heap | Origin::Arena))
    }

    /// How many regions have come or gone so far, and how many there are.
    pub(crate) fn revision_and_count(&self) -> (u64, u64) {
        let State { registered_count, removed_count, .. } = *self.state.read().unpoisoned();
        (registered_count + removed_count, registered_count - removed_count)
    }

    /// The regions for a descriptor, in the order in which they were registered.
    pub(crate) fn listed(&self) -> Vec<Span> {
        let state = self.state.read().unpoisoned();
        let listed = state.table.iter().filter(|(_, entry)| entry.origin != Origin::Unlisted);
        let mut regions: Vec<_> = listed.map(|(span, entry)| (entry.order, *span)).collect();
        drop(state);
        regions.sort_unstable_by_key(|&(order, _)| order);
        regions.into_iter().map(|(_, span)| span).collect()
    }
}

impl Regions for Registry {
    fn find(&self, span: Span) -> Option<Arc<Region>> {
        self.state.read().unpoisoned().table.find(span).map(|entry| entry.region.clone())
    }

    fn device_regions(&self) -> Vec<Arc<Region>> {
        let state = self.state.read().unpoisoned();
        let regions = state.table.iter().map(|(_, entry)| &entry.region);
        regions.filter(|region| region.memory() != Memory::Host).cloned().collect()
    }

    fn register_unlisted(&self, region: Region) -> Result<()> {
        self.register(vec![region], Origin::Unlisted)
    }

    fn unregister_unlisted(&self, start: LocalAddr, timeout: Duration) -> Result<()> {
        self.unregister(&[start], Origin::Unlisted, timeout)
    }

    fn pins_memory(&self) -> bool {
        self.transports().pinning().next().is_some()
    }

    fn pin(&self, region: &Arc<Region>) -> Result<()> {
        let prepared = self.transports().pinning().map(|it| it.register(region, None));
        prepared.collect::<Result<Vec<_>>>()?.into_iter().for_each(|publish| publish());
        Ok(())
    }

    fn unpin(&self, region: &Region) {
        region.in_flight().close();
        for transport in self.transports().pinning() {
            // The memory is freed next, so this wait has no timeout.
            while transport.unregister(region).and(region.check_drained()).is_err() {
                thread::sleep(DRAIN_PAUSE);
            }
        }
    }

    fn check_local(&self, spans: &mut dyn Iterator<Item = Span>) -> Result<()> {
        // The transports that pin memory all have the same regions, so only the first is asked.
        self.transports().pinning().next().map_or(Ok(()), |best| Ok(best.check_local(spans)?))
    }
}

fn unfit(error: RegionError) -> Error {
    match error {
        RegionError::Overlap { .. } => Error::new(ErrorKind::Overlap, error),
        _ => Error::invalid(error),
    }
}

/// Repeats `attempt` while a peer keeps it busy.
pub(crate) fn drain(deadline: Instant, attempt: impl Fn() -> Result<(), Fault>) -> Result<()> {
    let mut pause = DRAIN_PAUSE;
    loop {
        match attempt() {
            Err(fault) if fault.kind == FaultKind::Busy && Instant::now() >= deadline => {
                return Err(Error::from(fault).with_hint("keep the memory, and try again"));
            }
            Err(fault) if fault.kind == FaultKind::Busy => thread::sleep(pause),
            result => return Ok(result?),
        }
        pause = DRAIN_PAUSE_MAX.min(2 * pause);
    }
}
