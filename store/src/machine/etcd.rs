//! A real etcd, for a master.

use super::{Blocker, now};
use crate::{
    Result,
    host::{Clock, ElectionService},
};
use kvferry::internal::{Election, sleep};
use std::time::Duration;

/// Beyond the service's own, whose error says more.
const TIMEOUT: Duration = Duration::from_secs(5);
const RESIGN_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Etcd {
    pub(crate) election: Election,
    blocker: Blocker,
}

impl Etcd {
    pub(crate) fn new(election: Election) -> Result<Self> {
        Ok(Self { election, blocker: Blocker::new(None)? })
    }
}

impl Clock for Etcd {
    fn now(&self) -> Duration {
        now()
    }

    fn sleep(&self, time: Duration) -> Result<()> {
        self.blocker.run(sleep(time))
    }

    fn close(&self) {
        self.blocker.callers.close();
    }

    fn check_open(&self) -> Result<()> {
        self.blocker.check_open()
    }
}

impl ElectionService for Etcd {
    fn leader(&self) -> Result<Option<String>> {
        self.blocker.in_time(TIMEOUT, "etcd", self.election.leader())
    }

    fn epoch(&self) -> Result<Option<u64>> {
        self.blocker.in_time(TIMEOUT, "etcd", self.election.epoch())
    }

    fn claim(&self, address: &str, epochs: (Option<u64>, u64), lifetime: Duration) -> Result<bool> {
        self.blocker.in_time(TIMEOUT, "etcd", self.election.claim(address, epochs, lifetime))
    }

    fn renew(&self, epoch: u64) -> Result<bool> {
        self.blocker.in_time(TIMEOUT, "etcd", self.election.renew(epoch))
    }

    fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.blocker.in_time(TIMEOUT, "etcd", self.election.read(name))
    }

    fn write(&self, epoch: u64, name: &str, blob: Option<&[u8]>) -> Result<()> {
        self.blocker.in_time(TIMEOUT, "etcd", self.election.write(epoch, name, blob))
    }

    /// The server unparks the thread that saves.
    fn pause(&self, time: Duration) -> Result<()> {
        std::thread::park_timeout(time);
        self.check_open()
    }

    fn resign(&self, epoch: u64) {
        let resign =
            |blocker: Blocker| blocker.in_time(RESIGN_TIMEOUT, "etcd", self.election.resign(epoch));
        Blocker::new(None).and_then(resign).unwrap_or_else(|error| log::debug!("{error}"));
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.election.close();
    }
}
