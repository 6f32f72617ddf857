//! Standing for election, and leading while etcd says so.

use crate::{
    Result,
    host::{ElectionService, Storage},
    master::{InitialState, MasterCore},
};
use std::time::Duration;

/// How long etcd keeps the claim of a silent leader.
const CLAIM_LIFETIME: Duration = Duration::from_secs(5);
/// A term ends this much earlier, in case etcd's clock is faster than ours.
const CLOCK_MARGIN: Duration = Duration::from_millis(250);
const RENEWAL_PERIOD: Duration = Duration::from_millis(500);
const POLL_PERIOD: Duration = Duration::from_millis(100);

/// The master's core, as the threads that elect and save reach it.
pub trait CoreAccess {
    /// Runs `change` on the core with the time, and then passes on the actions that follow.
    fn with_core<T>(&self, change: impl FnOnce(&mut MasterCore, Duration) -> T) -> T;

    /// Stores the leader's address, as etcd last gave it.
    fn set_leader(&self, address: Option<String>);

    /// An epoch above all earlier ones, for an etcd that knows of none.
    fn fresh_epoch(&self) -> u64;
}

/// The state in etcd, for as long as our claim of `epoch` stands.
struct Claimed<'a> {
    service: &'a dyn ElectionService,
    epoch: u64,
}

impl Storage for Claimed<'_> {
    fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.service.read(name)
    }

    fn write(&self, name: &str, blob: Option<&[u8]>) -> Result<()> {
        self.service.write(self.epoch, name, blob)
    }
}

/// Saves what the core has changed, without holding its lock. Returns whether there was anything.
pub fn save_once(access: &impl CoreAccess, storage: &dyn Storage) -> bool {
    let Some(save) = access.with_core(MasterCore::take_save) else { return false };
    let result = save.perform(storage);
    access.with_core(|core, now| core.handle_save(now, result));
    true
}

/// Stands for election again and again, until `service` is closed.
pub fn campaign(service: &dyn ElectionService, access: &impl CoreAccess, address: &str) {
    let mut is_failing = false;
    loop {
        let result = try_to_lead(service, access, address);
        if let Err(error) = &result {
            access.set_leader(None);
            if !is_failing && service.check_open().is_ok() {
                log::warn!("cannot stand for election: {error}");
            }
        }
        is_failing = result.is_err();
        if service.sleep(POLL_PERIOD).is_err() {
            return;
        }
    }
}

fn try_to_lead(
    service: &dyn ElectionService,
    access: &impl CoreAccess,
    address: &str,
) -> Result<()> {
    let leader = service.leader()?;
    access.set_leader(leader.clone());
    if leader.is_some() {
        return Ok(());
    }
    let last = service.epoch()?;
    let epoch = last.map_or_else(|| access.fresh_epoch(), |last| last.wrapping_add(1));
    if !service.claim(address, (last, epoch), CLAIM_LIFETIME)? {
        return Ok(());
    }
    let result = lead(service, access, address, epoch);
    access.with_core(|core, _| core.end_term());
    service.resign(epoch);
    result
}

fn lead(
    service: &dyn ElectionService,
    access: &impl CoreAccess,
    address: &str,
    epoch: u64,
) -> Result<()> {
    let renew = || -> Result<_> {
        let end = service.now() + CLAIM_LIFETIME - CLOCK_MARGIN;
        Ok(service.renew(epoch)?.then_some(end))
    };
    let storage = Claimed { service, epoch };
    let initial = InitialState::restore(&storage, epoch)?;
    let Some(mut end) = renew()? else { return Ok(()) };
    access.with_core(|core, now| core.begin_term(now, initial, end));
    access.set_leader(Some(address.into()));
    while access.with_core(|core, now| core.extend_term(now, end)) {
        let due = service.now() + RENEWAL_PERIOD;
        while let Some(time) = due.checked_sub(service.now()).filter(|it| !it.is_zero()) {
            if !save_once(access, &storage) {
                service.pause(time)?;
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
