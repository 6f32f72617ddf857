//! Mooncake's HTTP metadata API, on a table in memory.

use crate::http::Guard;
use axum::{
    Router,
    body::Bytes,
    extract::{DefaultBodyLimit, FromRequestParts, Query, State},
    http::{StatusCode, header, request::Parts},
    response::IntoResponse,
    routing::get,
};
use std::{collections::HashMap, sync::Arc};
use tokio::sync::Mutex;

const VALUE_LEN_MAX: usize = 64 << 20;
const TABLE_LEN_MAX: usize = 1 << 30;
/// What a record takes besides its key and its value, roughly.
const RECORD_OVERHEAD: usize = 128;

type Answer = (StatusCode, &'static str);
const NOT_FOUND: Answer = (StatusCode::NOT_FOUND, "metadata not found");

type Shared = State<Arc<Mutex<Table>>>;

#[derive(Default)]
struct Table {
    values: HashMap<String, Bytes>,
    len: usize,
}

pub(crate) fn router(guard: &Arc<Guard>) -> Router {
    guard
        .protect(Router::new().route("/metadata", get(read).put(write).delete(remove)))
        .route("/health", get("OK"))
        .layer(DefaultBodyLimit::max(VALUE_LEN_MAX))
        .with_state(Arc::default())
}

async fn read(State(table): Shared, Key(key): Key) -> Result<impl IntoResponse, Answer> {
    let value = table.lock().await.values.get(&key).cloned().ok_or(NOT_FOUND)?;
    Ok(([(header::CONTENT_TYPE, "application/json")], value))
}

async fn write(State(table): Shared, Key(key): Key, value: Bytes) -> Answer {
    let mut table = table.lock().await;
    let earlier = table.values.get(&key);
    let len = table.len + record_len(&key, &value) - earlier.map_or(0, |old| record_len(&key, old));
    // Mooncake's engines notice by this refusal that their name is taken.
    match earlier.filter(|_| key.contains("rpc_meta")) {
        Some(earlier) if *earlier == value => (StatusCode::OK, "metadata unchanged"),
        Some(_) => (StatusCode::BAD_REQUEST, "Duplicate rpc_meta key not allowed"),
        None if len > TABLE_LEN_MAX => {
            (StatusCode::INSUFFICIENT_STORAGE, "the 1 GiB table is full")
        }
        None => {
            // The value is copied, since it may be a small part of the connection's buffer.
            table.values.insert(key, Bytes::copy_from_slice(&value));
            table.len = len;
            (StatusCode::OK, "metadata updated")
        }
    }
}

async fn remove(State(table): Shared, Key(key): Key) -> Answer {
    let mut table = table.lock().await;
    let Some(value) = table.values.remove(&key) else { return NOT_FOUND };
    table.len -= record_len(&key, &value);
    (StatusCode::OK, "metadata deleted")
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
