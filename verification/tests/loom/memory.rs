//! The registry against sessions, other callers and the locks that are taken around its own.
//!
//! These regions have `hal`'s in-flight guards, whose atomics loom does not see;
//! `unregister.rs` has those.

#[path = "../../../std-facade/src/memory/heap.rs"]
mod heap;
#[path = "../../../std-facade/src/memory/registry.rs"]
mod registry;

use crate::{bounded_model, driver::Payload, transports::Transports};
use heap::{Heap, Purpose};
use kvferry_core::address::{LocalAddr, Span};
use kvferry_hal::{ErrorKind, Memory, Region, Regions, Result};
use kvferry_verification::mock_transport::MockTransport;
use loom::thread;
use registry::{Origin, Registry};
use std::{cell::Cell, rc::Rc, sync::Arc, time::Duration};

/// Addresses with no memory behind them.
mod mapping {
    use crate::transports::Transports;
    use kvferry_core::address::Span;
    use kvferry_hal::{Memory, Region, Result};
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    #[derive(Clone, Copy, PartialEq, Eq)]
    pub(super) enum Inherit {
        Copy,
        Nothing,
    }

    pub(crate) struct Placement;

    pub(super) fn page_len() -> usize {
        // So that an arena has few blocks.
        1 << 24
    }

    pub(super) struct Mapping {
        pub(super) span: Span,
    }

    impl Mapping {
        pub(super) fn new(_: &Transports, len: usize, _: Inherit) -> Result<Self> {
            static NEXT: AtomicU64 = AtomicU64::new(1 << 20);
            Ok(Self { span: Span::new(NEXT.fetch_add(len as u64, Relaxed), len as u64) })
        }

        pub(super) fn for_segment(
            transports: &Transports,
            len: usize,
            _: &Placement,
        ) -> Result<Self> {
            Self::new(transports, len, Inherit::Nothing)
        }

        pub(super) unsafe fn region(&self, part: Span) -> Region {
            // SAFETY: nothing here touches the memory.
            unsafe { Region::new(part, Memory::Host) }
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

fn registry() -> (Arc<Registry>, Arc<MockTransport>) {
    let (registry, transport) = (Arc::<Registry>::default(), Arc::new(Payload::new().transport()));
    registry.attach(Transports::new(vec![transport.clone()], None).into());
    (registry, transport)
}

fn register(registry: &Registry, spans: &[Span]) -> Result<()> {
    // SAFETY: nothing here touches the memory.
    let regions = spans.iter().map(|&span| unsafe { Region::new(span, Memory::Host) });
    registry.register(regions.collect(), Origin::Caller)
}

fn unregister(registry: &Registry, timeout: Duration) -> Result<()> {
    registry.unregister(&[LocalAddr(SPAN.start)], Origin::Caller, timeout)
}

#[test]
fn neither_of_two_unregisters_succeeds_under_a_copy() {
    bounded_model(3, || {
        let (registry, is_copying) = (registry().0, Rc::new(Cell::new(false)));
        register(&registry, &[SPAN]).unwrap();
        // Two callers that both wait would yield to each other for ever.
        let owners = [HOUR, Duration::ZERO].map(|timeout| {
            let (registry, is_copying) = (registry.clone(), is_copying.clone());
            thread::spawn(move || {
                unregister(&registry, timeout).map(|()| assert!(!is_copying.get()))
            })
        });
        if let Some(region) = registry.find(SPAN).filter(|region| region.in_flight().enter()) {
            is_copying.set(true);
            registry.find(SPAN);
            is_copying.set(false);
            region.in_flight().leave();
        }
        assert!(owners.map(|owner| owner.join().unwrap()).contains(&Ok(())));
        assert_eq!(registry.revision_and_count(), (2, 0));
    });
}

#[test]
fn call_that_loses_a_range_shows_peers_none_of_its_others() {
    bounded_model(3, || {
        let ((registry, transport), other) = (registry(), Span::new(8192, 8));
        let callers = [vec![other, SPAN], vec![SPAN]].map(|spans| {
            let registry = registry.clone();
            thread::spawn(move || register(&registry, &spans).map_err(|it| it.kind()))
        });
        let was_seen = registry.find(other).is_some();
        match callers.map(|caller| caller.join().unwrap()) {
            [Ok(()), Err(ErrorKind::Overlap)] => assert_eq!(registry.revision_and_count(), (2, 2)),
            [Err(ErrorKind::Overlap), Ok(())] if !was_seen => {
                assert_eq!(registry.revision_and_count(), (1, 1));
                assert_eq!(transport.published(), [SPAN]);
            }
            outcomes => panic!("{outcomes:?}"),
        }
    });
}

/// The heap's lock comes before the registry's.
#[test]
fn first_allocations_share_one_arena() {
    bounded_model(3, || {
        let registry = registry().0;
        let heap = Rc::new(Heap::new(registry.clone(), mapping::Placement));
        let theirs = heap.clone();
        let other = thread::spawn(move || theirs.allocate(1, Purpose::Buffer).unwrap());
        heap.free(Span::new(heap.allocate(1 << 30, Purpose::Buffer).unwrap().0, 1 << 30));
        let (ours, theirs) = (heap.allocate(1, Purpose::Buffer).unwrap(), other.join().unwrap());
        assert!((1..1 << 28).contains(&ours.0.abs_diff(theirs.0)));
        assert_eq!(registry.revision_and_count(), (4, 2));
    });
}
