//! The conformance suite, and fencing tokens, between two Soft-RoCE devices. The test starts itself again
//! in `scripts/roce-vm`.

use kvferry_core::{
    address::{Block, Direction, FencingToken, LocalAddr, RemoteAddr, Span},
    batch::Batch,
    rdma::{Affinity, rails::Rail},
    slice::Pieces,
};
use kvferry_hal::{
    Fault, Lane, Memory, Op, Region, Step, Transport, Wait,
    conformance::{Rig, check_all},
};
use kvferry_hal_rdma::{KeyTable, Keyed, Rdma, RdmaLane, Reach, Selection, Settings};
use nix::poll::{PollFd, PollFlags, poll};
use std::{
    collections::HashMap, env, fs, os::fd::BorrowedFd, process::Command, ptr, slice, sync::Arc,
    time::Duration,
};

struct Ends {
    initiator: Rdma,
    target: Rdma,
    regions: HashMap<RemoteAddr, Region>,
    lent: Vec<Span>,
    /// That of the latest region, for every address. So it is the NIC that checks the bounds.
    keys: Arc<KeyTable>,
    lane_count: u32,
}

#[test]
fn soft_roce_conforms_and_keeps_to_permits() {
    if env::var_os("ROCE_VM").is_none() {
        let vm = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/roce-vm");
        return assert!(
            Command::new(vm).arg(env::current_exe().unwrap()).status().unwrap().success()
        );
    }
    let open = |name: &str| Rdma::new(Selection::open(Settings::default(), &[name.into()], None)?);
    let (initiator, target) = (open("rxe0").unwrap(), open("rxe1").unwrap());
    let (regions, lent, keys, lane_count) = Default::default();
    let mut ends = Ends { initiator, target, regions, lent, keys, lane_count };
    check_all(&mut ends);
    for link in ["roce0", "roce1"] {
        let count = fs::read_to_string(format!("/sys/class/net/{link}/statistics/tx_bytes"));
        assert!(count.unwrap().trim().parse::<u64>().unwrap() > 9_000_000, "{link} was not used");
    }
    wrong_permit_writes_nothing_and_fails_a_read(&mut ends);
    revocation_cuts_off_only_the_writer_that_has_the_permit(&mut ends);
}

/// Two words of fencing tokens, both 0, and two of payload.
fn share_segment(ends: &mut Ends) -> (RemoteAddr, [FencingToken; 2]) {
    let start = ends.share(&[0; 32]);
    (start, [0, 8].map(|offset| FencingToken { word: RemoteAddr(start.0 + offset), value: 0 }))
}

fn wrong_permit_writes_nothing_and_fails_a_read(ends: &mut Ends) {
    let (start, [fencing_token, _]) = share_segment(ends);
    for direction in [Direction::Write, Direction::Read] {
        let mut lane = ends.ready_lane();
        ends.submit(&mut lane, direction, start.0 + 16, FencingToken { value: 1, ..fencing_token });
        assert_eq!(ends.finish(&mut lane), Err(Fault::REVOKED));
    }
    assert_eq!(ends.contents(start), [0; 32]);
}

fn revocation_cuts_off_only_the_writer_that_has_the_permit(ends: &mut Ends) {
    let (start, [revoked, other]) = share_segment(ends);
    let [mut frozen, mut bystander] = [(); 2].map(|()| ends.ready_lane());
    // This one has had the same fencing token, and is done with it.
    ends.submit(&mut bystander, Direction::Write, start.0 + 24, revoked);
    assert_eq!(ends.finish(&mut bystander), Ok(()));
    ends.submit(&mut bystander, Direction::Read, start.0 + 24, other);
    assert_eq!(ends.finish(&mut bystander), Ok(()));

    // This one has read the word, and stops before it posts its bytes.
    ends.submit(&mut frozen, Direction::Write, start.0 + 16, revoked);
    std::thread::sleep(Duration::from_millis(500));
    // SAFETY: `share` leaked the memory, and no reference to it is in use.
    unsafe { pointer(start).write_volatile(1) };
    ends.target.cut_off(Span::new(revoked.word.0, 8));
    let fault = ends.finish(&mut frozen).unwrap_err();
    assert_eq!(ends.contents(start)[16..24], [0; 8], "it wrote, and then found: {fault}");

    ends.submit(&mut bystander, Direction::Write, start.0 + 16, other);
    assert_eq!(ends.finish(&mut bystander), Ok(()));
    assert_eq!(ends.contents(start)[16..], [7; 16]);
}

fn pointer(start: RemoteAddr) -> *mut u8 {
    ptr::with_exposed_provenance_mut(start.0.try_into().unwrap())
}

impl Ends {
    fn ready_lane(&mut self) -> RdmaLane {
        let mut lane = self.open();
        self.finish(&mut lane).map(|()| lane).unwrap()
    }

    /// Moves eight bytes, which for a write are all 7.
    fn submit(
        &mut self,
        lane: &mut RdmaLane,
        direction: Direction,
        remote: u64,
        fencing_token: FencingToken,
    ) {
        let local = LocalAddr::of(vec![7u8; 8].leak().as_mut_ptr());
        let blocks = [Block { local, remote: RemoteAddr(remote), len: 8 }];
        self.lend(blocks[0].local_span());
        let (op_id, _) =
            Batch::<()>::new(&blocks, Duration::MAX).claim(&blocks, lane.limits().slice).unwrap();
        // SAFETY: the memory is leaked.
        unsafe { lane.submit(Op::new(op_id, direction, Pieces::of(&blocks), Some(fencing_token))) };
    }

    fn finish(&mut self, lane: &mut RdmaLane) -> Result<(), Fault> {
        loop {
            match lane.poll()? {
                Step::Idle => return Ok(()),
                Step::Blocked(wait) => self.wait(wait),
                Step::Progress | Step::Completed(_) => {}
            }
        }
    }
}

impl Rig for Ends {
    type Lane = RdmaLane;

    fn lend(&mut self, memory: Span) {
        let overlaps =
            |it: &mut Span| Some(it.start) < memory.end() && Some(memory.start) < it.end();
        self.lent
            .extract_if(.., overlaps)
            .for_each(|it| self.initiator.remove(LocalAddr(it.start)));
        self.initiator.add(self.initiator.pin(memory, Reach::Local).unwrap());
        self.lent.push(memory);
    }

    fn open(&mut self) -> RdmaLane {
        self.lane_count += 1;
        let route = (Rail { local: 0, remote: 0 }, self.target.nics()[0].1.gid);
        let (mut lane, sequence) = (self.initiator.open(&route).unwrap(), 1000 * self.lane_count);
        let (endpoint, seat) =
            self.target.accept(0, &sequence.to_string(), &lane.endpoint(), sequence).unwrap();
        lane.connect(&endpoint, sequence, Some(seat)).unwrap();
        lane.set_keys(self.keys.clone());
        lane
    }

    fn share(&mut self, bytes: &[u8]) -> RemoteAddr {
        let start = LocalAddr::of(bytes.to_vec().leak().as_mut_ptr());
        let region = Region::new(Span::new(start.0, bytes.len() as u64), Memory::Host);
        self.target.expose(&region).unwrap();
        let keys = self.target.listings_of(start).remove(0).remote_keys.into();
        let all = Keyed { span: Span::new(0, u64::MAX), affinity: Affinity::any(1), keys };
        self.keys = Arc::new([all].into_iter().collect());
        self.regions.insert(RemoteAddr(start.0), region);
        RemoteAddr(start.0)
    }

    fn unshare(&mut self, start: RemoteAddr) {
        self.target.withdraw(&self.regions[&start]).unwrap();
    }

    fn contents(&mut self, start: RemoteAddr) -> Vec<u8> {
        let len = self.regions[&start].span.len.try_into().unwrap();
        // SAFETY: `share` leaked this memory, and no transfer is under way.
        unsafe { slice::from_raw_parts(pointer(start), len) }.to_vec()
    }

    fn wait(&mut self, wait: Wait) {
        // SAFETY: the lane that owns the descriptor is alive.
        let event = PollFd::new(unsafe { BorrowedFd::borrow_raw(wait.handle) }, PollFlags::POLLIN);
        assert_eq!(poll(&mut [event], 20_000u16), Ok(1), "no completion came");
    }
}
