//! A master under any requests. Tuples stand for the messages of the store's protocol.

use crate::messages;
use kvferry_store::{
    Policy,
    internal::{LineId, Lineage, Office},
};
use serde::Serialize;
use std::time::Duration;

const MOUNT: u8 = 9;
const INVENTORY: u8 = 10;
const BEAT: u8 = 11;
const PAGE: u8 = 7;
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
    let mut rig = Rig::new(Lineage::First);
    for holder in 0..HOLDER_COUNT {
        rig.mount(holder, None::<()>);
        rig.send(holder, (INVENTORY, 0u8, true));
    }
    rig.play(messages(input));
}

/// The first three messages are the inventories of the last master's holders.
pub fn records(input: &[u8]) {
    let (mut rig, mut messages) = (Rig::new(Lineage::Heir), messages(input));
    let roster: Vec<Stamp> = (1..=HOLDER_COUNT as u64).map(|member| (EPOCH - 1, member)).collect();
    for (holder, (_, inventory)) in (0..HOLDER_COUNT).zip(&mut messages) {
        let (stamp, timeout) = ((EPOCH - 1, 9u64), Duration::from_secs(10));
        rig.mount(holder, Some((roster[holder], stamp, &roster, timeout, true, true)));
        rig.send_bytes(holder, &[&[INVENTORY], inventory].concat());
    }
    rig.play(messages);
}

impl Rig {
    fn new(lineage: Lineage) -> Self {
        let mut policy = Policy::default();
        (policy.lease, policy.put_timeout) = (Duration::from_secs(1), Duration::from_secs(2));
        let mut office = Office::new(policy);
        office.begin_term(Duration::ZERO, EPOCH, lineage, Duration::MAX);
        let lines = [(); _].map(|()| office.open_line());
        Self { office, now: Duration::ZERO, lines, page_counts: [0; _] }
    }

    fn mount(&mut self, holder: usize, past: Option<impl Serialize>) {
        let name = format!("h:{holder}");
        self.send(holder, (MOUNT, &name, &name, 1u64 << 30, 1u64 << 14, 1u64 << 20, 0u64, past));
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
        (0..self.lines.len()).for_each(|line| self.close(line));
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
            self.send(holder, (BEAT, self.now, self.page_counts[holder], 0u8));
        }
    }

    fn send(&mut self, line: usize, request: impl Serialize) {
        self.send_bytes(line, &postcard::to_allocvec(&request).unwrap());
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
                Some([PAGE, page @ ..]) => {
                    let page: (Stamp, Option<Duration>, &[u8]) =
                        postcard::from_bytes(page).unwrap();
                    self.page_counts[line] += u64::from(!page.2.is_empty());
                }
                Some(_) => {}
                None => self.close(line),
            }
        }
    }
}
