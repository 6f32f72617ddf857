//! What has to wait until holders have recorded their notes.
//!
//! A later master believes the ledgers. So nobody may write over a replica that a ledger still
//! lists, and no removal succeeds while a ledger still lists the value.

use super::{
    LineId, Order, State, Time, later,
    pool::SegmentId,
    table::{Id, Table},
};
use crate::protocol::{Note, Refusal, Reply, Request, Stamp};
use hashbrown::HashSet;
use std::time::Duration;

/// How often a waiting client hears that the master lives.
const REASSURANCE_PERIOD: Duration = Duration::from_millis(500);

pub(super) type WaitId = Id<Wait>;

/// What a request's reply waits for.
pub(super) enum Gate {
    Open,
    /// The drops in the segments that the line's operation is to write.
    Room,
    /// The drops of the keys with these hashes.
    Keys(HashSet<u64>),
    AllDrops,
}

pub(super) struct Wait {
    holder_count: usize,
    sequel: Sequel,
}

pub(super) enum Sequel {
    Nothing,
    Reply { line: LineId, reply: Reply, is_for_room: bool },
    Enrol(Stamp),
}

#[derive(Default)]
pub(super) struct Waits {
    all: Table<Wait>,
    reassured_at: Time,
}

impl Waits {
    pub(super) fn lines(&self) -> impl Iterator<Item = LineId> {
        self.all.iter().filter_map(|(_, wait)| match wait.sequel {
            Sequel::Reply { line, .. } => Some(line),
            _ => None,
        })
    }
}

impl State {
    /// To be asked before the request is performed.
    pub(super) fn gate_of(&self, line: LineId, request: &Request<'_>) -> Gate {
        match request {
            Request::Reserve { .. } | Request::Rebuild(_) => Gate::Room,
            Request::Commit { .. } => match self.operations.replaced_by(line) {
                [] => Gate::Open,
                hashes => Gate::Keys(hashes.iter().copied().collect()),
            },
            Request::Remove { keys, .. } => {
                Gate::Keys(keys.iter().map(|key| self.objects.hash(key)).collect())
            }
            Request::Sweep { .. } => Gate::AllDrops,
            _ => Gate::Open,
        }
    }

    /// Gives the reply back, unless it has to wait.
    pub(super) fn pass(&mut self, gate: Gate, line: LineId, reply: Reply) -> Option<Reply> {
        let lagging = || self.pool.segments().filter(|it| it.1.journal.lags());
        let awaited: Vec<_> = match &gate {
            Gate::Open => Vec::new(),
            Gate::Room => {
                let holders = self.operations.holders_of(line);
                holders.filter(|&id| self.pool.segment(id).journal.lags()).collect()
            }
            Gate::Keys(hashes) => {
                lagging().filter(|it| it.1.journal.lags_on(hashes)).map(|it| it.0).collect()
            }
            Gate::AllDrops => lagging().map(|it| it.0).collect(),
        };
        if awaited.is_empty() {
            return Some(reply);
        }
        let is_for_room = matches!(gate, Gate::Room);
        self.wait_for(&awaited, Sequel::Reply { line, reply, is_for_room });
        awaited.into_iter().for_each(|segment| self.press(segment));
        None
    }

    /// `sequel` follows once each holder has recorded its notes so far, or is unmounted.
    pub(super) fn wait_for(&mut self, segments: &[SegmentId], sequel: Sequel) {
        let id = self.waits.all.insert(Wait { holder_count: 1, sequel });
        for &segment in segments {
            let journal = &mut self.pool.segment_mut(segment).journal;
            if journal.recorded_count < journal.last_page() {
                journal.waiters.push_back((journal.last_page(), id));
                self.waits.all[id].holder_count += 1;
            }
        }
        self.count_down(id);
    }

    pub(super) fn count_down(&mut self, id: WaitId) {
        self.waits.all[id].holder_count -= 1;
        if self.waits.all[id].holder_count > 0 {
            return;
        }
        match self.waits.all.remove(id).sequel {
            Sequel::Nothing => {}
            Sequel::Reply { line, reply, .. } => self.orders.push((line, Order::Send(reply))),
            Sequel::Enrol(member) => {
                if let Some(segment) = self.members.segment_of(member) {
                    self.note_at_once(segment, &Note::Enrolled);
                }
            }
        }
    }

    /// The puts that wait for room in a segment that is absent or gone start afresh.
    pub(super) fn redirect_puts(&mut self, segment: SegmentId) {
        let waiters = self.pool.segment(segment).journal.waiters.iter();
        for id in waiters.map(|it| it.1).collect::<Vec<_>>() {
            let sequel = &mut self.waits.all[id].sequel;
            if let Sequel::Reply { line, is_for_room: true, .. } = *sequel {
                *sequel = Sequel::Nothing;
                self.abandon(line);
                self.orders.push((line, Order::Send(Refusal::NotYet.into())));
            }
        }
    }

    pub(super) fn reassure_waiting(&mut self) {
        if later(self.waits.reassured_at, REASSURANCE_PERIOD) <= self.now {
            self.waits.reassured_at = self.now;
            self.orders.extend(self.waits.lines().map(|line| (line, Order::Send(Reply::Waiting))));
        }
    }
}
