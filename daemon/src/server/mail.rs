//! `POST /msg` and `POST /v1/batch`.

use std::num::NonZeroU16;
use std::sync::Arc;

use axum::Extension;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use serde::{Deserialize, Serialize};
use tailpost_config::Time;

use tailpost_mailbox::intake::{Accepted, Arrival, WakeReport};
use tailpost_mailbox::outbox::Addressing;
use tailpost_mailbox::{MessageId, Result};

use super::Server;
use super::layers::Admitted;
use super::limits::{batch_too_large, read_body};
use super::reply::{Refusal, Refusals, json};
use crate::link::{PORT_HEADER, REPEATS_HEADER};

#[derive(Serialize)]
struct Receipt {
    ok: bool,
    id: MessageId,
    #[serde(skip_serializing_if = "Option::is_none")]
    duplicate: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    wake: Option<WakeReport>,
}

#[derive(Serialize)]
struct BatchResult {
    id: Option<MessageId>,
    status: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    wake: Option<WakeReport>,
}

#[derive(Serialize)]
struct BatchReceipt {
    ok: bool,
    results: Vec<BatchResult>,
}

/// What a tailpost sender says beside its envelopes.
#[derive(Clone, Copy)]
pub(super) struct Said {
    port: Option<NonZeroU16>,
    repeats: Option<usize>,
}

impl Said {
    pub fn port(self) -> Option<u16> {
        self.port.map(NonZeroU16::get)
    }
}

impl From<&HeaderMap> for Said {
    fn from(headers: &HeaderMap) -> Self {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        Self { port: text(PORT_HEADER).parse().ok(), repeats: text(REPEATS_HEADER).parse().ok() }
    }
}

fn status_of(accepted: &Accepted) -> StatusCode {
    if accepted.duplicate { StatusCode::OK } else { StatusCode::ACCEPTED }
}

pub(super) async fn message(
    State(server): State<Server>,
    Extension(from): Extension<Admitted>,
    request: Request,
) -> Result<Response, Refusal> {
    let said = Said::from(request.headers());
    let body = read_body(request.into_body()).await?;
    let accepted = take(&server, from, said, &[&body]).await?.remove(0)?;
    let status = status_of(&accepted);
    // A response, which has no wake, always says whether it is a repeat.
    let duplicate = (accepted.duplicate || accepted.wake.is_none()).then_some(accepted.duplicate);
    Ok(json(status, &Receipt { ok: true, id: accepted.id, duplicate, wake: accepted.wake }))
}

pub(super) async fn batch(
    State(server): State<Server>,
    Extension(from): Extension<Admitted>,
    request: Request,
) -> Result<Response, Refusal> {
    let said = Said::from(request.headers());
    let body = read_body(request.into_body()).await?;
    let lines = lines_of(&body).take(Addressing::BATCH_ENVELOPES + 1).collect::<Vec<_>>();
    if lines.len() > Addressing::BATCH_ENVELOPES {
        return Err(batch_too_large().into());
    }
    let mut refusals = Vec::new();
    let results =
        take(&server, from, said, &lines).await?.into_iter().zip(lines).map(|(result, line)| match result {
            Ok(accepted) => {
                let status = status_of(&accepted).as_u16();
                BatchResult { id: Some(accepted.id), status, error: None, wake: accepted.wake }
            }
            Err(error) => {
                let refusal = refusals.push_mut(Refusal::from(error));
                BatchResult {
                    id: id_in(line),
                    status: refusal.status.as_u16(),
                    error: Some(refusal.error.clone()),
                    wake: None,
                }
            }
        });
    let mut response = json(StatusCode::OK, &BatchReceipt { ok: true, results: results.collect() });
    if !refusals.is_empty() {
        response.extensions_mut().insert(Refusals(refusals));
    }
    Ok(response)
}

/// The lines that are not blank.
fn lines_of(body: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let ends = memchr::memchr_iter(b'\n', body).chain([body.len()]);
    ends.map(move |end| body[std::mem::replace(&mut start, end + 1)..end].trim_ascii())
        .filter(|line| !line.is_empty())
}

/// The id of a refused line, if it has a valid one.
fn id_in(line: &[u8]) -> Option<MessageId> {
    #[derive(Deserialize)]
    struct Identified {
        id: MessageId,
    }
    serde_json::from_slice::<Identified>(line).ok().map(|found| found.id)
}

/// Checks envelopes here, so that the writer's thread has only the storing left to do.
async fn take(
    server: &Server,
    from: Admitted,
    said: Said,
    envelopes: &[&[u8]],
) -> Result<Vec<Result<Accepted>>> {
    let (Admitted { caller, config, .. }, cap, now) = (&from, from.cap(), Time::now());
    let check = |(place, bytes): (usize, &&[u8])| {
        let mut arrival = Arrival::new(config, &caller.origin, cap, bytes, now)?;
        arrival.reply_port = said.port();
        arrival.is_first_try = said.repeats.is_some_and(|repeats| place >= repeats);
        Ok(arrival)
    };
    let arrivals: Vec<Result<_>> = envelopes.iter().enumerate().map(check).collect();
    if arrivals.iter().all(Result::is_err) {
        return Ok(arrivals.into_iter().filter_map(Result::err).map(Err).collect());
    }
    // One handle stays here, because memory is freed far more cheaply by the thread that made it.
    let kept = Arc::new((arrivals, from));
    let shared = kept.clone();
    server.app.write(move |tx| tx.accept_all(&shared.1.config, &shared.0, now)).await
}
