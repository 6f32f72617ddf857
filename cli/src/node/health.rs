//! A node's routes for probes and for Prometheus. They answer from its start to its end.

use crate::metrics_text;
use axum::{Router, extract::State, http::StatusCode, routing::get};
use kvferry_store::Store;
use std::sync::{
    Arc, OnceLock, Weak,
    atomic::{AtomicBool, Ordering},
};
use tokio::task::spawn_blocking;

type Answer = (StatusCode, &'static str);

#[derive(Default)]
pub(crate) struct Health {
    store: OnceLock<Weak<Store>>,
    is_stopping: AtomicBool,
}

impl Health {
    pub(super) fn mark_joined(&self, store: &Arc<Store>) {
        _ = self.store.set(Arc::downgrade(store));
    }

    pub(super) fn mark_stopping(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
    }

    pub(crate) fn routes(self: &Arc<Self>) -> Router {
        let route = |check: fn(&Self) -> Answer| {
            get(async move |State(health): State<Arc<Self>>| {
                spawn_blocking(move || check(&health)).await.unwrap_or(unavailable("stopping\n"))
            })
        };
        Router::new()
            // This one does not depend on the master: to restart a node for its master's outage
            // would lose its objects.
            .route("/livez", get(async || "ok\n"))
            .route("/readyz", route(Self::readiness))
            .route("/health", route(Self::mooncakes_health))
            .route("/metrics", get(async || metrics_text()))
            .with_state(self.clone())
    }

    fn store(&self) -> Option<Arc<Store>> {
        self.store.get()?.upgrade()
    }

    fn readiness(&self) -> Answer {
        match self.store() {
            _ if self.is_stopping.load(Ordering::Relaxed) => unavailable("stopping\n"),
            None => unavailable("starting\n"),
            Some(store) if store.ping().is_err() => unavailable("the master does not answer\n"),
            Some(store) if !store.is_in_pool() => unavailable("joining the pool\n"),
            Some(_) => (StatusCode::OK, "ok\n"),
        }
    }

    fn mooncakes_health(&self) -> Answer {
        match self.store().map(|store| store.ping()) {
            Some(Ok(())) => (StatusCode::OK, r#"{"status":"healthy","code":0}"#),
            None => unavailable(r#"{"status":"not_initialized","code":1}"#),
            Some(Err(_)) => unavailable(r#"{"status":"master_unreachable","code":2}"#),
        }
    }
}

fn unavailable(body: &'static str) -> Answer {
    (StatusCode::SERVICE_UNAVAILABLE, body)
}
