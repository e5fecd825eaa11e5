//! What one peer may cost: connections, time and memory.

use std::collections::{HashMap, HashSet};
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
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::connection::Connection;
use super::layers::{Admitted, part};
use super::reply::Refusal;
use crate::lock;

const CONNECTIONS: usize = 128;
/// Callers that are not admitted have this many each, and [`CONNECTIONS`] between them.
const STRANGERS_CONNECTIONS: usize = 16;
/// Connections that are being told why they are not served. Further ones are told in haste.
const TURNED_AWAY: usize = 32;
const UPLOADS: usize = 8;
pub(super) const HEADER_TIME: Duration = Duration::from_secs(10);
/// The bytes of one peer's bodies that are in memory at once. Further requests wait their turn.
const BODY_BYTES: u32 = 16 << 20;

/// One peer's share.
pub(super) struct Allowance {
    connections: Arc<Semaphore>,
    /// Long polls. Further ones are answered at once.
    pub holds: Semaphore,
    body_bytes: Semaphore,
    /// The tokens that are being uploaded to.
    uploads: Mutex<HashSet<String>>,
    pub turned_away: Semaphore,
}

pub(super) struct Allowances {
    peers: Mutex<HashMap<String, Weak<Allowance>>>,
    strangers: Arc<Semaphore>,
}

impl Default for Allowances {
    fn default() -> Self {
        Self { peers: Mutex::default(), strangers: Arc::new(Semaphore::new(CONNECTIONS)) }
    }
}

/// One upload under way.
pub(super) struct Uploading<'a>(&'a Allowance, String);

impl Drop for Uploading<'_> {
    fn drop(&mut self) {
        lock(&self.0.uploads).remove(&self.1);
    }
}

impl Allowance {
    /// Room is reserved for each file once, so only one copy of it may be arriving.
    pub fn upload(&self, token: &str) -> Result<Uploading<'_>, Error> {
        let mut uploads = lock(&self.uploads);
        if uploads.len() >= UPLOADS || !uploads.insert(token.into()) {
            return Err(
                Code::OverQuota.because(format!("this file, or {UPLOADS} others, are still being uploaded"))
            );
        }
        Ok(Uploading(self, token.into()))
    }
}

impl Allowances {
    /// A place for one more of a caller's connections, or why there is none.
    pub fn seat(
        &self,
        allowance: &Allowance,
        is_stranger: bool,
    ) -> Result<[Option<OwnedSemaphorePermit>; 2], String> {
        let cost = if is_stranger { CONNECTIONS / STRANGERS_CONNECTIONS } else { 1 };
        let own = allowance.connections.clone().try_acquire_many_owned(cost.try_into().unwrap_or(1));
        let own = own.map_err(|_| format!("too many connections (max {} for a peer)", CONNECTIONS / cost))?;
        let shared = is_stranger.then(|| self.strangers.clone().try_acquire_owned()).transpose();
        let shared = shared.map_err(|_| "too many connections from callers that are not admitted")?;
        Ok([Some(own), shared])
    }

    pub fn of(&self, peer: String) -> Arc<Allowance> {
        let mut all = lock(&self.peers);
        all.get(&peer).and_then(Weak::upgrade).unwrap_or_else(|| {
            let fresh = Arc::new(Allowance {
                connections: Arc::new(Semaphore::new(CONNECTIONS)),
                holds: Semaphore::new(CONNECTIONS / 2),
                body_bytes: Semaphore::new(BODY_BYTES as usize),
                uploads: Mutex::default(),
                turned_away: Semaphore::new(TURNED_AWAY),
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
