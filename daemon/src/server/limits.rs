//! Bounds on a request's body, in size and in time.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;
use http_body_util::BodyExt;
use tailpost_protocol::envelope::too_large;
use tailpost_protocol::outbox::Addressing;
use tailpost_protocol::{Code, Error};

use super::allowance::BODY_BYTES;
use super::context::{Admitted, Connection, part};
use super::reply::Refusal;

pub(super) const HEADER_TIME: Duration = Duration::from_secs(10);

pub(super) async fn one_message(request: Request, next: Next) -> Result<Response, Refusal> {
    let config = part::<Admitted>(&request).config.clone();
    bounded(request, next, "application/json", config.max_msg_bytes, || too_large(&config)).await
}

pub(super) async fn batch(request: Request, next: Next) -> Result<Response, Refusal> {
    bounded(request, next, "application/x-ndjson", Addressing::BATCH_BYTES, batch_too_large).await
}

pub(super) fn batch_too_large() -> Error {
    let (count, bytes) = (Addressing::BATCH_ENVELOPES, Addressing::BATCH_BYTES);
    Code::TooLarge.because(format!("batch too large (max {count} envelopes and {bytes} bytes)"))
}

/// Judges a body by its headers, before any of it is read.
async fn bounded(
    request: Request,
    next: Next,
    kind: &str,
    largest: usize,
    too_large: impl FnOnce() -> Error,
) -> Result<Response, Refusal> {
    let given =
        request.headers().get(header::CONTENT_TYPE).and_then(|value| value.as_bytes().get(..kind.len()));
    if !given.is_some_and(|given| given.eq_ignore_ascii_case(kind.as_bytes())) {
        return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, format!("need {kind}")));
    }
    let length = declared_length(request.headers())?;
    if length > largest as u64 {
        return Err(too_large().into());
    }
    let allowance = part::<Arc<Connection>>(&request).allowance.clone();
    let _room =
        allowance.body_bytes.acquire_many(length.try_into().unwrap_or(BODY_BYTES).min(BODY_BYTES)).await;
    Ok(next.run(request).await)
}

/// hyper holds a body to this length, unless it is chunked.
pub(super) fn declared_length(headers: &HeaderMap) -> Result<u64, Refusal> {
    let length = headers.get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
    length
        .filter(|_| !headers.contains_key(header::TRANSFER_ENCODING))
        .ok_or_else(|| Refusal::new(StatusCode::LENGTH_REQUIRED, "need Content-Length"))
}

/// Reads a body that a limit layer has let through.
pub(super) async fn read_body(body: Body) -> Result<Bytes, Refusal> {
    let limit =
        HEADER_TIME + Duration::from_secs(body.size_hint().lower() / tailpost_protocol::wire::SLOWEST as u64);
    match tokio::time::timeout(limit, body.collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(_)) => {
            Err(Refusal::new(StatusCode::BAD_REQUEST, "the body is shorter than its Content-Length"))
        }
        Err(_) => {
            Err(Code::Timeout.because(format!("the body did not arrive within {} s", limit.as_secs())).into())
        }
    }
}
