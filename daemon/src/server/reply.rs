//! How answers and refusals look on the wire.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tailpost_config::access::Refused;
use tailpost_protocol::Error;
use tailpost_protocol::{Cause, Code};

pub(crate) fn json(status: StatusCode, body: &impl Serialize) -> Response {
    let kind = [(header::CONTENT_TYPE, HeaderValue::from_static("application/json; charset=utf-8"))];
    (status, kind, serde_json::to_vec(body).unwrap_or_default()).into_response()
}

/// `{ok: false, error}`, with a status that tells the sender whether to try again.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Refusal {
    pub(super) ok: bool,
    pub error: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) code: Option<&'static str>,
    #[serde(skip)]
    pub status: StatusCode,
    /// The rule's own verdict, where the access policy refused.
    #[serde(skip)]
    pub(super) by_policy: Option<Refused>,
}

/// What an answer refuses. It goes with the answer, to be traced on the way out.
#[derive(Clone)]
pub(super) struct RefusedPeers(pub Vec<Refusal>);

impl Refusal {
    pub fn new(status: StatusCode, error: impl Into<String>) -> Self {
        Self { ok: false, error: error.into(), code: None, status, by_policy: None }
    }

    fn unavailable(error: &str, code: &'static str) -> Self {
        Self { code: Some(code), ..Self::new(StatusCode::SERVICE_UNAVAILABLE, error) }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error.code {
            Code::BadEnvelope | Code::Misdirected | Code::Usage => StatusCode::BAD_REQUEST,
            Code::WrongSender | Code::Forbidden => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::Timeout => StatusCode::REQUEST_TIMEOUT,
            Code::Conflict | Code::WrongState => StatusCode::CONFLICT,
            Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Code::OverQuota => StatusCode::TOO_MANY_REQUESTS,
            // The rest may name local paths, which are no business of the peer's.
            Code::DiskFull => {
                return Self::new(
                    StatusCode::INSUFFICIENT_STORAGE,
                    "the receiver's disk is full, or below min_free_bytes",
                );
            }
            Code::Storage if error.cause == Some(Cause::Busy) => {
                return Self::unavailable(
                    "the receiver's store is locked by another process",
                    "store_locked",
                );
            }
            Code::Storage if error.cause == Some(Cause::Replaced) => {
                let error = "the receiver's store was replaced, and its daemon must be restarted";
                return Self::unavailable(error, "store_replaced");
            }
            Code::TailscaleUnavailable => {
                return Self::unavailable("identity lookup unavailable", "identity_unavailable");
            }
            Code::TailnetChanged => {
                let error = "the receiver has moved to another tailnet; its owner must run `tailpost policy set --this-tailnet`";
                return Self::unavailable(error, "receiver_identity_changed");
            }
            _ => {
                tracing::error!(%error, "request failed");
                return Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the receiver's store failed");
            }
        };
        Self { by_policy: error.refused.clone(), ..Self::new(status, &error.message) }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = json(self.status, &self);
        if matches!(self.status.as_u16(), 429 | 503 | 507) {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response.extensions_mut().insert(RefusedPeers(vec![self]));
        response
    }
}
