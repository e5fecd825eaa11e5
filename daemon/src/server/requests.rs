//! `/requests/`: reserving and uploading for a pull request, and asking what became of any request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use serde::Serialize;
use serde_json::json;
use tailpost_config::{Principal, Time};
use tailpost_mailbox::home::make_dir;
use tailpost_mailbox::intake::Arrival;
use tailpost_mailbox::outbox::Target;
use tailpost_mailbox::request::{Direction, View};
use tailpost_mailbox::{Code, Error, MessageId};

use super::Server;
use super::connection::Connection;
use super::layers::Admitted;
use super::limits::{declared_length, read_body};
use super::mail::Said;
use super::reply::{self, Refusal};
use crate::files::{Partial, Room, sync_folder, upload_file};

const LONGEST_HOLD: Duration = Duration::from_mins(1);

fn created(is_new: bool) -> StatusCode {
    if is_new { StatusCode::CREATED } else { StatusCode::OK }
}

fn not_found() -> Error {
    Code::NotFound.because("request not found")
}

pub(super) async fn prepare(
    State(server): State<Server>,
    Extension(from): Extension<Admitted>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Refusal> {
    let body = read_body(body).await?;
    let mut arrival = Arrival::new(&from.config, &from.caller.origin, from.cap(), &body, Time::now())?;
    arrival.reply_port = Said::from(&headers).port();
    let id = arrival.id().clone();
    let prepared = server.app.change(move |tx, config, now| tx.prepare(config, &arrival, now)).await?;
    let receipt =
        json!({"ok": true, "id": id, "committed": prepared.committed, "uploaded": prepared.uploaded});
    Ok(reply::json(created(prepared.is_new), &receipt))
}

pub(super) async fn upload(
    State(server): State<Server>,
    Extension(from): Extension<Admitted>,
    Extension(connection): Extension<Arc<Connection>>,
    Path((id, token)): Path<(String, String)>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Refusal> {
    let (app, sender) = (&server.app, from.caller.origin.sender.clone());
    let id: MessageId = id.parse().map_err(|_| not_found())?;
    let (index, upload) = app.read(|db| db.reserved(&sender, &id, &token, Time::now()))?;
    if declared_length(&headers)? != upload.size {
        return Err(Code::TooLarge
            .because(format!("Content-Length is not the declared size, {}", upload.size))
            .into());
    }
    let _only_copy = connection.allowance.upload(&token)?;
    let room = Room { home: app.home.clone(), reserve: from.config.min_free_bytes };
    room.check(upload.size)?;
    let expires_at = app.read(|db| db.staged_until(Some(&id)))?.ok_or_else(not_found)?;
    let path = upload_file(&app.home, &id, index, &upload.sha256);
    let folder = path.parent().unwrap_or(&path);
    // Removed when dropped, so a cut upload leaves nothing behind.
    let scratch = make_dir(folder)
        .and_then(|()| tempfile::NamedTempFile::new_in(folder))
        .map_err(Error::from)?
        .into_temp_path();
    let fill = Partial::resume(scratch.to_path_buf(), room).await?.fill(
        body.into_data_stream(),
        upload.size,
        &|_| {},
    );
    // Past its reservation, nobody is charged for it.
    let (partial, ended) = tokio::time::timeout(expires_at.since(Time::now()), fill)
        .await
        .map_err(|_| Code::Conflict.because("the request expired or changed during the upload"))??;
    ended.map_err(|cut| Refusal::new(StatusCode::BAD_REQUEST, cut.to_string()))?;
    if !partial.matches(upload.size, &upload.sha256) {
        return Err(Refusal::new(StatusCode::BAD_REQUEST, "upload sha256 mismatch"));
    }
    partial.keep_as(&path).await?;
    sync_folder(folder.into()).await?;
    let receipt = json!({"ok": true, "id": id, "token": token, "sha256": upload.sha256, "size": upload.size});
    let is_new = app.change(move |tx, _, now| tx.note_upload(&sender, &id, &upload, now)).await?;
    Ok(reply::json(created(is_new), &receipt))
}

#[derive(Serialize)]
struct Status {
    ok: bool,
    request: View,
}

/// With `after` and `wait`, this holds until there is a response with a higher seq.
/// With `refused`, the asker says why it could not take the result.
pub(super) async fn status(
    State(server): State<Server>,
    Extension(from): Extension<Admitted>,
    Extension(connection): Extension<Arc<Connection>>,
    Path(id): Path<String>,
    Query(query): Query<HashMap<String, String>>,
) -> Result<Response, Refusal> {
    let app = &server.app;
    let id: MessageId = id.parse().map_err(|_| not_found())?;
    let mut news = app.signals.requests.subscribe();
    let read = || {
        app.read(|db| {
            let is_callers = db
                .message(&id)?
                .is_some_and(|message| message.sender.key() == from.caller.origin.sender.key());
            db.request(&id, Direction::Incoming)?.filter(|_| is_callers).ok_or_else(not_found)
        })
    };
    let mut request = read()?;
    // The first word is enough, so that an asker cannot keep the disk busy with new ones.
    if request.progress.state.is_final()
        && !request.has_been_refused()
        && let Some(reason) = query.get("refused").cloned()
    {
        let id = id.clone();
        app.change(move |tx, _, now| tx.result_was_refused(&id, &reason, now)).await?;
    }
    if let Some(after) = query.get("after").and_then(|after| after.parse::<i64>().ok()) {
        if request.is_confirmed_by(after) {
            let id = id.clone();
            app.change(move |tx, _, now| tx.confirm_polled(&id, after, now)).await?;
        }
        let seat = connection.allowance.holds.try_acquire();
        let wait = query.get("wait").filter(|_| seat.is_ok()).and_then(|wait| wait.parse().ok()).unwrap_or(0);
        let hold = async {
            while request.progress.seq <= after
                && !request.progress.state.is_final()
                && news.changed().await.is_ok()
            {
                request = read()?;
            }
            Ok::<_, Error>(())
        };
        let held = tokio::time::timeout(Duration::from_secs(wait).min(LONGEST_HOLD), hold);
        app.signals.stop.run_until_cancelled(held).await.and_then(Result::ok).transpose()?;
        // The caller may have lost its rights while it waited.
        server.admitted(&connection, false).await?;
    }
    let mut view = app.read(|db| db.view(request, Time::now()))?;
    // A response that was cancelled leaves by no path.
    if let Some(latest) = view.answer()
        && app.read(|db| db.is_cancelled(&latest.id))?
    {
        view.response = None;
    }
    Ok(reply::json(StatusCode::OK, &Status { ok: true, request: view }))
}

impl Server {
    /// What a peer found too large to push may be a result. A poll then takes it after all, or records why not.
    pub(super) fn look_for_results(&self, peer: &Principal) {
        let target = Target::Node(peer.id.clone());
        if self.app.read(|db| db.awaits_pushes_from(&target)) == Ok(true) {
            // If this fails, the peer is still asked at the deadline.
            drop(self.app.write(move |tx| tx.poll_again(&target)));
        }
    }
}
