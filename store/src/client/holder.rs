//! Lending a segment: mounting it, keeping its ledger, and cutting off abandoned operations.

use super::{
    copier::Copier,
    ledger::Ledger,
    line::{DOUBT_PERIOD, Dialer, Line},
    lines::RETRY_PAUSE,
};
use crate::{
    Error, Result,
    host::{Memory, Task},
    protocol::{Beat, Mount, Note, Page, Reply, Request, SLOT_COUNT},
};
use std::{convert::Infallible, sync::Arc, time::Duration};

/// How often a frozen writer is looked at again.
const CUT_PAUSE: Duration = Duration::from_millis(10);
const CUT_PATIENCE: Duration = Duration::from_secs(1);
const BEAT_PERIOD_MAX: Duration = Duration::from_millis(500);
/// Beats are echoed well within this.
const SILENCE_MAX: Duration = Duration::from_secs(1);
/// So that no timeout of a master overflows a deadline.
const TIMEOUT_MAX: Duration = Duration::from_secs(7 * 24 * 3600);

pub(super) struct Holder {
    dialer: Dialer,
    memory: Arc<dyn Memory>,
    name: String,
    engine: String,
    /// None before the first mount.
    ledger: Option<Ledger>,
    copier: Copier,
}

/// One mount.
struct Session<'a> {
    dialer: &'a Dialer,
    memory: &'a dyn Memory,
    ledger: &'a mut Ledger,
    line: &'a mut Line,
    copier: &'a mut Copier,
    page_count: u64,
    /// Slots that are not yet cut off.
    revoked: Vec<u32>,
}

impl Holder {
    /// Mounts `memory`, and lends it until the dialer's host is closed. Gives what waits for that.
    pub(super) fn start(
        dialer: Dialer,
        memory: Arc<dyn Memory>,
        name: String,
        engine: String,
    ) -> Result<Task> {
        let host = dialer.host.clone();
        let copier = Copier::new(dialer.clone(), memory.clone());
        let mut holder = Self { dialer, memory, name, engine, ledger: None, copier };
        let line = holder.mount()?;
        host.spawn("kvferry-holder", Box::new(move || holder.lend(line)))
    }

    fn lend(mut self, first: Line) {
        let mut mounted = Some(first);
        while self.memory.is_served() {
            if let Some(line) = mounted {
                self.serve(line);
            }
            mounted = self.mount().map_err(|error| log::debug!("{error}")).ok();
            if mounted.is_none() && self.dialer.host.sleep(RETRY_PAUSE).is_err() {
                break;
            }
        }
    }

    fn mount(&mut self) -> Result<Line> {
        let host = &self.dialer.host;
        let asked_at = host.now();
        let mut line = self.dialer.dial().map_err(|absence| {
            let ledger = self.ledger.as_mut().filter(|_| absence.is_vacant);
            ledger.into_iter().for_each(|it| it.note_vacancy(asked_at, host.now()));
            absence.error
        })?;
        let past = self.ledger.as_ref().map(|ledger| ledger.past(host.now()));
        // The master takes a line that closes for a death, so we keep it while our ledger is good.
        let patience = past.as_ref().map_or(Duration::ZERO, |past| past.timeout);
        let mount = Mount {
            name: self.name.clone(),
            engine: self.engine.clone(),
            start: self.memory.payload().start,
            len: self.memory.payload().len,
            table_start: self.memory.table_start(),
            permit_value: self.void_permits()?,
            past,
        };
        let (asked_at, patience) = (host.now(), patience.max(self.dialer.reply_timeout()));
        let reply = self.dialer.exchange(&mut line, &Request::Mount(mount), patience)?;
        let admission = |reply| if let Reply::Mounted(it) = reply { Some(it) } else { None };
        let mut admission = self.dialer.interpret(reply, admission)?;
        admission.timeout = admission.timeout.min(TIMEOUT_MAX);
        match self.ledger.as_ref().map(|it| it.member() == admission.member) {
            Some(true) => log::info!("the segment {:?} has rejoined with its objects", self.name),
            Some(false) => log::warn!("the segment {:?} has rejoined empty", self.name),
            None => {}
        }
        self.ledger = Some(Ledger::open(admission, self.ledger.take(), asked_at));
        Ok(line)
    }

    /// Whatever an earlier mount allowed must be over before any of its room is given out again.
    fn void_permits(&self) -> Result<u64> {
        let (value, mut waited) = (self.memory.reset()?, Duration::ZERO);
        while self.memory.is_served() && !self.memory.is_cut_off(0..SLOT_COUNT) {
            self.dialer.host.sleep(CUT_PAUSE)?;
            waited += CUT_PAUSE;
            if waited == CUT_PATIENCE {
                let (name, remedy) =
                    (&self.name, "it rejoins when that process goes on or is killed");
                log::warn!("a process of this host is stopped in a write to {name:?}; {remedy}");
            }
        }
        if self.memory.is_served() { Ok(value) } else { Err(Error::closed()) }
    }

    fn serve(&mut self, mut line: Line) {
        let Self { dialer, memory, name, ledger: Some(ledger), copier, .. } = self else { return };
        let memory = &**memory;
        let (page_count, revoked) = (0, Vec::new());
        let session =
            Session { dialer, memory, ledger, line: &mut line, copier, page_count, revoked };
        let Err(cause) = session.run();
        if dialer.host.check_open().is_err() || !memory.is_served() {
            ledger.void();
            return line.wire.finish();
        }
        log::warn!("the segment {name:?} has lost its master: {cause}");
        if cause.is_outage() { ledger.note_parting(dialer.host.now()) } else { ledger.void() }
    }
}

impl Session<'_> {
    fn run(mut self) -> Result<Infallible> {
        let (host, timeout) = (&self.dialer.host, self.ledger.timeout());
        self.line.wire.expect_delivery_within(timeout)?;
        self.send_inventory()?;
        let period = (timeout / 4).clamp(CUT_PAUSE, BEAT_PERIOD_MAX);
        let (mut next_beat, mut next_doubt) = (Duration::ZERO, host.now() + SILENCE_MAX);
        while self.memory.is_served() {
            let is_cut_off = |&mut slot: &mut u32| self.memory.is_cut_off(slot..slot + 1);
            let (cut_off, now) =
                (self.revoked.extract_if(.., is_cut_off).collect::<Vec<_>>(), host.now());
            if !cut_off.is_empty() || next_beat <= now {
                let beat = Beat { sent_at: now, page_count: self.page_count, cut_off };
                self.dialer.send(self.line, &Request::Beat(beat), timeout)?;
                next_beat = now + period;
            }
            let pause = if self.revoked.is_empty() { next_beat - now } else { CUT_PAUSE };
            match self.dialer.receive(self.line, pause)? {
                Some(Reply::Page(page)) => {
                    next_beat = if page.notes.is_empty() { next_beat } else { Duration::ZERO };
                    next_doubt = host.now() + SILENCE_MAX;
                    self.record(&page)?;
                }
                Some(_) => return Err(self.dialer.garbled()),
                None if next_doubt <= host.now() => {
                    next_doubt = host.now() + DOUBT_PERIOD / 2;
                    self.dialer.check_leader(self.line)?;
                }
                None => {}
            }
        }
        Err(Error::closed())
    }

    fn send_inventory(&mut self) -> Result<()> {
        let parts = self.ledger.inventory(self.dialer.host.now()).map(|part| (part, false));
        for (records, is_last) in parts.chain([(Vec::new(), true)]) {
            let inventory = Request::Inventory { records, is_last };
            self.dialer.send(self.line, &inventory, self.ledger.timeout())?;
        }
        Ok(())
    }

    fn record(&mut self, Page { stamp, echo, notes }: &Page) -> Result<()> {
        echo.iter().for_each(|&sent_at| self.ledger.note_echo(sent_at));
        self.page_count += u64::from(!notes.is_empty());
        let (mut rest, now) = (&notes[..], self.dialer.host.now());
        while !rest.is_empty() {
            let note;
            (note, rest) = postcard::take_from_bytes(rest).map_err(|_| self.dialer.garbled())?;
            match note {
                Note::Revoke(slot @ ..SLOT_COUNT) => {
                    self.memory.revoke(slot);
                    self.revoked.push(slot);
                }
                Note::Revoke(_) => return Err(self.dialer.garbled()),
                Note::Rebuild => self.copier.start(self.ledger.member()),
                note => self.ledger.record(*stamp, &note, now),
            }
        }
        Ok(())
    }
}
