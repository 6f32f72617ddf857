//! The registry against sessions, other callers and the locks that are taken around its own.
//!
//! These regions have `hal`'s in-flight guards, whose atomics loom does not see; `unregister.rs` has those.

#[path = "../../../std-facade/src/memory/heap.rs"]
mod heap;
#[path = "../../../std-facade/src/memory/permits.rs"]
mod permits;
#[path = "../../../std-facade/src/memory/registry.rs"]
mod registry;

use crate::{
    ErrorKind, LocalAddr, Result, Span, bounded_model,
    device::Devices,
    fabric::Fabric,
    runtime::{Answer, Workers},
    same_host::SameHost,
};
use heap::Heap;
use kvferry_core::address::{FencingToken, RemoteAddr};
use kvferry_hal::{Memory, Region, RegionSource};
use loom::{future::block_on, thread};
use mapping::Inherit;
use permits::Permits;
use registry::{Exposed, Holder, Registry};
use std::{
    cell::Cell,
    rc::Rc,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

/// Addresses with no memory behind them.
mod mapping {
    use crate::{Result, Span, same_host::SameHost};
    use kvferry_hal::{Memory, Region};
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    #[derive(Clone, Copy, PartialEq, Eq)]
    pub(super) enum Inherit {
        Copy,
        Nothing,
    }

    pub(super) fn page_len() -> usize {
        4096
    }

    pub(super) struct Mapping {
        pub(super) span: Span,
    }

    impl Mapping {
        pub(super) fn new(_: &SameHost, len: usize, _: Inherit) -> Result<Self> {
            static NEXT: AtomicU64 = AtomicU64::new(1 << 20);
            Ok(Self { span: Span::new(NEXT.fetch_add(len as u64, Relaxed), len as u64) })
        }

        pub(super) fn region(&self, part: Span) -> Region {
            Region::new(part, Memory::Host)
        }

        pub(super) unsafe fn populate(&self, _: Span) -> Result<()> {
            Ok(())
        }

        pub(super) unsafe fn discard(&self, _: Span) -> bool {
            true
        }

        pub(super) unsafe fn clear(&self, _: Span) {}
    }
}

const HOUR: Duration = Duration::from_secs(3600);
const SPAN: Span = Span::new(4096, 8);

fn registry(same_host: Arc<SameHost>) -> Arc<Registry> {
    Registry::new(same_host, Fabric.into(), Devices::default()).into()
}

fn register(registry: &Registry, spans: &[Span], memory: Memory) -> Result<()> {
    let regions = spans.iter().map(|&span| Region::new(span, memory)).collect();
    // SAFETY: nothing here touches the memory.
    unsafe { registry.register(regions, Holder::Caller) }
}

fn unregister(registry: &Registry, patience: Duration) -> Result<()> {
    registry.unregister(&[LocalAddr(SPAN.start)], Holder::Caller, patience)
}

#[test]
fn neither_of_two_unregisters_succeeds_under_a_copy() {
    bounded_model(3, || {
        let (registry, is_copying) = (registry(Arc::default()), Rc::new(Cell::new(false)));
        register(&registry, &[SPAN], Memory::Host).unwrap();
        // Two that wait would yield to each other for ever.
        let owners = [HOUR, Duration::ZERO].map(|patience| {
            let (registry, is_copying) = (registry.clone(), is_copying.clone());
            thread::spawn(move || {
                unregister(&registry, patience).map(|()| assert!(!is_copying.get()))
            })
        });
        let source = Exposed(registry.clone());
        if let Some(region) = source.find(SPAN).filter(|region| region.in_flight.enter()) {
            is_copying.set(true);
            source.find(SPAN);
            is_copying.set(false);
            region.in_flight.leave();
        }
        assert!(owners.map(|owner| owner.join().unwrap()).contains(&Ok(())));
        assert_eq!(registry.revision_and_count(), (2, 0));
    });
}

#[test]
fn call_that_loses_a_range_shows_peers_none_of_its_others() {
    bounded_model(3, || {
        let same_host = Arc::<SameHost>::default();
        let (registry, other) = (registry(same_host.clone()), Span::new(8192, 8));
        let callers = [vec![other, SPAN], vec![SPAN]].map(|spans| {
            let registry = registry.clone();
            thread::spawn(move || register(&registry, &spans, Memory::Host).map_err(|it| it.kind()))
        });
        let was_seen = registry.regions().find(other).is_some();
        match callers.map(|caller| caller.join().unwrap()) {
            [Ok(()), Err(ErrorKind::Overlap)] => assert_eq!(registry.revision_and_count(), (2, 2)),
            [Err(ErrorKind::Overlap), Ok(())] if !was_seen => {
                assert_eq!(registry.revision_and_count(), (1, 1));
                assert_eq!(*same_host.0.lock().unwrap(), [SPAN]);
            }
            outcomes => panic!("{outcomes:?}"),
        }
    });
}

/// The heap's lock comes before the registry's.
#[test]
fn first_allocations_share_one_arena() {
    bounded_model(3, || {
        let registry = registry(Arc::default());
        let heap = Rc::new(Heap::new(registry.clone(), Arc::default()));
        let theirs = heap.clone();
        let other = thread::spawn(move || theirs.allocate(1, Inherit::Copy).unwrap());
        heap.free(Span::new(heap.allocate(1 << 30, Inherit::Copy).unwrap().0, 1 << 30));
        let (ours, theirs) = (heap.allocate(1, Inherit::Copy).unwrap(), other.join().unwrap());
        assert!((1..1 << 20).contains(&ours.0.abs_diff(theirs.0)));
        assert_eq!(registry.revision_and_count(), (4, 2));
    });
}

/// The registry's lock comes before that of the desks, and that before the workers'.
#[test]
fn desk_hears_of_each_change_to_device_memory() {
    bounded_model(3, || {
        let (registry, workers) = (registry(Arc::default()), Workers::start(1).unwrap());
        let (theirs, (reply, answer)) = (registry.clone(), Answer::expect());
        workers.spawn(async move {
            theirs.devices.await_changes(2).await;
            reply(theirs.device_regions().iter().all(|region| region.in_flight.is_closed()));
        });
        register(&registry, &[SPAN], Memory::Device(0)).unwrap();
        unregister(&registry, HOUR).unwrap();
        assert!(block_on(answer.get()));
    });
}

#[test]
fn no_session_copies_under_a_revoked_permit() {
    loom::model(|| {
        let shared = Rc::new((Permits::default(), AtomicU64::new(0), crate::Memory::default()));
        let table = Span::new(LocalAddr::of(&raw const shared.1).0, 8);
        // SAFETY: the word is an atomic, and lives as long as the fencing tokens.
        unsafe { shared.0.add(table) };
        let (theirs, fencing_token) =
            (shared.clone(), FencingToken { word: RemoteAddr(table.start), value: 0 });
        let session =
            thread::spawn(move || theirs.0.while_permitted(fencing_token, || theirs.2.set(1)));
        shared.0.change(table, |value| value + 1);
        assert_eq!(shared.2.replace(2) == 1, session.join().unwrap().is_some());
    });
}
