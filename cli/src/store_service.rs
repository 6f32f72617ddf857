//! `python -m mooncake.mooncake_store_service`: a node, with Mooncake's REST API for its keys.

use crate::{
    daemon::{self, Daemon},
    http::{Guard, as_json},
    node::{self, Node, Settings},
    store_settings, unused,
};
use anyhow::{Context, Result};
use axum::{
    Router,
    body::Bytes,
    extract::{DefaultBodyLimit, Path, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{delete, get, post, put},
};
use kvferry_store::Store;
use serde::Deserialize;
use serde_json::json;
use std::{path::PathBuf, sync::Arc};

const BODY_LEN_MAX: usize = 100 << 20;
const MISSING_ROUTES: [&str; 6] =
    ["mount", "mount_shm", "reconfigure", "unmount", "unmount_local_disk", "unmount_shm"];

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The settings [default: the file of MOONCAKE_CONFIG_PATH, or else MOONCAKE_MASTER and the
    /// like]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// A setting that wins over those
    #[arg(short = 'D', long, value_name = "NAME=VALUE")]
    define: Vec<String>,

    /// The port of the REST API
    #[arg(long, default_value_t = 8080)]
    port: u16,

    /// The service waits for its master for as long as that takes
    #[arg(long, hide = true)]
    max_wait_time: Option<f64>,
}

#[derive(Deserialize)]
struct Entry {
    key: String,
    value: String,
}

type Shared = State<Arc<Store>>;

/// Serves until SIGINT or SIGTERM.
pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    unused::warn(&Vec::from_iter(arguments.max_wait_time.map(|_| "max-wait-time".into())));
    let daemon = Daemon::start()?;
    let file = arguments
        .config
        .clone()
        .or(store_settings::variable("MOONCAKE_CONFIG_PATH").map(PathBuf::from));
    let mut settings = Settings::read(file.as_deref())?;
    for definition in &arguments.define {
        let (name, value) = definition.split_once('=').context("-D needs NAME=VALUE")?;
        settings.set(name.trim(), value)?;
    }
    let Some(node) = Node::start(&daemon, &settings, &node::Arguments::default())? else {
        return Ok(());
    };
    let routes =
        Guard::new()?.protect(api()).with_state(node.store.clone()).merge(node.health.routes());
    let address = daemon.serve_http("0.0.0.0", arguments.port, routes)?;
    daemon::announce(format_args!("Serving http://{address}/api"))?;
    node.serve(&daemon);
    Ok(())
}

fn api() -> Router<Arc<Store>> {
    let missing = async || {
        failure(
            StatusCode::NOT_IMPLEMENTED,
            "this route is not provided; start a node for each segment",
        )
    };
    let routes = Router::new()
        .route("/api/put", put(put_value))
        .route("/api/get/{key}", get(get_value))
        .route("/api/exist/{key}", get(exists))
        .route("/api/remove/{key}", delete(remove))
        .route("/api/remove_all", delete(remove_all));
    let routes = MISSING_ROUTES
        .iter()
        .fold(routes, |routes, name| routes.route(&format!("/api/{name}"), post(missing)));
    routes.layer(DefaultBodyLimit::max(BODY_LEN_MAX))
}

async fn put_value(State(store): Shared, body: Bytes) -> Response {
    let Ok(Entry { key, value }) = serde_json::from_slice(&body) else {
        return failure(StatusCode::BAD_REQUEST, "Missing key or value");
    };
    call(move || store.put(key, value.as_bytes()).map(|_| as_json(&json!({"status": "success"}))))
        .await
}

async fn get_value(State(store): Shared, Path(key): Path<String>) -> Response {
    let missing = || failure(StatusCode::NOT_FOUND, "Key not found");
    call(move || Ok(store.get(key)?.map_or_else(missing, IntoResponse::into_response))).await
}

async fn exists(State(store): Shared, Path(key): Path<String>) -> Response {
    call(move || Ok(as_json(&json!({"exists": store.exists(&[key])? == [true]})))).await
}

async fn remove(State(store): Shared, Path(key): Path<String>) -> Response {
    call(move || {
        store.remove(&[key], false)?.remove(0).map(|()| as_json(&json!({"status": "success"})))
    })
    .await
}

async fn remove_all(State(store): Shared) -> Response {
    let reply = |count| as_json(&json!({"status": format!("success removed {count} keys")}));
    call(move || store.remove_matching(None, false).map(reply)).await
}

async fn call(work: impl FnOnce() -> kvferry_store::Result<Response> + Send + 'static) -> Response {
    match tokio::task::spawn_blocking(work).await {
        Ok(Ok(response)) => response,
        Ok(Err(error)) => failure(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
        Err(_) => failure(StatusCode::SERVICE_UNAVAILABLE, "the service is stopping"),
    }
}

fn failure(status: StatusCode, cause: &str) -> Response {
    (status, as_json(&json!({"error": cause}))).into_response()
}
