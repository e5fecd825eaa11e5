//! `GET /f/TOKEN/NAME`: a snapshot, for the one node that it was sent to.

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::Response;
use tailpost_config::Time;
use tailpost_mailbox::outbox::Target;
use tailpost_mailbox::{Code, Error};

use super::Server;
use super::layers::Admitted;
use super::reply::Refusal;
use crate::files::{read_from, snapshot_file};

pub(super) async fn download(
    State(server): State<Server>,
    Extension(from): Extension<Admitted>,
    Path((token, name)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<Response, Refusal> {
    let not_found = || Code::NotFound.because("not found");
    let offer = server.app.read(|db| db.offer_by_token(&token))?;
    let offer = offer
        .filter(|offer| offer.target == Target::Node(from.caller.peer.id.clone()))
        .ok_or_else(not_found)?;
    let (index, file) =
        offer.files.iter().enumerate().find(|(_, file)| file.name == name).ok_or_else(not_found)?;
    if offer.expires_at.is_some_and(|at| at <= Time::now()) {
        return Err(Code::NotFound.because("expired").into());
    }
    let response =
        Response::builder().header(header::CONTENT_TYPE, &file.mime).header(header::ACCEPT_RANGES, "bytes");
    let (response, range) = match requested_range(&headers, file.size) {
        None => (response, 0..file.size),
        Some(range) if range.is_empty() => {
            return Err(Refusal::new(StatusCode::RANGE_NOT_SATISFIABLE, "the range is past the end"));
        }
        Some(range) => {
            let whereabouts = format!("bytes {}-{}/{}", range.start, range.end - 1, file.size);
            (response.status(StatusCode::PARTIAL_CONTENT).header(header::CONTENT_RANGE, whereabouts), range)
        }
    };
    let chunks = read_from(&snapshot_file(&server.app.home, &offer.snapshot, index), range.clone())
        .await
        .map_err(Error::from)?;
    let response =
        response.header(header::CONTENT_LENGTH, range.end - range.start).body(Body::from_stream(chunks));
    Ok(response.map_err(|error| Code::Storage.because(error))?)
}

/// One range of bytes. Anything else gets the whole file, as HTTP allows.
fn requested_range(headers: &HeaderMap, size: u64) -> Option<std::ops::Range<u64>> {
    Some(match headers.get(header::RANGE)?.to_str().ok()?.strip_prefix("bytes=")?.split_once('-')? {
        ("", last) => size.saturating_sub(last.parse().ok()?)..size,
        (first, "") => first.parse().ok()?..size,
        (first, last) => first.parse().ok()?..last.parse::<u64>().ok()?.saturating_add(1).min(size),
    })
}
