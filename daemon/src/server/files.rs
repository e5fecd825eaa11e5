//! `GET /f/TOKEN/NAME`: a snapshot, for the one node that it was sent to.

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::Response;
use futures_util::TryStreamExt;
use tailpost_config::Time;
use tailpost_node::files::{read_from, snapshot_file};
use tailpost_protocol::wire::{CONFIRM_HEADER, PORT_HEADER};
use tailpost_protocol::{Code, Error, bug};

use super::Server;
use super::context::Admitted;
use super::reply::{self, Refusal};

fn not_found() -> Error {
    Code::NotFound.because("not found")
}

/// `DELETE /f/TOKEN`: the addressee has all the files, verified and on disk.
pub(super) async fn confirm(
    State(server): State<Server>,
    Extension(from): Extension<Admitted>,
    Path(token): Path<String>,
) -> Result<Response, Refusal> {
    let peer = server.api_for(&from);
    peer.files_taken(peer.offer(token).await?, None).await?;
    Ok(reply::json(StatusCode::OK, &serde_json::json!({"ok": true})))
}

pub(super) async fn download(
    State(server): State<Server>,
    Extension(from): Extension<Admitted>,
    Path((token, name)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<Response, Refusal> {
    let peer = server.api_for(&from);
    let offer = peer.offer(token).await?;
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
    let chunks = read_from(&snapshot_file(&server.here.home, &offer.snapshot, index), range.clone())
        .await
        .map_err(Error::from)?;
    // Of a peer that does not confirm, all that can be known is that the last byte went out.
    let (will_confirm, size) = (headers.contains_key(PORT_HEADER), file.size);
    let mut served = (!will_confirm && range.end == size).then_some(offer);
    let mut left = range.end - range.start;
    let mut note = move |sent: usize| {
        left = left.saturating_sub(sent as u64);
        if let Some(offer) = served.take_if(|_| left == 0) {
            drop(peer.files_taken(offer, Some(index)));
        }
    };
    note(0);
    let body = Body::from_stream(chunks.inspect_ok(move |chunk| note(chunk.len())));
    let response =
        response.header(header::CONTENT_LENGTH, range.end - range.start).header(CONFIRM_HEADER, 1).body(body);
    Ok(response.map_err(bug)?)
}

/// One range of bytes. Anything else gets the whole file, as HTTP allows.
fn requested_range(headers: &HeaderMap, size: u64) -> Option<std::ops::Range<u64>> {
    Some(match headers.get(header::RANGE)?.to_str().ok()?.strip_prefix("bytes=")?.split_once('-')? {
        ("", last) => size.saturating_sub(last.parse().ok()?)..size,
        (first, "") => first.parse().ok()?..size,
        (first, last) => first.parse().ok()?..last.parse::<u64>().ok()?.saturating_add(1).min(size),
    })
}
