//! A master under any requests. Tuples stand for the messages of the store's protocol.

use crate::messages;
use kvferry_store::{
    Policy,
    internal::{ConnectionId, InitialState, MasterCore},
};
use minicbor::{Encode, bytes::ByteSlice};
use std::time::Duration;

const MOUNT: u8 = 9;
const INVENTORY: u8 = 10;
const HEARTBEAT: u8 = 11;
const LOG_BATCH: u8 = 7;
const LEAVE: u8 = 15;
const EPOCH: u64 = 2;
/// The last of these is the disk of the first.
const HOLDER_COUNT: usize = 4;

type Stamp = (u64, u64);

struct Fixture {
    core: MasterCore,
    now: Duration,
    /// The holders' connections come first.
    connections: [ConnectionId; 8],
    batch_counts: [u64; 8],
}

pub fn requests(input: &[u8]) {
    let mut fixture = Fixture::new(InitialState::none(EPOCH));
    for holder in 0..HOLDER_COUNT {
        fixture.mount(holder, None::<()>);
        fixture.send(holder, (INVENTORY, ([0u8; 0], true)));
    }
    fixture.play(messages(input));
}

/// The first four messages are the inventories of the last master's holders.
pub fn records(input: &[u8]) {
    let (mut fixture, mut messages) = (Fixture::new(InitialState::unknown(EPOCH)), messages(input));
    for (holder, (_, inventory)) in (0..HOLDER_COUNT).zip(&mut messages) {
        fixture.mount(holder, Some(((EPOCH - 1, holder), (EPOCH - 1, 9), 0, true)));
        fixture.send_bytes(holder, &[&[0x82, INVENTORY], inventory].concat());
    }
    fixture.play(messages);
}

impl Fixture {
    fn new(initial: InitialState) -> Self {
        let mut policy = Policy::default();
        policy.lease = Duration::from_secs(1);
        policy.put_timeout = Duration::from_secs(2);
        let mut core = MasterCore::new(policy);
        core.begin_term(Duration::ZERO, initial, Duration::MAX);
        let connections = [(); _].map(|()| core.open_connection());
        Self { core, now: Duration::ZERO, connections, batch_counts: [0; _] }
    }

    fn mount(&mut self, holder: usize, previous: Option<impl Encode<()>>) {
        let name = format!("h:{holder}");
        let disk = (holder == HOLDER_COUNT - 1).then_some((64,));
        let (pair, len) = (
            (holder == 0 || disk.is_some()).then_some(1),
            if disk.is_some() { 1 << 19 } else { 1 << 14 },
        );
        let mount =
            (&name, &name, &name, 1 << 30, len, 1 << 20, 0, false, false, previous, pair, disk);
        self.send(holder, (MOUNT, (mount,)));
    }

    /// A tag's low bits choose the connection, and the others what else happens.
    fn play<'a>(mut self, messages: impl Iterator<Item = (u8, &'a [u8])>) {
        for (tag, message) in messages {
            let connection = usize::from(tag % 8);
            match tag / 8 {
                0 => self.close(connection),
                1 => self.wait(message.len()),
                2..16 => self.send_bytes(connection, message),
                16.. => {
                    self.send_bytes(connection, message);
                    self.heartbeat();
                }
            }
            let segments = self.core.status(self.now).segments;
            assert!(segments.iter().all(|segment| segment.used <= segment.len));
        }
        for connection in 0..self.connections.len() {
            self.send(connection, (LEAVE, ()));
            self.close(connection);
        }
        // The holders whose connections closed earlier are given up once some holder is present.
        self.mount(0, None::<()>);
        for _ in 0..60 {
            self.wait(0);
            self.heartbeat();
        }
        self.send(0, (LEAVE, ()));
        let status = self.core.status(self.now);
        assert_eq!((status.segments.len(), status.object_count, status.operation_count), (0, 0, 0));
    }

    fn wait(&mut self, tick_count: usize) {
        for _ in 0..=tick_count {
            self.now += Duration::from_millis(200);
            self.core.handle_time(self.now);
            self.perform_actions();
        }
    }

    fn heartbeat(&mut self) {
        for holder in 0..HOLDER_COUNT {
            self.send(
                holder,
                (HEARTBEAT, ((self.now, self.batch_counts[holder], [0u8; 0], false),)),
            );
        }
    }

    fn send(&mut self, connection: usize, request: impl Encode<()>) {
        self.send_bytes(connection, &minicbor::to_vec(&request).unwrap());
    }

    fn send_bytes(&mut self, connection: usize, request: &[u8]) {
        self.core.handle_bytes(self.now, self.connections[connection], request);
        self.perform_actions();
    }

    fn close(&mut self, connection: usize) {
        self.core.handle_close(self.now, self.connections[connection]);
        self.connections[connection] = self.core.open_connection();
        self.batch_counts[connection] = 0;
        self.perform_actions();
    }

    fn perform_actions(&mut self) {
        for (id, action) in self.core.take_bytes() {
            let Some(connection) = self.connections.iter().position(|&other| other == id) else {
                continue;
            };
            match action.as_deref() {
                Some([0x82, LOG_BATCH, 0x81, batch @ ..]) => {
                    let batch: (Option<Stamp>, Option<Duration>, &ByteSlice) =
                        minicbor::decode(batch).unwrap();
                    self.batch_counts[connection] += u64::from(!batch.2.is_empty());
                }
                Some(_) => {}
                None => self.close(connection),
            }
        }
    }
}
