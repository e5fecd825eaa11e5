//! What one peer may cost: connections, time and memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;
use http_body_util::BodyExt;
use tailpost_mailbox::outbox::Addressing;
use tailpost_mailbox::{Code, Error, intake};
use tokio::sync::Semaphore;

use super::connection::Connection;
use super::layers::{Admitted, part};
use super::reply::Refusal;
use crate::lock;

pub(super) const CONNECTIONS: usize = 128;
pub(super) const HEADER_TIME: Duration = Duration::from_secs(10);
/// The bytes of one peer's bodies that are in memory at once. Further requests wait their turn.
const BODY_BYTES: u32 = 16 << 20;

/// One peer's share.
pub(super) struct Allowance {
    pub connections: Arc<Semaphore>,
    /// Long polls. Further ones are answered at once.
    pub holds: Semaphore,
    body_bytes: Semaphore,
}

#[derive(Default)]
pub(super) struct Allowances(Mutex<HashMap<String, Weak<Allowance>>>);

impl Allowances {
    pub fn of(&self, peer: String) -> Arc<Allowance> {
        let mut all = lock(&self.0);
        all.get(&peer).and_then(Weak::upgrade).unwrap_or_else(|| {
            let fresh = Arc::new(Allowance {
                connections: Arc::new(Semaphore::new(CONNECTIONS)),
                holds: Semaphore::new(CONNECTIONS / 2),
                body_bytes: Semaphore::new(BODY_BYTES as usize),
            });
            all.retain(|_, allowance| allowance.strong_count() > 0);
            all.insert(peer, Arc::downgrade(&fresh));
            fresh
        })
    }
}

pub(super) async fn one_message(request: Request, next: Next) -> Result<Response, Refusal> {
    let config = part::<Admitted>(&request).config.clone();
    bounded(request, next, "application/json", config.max_msg_bytes, || intake::too_large(&config)).await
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
    let limit = HEADER_TIME + Duration::from_secs(body.size_hint().lower() / crate::link::SLOWEST as u64);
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
