//! Lending a segment: mounting it, beating, and cutting off abandoned operations.

use super::{Shared, lines::RETRY_PAUSE};
use crate::{
    Error, ErrorKind, Result,
    protocol::{Mount, Reply, Request, SLOT_COUNT},
};
use kvferry::internal::{Callers, Channel, Segment, sleep, within};
use std::{
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// Anything less is a size whose unit was forgotten.
const SEGMENT_LEN_MIN: u64 = 1 << 20;
/// How often a frozen writer is looked at again.
const CUT_PAUSE: Duration = Duration::from_millis(10);
const REMOUNT_PAUSE_MAX: Duration = Duration::from_secs(1);
/// After this long, the master's host is taken to have vanished.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(10);
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Holder {
    stop: Arc<Callers>,
    thread: JoinHandle<()>,
}

struct Lender {
    shared: Arc<Shared>,
    segment: Segment,
}

struct Mounted {
    line: Channel,
    beat_period: Duration,
}

impl Holder {
    pub(super) fn start(shared: &Arc<Shared>, len: u64) -> Result<Self> {
        if len < SEGMENT_LEN_MIN {
            return Err(Error::invalid(format!("a segment of {len} bytes is below 1 MiB")));
        }
        let segment = Segment::allocate(&shared.engine, len, SLOT_COUNT)?;
        let lender = Lender { shared: shared.clone(), segment };
        let mut mounted = Some(shared.lines.run(lender.mount())?);
        let (stop, goodbye) = (Arc::new(Callers::new(None)?), Callers::new(None)?);
        let callers = stop.clone();
        let lend = move || {
            let _ = callers.block_on(async {
                lender.lend(&mut mounted).await;
                Ok(())
            });
            let finish = |it: Mounted| within(GOODBYE_TIMEOUT, it.line.finish());
            let _ = mounted.map(|it| goodbye.block_on(async { Ok(finish(it).await) }));
        };
        let thread = thread::Builder::new().name("kvferry-holder".into()).spawn(lend);
        let kind = ErrorKind::Engine(kvferry::ErrorKind::Exhausted);
        let thread = thread.map_err(|error| Error::new(kind, format!("no thread: {error}")))?;
        Ok(Self { stop, thread })
    }

    pub(super) fn stop(self) {
        self.stop.close();
        let _ = self.thread.join();
    }
}

impl Lender {
    /// Returns once the engine is closed.
    async fn lend(&self, mounted: &mut Option<Mounted>) {
        let (name, mut pause) = (&self.shared.name, RETRY_PAUSE);
        while self.segment.is_served() {
            if let Some(live) = mounted {
                let Err(cause) = self.serve(live).await else { break };
                log::warn!(
                    "the segment {name:?} has left the pool, and will rejoin empty: {cause}"
                );
                (*mounted, pause) = (None, RETRY_PAUSE);
            }
            sleep(pause).await;
            pause = REMOUNT_PAUSE_MAX.min(2 * pause);
            *mounted = self.mount().await.map_err(|error| log::debug!("{error}")).ok();
        }
    }

    async fn mount(&self) -> Result<Mounted> {
        let Shared { engine, lines, name } = &*self.shared;
        // Whatever an earlier mount allowed must be over before any of its room is given out again.
        let (permit_value, mut waited) = (self.segment.reset()?, Duration::ZERO);
        while self.segment.is_served() && !self.segment.is_cut_off(0..SLOT_COUNT) {
            sleep(CUT_PAUSE).await;
            waited += CUT_PAUSE;
            if waited == REMOUNT_PAUSE_MAX {
                let remedy = "it rejoins when that process goes on or is killed";
                log::warn!("a process of this host is stopped in a write to {name:?}; {remedy}");
            }
        }
        if !self.segment.is_served() {
            return Err(Error::closed());
        }
        let mut line = lines.dial().await?;
        line.expect_delivery_within(DELIVERY_TIMEOUT)?;
        let mount = Mount {
            name: name.clone(),
            engine: engine.name().into(),
            start: self.segment.payload().start,
            len: self.segment.payload().len,
            table_start: self.segment.table_start(),
            permit_value,
        };
        let reply = lines.exchange(&mut line, &Request::Mount(mount)).await?;
        let period = |reply| if let Reply::Mounted(period) = reply { Some(period) } else { None };
        let beat_period = lines.interpret(reply, period)?.clamp(CUT_PAUSE, DELIVERY_TIMEOUT);
        Ok(Mounted { line, beat_period })
    }

    /// Succeeds once the engine is closed.
    async fn serve(&self, Mounted { line, beat_period }: &mut Mounted) -> Result<()> {
        let (lines, mut revoked, mut next_beat) = (&self.shared.lines, Vec::new(), Instant::now());
        while self.segment.is_served() {
            let is_cut_off = |&mut slot: &mut u32| self.segment.is_cut_off(slot..slot + 1);
            let cut_off: Vec<_> = revoked.extract_if(.., is_cut_off).collect();
            if !cut_off.is_empty() || next_beat <= Instant::now() {
                lines.tell(line, &Request::Beat { cut_off }).await?;
                next_beat = Instant::now() + *beat_period;
            }
            let until_beat = next_beat.saturating_duration_since(Instant::now());
            let pause = if revoked.is_empty() { until_beat } else { CUT_PAUSE };
            let Some(order) = within(pause, line.receive()).await else { continue };
            match postcard::from_bytes(order.map_err(|error| lines.failure(&error))?) {
                Ok(Reply::Revoke(slots)) if slots.iter().all(|&slot| slot < SLOT_COUNT) => {
                    slots.iter().for_each(|&slot| self.segment.revoke(slot));
                    revoked.extend(slots);
                }
                _ => return Err(lines.garbled()),
            }
        }
        Ok(())
    }
}
