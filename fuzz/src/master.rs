//! A master under any requests. Tuples stand for the messages of the store's protocol.

use crate::messages;
use kvferry_store::{
    Policy,
    internal::{Inheritance, LineId, Office},
};
use minicbor::{Encode, bytes::ByteSlice};
use std::time::Duration;

const MOUNT: u8 = 9;
const INVENTORY: u8 = 10;
const BEAT: u8 = 11;
const PAGE: u8 = 7;
const LEAVE: u8 = 15;
const EPOCH: u64 = 2;
const HOLDER_COUNT: usize = 3;

type Stamp = (u64, u64);

struct Rig {
    office: Office,
    now: Duration,
    /// The holders' come first.
    lines: [LineId; 8],
    page_counts: [u64; 8],
}

pub fn requests(input: &[u8]) {
    let mut rig = Rig::new(Inheritance::none(EPOCH));
    for holder in 0..HOLDER_COUNT {
        rig.mount(holder, None::<()>);
        rig.send(holder, (INVENTORY, ([0u8; 0], true)));
    }
    rig.play(messages(input));
}

/// The first three messages are the inventories of the last master's holders.
pub fn records(input: &[u8]) {
    let (mut rig, mut messages) = (Rig::new(Inheritance::unknown(EPOCH)), messages(input));
    for (holder, (_, inventory)) in (0..HOLDER_COUNT).zip(&mut messages) {
        rig.mount(holder, Some(((EPOCH - 1, holder), (EPOCH - 1, 9), 0, true)));
        rig.send_bytes(holder, &[&[0x82, INVENTORY], inventory].concat());
    }
    rig.play(messages);
}

impl Rig {
    fn new(inheritance: Inheritance) -> Self {
        let mut policy = Policy::default();
        (policy.lease, policy.put_timeout) = (Duration::from_secs(1), Duration::from_secs(2));
        let mut office = Office::new(policy);
        office.begin_term(Duration::ZERO, inheritance, Duration::MAX);
        let lines = [(); _].map(|()| office.open_line());
        Self { office, now: Duration::ZERO, lines, page_counts: [0; _] }
    }

    fn mount(&mut self, holder: usize, past: Option<impl Encode<()>>) {
        let name = format!("h:{holder}");
        let mount = (&name, &name, &name, 1 << 30, 1 << 14, 1 << 20, 0, false, false, past);
        self.send(holder, (MOUNT, (mount,)));
    }

    /// A tag's low bits choose the line, and the others what else happens.
    fn play<'a>(mut self, messages: impl Iterator<Item = (u8, &'a [u8])>) {
        for (tag, message) in messages {
            let line = usize::from(tag % 8);
            match tag / 8 {
                0 => self.close(line),
                1 => self.wait(message.len()),
                2..16 => self.send_bytes(line, message),
                16.. => {
                    self.send_bytes(line, message);
                    self.beat();
                }
            }
            let segments = self.office.status(self.now).segments;
            assert!(segments.iter().all(|segment| segment.used <= segment.len));
        }
        for line in 0..self.lines.len() {
            self.send(line, (LEAVE, ()));
            self.close(line);
        }
        // Those whose lines closed earlier are given up once some holder is present.
        self.mount(0, None::<()>);
        for _ in 0..60 {
            self.wait(0);
            self.beat();
        }
        self.send(0, (LEAVE, ()));
        let status = self.office.status(self.now);
        assert_eq!((status.segments.len(), status.object_count, status.operation_count), (0, 0, 0));
    }

    fn wait(&mut self, tick_count: usize) {
        for _ in 0..=tick_count {
            self.now += Duration::from_millis(200);
            self.office.handle_time(self.now);
            self.obey();
        }
    }

    fn beat(&mut self) {
        for holder in 0..HOLDER_COUNT {
            self.send(holder, (BEAT, ((self.now, self.page_counts[holder], [0u8; 0], false),)));
        }
    }

    fn send(&mut self, line: usize, request: impl Encode<()>) {
        self.send_bytes(line, &minicbor::to_vec(&request).unwrap());
    }

    fn send_bytes(&mut self, line: usize, request: &[u8]) {
        self.office.handle_bytes(self.now, self.lines[line], request);
        self.obey();
    }

    fn close(&mut self, line: usize) {
        self.office.handle_close(self.now, self.lines[line]);
        (self.lines[line], self.page_counts[line]) = (self.office.open_line(), 0);
        self.obey();
    }

    fn obey(&mut self) {
        for (id, order) in self.office.take_bytes() {
            let Some(line) = self.lines.iter().position(|&other| other == id) else { continue };
            match order.as_deref() {
                Some([0x82, PAGE, 0x81, page @ ..]) => {
                    let page: (Stamp, Option<Duration>, &ByteSlice) =
                        minicbor::decode(page).unwrap();
                    self.page_counts[line] += u64::from(!page.2.is_empty());
                }
                Some(_) => {}
                None => self.close(line),
            }
        }
    }
}
