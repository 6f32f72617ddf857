//! The HTTP endpoints of Mooncake's master.

use super::{drain_jobs, events, metrics};
use crate::{
    http::{Guard, as_json},
    status,
    text::plain,
};
use axum::{
    Router,
    extract::{Query, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use indicatif::HumanBytes;
use kvferry_store::{ErrorKind, Master, Tenant, internal::SegmentSummary};
use serde_json::{Map, Value, json};
use std::{collections::HashMap, fmt::Write, sync::Arc};
use tokio::task::spawn_blocking;

type Shared = State<Arc<Master>>;
type Parameters = Query<HashMap<String, String>>;
type Answer = Result<Response, (StatusCode, String)>;

pub(super) fn router(
    master: Arc<Master>,
    guard: &Arc<Guard>,
    events: Arc<events::Counts>,
) -> Router {
    let private = drain_jobs::router(master.clone())
        .route("/api/v1/remove_all", post(remove_all))
        .route("/get_all_keys", get(all_keys))
        .route("/query_key", get(key))
        .route("/batch_query_keys", get(keys));
    guard
        .protect(private)
        .route("/health", get(health))
        .route("/role", get(role))
        .route("/ha_status", get(async |State(master): Shared| state_in(master.status().epoch)))
        .route("/leader", get(leader))
        .route("/kv_events/status", get(async move || as_json(&events.to_json())))
        .route("/get_segments_detail", get(segments_in_detail))
        .route("/api/v1/segments/status", get(segment_status))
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
        "ha_state": state_in(epoch),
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

fn state_in(epoch: Option<u64>) -> &'static str {
    if epoch.is_some() { "serving" } else { "standby" }
}

async fn leader(State(master): Shared) -> Response {
    let leader = master.leader();
    as_json(
        &json!({"present": leader.is_some(), "leader_address": leader, "view_version": master.status().epoch}),
    )
}

async fn segments_in_detail(State(master): Shared) -> Answer {
    let describe = |segment: &SegmentSummary| {
        let SegmentSummary { name, engine, capacity_bytes, used_bytes, .. } = segment;
        json!({
            "segment_name": name,
            "te_endpoint": engine,
            "status": status_of(segment).1,
            "size_bytes": capacity_bytes,
            "size_human": HumanBytes(*capacity_bytes).to_string(),
            "allocator_used_bytes": used_bytes,
            "allocator_capacity_bytes": capacity_bytes,
            "allocator_usage_percent": 100.0 * *used_bytes as f64 / *capacity_bytes as f64,
        })
    };
    let segments: Vec<_> = segments(&master)?.iter().map(describe).collect();
    Ok(as_json(&json!({"total_segments": segments.len(), "segments": segments})))
}

async fn segment_status(State(master): Shared, parameters: Parameters) -> Answer {
    let (name, segments) = (parameter(&parameters, "segment")?, segments(&master)?);
    let (status, status_name) =
        segments.iter().find(|it| it.name == name).map(status_of).ok_or_else(no_segment)?;
    Ok(as_json(&json!({
        "success": true,
        "segment": name,
        "status": status,
        "status_name": status_name,
        "error_code": 0,
        "error_message": "",
    })))
}

fn segments(master: &Master) -> Result<Vec<SegmentSummary>, (StatusCode, String)> {
    let summary =
        master.summary().map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")));
    Ok(summary?.segments)
}

/// Mooncake's number and name for the state of a segment.
fn status_of(segment: &SegmentSummary) -> (u8, &'static str) {
    segment.drain.map_or((1, "OK"), |it| if it.is_over { (3, "DRAINED") } else { (2, "DRAINING") })
}

fn no_segment() -> (StatusCode, String) {
    (StatusCode::NOT_FOUND, "no segment has this name\n".into())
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

/// With no `tenant_id`, this removes the objects of every tenant.
async fn remove_all(State(master): Shared, parameters: Parameters) -> Answer {
    let force = parameters.get("force").is_some_and(|it| it == "true" || it == "1");
    let tenants = match parameters.get("tenant_id").filter(|name| !name.is_empty()) {
        Some(_) => vec![tenant(&parameters)?],
        None => {
            let others =
                master.status().tenants.into_iter().filter_map(|it| Tenant::new(&it.name).ok());
            others.filter(|it| *it != Tenant::default()).chain([Tenant::default()]).collect()
        }
    };
    // A removal waits for the holders, which takes a client's connection.
    let address = master.address().to_string();
    let remove = move |tenant| {
        anyhow::Ok(status::connect_as(&address, tenant)?.remove_matching(None, force)?)
    };
    let count: u64 = apart(move || tenants.into_iter().map(remove).sum()).await?;
    Ok(as_json(&json!({"success": true, "removed_count": count})))
}

async fn all_keys(State(master): Shared, parameters: Parameters) -> Answer {
    let tenant = tenant(&parameters)?;
    let list = move || {
        let mut lines = String::new();
        master.for_each_key(&tenant, |key| add_line(&mut lines, &String::from_utf8_lossy(key)))?;
        Ok(lines)
    };
    Ok(apart(list).await?.into_response())
}

/// Runs `work`, which takes long, while the other routes go on answering.
async fn apart<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T, (StatusCode, String)> {
    let result = spawn_blocking(work).await.unwrap_or_else(|error| Err(error.into()));
    result.map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}\n")))
}

async fn segment(State(master): Shared, parameters: Parameters) -> Answer {
    let (name, status) = (parameter(&parameters, "segment")?, master.status());
    let found = status.segments.iter().find(|segment| segment.name == name);
    let found = found.ok_or_else(no_segment)?;
    let mut lines = String::new();
    add_line(&mut lines, name);
    let _ = write!(lines, "Used(bytes): {}\nCapacity(bytes) : {}\n", found.used, found.len);
    Ok(lines.into_response())
}

async fn key(State(master): Shared, parameters: Parameters) -> Answer {
    Ok(match locate(&master, &tenant(&parameters)?, parameter(&parameters, "key")?) {
        Ok(replicas) => as_json(&json!({"success": true, "data": replicas})),
        Err((code, name)) => {
            let body = json!({"success": false, "error_code": code, "error_message": name});
            (StatusCode::NOT_FOUND, as_json(&body)).into_response()
        }
    })
}

async fn keys(State(master): Shared, parameters: Parameters) -> Answer {
    let tenant = tenant(&parameters)?;
    let describe = |key: &str| match locate(&master, &tenant, key) {
        Ok(replicas) => (key.into(), json!({"ok": true, "values": replicas})),
        Err((_, name)) => (key.into(), json!({"ok": false, "error": name})),
    };
    let data: Map<_, _> = parameter(&parameters, "keys")?.split(',').map(describe).collect();
    Ok(as_json(&json!({"success": true, "data": data})))
}

fn locate(master: &Master, tenant: &Tenant, key: &str) -> Result<Vec<Value>, (i32, &'static str)> {
    let object = master.locate_for(tenant, key.as_bytes()).map_err(|error| match error.kind() {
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

fn tenant(parameters: &Parameters) -> Result<Tenant, (StatusCode, String)> {
    let name = parameters.get("tenant_id").map_or("", String::as_str);
    Tenant::new(name).map_err(|error| (StatusCode::BAD_REQUEST, format!("{error}\n")))
}

fn parameter<'a>(parameters: &'a Parameters, name: &str) -> Result<&'a str, (StatusCode, String)> {
    let missing = || (StatusCode::BAD_REQUEST, format!("the query has no {name}\n"));
    parameters.get(name).map(String::as_str).ok_or_else(missing)
}

fn add_line(lines: &mut String, name: &str) {
    lines.extend([&*plain(name), "\n"]);
}
