//! Looking peers up in the metadata service.

use super::{
    contacts::{Contacts, PendingLookup},
    records::{self, Address, Keys},
};
use crate::{
    config::{Config, TIMEOUT_MAX},
    control::Contact,
    node::Identity,
};
use kvferry_core::metadata;
use kvferry_hal::{Descriptor, Error, ErrorKind, Lookup, Result};
use kvferry_metadata::Service;
use kvferry_os::executor::{self, Oneshot, Workers};
use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::Waker,
    time::{Duration, Instant},
};

/// How long a slow service may hold up a call to a peer that we remember.
const LOOKUP_WAIT_MAX: Duration = Duration::from_millis(250);

pub(crate) struct Directory {
    pub(super) service: Service,
    pub(super) own_keys: Keys,
    /// How often our own records have vanished, which shows that the service has lost all records.
    pub(super) loss_count: AtomicU64,
    cluster: Option<String>,
    contacts: Contacts,
}

impl Directory {
    pub(crate) fn new(url: metadata::Service<'_>, config: &Config, us: &Identity) -> Result<Self> {
        if ["ram/", "rpc_meta/"].iter().any(|folder| us.name.starts_with(folder)) {
            return Err(Error::invalid("its key would be another engine's; choose another name"));
        }
        let cluster = config.service.cluster.clone();
        Ok(Self {
            service: Service::open(url, &config.login(), us.instance)?,
            own_keys: Keys::new(cluster.as_deref(), &us.name),
            loss_count: AtomicU64::new(0),
            cluster,
            contacts: Contacts::default(),
        })
    }

    pub(crate) fn close(&self) {
        self.service.close();
    }

    /// Runs `attempt` on the remembered contact. If that fails, or a lookup meanwhile finds that
    /// the peer has moved, it runs again on the contact that the service lists, if that is another.
    pub(super) async fn reach<T, F: Future<Output = Result<T>>>(
        self: &Arc<Self>,
        workers: &Workers,
        name: &str,
        freshness: Lookup,
        attempt: impl Fn(Arc<Contact>) -> F,
    ) -> Result<T> {
        let start_lookup = || self.start_lookup(workers, name);
        let lookup = match freshness {
            Lookup::Latest => Some(start_lookup()),
            Lookup::Recent | Lookup::Never => self.contacts.review(name, start_lookup),
        };
        if let Some(PendingLookup { start, answer }) = &lookup {
            let wait_max = if freshness == Lookup::Latest { TIMEOUT_MAX } else { LOOKUP_WAIT_MAX };
            executor::within(wait_max.saturating_sub(start.elapsed()), answer.get()).await;
        }
        let Some(remembered) = self.contacts.get(name) else {
            return attempt(lookup.unwrap_or_else(start_lookup).answer.get().await?).await;
        };
        let stands = |waker: &Waker| {
            lookup.as_ref().is_none_or(|lookup| lookup.answer.poll(waker).is_pending())
                || self.contacts.get(name).is_some_and(|now| now.is_same_engine(&remembered))
        };
        let never = Instant::now() + TIMEOUT_MAX;
        let failure = match executor::as_long_as(never, stands, attempt(remembered.clone())).await {
            Some(Ok(done)) => return Ok(done),
            outcome => outcome.and_then(Result::err),
        };
        match (lookup.unwrap_or_else(start_lookup).answer.get().await, failure) {
            (Ok(listed), Some(failure)) if listed.is_same_engine(&remembered) => Err(failure),
            (Ok(listed), _) => attempt(listed).await,
            (Err(error), Some(failure)) => {
                if (error.kind(), failure.kind()) == (ErrorKind::Unlisted, ErrorKind::Unreachable) {
                    self.contacts.forget(name);
                }
                Err(error.with_hint(format!("where it was: {failure}")))
            }
            (Err(error), None) => Err(error),
        }
    }

    /// The lookup goes on if its caller gives up, and so serves the next call.
    fn start_lookup(self: &Arc<Self>, workers: &Workers, name: &str) -> PendingLookup {
        let (directory, name, (give, answer)) = (self.clone(), name.to_owned(), Oneshot::new());
        workers.spawn(async move { give(directory.look_up(&name).await) });
        PendingLookup { start: Instant::now(), answer }
    }

    async fn look_up(&self, name: &str) -> Result<Arc<Contact>> {
        // When the service loses its records, our listing counts that before it writes ours again.
        // So a lookup during a loss finds either our own records missing, or the count changed.
        let loss_count = || self.loss_count.load(Ordering::SeqCst);
        let earlier_loss_count = loss_count();
        let result = self.fetch(name).await.map(Arc::new);
        match &result {
            Ok(contact) => self.contacts.remember(name, contact.clone(), earlier_loss_count),
            Err(error) if error.kind() == ErrorKind::Unlisted => {
                // A Mooncake peer does not publish again after the service has restarted empty.
                if let Ok(Some(_)) = self.service.get(&self.own_keys.address).await {
                    self.contacts.forget_unless_lost(name, loss_count());
                }
            }
            Err(_) => {}
        }
        result
    }

    async fn fetch(&self, name: &str) -> Result<Contact> {
        let (keys, service) = (Keys::new(self.cluster.as_deref(), name), &self.service);
        let (address, descriptor) = (service.get(&keys.address), service.get(&keys.descriptor));
        let unlisted = |key: &str| {
            let remedy = "the peer needs the same service and MC_METADATA_CLUSTER_ID";
            Error::new(ErrorKind::Unlisted, format!("{service} has no key {key:?}; {remedy}"))
        };
        let address = address.await?.ok_or_else(|| unlisted(&keys.address))?;
        let descriptor = descriptor.await?.ok_or_else(|| unlisted(&keys.descriptor))?;
        let mut descriptor: Descriptor = records::parse(&keys.descriptor, &descriptor)?;
        descriptor.abridge();
        let address: Address = records::parse(&keys.address, &address)?;
        Ok(Contact { descriptor: Some(descriptor), ..address.contact(name) })
    }
}
