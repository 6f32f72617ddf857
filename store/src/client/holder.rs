//! Lending a segment: mounting it, keeping its ledger, and cutting off abandoned operations.

use super::{
    copier::{Copier, Source},
    ledger::Ledger,
    line::{DOUBT_PERIOD, Dialer, Line},
    lines::RETRY_PAUSE,
};
use crate::{
    Error, ErrorKind, Result,
    host::{Memory, Task},
    protocol::{Admission, Beat, Mount, Note, Page, Reply, Request, SLOT_COUNT, encoder, notes_in},
};
use kvferry_os::panic::Unpoisoned;
use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

/// How often a frozen writer is looked at again.
const CUT_PAUSE: Duration = Duration::from_millis(10);
const BEAT_PERIOD_MAX: Duration = Duration::from_millis(500);
/// Beats are echoed well within this.
const ECHO_TIMEOUT: Duration = Duration::from_secs(1);
/// Bounds the master's timeout, so that no deadline overflows and a lost master is soon noticed.
const TIMEOUT_MAX: Duration = Duration::from_secs(10);

pub(super) struct Holder {
    dialer: Dialer,
    memory: Arc<dyn Memory>,
    /// What every mount has in common.
    mount: Mount,
    /// None before the first mount.
    ledger: Option<Ledger>,
    copier: Copier,
}

/// One mount.
struct Session {
    line: Line,
    /// When it was asked for.
    asked_at: Duration,
    timeout: Duration,
    evicts: bool,
    page_count: u64,
    /// Slots that are not yet cut off.
    revoked: Vec<u32>,
    has_old_writer: bool,
}

impl Holder {
    /// Mounts `memory`, and lends it until the dialer's host is closed. Also gives what waits for
    /// that. `mount` has its names and its address.
    pub(super) fn start(
        dialer: Dialer,
        memory: Arc<dyn Memory>,
        mount: Mount,
    ) -> Result<(Arc<Source>, Task)> {
        if mount.is_loopback_only {
            log::warn!(
                "the master is on another host, where nobody can reach the segment {:?} at {:?}; \
                 name the engine after this host's address",
                mount.name,
                mount.address
            );
        }
        let (payload, table_start) = (memory.payload(), memory.table_start());
        let mount = Mount { start: payload.start, len: payload.len, table_start, ..mount };
        let (host, copier) = (dialer.host.clone(), Copier::new(dialer.clone(), memory.clone()));
        let source = copier.source.clone();
        let mut holder = Self { dialer, memory, mount, ledger: None, copier };
        let session = holder.mount()?;
        Ok((source, host.spawn("kvferry-holder", Box::new(move || holder.lend(session)))?))
    }

    fn lend(mut self, first: Session) {
        let mut mounted = Some(first);
        while self.memory.is_served() || mounted.is_some() {
            if let Some(mut session) = mounted {
                let Err(cause) = self.serve(&mut session);
                if self.dialer.host.check_open().is_err() || !self.memory.is_served() {
                    return session.line.wire.finish(&encoder(&Request::Leave));
                }
                log::warn!("the segment {:?} is out of the pool for now: {cause}", self.mount.name);
            }
            mounted = self.mount().map_err(|error| log::debug!("{error}")).ok();
            if mounted.is_none() && self.dialer.host.sleep(RETRY_PAUSE).is_err() {
                break;
            }
        }
    }

    fn check_name(&self) -> Result<()> {
        if self.memory.is_displaced() {
            let cause = format!("another engine has taken the name {:?}", self.mount.engine);
            return Err(Error::new(ErrorKind::Engine(kvferry::ErrorKind::Refused), cause));
        }
        Ok(())
    }

    fn mount(&mut self) -> Result<Session> {
        self.check_name()?;
        let host = &self.dialer.host;
        let asked_at = host.now();
        let mut line = self.dialer.dial().map_err(|absence| {
            let ledger = self.ledger.as_mut().filter(|_| absence.is_vacant);
            ledger.into_iter().for_each(|it| it.note_vacancy(asked_at, host.now()));
            absence.error
        })?;
        let permit_value = self.memory.reset()?;
        // Until that write is over, none of the room may be given out again.
        let (has_old_writer, asked_at) = (!self.memory.is_cut_off(0..SLOT_COUNT), host.now());
        let past = self.ledger.as_ref().map(|ledger| ledger.past(asked_at));
        let request =
            Request::Mount(Mount { permit_value, has_old_writer, past, ..self.mount.clone() });
        let reply = self.dialer.exchange(&mut line, &request, self.dialer.reply_timeout())?;
        let admission = |reply| if let Reply::Mounted(it) = reply { Some(it) } else { None };
        let Admission { member, backlog, timeout, evicts } =
            self.dialer.interpret(reply, admission)?;

        if self.ledger.is_none() {
            // The master uses a new segment only once it hears from us again, and our caller's first
            // put may need it. If this fails, so does the session, and we mount again by our name.
            let _ = self.dialer.exchange(&mut line, &Request::Ping, self.dialer.reply_timeout());
        }
        let name = &self.mount.name;
        match self.ledger.take_if(|it| it.member != member).map(|it| it.len()) {
            Some(count @ 1..) => log::warn!(
                "the segment {name:?} has rejoined empty: the master cannot tell which of its \
                 {count} objects were removed meanwhile"
            ),
            _ => log::info!("the segment {name:?} has joined the pool"),
        }
        let ledger = self.ledger.get_or_insert_with(|| Ledger::new(member));
        for note in notes_in(&backlog) {
            ledger.record(&note.map_err(|_| self.dialer.garbled())?, host.now());
        }
        *self.copier.source.member.lock().unpoisoned() = member;
        let (timeout, revoked) = (timeout.min(TIMEOUT_MAX), Vec::new());
        Ok(Session { line, asked_at, timeout, evicts, page_count: 0, revoked, has_old_writer })
    }

    fn serve(&mut self, session: &mut Session) -> Result<Infallible> {
        let host = self.dialer.host.clone();
        session.line.wire.expect_delivery_within(ECHO_TIMEOUT.max(session.timeout / 2))?;
        self.send_inventory(session)?;
        let period = (session.timeout / 4).clamp(CUT_PAUSE, BEAT_PERIOD_MAX);
        let (mut next_beat, mut next_doubt) = (Duration::ZERO, host.now() + ECHO_TIMEOUT);
        let mut warn_at = Some(host.now() + ECHO_TIMEOUT);
        while self.memory.is_served() {
            self.check_name()?;
            let is_cut_off = |&mut slot: &mut u32| self.memory.is_cut_off(slot..slot + 1);
            let (cut_off, now) =
                (session.revoked.extract_if(.., is_cut_off).collect::<Vec<_>>(), host.now());
            if session.has_old_writer && self.memory.is_cut_off(0..SLOT_COUNT) {
                (session.has_old_writer, next_beat) = (false, now);
            } else if session.has_old_writer && warn_at.take_if(|time| *time <= now).is_some() {
                log::warn!(
                    "a process of this host is stopped in a write to {:?}, which takes no new \
                     objects until that process goes on or is killed",
                    self.mount.name
                );
            }
            let Session { page_count, has_old_writer, .. } = *session;
            if !cut_off.is_empty() || next_beat <= now {
                let beat = Beat { sent_at: now, page_count, cut_off, has_old_writer };
                self.dialer.send(&mut session.line, &Request::Beat(beat), TIMEOUT_MAX)?;
                next_beat = now + period;
            }
            let is_cutting = has_old_writer || !session.revoked.is_empty();
            let pause = if is_cutting { CUT_PAUSE } else { next_beat - now };
            match self.dialer.receive(&mut session.line, pause)? {
                Some(Reply::Page(page)) => {
                    next_beat = if page.notes.is_empty() { next_beat } else { Duration::ZERO };
                    next_doubt = host.now() + ECHO_TIMEOUT;
                    self.record(session, &page)?;
                }
                Some(_) => return Err(self.dialer.garbled()),
                None if next_doubt <= host.now() => {
                    next_doubt = host.now() + DOUBT_PERIOD / 2;
                    self.dialer.check_leader(&session.line)?;
                }
                None => {}
            }
        }
        Err(Error::closed())
    }

    fn send_inventory(&self, session: &mut Session) -> Result<()> {
        let parts = self.ledger.iter().flat_map(|it| it.inventory(self.dialer.host.now()));
        for (records, is_last) in parts.map(|part| (part, false)).chain([(Vec::new(), true)]) {
            let inventory = Request::Inventory { records, is_last };
            self.dialer.send(&mut session.line, &inventory, TIMEOUT_MAX)?;
        }
        Ok(())
    }

    fn record(&mut self, session: &mut Session, Page { stamp, echo, notes }: &Page) -> Result<()> {
        let (Some(ledger), now) = (&mut self.ledger, self.dialer.host.now()) else { return Ok(()) };
        for note in notes_in(notes) {
            match note.map_err(|_| self.dialer.garbled())? {
                Note::Revoke(slot @ ..SLOT_COUNT) => {
                    self.memory.revoke(slot);
                    session.revoked.push(slot);
                }
                Note::Revoke(_) => return Err(self.dialer.garbled()),
                Note::Copy => self.copier.start(),
                note => {
                    if matches!(note, Note::Stored(_)) {
                        self.copier.source.was_drained.store(false, Ordering::Relaxed);
                    }
                    ledger.record(&note, now);
                }
            }
        }
        session.page_count += u64::from(!notes.is_empty());
        ledger.stamp = *stamp;
        echo.iter().for_each(|sent_at| ledger.note_echo(session.asked_at.max(now.min(*sent_at))));
        let has_durable = ledger.has_hard_pinned() || !session.evicts && ledger.len() > 0;
        self.copier.source.has_durable.store(has_durable, Ordering::Relaxed);
        Ok(())
    }
}
