//! The metrics of this process's engines, for Prometheus.

mod families;

use crate::{daemon, http};
use anyhow::{Context, Result};
use axum::{Router, http::header, routing::get};
use kvferry::{Engine, internal::metrics_address};
use kvferry_os::{panic::spawn, process::PerProcess, sync::Unpoisoned};
use prometheus::{TEXT_FORMAT, TextEncoder};
use std::{
    future::pending,
    net::TcpListener,
    sync::{Arc, Mutex, Weak},
};
use tokio::runtime;

/// The processes of one server share their settings, and so each takes the next port that is free.
const PORT_COUNT: u16 = 64;
/// The exporter keeps few connections, since their fds are the application's.
const CONNECTION_COUNT_MAX: usize = 32;

static STATE: PerProcess<Mutex<State>> = PerProcess::new(Mutex::default);

#[derive(Default)]
struct State {
    engines: Vec<Weak<Engine>>,
    has_tried_to_serve: bool,
}

/// Adds an engine to [`metrics_text`], and serves that if `KVFERRY_METRICS` asks for it. Fails only
/// if that setting is malformed. A process's first engine also warns of Mooncake's variables that
/// have no effect.
pub fn export_metrics(engine: Engine) -> kvferry::Result<Arc<Engine>> {
    crate::unused::warn(&[]);
    let (address, engine) = (metrics_address()?, Arc::new(engine));
    let mut state = STATE.lock().unpoisoned();
    state.engines.retain(|other| other.strong_count() > 0);
    state.engines.push(Arc::downgrade(&engine));
    if let Some((host, port)) = address.filter(|_| !state.has_tried_to_serve) {
        state.has_tried_to_serve = true;
        serve(&host, port).unwrap_or_else(|e| log::warn!("KVFERRY_METRICS has no effect: {e:#}"));
    }
    Ok(engine)
}

/// The metrics of this process's engines, in Prometheus's text format.
pub fn metrics_text() -> String {
    let engines = STATE.lock().unpoisoned().engines.clone();
    let mut families = families::Families::default();
    // The latest engine goes first, since one that is closed may have had its name.
    engines.iter().rev().filter_map(Weak::upgrade).for_each(|engine| families.add(&engine));
    TextEncoder.encode_to_string(&families.finish()).expect("each family has a name and a metric")
}

fn serve(host: &str, first: u16) -> Result<()> {
    let (ip, last) = (daemon::address(host, first)?.ip(), first.saturating_add(PORT_COUNT - 1));
    let bind = |port| TcpListener::bind((ip, port));
    let listener = (first..last).find_map(|port| bind(port).ok()).map_or_else(|| bind(last), Ok);
    let listener =
        listener.with_context(|| format!("cannot listen on ports {first} to {last} of {ip}"))?;
    log::info!("serving http://{}/metrics", listener.local_addr()?);
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let page = async || ([(header::CONTENT_TYPE, TEXT_FORMAT)], metrics_text());
    let routes = Router::new().route("/metrics", get(page));
    http::serve(&runtime, listener, routes, CONNECTION_COUNT_MAX)?;
    spawn("kvferry-metrics", move || runtime.block_on(pending::<()>()))?;
    Ok(())
}
