//! Mooncake's HTTP API. Records expire only on kvferry's own server.

use super::{
    EXPIRES_HEADER, REPLY_LEN_MAX, Request,
    setup::Setup,
    thread::{Connection, Outcome},
};
use crate::http_proof::{CHALLENGE_HEADER, PROOF_HEADER, prove};
use kvferry_os::{
    access::Token,
    sync::{Mutex, Unpoisoned},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{
    Certificate, Client, Identity, Method, Response, StatusCode, Url,
    header::{self, HeaderValue},
    redirect,
};
use std::sync::atomic::{AtomicBool, Ordering};

/// The server in Mooncake's master does not decode a key, so we must escape it as Mooncake does.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IDLE_CONNECTION_COUNT_MAX: usize = 2;
const REASON_LEN_MAX: usize = 256;

pub(super) struct Http {
    client: Client,
    /// All of a request's URL but the key.
    url: String,
    login: Option<(String, Option<String>)>,
    token: Option<Token>,
    /// The server's latest challenge, if the server is kvferry's and has a token.
    challenge: Mutex<Option<HeaderValue>>,
    /// Whether to renew records. That stops once the server has shown that it is not kvferry's.
    renews: AtomicBool,
}

impl Connection for Http {
    async fn open(setup: &Setup, server: &(String, u16)) -> Outcome<Self> {
        // A proxy that is set for the internet would not reach a cluster's own service.
        let mut builder = Client::builder()
            .no_proxy()
            .redirect(redirect::Policy::none())
            .pool_max_idle_per_host(IDLE_CONNECTION_COUNT_MAX);
        match &setup.tls {
            // Otherwise the system's certificates would be loaded, and the system may have none.
            None => builder = builder.tls_certs_only([]),
            Some(tls) => {
                if let Some(pem) = &tls.authorities {
                    builder = builder.tls_certs_only(Certificate::from_pem_bundle(pem)?);
                }
                if let Some((certificate, key)) = &tls.identity {
                    builder =
                        builder.identity(Identity::from_pem(&[&key[..], certificate].concat())?);
                }
            }
        }
        let glue = if setup.path.contains('?') { '&' } else { '?' };
        let has_login = setup.username.is_some() || setup.password.is_some();
        let login = (setup.username.clone().unwrap_or_default(), setup.password.clone());
        Ok(Self {
            client: builder.build()?,
            url: format!("{}{}{glue}key=", setup.origin(server), setup.path),
            login: has_login.then_some(login),
            token: setup.token.clone(),
            challenge: Mutex::default(),
            renews: true.into(),
        })
    }

    async fn perform(&self, request: &Request) -> Outcome<Option<Vec<u8>>> {
        match request {
            Request::Get(key) | Request::GetOwn(key) => {
                return self.unless_missing(Method::GET, key).await;
            }
            Request::Put(key, value) => {
                let mut response = self.send(Method::PUT, key, value).await?;
                // The servers do not overwrite such a key.
                if response.status() == StatusCode::BAD_REQUEST && key.contains("rpc_meta") {
                    self.unless_missing(Method::DELETE, key).await?;
                    response = self.send(Method::PUT, key, value).await?;
                }
                self.renews
                    .store(response.headers().contains_key(EXPIRES_HEADER), Ordering::Relaxed);
                body(response).await?;
            }
            Request::Renew(keys) => {
                for key in keys.iter().filter(|_| self.renews.load(Ordering::Relaxed)) {
                    // A record that has expired is noticed, and published again, in the next round.
                    self.send(Method::PATCH, key, &[]).await?;
                }
            }
            Request::Remove(key) => _ = self.unless_missing(Method::DELETE, key).await?,
            Request::Elect(..) => Err("it holds no elections")?,
        }
        Ok(None)
    }
}

impl Http {
    async fn unless_missing(&self, method: Method, key: &str) -> Outcome<Option<Vec<u8>>> {
        match self.send(method, key, &[]).await? {
            response if response.status() == StatusCode::NOT_FOUND => Ok(None),
            response => body(response).await.map(Some),
        }
    }

    async fn send(&self, method: Method, key: &str, value: &[u8]) -> Outcome<Response> {
        let response = self.send_once(method.clone(), key, value).await?;
        // We had no challenge yet, or an old one.
        let may_prove = self.token.is_some() && response.headers().contains_key(CHALLENGE_HEADER);
        if may_prove && response.status() == StatusCode::FORBIDDEN {
            return self.send_once(method, key, value).await;
        }
        Ok(response)
    }

    async fn send_once(&self, method: Method, key: &str, value: &[u8]) -> Outcome<Response> {
        let url = Url::parse(&format!("{}{}", self.url, utf8_percent_encode(key, ESCAPED)))?;
        let challenge = self.challenge.lock().unpoisoned().clone();
        // An empty proof asks for a challenge.
        let proof = self.token.as_ref().map(|token| {
            let answer =
                |it: HeaderValue| prove(token, it.as_bytes(), method.as_str(), url.query()?);
            challenge.and_then(answer).unwrap_or_default()
        });
        let mut request = self.client.request(method, url);
        if let Some(proof) = proof {
            request = request.header(PROOF_HEADER, proof);
        }
        if !value.is_empty() {
            request = request.header(EXPIRES_HEADER, "1");
            request = request.header(header::CONTENT_TYPE, "application/json").body(value.to_vec());
        }
        if let Some((username, password)) = &self.login {
            request = request.basic_auth(username, password.as_ref());
        }
        let response = request.send().await.map_err(reqwest::Error::without_url)?;
        *self.challenge.lock().unpoisoned() = response.headers().get(CHALLENGE_HEADER).cloned();
        Ok(response)
    }
}

async fn body(mut response: Response) -> Outcome<Vec<u8>> {
    match response.status() {
        status if status.is_success() => {}
        status @ (StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED) => {
            let remedy = "check the path, usually /metadata, and for etcd use etcd://";
            Err(format!("it answers {status}; {remedy}"))?
        }
        status @ StatusCode::FORBIDDEN => {
            let reason = response.chunk().await.ok().flatten().unwrap_or_default();
            let reason = String::from_utf8_lossy(&reason[..reason.len().min(REASON_LEN_MAX)]);
            Err(format!("it answers {status}: {}", reason.trim()))?
        }
        status => Err(format!("it answers {status}"))?,
    }
    let mut value = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        value.extend_from_slice(&chunk);
        if value.len() > REPLY_LEN_MAX {
            Err(format!("a value is above the limit of {REPLY_LEN_MAX} bytes"))?;
        }
    }
    Ok(value)
}
