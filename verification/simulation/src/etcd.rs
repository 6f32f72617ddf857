//! etcd, as one node that is always right, and not always within reach.

use crate::{
    host::Machine,
    network::cross,
    tasks::{park, sleep, spawn},
    world::{Node, Pid, World, failure, ms, now, random, world},
};
use kvferry::ErrorKind::TimedOut;
use kvferry_store::{Result, internal::ElectionService};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(crate) struct Etcd {
    claim: Option<Claim>,
    epoch: Option<u64>,
}

struct Claim {
    address: String,
    owner: (Pid, u64),
    lifetime: Duration,
    end: Duration,
    /// When the latest write was sent. An earlier one that comes now does nothing.
    serial: Duration,
}

impl World {
    pub(crate) fn leader(&mut self) -> Option<String> {
        self.claim().as_ref().map(|claim| claim.address.clone())
    }

    fn claim(&mut self) -> &mut Option<Claim> {
        self.etcd.claim.take_if(|claim| claim.end < self.now);
        &mut self.etcd.claim
    }
}

/// A request that times out may still be carried out later.
pub(crate) fn ask<T>(
    pid: Pid,
    timeout: Duration,
    request: impl FnOnce(&mut World) -> T + 'static,
) -> Result<T> {
    let (deadline, silent) = (now() + timeout, || failure(TimedOut, "etcd is silent"));
    if !cross(pid, Node::Etcd, deadline) {
        let delay = ms(random(|it| it.u64(..8000)));
        spawn(0, move || {
            sleep(delay);
            world(|it| {
                if it.reaches(it.node_of(pid), Node::Etcd) {
                    request(it);
                }
            });
        });
        return Err(silent());
    }
    Some(world(request)).filter(|_| cross(pid, Node::Etcd, deadline)).ok_or_else(silent)
}

impl ElectionService for Machine {
    fn leader(&self) -> Result<Option<String>> {
        ask(self.0, TIMEOUT, World::leader)
    }

    fn epoch(&self) -> Result<Option<u64>> {
        ask(self.0, TIMEOUT, |it| it.etcd.epoch)
    }

    fn claim(&self, address: &str, epochs: (Option<u64>, u64), lifetime: Duration) -> Result<bool> {
        let (address, owner) = (address.into(), (self.0, epochs.1));
        ask(self.0, TIMEOUT, move |it| {
            let is_free = it.claim().is_none() && it.etcd.epoch == epochs.0;
            if is_free {
                let claim = Claim {
                    address,
                    owner,
                    lifetime,
                    end: it.now + lifetime,
                    serial: Duration::ZERO,
                };
                it.etcd = Etcd { claim: Some(claim), epoch: Some(epochs.1) };
            }
            is_free
        })
    }

    fn renew(&self, epoch: u64) -> Result<bool> {
        let owner = (self.0, epoch);
        ask(self.0, TIMEOUT, move |it| {
            // A real etcd looks for leases that have run out twice a second.
            let start = it.now + ms(it.rng.u64(..500));
            let ours = it.claim().as_mut().filter(|claim| claim.owner == owner);
            ours.map(|claim| claim.end = start + claim.lifetime).is_some()
        })
    }

    fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let (pid, name, deadline) = (self.0, String::from(name), now() + TIMEOUT);
        ask(pid, TIMEOUT, move |it| {
            // State is lost only as a term begins, and not by a read that outlives its term.
            let leads = it.claim().as_ref().is_some_and(|claim| claim.owner.0 == pid);
            if leads && it.now <= deadline {
                it.read_state(&name)
            } else {
                it.state.get(&name).cloned()
            }
        })
    }

    fn write(&self, epoch: u64, name: &str, blob: Option<&[u8]>) -> Result<()> {
        let (owner, name, blob) = ((self.0, epoch), String::from(name), blob.map(Vec::from));
        let serial = now();
        let write = move |it: &mut World| {
            let ours = it.claim().as_mut().filter(|it| it.owner == owner && it.serial <= serial);
            ours?.serial = serial;
            it.write_state(&name, blob.as_deref());
            Some(())
        };
        ask(self.0, TIMEOUT, write)?.ok_or(failure(kvferry::ErrorKind::Service, "it is deposed"))
    }

    fn pause(&self, time: Duration) -> Result<()> {
        park(now() + time + Duration::from_micros(1));
        Ok(())
    }

    fn resign(&self, epoch: u64) {
        let owner = (self.0, epoch);
        _ = ask(self.0, ms(1000), move |it| _ = it.claim().take_if(|claim| claim.owner == owner));
    }
}
