//! Looking peers up in the metadata service, and remembering them for when it fails.

use super::{
    Contact, Publisher,
    records::{self, Address, Keys},
    service::Service,
};
use crate::{
    Config, Error, ErrorKind, Result,
    control::Descriptor,
    runtime,
    sync::{Mutex, Unpoisoned},
};
use kvferry_core::metadata;
use std::{
    collections::HashMap,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

/// Long enough that a burst of connections or notifications shares one lookup.
pub(crate) const CONTACT_AGE_MAX: Duration = Duration::from_secs(2);
/// How long a slow service may hold up a call to a peer that we remember.
const PATIENCE: Duration = Duration::from_millis(250);
const CONTACT_COUNT_MAX: usize = 16_384;

pub(crate) struct Directory {
    pub(super) service: Service,
    pub(crate) publisher: Publisher,
    cluster: Option<String>,
    /// Each with the time of its lookup.
    contacts: Mutex<HashMap<String, (Instant, Arc<Contact>)>>,
}

impl Directory {
    pub(crate) fn new(
        place: metadata::Service<'_>,
        config: &Config,
        instance: u64,
    ) -> Result<Self> {
        Ok(Self {
            service: Service::open(place, &config.service, instance)?,
            publisher: Publisher::default(),
            cluster: config.service.cluster.clone(),
            contacts: Mutex::default(),
        })
    }

    pub(crate) fn close(&self) {
        self.service.close();
    }

    pub(super) fn keys(&self, name: &str) -> Keys {
        Keys::new(self.cluster.as_deref(), name)
    }

    /// The remembered contact also serves when the peer is not listed: after the service has
    /// restarted empty, a Mooncake peer does not publish again.
    pub(super) async fn reach<T, F: Future<Output = Result<T>>>(
        &self,
        name: &str,
        age_max: Duration,
        attempt: impl Fn(Arc<Contact>) -> F,
    ) -> Result<T> {
        let remembered = self.contacts.lock().unpoisoned().get(name).cloned();
        let mut lookup = pin!(self.look_up(name));
        let Some((since, remembered)) = remembered else { return attempt(lookup.await?).await };
        let early = match since.elapsed() < age_max || self.publisher.is_cut_off() {
            true => None,
            false => runtime::within(PATIENCE, &mut lookup).await,
        };
        if let Some(Ok(listed)) = early {
            return attempt(listed).await;
        }
        let failure = match attempt(remembered.clone()).await {
            Ok(done) => return Ok(done),
            Err(failure) => failure,
        };
        match if let Some(result) = early { result } else { lookup.await } {
            Ok(listed) if listed == remembered => Err(failure),
            Ok(listed) => attempt(listed).await,
            Err(error) => Err(error.with_hint(format!("at its last known address: {failure}"))),
        }
    }

    async fn look_up(&self, name: &str) -> Result<Arc<Contact>> {
        let (keys, service, start) = (self.keys(name), &self.service, Instant::now());
        let (address, descriptor) = (service.get(&keys.address), service.get(&keys.descriptor));
        let unlisted = |key: &str| {
            let remedy = "the peer needs the same service and MC_METADATA_CLUSTER_ID";
            Error::new(ErrorKind::Unlisted, format!("{service} has no key {key:?}; {remedy}"))
        };
        let address = address.await?.ok_or_else(|| unlisted(&keys.address))?;
        let descriptor = descriptor.await?.ok_or_else(|| unlisted(&keys.descriptor))?;
        let descriptor = records::parse::<Descriptor>(&keys.descriptor, &descriptor)?.abridged();
        let address: Address = records::parse(&keys.address, &address)?;
        let contact = Arc::new(Contact { descriptor: Some(descriptor), ..address.contact(name) });
        self.remember(name, start, contact.clone());
        Ok(contact)
    }

    fn remember(&self, name: &str, since: Instant, contact: Arc<Contact>) {
        let mut contacts = self.contacts.lock().unpoisoned();
        contacts.insert(name.into(), (since, contact));
        if contacts.len() > CONTACT_COUNT_MAX {
            // The older half goes at once, so that this is rare.
            let mut times: Vec<_> = contacts.values().map(|(since, _)| *since).collect();
            let median = *times.select_nth_unstable(CONTACT_COUNT_MAX / 2).1;
            contacts.retain(|_, (since, _)| *since > median);
        }
    }
}

impl Address {
    pub(super) fn contact(&self, name: &str) -> Contact {
        let host = self.host.trim_matches(['[', ']']).into();
        Contact { host, port: self.port, name: Some(name.into()), descriptor: None }
    }
}
