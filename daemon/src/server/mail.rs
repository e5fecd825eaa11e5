//! `POST /msg` and `POST /v1/batch`.

use std::sync::Arc;
use std::time::Instant;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use serde::{Deserialize, Serialize};
use tailpost_node::api::peer::{Intake, Said};
use tailpost_protocol::outbox::Addressing;
use tailpost_protocol::wake::WakeReport;
use tailpost_protocol::wire::{PORT_HEADER, REPEATS_HEADER};
use tailpost_protocol::{MessageId, Result};
use tailpost_store::intake::Accepted;

use super::Server;
use super::context::{Admitted, Connection, part};
use super::limits::{batch_too_large, read_body};
use super::reply::{Refusal, RefusedPeers, json};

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

fn status_of(accepted: &Accepted) -> StatusCode {
    if accepted.duplicate { StatusCode::OK } else { StatusCode::ACCEPTED }
}

pub(super) async fn message(
    State(server): State<Server>,
    Extension(from): Extension<Admitted>,
    request: Request,
) -> Result<Response, Refusal> {
    let (said, connection) = (said_in(request.headers()), part::<Arc<Connection>>(&request).clone());
    let body = read_body(request.into_body()).await?;
    let accepted = take(&server, &connection, from, said, &[&body]).await?.remove(0)?;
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
    let (said, connection) = (said_in(request.headers()), part::<Arc<Connection>>(&request).clone());
    let body = read_body(request.into_body()).await?;
    let lines = lines_of(&body).take(Addressing::BATCH_ENVELOPES + 1).collect::<Vec<_>>();
    if lines.len() > Addressing::BATCH_ENVELOPES {
        return Err(batch_too_large().into());
    }
    let mut refusals = Vec::new();
    let results =
        take(&server, &connection, from, said, &lines).await?.into_iter().zip(lines).map(|(result, line)| {
            match result {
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
            }
        });
    let mut response = json(StatusCode::OK, &BatchReceipt { ok: true, results: results.collect() });
    if !refusals.is_empty() {
        response.extensions_mut().insert(RefusedPeers(refusals));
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

/// Judges envelopes by the config that admitted their sender, and once more if that has changed meanwhile.
async fn take(
    server: &Server,
    connection: &Connection,
    mut from: Admitted,
    said: Said,
    envelopes: &[&[u8]],
) -> Result<Vec<Result<Accepted>>, Refusal> {
    let arrived = Instant::now();
    loop {
        match server.api_for(&from).deliver(envelopes, from.cap(), said, arrived).await? {
            Intake::Judged(results) => return Ok(results),
            Intake::ConfigChanged => from = Box::pin(server.admitted(connection, false)).await?,
        }
    }
}

pub(super) fn said_in(headers: &HeaderMap) -> Said {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    Said { port: text(PORT_HEADER).parse().ok(), repeats: text(REPEATS_HEADER).parse().ok() }
}
