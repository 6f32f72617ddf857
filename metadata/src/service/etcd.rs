//! etcd. An engine's keys are attached to one lease.

use super::{
    ElectionOp, RECORD_LIFETIME, REPLY_LEN_MAX, Request,
    setup::Setup,
    thread::{Connection, Failure, Outcome},
};
use etcdrs::{
    Client, GetErrorKind, GrantLeaseErrorKind, LeaseId, OperationError, PutErrorKind,
    client::{
        Delete, Get, Put, TransactionCheck as Check,
        TransactionCheckOp::{Equal, Less},
    },
};
use futures_util::StreamExt;
use std::{error::Error, time::Duration};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

pub(super) struct Etcd {
    client: Client,
    /// Chosen by us, so that it is the same on every connection.
    lease: LeaseId,
}

impl Connection for Etcd {
    async fn open(setup: &Setup, server: &(String, u16)) -> Outcome<Self> {
        let lease = lease_of(setup.instance)?;
        let client = client(setup, server)?;
        // A read needs a quorum, so a member that is cut off from the others does not answer.
        match (client.get("mooncake/").await, &setup.username) {
            (Ok(_), _) => {}
            (Err(error), _) if error.kind() != GetErrorKind::Authentication => Err(plain(error))?,
            // Either the login has failed, which the client hides, or this user may not read this
            // key. Logging in again tells which.
            (Err(_), Some(_)) => _ = client.authenticate().await.map_err(plain)?,
            (Err(_), None) => {}
        }
        Ok(Self { client, lease })
    }

    async fn perform(&self, request: &Request) -> Outcome<Option<Vec<u8>>> {
        match request {
            Request::Get(key) | Request::GetOwn(key) => {
                let record = self.client.get(key).await.map_err(plain)?.into_record();
                return Ok(record.map(|record| record.value().to_vec()));
            }
            Request::Put(key, value) => self.put(key, [value, &b"\n"[..]].concat()).await?,
            Request::Renew(_) => _ = self.renew(self.lease).await?,
            Request::Remove(key) => _ = self.client.delete(key).await.map_err(plain)?,
            Request::Elect(lease, op) => {
                return Ok(self.elect(lease_of(*lease)?, op).await?.then(Vec::new));
            }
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
        self.grant(self.lease, RECORD_LIFETIME).await?;
        put().await.map(drop).map_err(plain)
    }

    async fn grant(&self, lease: LeaseId, lifetime: Duration) -> Outcome<()> {
        match self.client.grant_lease().lease_id(lease).ttl(lifetime).await {
            Err(error) if error.kind() != GrantLeaseErrorKind::LeaseExists => Err(plain(error)),
            _ => Ok(()),
        }
    }

    /// Whether the lease still ran.
    async fn renew(&self, lease: LeaseId) -> Outcome<bool> {
        let mut keeper = self.client.lease_keeper();
        keeper.keep_alive(lease);
        let reply = keeper.next().await.ok_or("the lease was not renewed")?.map_err(plain)?;
        Ok(reply.info().ttl.is_some())
    }

    async fn elect(&self, lease: LeaseId, op: &ElectionOp) -> Outcome<bool> {
        match op {
            ElectionOp::Claim { leader, counter, counter_was, serial_key, lifetime } => {
                self.grant(lease, *lifetime).await?;
                let is_unchanged = match counter_was {
                    Some(value) => Check::value(&counter.0, Equal, value.as_str()),
                    None => Check::not_present(&counter.0),
                };
                let claim = self.client.transaction();
                let claim = (claim.when([Check::not_present(&leader.0), is_unchanged]))
                    .and_then_do(Put::new(&leader.0).value(leader.1.as_str()).lease(lease))
                    .and_then_do(Put::new(&counter.0).value(counter.1.as_str()))
                    .and_then_do(Put::new(serial_key).value(&*padded(0)));
                // The claim may repeat one whose reply was lost.
                Ok(claim.commit().await.map_err(plain)?.succeeded()
                    || self.holds(lease, &leader.0).await?)
            }
            ElectionOp::Write { leader_key, serial: (serial_key, serial), entry: (key, value) } => {
                let write = self.client.transaction().when([
                    Check::lease(leader_key, Equal, Some(lease)),
                    Check::value(serial_key, Less, &*padded(serial + 1)),
                ]);
                let write = write.and_then_do(Put::new(serial_key).value(&*padded(*serial)));
                let write = match value {
                    Some(value) => write.and_then_do(Put::new(key).value(&**value)),
                    None => write.and_then_do(Delete::new(key)),
                };
                Ok(write.commit().await.map_err(plain)?.succeeded())
            }
            ElectionOp::Keep(key) => Ok(self.renew(lease).await? && self.holds(lease, key).await?),
            ElectionOp::Resign => {
                self.client.revoke_lease(lease).await.map(|_| true).map_err(plain)
            }
        }
    }

    async fn holds(&self, lease: LeaseId, key: &str) -> Outcome<bool> {
        let check = self.client.transaction().when([Check::lease(key, Equal, Some(lease))]);
        // With nothing to do, a member would answer from its own copy, and ask no quorum.
        Ok(check.and_then_do(Get::new(key)).commit().await.map_err(plain)?.succeeded())
    }
}

/// etcd compares values as text.
fn padded(number: u64) -> String {
    format!("{number:020}")
}

/// The low 62 bits of `number`, made into an id that is positive and not zero.
fn lease_of(number: u64) -> Outcome<LeaseId> {
    Ok(LeaseId::new((number << 2 >> 1 | 1).cast_signed()).ok_or("no lease")?)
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
