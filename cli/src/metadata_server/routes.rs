//! Mooncake's HTTP metadata API, on a table in memory. A kvferry engine's records also expire, as
//! they do in etcd, unless it renews them.

use crate::http::Guard;
use axum::{
    Router,
    body::Bytes,
    extract::{DefaultBodyLimit, FromRequestParts, Query, State},
    http::{HeaderMap, StatusCode, header, request::Parts},
    response::IntoResponse,
    routing::get,
};
use kvferry_metadata::{EXPIRES_HEADER, RECORD_LIFETIME};
use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Instant,
};
use tokio::sync::{Mutex, MutexGuard};

const VALUE_LEN_MAX: usize = 64 << 20;
const TABLE_LEN_MAX: usize = 1 << 30;
/// What a record takes besides its key and its value, roughly.
const RECORD_OVERHEAD: usize = 128;

type Answer = (StatusCode, &'static str);
const NOT_FOUND: Answer = (StatusCode::NOT_FOUND, "metadata not found");

type Shared = State<Arc<Mutex<Table>>>;

#[derive(Default)]
struct Table {
    /// Each value, with when it expires.
    values: HashMap<String, (Bytes, Option<Instant>)>,
    expiries: BTreeSet<(Instant, String)>,
    len: usize,
}

pub(crate) fn router(guard: &Arc<Guard>) -> Router {
    guard
        .protect(Router::new().route("/metadata", get(read).put(write).patch(renew).delete(remove)))
        .route("/health", get("OK"))
        .layer(DefaultBodyLimit::max(VALUE_LEN_MAX))
        .with_state(Arc::default())
}

async fn read(State(table): Shared, Key(key): Key) -> Result<impl IntoResponse, Answer> {
    let (value, _) = current(&table).await.values.get(&key).cloned().ok_or(NOT_FOUND)?;
    Ok(([(header::CONTENT_TYPE, "application/json")], value))
}

/// The header in the reply tells a kvferry engine that it has to renew its records.
async fn write(
    State(table): Shared,
    Key(key): Key,
    headers: HeaderMap,
    value: Bytes,
) -> impl IntoResponse {
    let mut table = current(&table).await;
    let earlier = table.values.get(&key).map(|(value, _)| value);
    let len = table.len + record_len(&key, &value) - earlier.map_or(0, |old| record_len(&key, old));
    // Mooncake's engines notice by this refusal that their name is taken.
    let answer = match earlier.filter(|_| key.contains("rpc_meta")).map(|earlier| *earlier == value)
    {
        Some(false) => (StatusCode::BAD_REQUEST, "Duplicate rpc_meta key not allowed"),
        None if len > TABLE_LEN_MAX => {
            (StatusCode::INSUFFICIENT_STORAGE, "the 1 GiB table is full")
        }
        is_unchanged => {
            // The value is copied, since it may be a small part of the connection's buffer.
            table.insert(key, Bytes::copy_from_slice(&value), headers.contains_key(EXPIRES_HEADER));
            (
                StatusCode::OK,
                if is_unchanged.is_some() { "metadata unchanged" } else { "metadata updated" },
            )
        }
    };
    ([(EXPIRES_HEADER, "1")], answer)
}

async fn renew(State(table): Shared, Key(key): Key) -> Answer {
    let mut table = current(&table).await;
    let Some((value, expiry)) = table.values.get(&key).cloned() else { return NOT_FOUND };
    table.insert(key, value, expiry.is_some());
    (StatusCode::OK, "metadata renewed")
}

async fn remove(State(table): Shared, Key(key): Key) -> Answer {
    if current(&table).await.remove(&key) {
        (StatusCode::OK, "metadata deleted")
    } else {
        NOT_FOUND
    }
}

/// The table, less the records that have expired.
async fn current(table: &Mutex<Table>) -> MutexGuard<'_, Table> {
    let (mut table, now) = (table.lock().await, Instant::now());
    while let Some((_, key)) = table.expiries.first().filter(|it| it.0 <= now).cloned() {
        table.remove(&key);
    }
    table
}

impl Table {
    fn insert(&mut self, key: String, value: Bytes, expires: bool) {
        self.remove(&key);
        let expiry = expires.then(|| Instant::now() + RECORD_LIFETIME);
        self.len += record_len(&key, &value);
        self.expiries.extend(expiry.map(|time| (time, key.clone())));
        self.values.insert(key, (value, expiry));
    }

    /// Returns whether the key had a record.
    fn remove(&mut self, key: &str) -> bool {
        let Some((key, (value, expiry))) = self.values.remove_entry(key) else { return false };
        self.len -= record_len(&key, &value);
        if let Some(time) = expiry {
            self.expiries.remove(&(time, key));
        }
        true
    }
}

fn record_len(key: &str, value: &[u8]) -> usize {
    key.len() + value.len() + RECORD_OVERHEAD
}

/// The `key` of a request's query.
struct Key(String);

impl<S: Sync> FromRequestParts<S> for Key {
    type Rejection = Answer;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Answer> {
        let query = Query::<HashMap<String, String>>::try_from_uri(&request.uri).ok();
        let key = query.and_then(|mut query| query.remove("key")).filter(|key| !key.is_empty());
        let key = key.ok_or((StatusCode::BAD_REQUEST, "the query has no key"))?;
        log::debug!("{} {key:?}", request.method);
        Ok(Self(key))
    }
}
