//! The HTTP endpoints of Mooncake's master.

use super::{drain_jobs, metrics};
use crate::{http::Guard, text::plain};
use axum::{
    Router,
    extract::{Query, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use kvferry_store::{ErrorKind, Master};
use serde_json::{Map, Value, json};
use std::{collections::HashMap, fmt::Write, sync::Arc};

type Shared = State<Arc<Master>>;
type Parameters = Query<HashMap<String, String>>;
type Answer = Result<Response, (StatusCode, String)>;

pub(super) fn router(master: Master, guard: &Arc<Guard>) -> Router {
    let master = Arc::new(master);
    let private = drain_jobs::router(master.clone())
        .route("/get_all_keys", get(all_keys))
        .route("/query_key", get(key))
        .route("/batch_query_keys", get(keys));
    guard
        .protect(private)
        .route("/health", get(health))
        .route("/role", get(role))
        .route("/metrics", get(metrics))
        .route("/metrics/summary", get(summary))
        .route("/get_all_segments", get(all_segments))
        .route("/query_segment", get(segment))
        .with_state(master)
}

async fn health(State(master): Shared) -> Response {
    let epoch = master.status().epoch;
    as_json(&json!({
        "status": "ok",
        "role": role_in(epoch),
        "ha_state": if epoch.is_some() { "serving" } else { "standby" },
        "service_ready": epoch.is_some(),
        "leader_address": master.leader(),
        "view_version": epoch.unwrap_or(0),
    }))
}

async fn role(State(master): Shared) -> &'static str {
    role_in(master.status().epoch)
}

fn role_in(epoch: Option<u64>) -> &'static str {
    if epoch.is_some() { "leader" } else { "standby" }
}

async fn metrics(State(master): Shared) -> Answer {
    let text = metrics::text(&master.status());
    let text = text.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}

async fn summary(State(master): Shared) -> String {
    let status = master.status();
    let (used, len) = metrics::used_and_len(&status);
    format!(
        "Mem Storage: {used} B / {len} B | Keys: {} (soft-pinned: {}) | Clients: {} | Evicted: {}\n",
        status.object_count,
        status.soft_pinned_count,
        status.segments.len(),
        status.counters.evicted_count,
    )
}

async fn all_segments(State(master): Shared) -> String {
    let mut lines = String::new();
    master.status().segments.iter().for_each(|segment| add_line(&mut lines, &segment.name));
    lines
}

async fn all_keys(State(master): Shared) -> String {
    let mut lines = String::new();
    master.for_each_key(|key| add_line(&mut lines, &String::from_utf8_lossy(key)));
    lines
}

async fn segment(State(master): Shared, parameters: Parameters) -> Answer {
    let (name, status) = (parameter(&parameters, "segment")?, master.status());
    let found = status.segments.iter().find(|segment| segment.name == name);
    let found = found.ok_or((StatusCode::NOT_FOUND, "no segment has this name\n".into()))?;
    let mut lines = String::new();
    add_line(&mut lines, name);
    let _ = write!(lines, "Used(bytes): {}\nCapacity(bytes) : {}\n", found.used, found.len);
    Ok(lines.into_response())
}

async fn key(State(master): Shared, parameters: Parameters) -> Answer {
    Ok(match locate(&master, parameter(&parameters, "key")?) {
        Ok(replicas) => as_json(&json!({"success": true, "data": replicas})),
        Err((code, name)) => {
            let body = json!({"success": false, "error_code": code, "error_message": name});
            (StatusCode::NOT_FOUND, as_json(&body)).into_response()
        }
    })
}

async fn keys(State(master): Shared, parameters: Parameters) -> Answer {
    let describe = |key: &str| match locate(&master, key) {
        Ok(replicas) => (key.into(), json!({"ok": true, "values": replicas})),
        Err((_, name)) => (key.into(), json!({"ok": false, "error": name})),
    };
    let data: Map<_, _> = parameter(&parameters, "keys")?.split(',').map(describe).collect();
    Ok(as_json(&json!({"success": true, "data": data})))
}

fn locate(master: &Master, key: &str) -> Result<Vec<Value>, (i32, &'static str)> {
    let object = master.locate(key.as_bytes()).map_err(|error| match error.kind() {
        ErrorKind::Unfinished => (-703, "REPLICA_IS_NOT_READY"),
        ErrorKind::Transfer => (-800, "TRANSFER_FAIL"),
        _ => (-704, "OBJECT_NOT_FOUND"),
    })?;
    // As in Mooncake, only the replicas in memory are listed.
    let replicas = object.replicas.iter().filter(|it| !it.is_on_disk).map(|replica| {
        json!({
            "size_": object.len,
            "buffer_address_": replica.address.0,
            "protocol_": "tcp",
            "transport_endpoint_": replica.engine,
        })
    });
    Ok(replicas.collect())
}

fn parameter<'a>(parameters: &'a Parameters, name: &str) -> Result<&'a str, (StatusCode, String)> {
    let missing = || (StatusCode::BAD_REQUEST, format!("the query has no {name}\n"));
    parameters.get(name).map(String::as_str).ok_or_else(missing)
}

pub(super) fn as_json(body: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

fn add_line(lines: &mut String, name: &str) {
    lines.extend([&*plain(name), "\n"]);
}
