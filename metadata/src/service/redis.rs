//! Redis. Each key has an expiry time.

use super::{
    RECORD_LIFETIME, Request,
    setup::Setup,
    thread::{Connection, Outcome},
};
use redis::{
    AsyncCommands, AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr,
    IntoConnectionInfo, RedisConnectionInfo, TlsCertificates, aio::MultiplexedConnection,
};

pub(super) struct Redis(MultiplexedConnection);

impl Connection for Redis {
    async fn open(setup: &Setup, server: &(String, u16)) -> Outcome<Self> {
        // The client's thread enforces the deadlines, so the library needs none.
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let client = client(setup, server)?;
        match client.get_multiplexed_async_connection_with_config(&config).await {
            Ok(connection) => Ok(Self(connection)),
            // The server's answer goes on to quote the command, and so the password.
            Err(error) if error.to_string().contains("unknown command") => {
                Err("it lacks the AUTH or SELECT command that the settings call for".into())
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn perform(&self, request: &Request) -> Outcome<Option<Vec<u8>>> {
        let (mut connection, seconds) = (self.0.clone(), RECORD_LIFETIME.as_secs());
        match request {
            Request::Get(key) | Request::GetOwn(key) => return Ok(connection.get(key).await?),
            Request::Put(key, value) => {
                let value = [value, &b"\n"[..]].concat();
                let mut set = redis::cmd("SET");
                set.arg(key).arg(value).arg("EX").arg(seconds).exec_async(&mut connection).await?;
            }
            Request::Renew(keys) => {
                let mut pipeline = redis::pipe();
                keys.iter().for_each(|key| _ = pipeline.expire(key, seconds.cast_signed()));
                pipeline.exec_async(&mut connection).await?;
            }
            Request::Remove(key) => connection.del(key).await?,
            Request::Elect(..) => Err("it holds no elections")?,
        }
        Ok(None)
    }
}

fn client(setup: &Setup, (host, port): &(String, u16)) -> Outcome<Client> {
    let mut login = RedisConnectionInfo::default().set_db(setup.redis_database.into());
    if let Some(username) = &setup.username {
        login = login.set_username(username);
    }
    if let Some(password) = &setup.password {
        login = login.set_password(password);
    }
    let (host, port) = (host.clone(), *port);
    let address = match setup.tls {
        Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
        None => ConnectionAddr::Tcp(host, port),
    };
    let info = address.into_connection_info()?.set_redis_settings(login);
    let Some(tls) = &setup.tls else { return Ok(Client::open(info)?) };
    let identity = |(client_cert, client_key)| ClientTlsConfig { client_cert, client_key };
    let client_tls = tls.identity.clone().map(identity);
    Ok(Client::build_with_tls(
        info,
        TlsCertificates { client_tls, root_cert: tls.authorities.clone() },
    )?)
}
