//! etcd. An engine's keys hang on one lease.

use super::{
    RECORD_LIFETIME, REPLY_LEN_MAX, Request,
    driver::{Connection, Failure, Outcome},
    setup::Setup,
};
use etcdrs::{Client, GetErrorKind, GrantLeaseErrorKind, LeaseId, OperationError, PutErrorKind};
use futures_util::StreamExt;
use std::error::Error;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

pub(super) struct Etcd {
    client: Client,
    /// Chosen by us, so that it is the same on every connection.
    lease: LeaseId,
}

impl Connection for Etcd {
    async fn open(setup: &Setup, server: &(String, u16)) -> Outcome<Self> {
        let lease = LeaseId::new((setup.instance >> 1 | 1).cast_signed()).ok_or("no lease")?;
        let client = client(setup, server)?;
        // A read needs a quorum, so a member that is cut off from the others does not answer.
        match (client.get("mooncake/").await, &setup.username) {
            (Ok(_), _) => {}
            (Err(error), _) if error.kind() != GetErrorKind::Authentication => Err(plain(error))?,
            // The client hides a failed login. After a good one, only this key is out of bounds.
            (Err(_), Some(_)) => _ = client.authenticate().await.map_err(plain)?,
            (Err(_), None) => {}
        }
        Ok(Self { client, lease })
    }

    async fn perform(&self, request: &Request) -> Outcome<Option<Vec<u8>>> {
        match request {
            Request::Get(key) => {
                let record = self.client.get(key).await.map_err(plain)?.into_record();
                return Ok(record.map(|record| record.value().to_vec()));
            }
            Request::Put(key, value) => self.put(key, [value, &b"\n"[..]].concat()).await?,
            Request::Renew(_) => {
                let mut keeper = self.client.lease_keeper();
                keeper.keep_alive(self.lease);
                keeper.next().await.ok_or("the lease was not renewed")?.map_err(plain)?;
            }
            Request::Remove(key) => _ = self.client.delete(key).await.map_err(plain)?,
        }
        Ok(None)
    }
}

impl Etcd {
    async fn put(&self, key: &str, value: Vec<u8>) -> Outcome<()> {
        let put = || self.client.put(key).value(&*value).lease(self.lease);
        match put().await {
            Err(error) if error.kind() == PutErrorKind::LeaseNotFound => {}
            result => return result.map(drop).map_err(plain),
        }
        match self.client.grant_lease().lease_id(self.lease).ttl(RECORD_LIFETIME).await {
            Err(error) if error.kind() != GrantLeaseErrorKind::LeaseExists => Err(plain(error)),
            _ => put().await.map(drop).map_err(plain),
        }
    }
}

fn client(setup: &Setup, server: &(String, u16)) -> Outcome<Client> {
    let mut endpoint = Endpoint::from_shared(setup.origin(server))?;
    if let Some(tls) = &setup.tls {
        let mut config = ClientTlsConfig::new().domain_name(&server.0);
        config = match &tls.authorities {
            Some(pem) => config.ca_certificate(Certificate::from_pem(pem)),
            None => config.with_native_roots(),
        };
        if let Some((certificate, key)) = &tls.identity {
            config = config.identity(Identity::from_pem(certificate, key));
        }
        endpoint = endpoint.tls_config(config)?;
    }
    let mut builder = Client::builder().add_endpoint(endpoint).retry_never();
    if let Some(username) = &setup.username {
        builder = builder.credentials(username, setup.password.clone().unwrap_or_default());
    }
    Ok(builder.max_response_size(REPLY_LEN_MAX).build()?)
}

/// A gRPC status prints all its fields. Its root cause, or else its message, says enough.
fn plain(error: impl OperationError) -> Failure {
    match error.grpc_status() {
        Some(status) => std::iter::successors(status.source(), |&cause| cause.source())
            .last()
            .map_or_else(|| status.message().into(), |root| root.to_string().into()),
        None => error.to_string().into(),
    }
}
