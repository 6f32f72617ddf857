//! Mooncake's `/api/v1/drain_jobs`. A job is a name for the drains of some segments.

use crate::{drain::progress, http::as_json};
use axum::{
    Router,
    extract::{Query, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use kvferry_os::sync::Unpoisoned;
use kvferry_store::{Error, ErrorKind, Master, internal::DrainSummary};
use serde::Deserialize;
use serde_json::json;
use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::SystemTime,
};

/// Beyond this many jobs, the oldest is forgotten.
const JOB_COUNT_MAX: usize = 1024;

struct Jobs {
    master: Arc<Master>,
    all: Mutex<VecDeque<Job>>,
}

struct Job {
    id: String,
    segments: Vec<String>,
    status: Status,
    progress: DrainSummary,
    /// When the job was created, in milliseconds since 1970.
    created_at: u128,
    updated_at: u128,
}

/// A job's status, with Mooncake's numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Status {
    Running = 2,
    Succeeded,
    Failed,
    Canceled,
}

#[derive(Deserialize)]
struct Order {
    segments: Vec<String>,
    #[serde(default)]
    target_segments: Vec<String>,
}

#[derive(Deserialize)]
struct JobName {
    job_id: String,
}

/// A status, Mooncake's code, and the cause.
struct Failure(StatusCode, i32, String);

pub(super) fn router<S>(master: Arc<Master>) -> Router<S> {
    Router::new()
        .route("/api/v1/drain_jobs", post(create))
        .route("/api/v1/drain_jobs/query", get(query))
        .route("/api/v1/drain_jobs/cancel", post(cancel))
        .with_state(Arc::new(Jobs { master, all: Mutex::default() }))
}

async fn create(State(jobs): State<Arc<Jobs>>, body: String) -> Result<Response, Failure> {
    let Order { segments, target_segments } = serde_json::from_str(&body)
        .map_err(|error| Failure(StatusCode::BAD_REQUEST, -600, format!("bad JSON: {error}")))?;
    jobs.master.request_drain(&segments, &target_segments, false)?;
    let (id, created_at) = (format!("{}-{}", fastrand::u64(..), fastrand::u64(..)), now());
    let (status, progress) = (Status::Running, DrainSummary::default());
    let mut all = jobs.all.lock().unpoisoned();
    all.truncate(JOB_COUNT_MAX - 1);
    all.push_front(Job { id, segments, status, progress, created_at, updated_at: created_at });
    Ok(receipt(&all[0], "CREATED"))
}

async fn query(State(jobs): State<Arc<Jobs>>, name: Query<JobName>) -> Result<Response, Failure> {
    jobs.with(&name.job_id, |job| {
        let DrainSummary { moved_objects, moved_bytes, left_objects, .. } = job.progress;
        Ok(as_json(&json!({
            "success": true,
            "job_id": job.id,
            "type": 0,
            "type_name": "DRAIN",
            "status": job.status as u8,
            "status_name": format!("{:?}", job.status).to_uppercase(),
            "created_at_ms_epoch": job.created_at,
            "last_updated_at_ms_epoch": job.updated_at,
            "segments": job.segments,
            "succeeded_units": moved_objects,
            "failed_units": left_objects,
            "blocked_units": 0,
            "active_units": u8::from(job.status == Status::Running),
            "migrated_bytes": moved_bytes,
            "message": "",
            "error_code": 0,
            "error_message": "",
        })))
    })
}

async fn cancel(State(jobs): State<Arc<Jobs>>, name: Query<JobName>) -> Result<Response, Failure> {
    jobs.with(&name.job_id, |job| {
        jobs.master.request_drain(&job.segments, &[], true)?;
        job.status = Status::Canceled;
        job.updated_at = now();
        Ok(receipt(job, "CANCELED"))
    })
}

impl Jobs {
    /// Gives `answer` the job as it is now.
    fn with(
        &self,
        id: &str,
        answer: impl FnOnce(&mut Job) -> Result<Response, Failure>,
    ) -> Result<Response, Failure> {
        let (pool, mut all) = (self.master.summary()?, self.all.lock().unpoisoned());
        let job = all.iter_mut().find(|job| job.id == id);
        let job =
            job.ok_or_else(|| Failure(StatusCode::NOT_FOUND, -1402, "JOB_NOT_FOUND".into()))?;
        if job.status == Status::Running {
            let progress = progress(&pool, &job.segments);
            job.status = match progress {
                Some(DrainSummary { is_over: false, .. }) => Status::Running,
                Some(DrainSummary { left_objects: 0, .. }) => Status::Succeeded,
                _ => Status::Failed,
            };
            job.progress = progress.unwrap_or(job.progress);
            job.updated_at = now();
        }
        answer(job)
    }
}

fn receipt(job: &Job, status: &str) -> Response {
    as_json(
        &json!({"success": true, "job_id": job.id, "status": status, "error_code": 0, "error_message": ""}),
    )
}

fn now() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis()
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidInput => Self(StatusCode::BAD_REQUEST, -600, error.to_string()),
            _ => Self(StatusCode::SERVICE_UNAVAILABLE, -1011, error.to_string()),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let body = json!({"success": false, "error_code": self.1, "error_message": self.2});
        (self.0, as_json(&body)).into_response()
    }
}
