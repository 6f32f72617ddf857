//! This engine's two records in the metadata service.
//!
//! The engine that starts last takes the name. An earlier one leaves the records alone for as long
//! as they are another's, and every engine publishes again when they are gone.

use super::{
    directory::Directory,
    records::{self, Address, Keys},
};
use crate::{
    control,
    node::{Audience, Node},
};
use kvferry_hal::{Error, ErrorKind, Result};
use kvferry_metadata::Request;
use kvferry_os::executor;
use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

/// The descriptor may be large, so it is read back less often than the address.
const REVIEW_PERIOD: Duration = Duration::from_secs(10);
const RIVAL_PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// After the service has restarted empty, this lets the later of two engines publish first.
const VACANCY_MIN: Duration = Duration::from_secs(3);

pub(super) struct Listing {
    node: Arc<Node>,
    directory: Arc<Directory>,
    keys: Keys,
    address: Address,
    /// The registry's revision in the service's descriptor, and when we last saw it there.
    published: Option<(u64, Instant)>,
    /// While we are displaced, since when the name has been free.
    vacant_since: Option<Instant>,
}

impl Listing {
    pub(super) fn new(node: Arc<Node>, directory: Arc<Directory>) -> Self {
        let identity = &node.identity;
        let keys = directory.own_keys.clone();
        let address = Address { host: identity.host.clone(), port: identity.control_port };
        Self { node, directory, keys, address, published: None, vacant_since: None }
    }

    pub(super) fn revision(&self) -> u64 {
        self.node.registry.revision_and_count().0
    }

    pub(super) async fn claim(&mut self) -> Result<()> {
        if let Some(listed) = self.listed().await?.filter(|listed| *listed != self.address) {
            let name = &self.node.identity.name;
            let rival = format!("the engine on port {} of {:?}", listed.port, listed.host);
            if self.directory.service.protects_names() && self.answers(&listed).await {
                let message = format!("{rival} has that name and is running; choose another");
                return Err(Error::new(ErrorKind::Refused, message));
            }
            log::warn!("taking the name {name:?} over from {rival}");
        }
        self.publish_all().await
    }

    pub(super) async fn refresh(&mut self) -> Result<()> {
        let vacant_since = self.vacant_since.take();
        match self.listed().await? {
            Some(listed) if listed == self.address => self.renew().await,
            Some(listed) if self.is_left_over(&listed).await => self.publish_all().await,
            Some(_) => {
                if !self.node.set_displaced(true) {
                    let name = &self.node.identity.name;
                    log::warn!("another engine has taken the name {name:?}; serving no peers");
                }
                self.published = None;
                Ok(())
            }
            None if self.node.is_displaced() => {
                let since = *self.vacant_since.insert(vacant_since.unwrap_or_else(Instant::now));
                if since.elapsed() < VACANCY_MIN { Ok(()) } else { self.publish_all().await }
            }
            None => {
                self.directory.loss_count.fetch_add(1, Ordering::SeqCst);
                self.publish_all().await
            }
        }
    }

    async fn renew(&mut self) -> Result<()> {
        self.node.set_displaced(false);
        let keys = [self.keys.address.clone(), self.keys.descriptor.clone()];
        self.directory.service.call(Request::Renew(keys)).await?;
        match self.published.filter(|(revision, _)| *revision == self.revision()) {
            Some((_, seen)) if seen.elapsed() < REVIEW_PERIOD => Ok(()),
            Some((revision, _)) if self.is_descriptor_intact().await? => {
                self.published = Some((revision, Instant::now()));
                Ok(())
            }
            _ => self.publish_descriptor().await,
        }
    }

    pub(super) async fn withdraw(self) -> Result<()> {
        if self.listed().await?.as_ref() == Some(&self.address) {
            for key in [self.keys.descriptor, self.keys.address] {
                self.directory.service.call(Request::Remove(key)).await?;
            }
        }
        Ok(())
    }

    /// The address that is listed under our name. A record that cannot be read is nobody's.
    async fn listed(&self) -> Result<Option<Address>> {
        let value = self.directory.service.call(Request::GetOwn(self.keys.address.clone())).await?;
        Ok(value.and_then(|value| records::parse(&self.keys.address, &value).ok()))
    }

    async fn answers(&self, listed: &Address) -> bool {
        let listed = listed.contact(&self.node.identity.name);
        let probe = control::probe(&self.node.config, listed.into());
        executor::within(RIVAL_PROBE_TIMEOUT, probe).await == Some(Ok(()))
    }

    /// Whether `listed` has crashed. On HTTP, or if it was Mooncake, its records would
    /// stay for good.
    async fn is_left_over(&self, listed: &Address) -> bool {
        let listed = listed.contact(&self.node.identity.name);
        let connect = control::connect(&self.node.config, &listed);
        let outcome = executor::within(RIVAL_PROBE_TIMEOUT, connect).await;
        matches!(outcome, Some(Err(error)) if error.kind() == ErrorKind::Unreachable)
    }

    async fn is_descriptor_intact(&self) -> Result<bool> {
        let value =
            self.directory.service.call(Request::GetOwn(self.keys.descriptor.clone())).await?;
        Ok(value.unwrap_or_default().trim_ascii_end() == self.descriptor()?)
    }

    async fn publish_all(&mut self) -> Result<()> {
        self.published = None;
        self.node.set_displaced(false);
        let value = serde_json::to_vec(&self.address).map_err(Error::invalid)?;
        self.directory.service.call(Request::Put(self.keys.address.clone(), value)).await?;
        self.publish_descriptor().await
    }

    async fn publish_descriptor(&mut self) -> Result<()> {
        // Read first, so that a change in between is published once more rather than never.
        let revision = self.revision();
        let request = Request::Put(self.keys.descriptor.clone(), self.descriptor()?);
        self.directory.service.call(request).await?;
        self.published = Some((revision, Instant::now()));
        Ok(())
    }

    fn descriptor(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(&self.node.descriptor(Audience::Public)).map_err(Error::invalid)
    }
}
