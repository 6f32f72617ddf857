//! A real etcd, for a master.

use super::{Waits, now};
use crate::{
    Result,
    host::{Clock, Registry},
};
use kvferry::internal::{Election, sleep};
use std::time::Duration;

/// Beyond the service's own, whose error says more.
const TIMEOUT: Duration = Duration::from_secs(5);
const RESIGN_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Etcd {
    pub(crate) election: Election,
    waits: Waits,
}

impl Etcd {
    pub(crate) fn new(election: Election) -> Result<Self> {
        Ok(Self { election, waits: Waits::new(None)? })
    }
}

impl Clock for Etcd {
    fn now(&self) -> Duration {
        now()
    }

    fn sleep(&self, time: Duration) -> Result<()> {
        self.waits.run(sleep(time))
    }

    fn close(&self) {
        self.waits.callers.close();
    }

    fn check_open(&self) -> Result<()> {
        self.waits.check_open()
    }
}

impl Registry for Etcd {
    fn leader(&self) -> Result<Option<String>> {
        self.waits.in_time(TIMEOUT, "etcd", self.election.leader())
    }

    fn epoch(&self) -> Result<Option<u64>> {
        self.waits.in_time(TIMEOUT, "etcd", self.election.epoch())
    }

    fn claim(&self, address: &str, epochs: (Option<u64>, u64), lifetime: Duration) -> Result<bool> {
        self.waits.in_time(TIMEOUT, "etcd", self.election.claim(address, epochs, lifetime))
    }

    fn renew(&self, epoch: u64) -> Result<bool> {
        self.waits.in_time(TIMEOUT, "etcd", self.election.renew(epoch))
    }

    fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.waits.in_time(TIMEOUT, "etcd", self.election.read(name))
    }

    fn write(&self, epoch: u64, name: &str, blob: Option<&[u8]>) -> Result<()> {
        self.waits.in_time(TIMEOUT, "etcd", self.election.write(epoch, name, blob))
    }

    /// The server unparks the thread that saves.
    fn pause(&self, time: Duration) -> Result<()> {
        std::thread::park_timeout(time);
        self.check_open()
    }

    fn resign(&self, epoch: u64) {
        let resign =
            |waits: Waits| waits.in_time(RESIGN_TIMEOUT, "etcd", self.election.resign(epoch));
        Waits::new(None).and_then(resign).unwrap_or_else(|error| log::debug!("{error}"));
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.election.close();
    }
}
