//! The conformance suite, in each dialect, against sessions on loopback.

use kvferry_core::address::{LocalAddr, RemoteAddr, Span};
use kvferry_hal::{
    FaultKind, Memory, Region, RegionSource, Transport, Wait,
    conformance::{Rig, check_all},
};
use kvferry_hal_tcp::{Activity, Dialect, Expiries, Route, Session, Tcp, TcpLane, socket};
use nix::poll::{PollFd, PollFlags, poll};
use std::{
    net::TcpListener,
    os::fd::{AsRawFd, BorrowedFd},
    sync::{Arc, Mutex},
    thread,
};

const INSTANCE: u64 = 42;

#[derive(Clone, Default)]
struct Regions(Arc<Mutex<Vec<Arc<Region>>>>);

// SAFETY: every region is a leaked allocation, to which no reference is kept.
unsafe impl RegionSource for Regions {
    type Handle = Arc<Region>;

    fn find(&self, span: Span) -> Option<Arc<Region>> {
        let regions = self.0.lock().unwrap();
        regions.iter().find(|r| r.span.contains(span) && !r.in_flight.is_drained()).cloned()
    }
}

struct Loopback {
    regions: Regions,
    route: Route,
}

impl Loopback {
    /// A target that closes each connection after `request_count_max` requests.
    fn new(request_count_max: usize, dialect: impl FnOnce(RemoteAddr) -> Dialect) -> Self {
        let listener = socket::listen("127.0.0.1:0".parse().unwrap()).unwrap();
        let route = Route { address: listener.local_addr().unwrap(), dialect: Dialect::MooncakeV2 };
        let mut rig = Self { regions: Regions::default(), route };
        rig.route.dialect = dialect(rig.share(&[0]));
        let regions = rig.regions.clone();
        thread::spawn(move || serve(&listener, &regions, request_count_max));
        rig
    }

    fn region(&self, start: RemoteAddr) -> Arc<Region> {
        self.regions.0.lock().unwrap().iter().find(|r| r.span.start == start.0).unwrap().clone()
    }
}

fn serve(listener: &TcpListener, regions: &Regions, request_count_max: usize) {
    let expiries = Arc::<Expiries>::default();
    while happens(Wait::readable(listener.as_raw_fd())) {
        let socket = socket::accept(listener).unwrap().0;
        let mut session = Session::new(socket, regions.clone(), INSTANCE, expiries.enrol());
        let mut served = 0;
        while served < request_count_max {
            match session.poll() {
                Ok(Activity::Served(..)) => served += 1,
                Ok(Activity::Idle(wait) | Activity::Blocked(wait)) => assert!(happens(wait)),
                Ok(Activity::Progress | Activity::Refused(_)) => {}
                Ok(Activity::Paused(time)) => thread::sleep(time),
                Ok(Activity::Relay | Activity::Desk) => unreachable!("there is no device"),
                Ok(Activity::Closed) | Err(_) => break,
            }
        }
    }
}

fn happens(wait: Wait) -> bool {
    let mut events = PollFlags::empty();
    events.set(PollFlags::POLLIN, wait.readable);
    events.set(PollFlags::POLLOUT, wait.writable);
    // SAFETY: the descriptor's owner is not polled or dropped during this call.
    let fd = unsafe { BorrowedFd::borrow_raw(wait.handle) };
    poll(&mut [PollFd::new(fd, events)], 30_000u16) == Ok(1)
}

impl Rig for Loopback {
    type Lane = TcpLane;

    fn refusal(&self) -> FaultKind {
        match self.route.dialect {
            Dialect::MooncakeV1 { .. } => FaultKind::Disconnected,
            _ => FaultKind::Refused,
        }
    }

    fn open(&mut self) -> TcpLane {
        Tcp::default().open(&self.route).unwrap()
    }

    fn share(&mut self, bytes: &[u8]) -> RemoteAddr {
        let padded = [&[0; 64], bytes, &[0; 64]].concat().leak();
        let span = Span::new(LocalAddr::of(padded.as_mut_ptr()).0 + 64, bytes.len() as u64);
        self.regions.0.lock().unwrap().push(Arc::new(Region::new(span, Memory::Host)));
        RemoteAddr(span.start)
    }

    fn unshare(&mut self, start: RemoteAddr) {
        self.region(start).in_flight.close();
    }

    fn contents(&mut self, start: RemoteAddr) -> Vec<u8> {
        let len = self.region(start).span.len.try_into().unwrap();
        let start = std::ptr::with_exposed_provenance(start.0.try_into().unwrap());
        // SAFETY: `share` leaked this memory, and no transfer is under way.
        unsafe { std::slice::from_raw_parts(start, len) }.to_vec()
    }

    fn wait(&mut self, wait: Wait) {
        assert!(happens(wait), "the lane is stuck");
    }
}

#[test]
fn native() {
    check_all(&mut Loopback::new(usize::MAX, |_| Dialect::Native { instance: INSTANCE }));
}

#[test]
fn mooncake_v2() {
    check_all(&mut Loopback::new(usize::MAX, |_| Dialect::MooncakeV2));
}

#[test]
fn mooncake_v1() {
    check_all(&mut Loopback::new(usize::MAX, |byte| Dialect::MooncakeV1 { readable: Some(byte) }));
}

#[test]
fn mooncake_v1_with_a_target_that_serves_one_request() {
    check_all(&mut Loopback::new(1, |byte| Dialect::MooncakeV1 { readable: Some(byte) }));
}

#[test]
fn mooncake_v1_with_nothing_to_probe() {
    check_all(&mut Loopback::new(usize::MAX, |_| Dialect::MooncakeV1 { readable: None }));
}
