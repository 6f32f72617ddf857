//! Standing for election, and leading while etcd says so.

use crate::{
    Result,
    host::{Registry, Storage},
    master::{Inheritance, Office},
};
use std::time::Duration;

/// How long etcd keeps the claim of a silent leader.
const CLAIM_LIFETIME: Duration = Duration::from_secs(5);
/// A term ends this much earlier, in case etcd's clock is faster than ours.
const CLOCK_MARGIN: Duration = Duration::from_millis(250);
const RENEWAL_PERIOD: Duration = Duration::from_millis(500);
const POLL_PERIOD: Duration = Duration::from_millis(100);

/// A master as its candidate sees it.
pub trait Seat {
    /// Gives `change` the office and the time, and then passes on the orders that follow.
    fn tell<T>(&self, change: impl FnOnce(&mut Office, Duration) -> T) -> T;

    /// What etcd last said.
    fn note_leader(&self, address: Option<String>);

    /// An epoch above all earlier ones, for an etcd that knows of none.
    fn fresh_epoch(&self) -> u64;
}

/// The state in etcd, for as long as our claim of `epoch` stands.
struct Claimed<'a> {
    registry: &'a dyn Registry,
    epoch: u64,
}

impl Storage for Claimed<'_> {
    fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.registry.read(name)
    }

    fn write(&self, name: &str, blob: Option<&[u8]>) -> Result<()> {
        self.registry.write(self.epoch, name, blob)
    }
}

/// Saves what the office has changed, without its lock. Gives whether there was anything.
pub fn save_once(seat: &impl Seat, storage: &dyn Storage) -> bool {
    let result = seat.tell(Office::take_save).map(|save| save.perform(storage));
    result.map(|result| seat.tell(|office, now| office.handle_save(now, result))).is_some()
}

/// Returns once the registry is closed.
pub fn campaign(registry: &dyn Registry, seat: &impl Seat, address: &str) {
    let mut is_failing = false;
    loop {
        let result = stand(registry, seat, address);
        if let Err(error) = &result {
            seat.note_leader(None);
            if !is_failing && registry.check_open().is_ok() {
                log::warn!("cannot stand for election: {error}");
            }
        }
        is_failing = result.is_err();
        if registry.sleep(POLL_PERIOD).is_err() {
            return;
        }
    }
}

fn stand(registry: &dyn Registry, seat: &impl Seat, address: &str) -> Result<()> {
    let leader = registry.leader()?;
    seat.note_leader(leader.clone());
    if leader.is_some() {
        return Ok(());
    }
    let last = registry.epoch()?;
    let epoch = last.map_or_else(|| seat.fresh_epoch(), |last| last.wrapping_add(1));
    if !registry.claim(address, (last, epoch), CLAIM_LIFETIME)? {
        return Ok(());
    }
    let result = lead(registry, seat, address, epoch);
    seat.tell(|office, _| office.end_term());
    registry.resign(epoch);
    result
}

fn lead(registry: &dyn Registry, seat: &impl Seat, address: &str, epoch: u64) -> Result<()> {
    let renew = || -> Result<_> {
        let end = registry.now() + CLAIM_LIFETIME - CLOCK_MARGIN;
        Ok(registry.renew(epoch)?.then_some(end))
    };
    let storage = Claimed { registry, epoch };
    let inheritance = Inheritance::take_over(&storage, epoch)?;
    let Some(mut end) = renew()? else { return Ok(()) };
    seat.tell(|office, now| office.begin_term(now, inheritance, end));
    seat.note_leader(Some(address.into()));
    while seat.tell(|office, now| office.extend_term(now, end)) {
        let due = registry.now() + RENEWAL_PERIOD;
        while let Some(time) = due.checked_sub(registry.now()).filter(|it| !it.is_zero()) {
            if !save_once(seat, &storage) {
                registry.pause(time)?;
            }
        }
        match renew() {
            Ok(Some(later)) => end = later,
            Ok(None) => {
                log::warn!("no longer leads: its claim in etcd is gone");
                break;
            }
            Err(error) => log::debug!("{error}"),
        }
    }
    Ok(())
}
