//! Keeping strangers from the routes that show or change keys and addresses.

use super::Connection;
use axum::{
    Extension, Router,
    extract::{Request, State},
    http::{HeaderValue, StatusCode},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
};
use kvferry::internal;
use kvferry_core::access::REMEDIES;
use kvferry_metadata::http_proof::{CHALLENGE_HEADER, PROOF_HEADER, Verifier};
use kvferry_os::{access::Access, warning::Throttle};
use std::sync::{Arc, atomic::Ordering};

pub(crate) struct Guard {
    access: Access,
    verifier: Option<Verifier>,
    denials: Throttle,
}

impl Guard {
    /// A guard that admits whom the environment's settings admit.
    pub(crate) fn new() -> kvferry::Result<Arc<Self>> {
        let access = internal::access()?;
        let verifier = access.token.clone().map(Verifier::new).transpose()?;
        Ok(Arc::new(Self { access, verifier, denials: Throttle::default() }))
    }

    /// Guards the routes that `routes` has so far.
    pub(crate) fn protect<S: Clone + Send + Sync + 'static>(
        self: &Arc<Self>,
        routes: Router<S>,
    ) -> Router<S> {
        routes.route_layer(from_fn_with_state(self.clone(), pass_or_refuse))
    }

    /// The refusal, unless the request is admitted.
    fn refusal(&self, connection: &Connection, request: &Request) -> Option<Response> {
        let Connection { ours, theirs, .. } = *connection;
        let denial = match self.access.check_origin(ours, theirs) {
            Ok(origin) => origin.err()?,
            Err(error) => {
                return Some(
                    (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")).into_response(),
                );
            }
        };
        let (method, query) = (request.method().as_str(), request.uri().query().unwrap_or(""));
        let cause = match self.verifier.as_ref().zip(request.headers().get(PROOF_HEADER)) {
            Some((verifier, proof)) if verifier.accepts(proof.as_bytes(), method, query) => {
                return None;
            }
            Some(_) => "its proof of KVFERRY_TOKEN is false or old",
            None => denial.for_target(),
        };
        // A client that has the token needs a challenge first, and asks for it with an empty proof.
        let asks_for_challenge =
            request.headers().get(PROOF_HEADER).is_some_and(|it| it.is_empty());
        if !(asks_for_challenge && self.verifier.is_some()) {
            self.denials.warn(format_args!("turned {theirs} away: {cause}; {REMEDIES}"));
        }
        Some((StatusCode::FORBIDDEN, format!("{}\n", denial.for_initiator())).into_response())
    }
}

async fn pass_or_refuse(
    State(guard): State<Arc<Guard>>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = match guard.refusal(&connection, &request) {
        Some(refusal) => refusal,
        None => {
            connection.is_admitted.store(true, Ordering::Relaxed);
            next.run(request).await
        }
    };
    if let Some(verifier) = &guard.verifier {
        let challenge = HeaderValue::try_from(verifier.challenge()).expect("Base64 is ASCII");
        response.headers_mut().insert(CHALLENGE_HEADER, challenge);
    }
    response
}
