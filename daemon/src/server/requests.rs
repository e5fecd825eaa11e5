//! `/requests/`: reserving and uploading for a pull request, and asking what became of any request.

use std::collections::HashMap;
use std::path::PathBuf;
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
use tailpost_node::api::peer::{Reservation, no_such_request};
use tailpost_node::files::{Partial, Room, sync_folder, upload_file};
use tailpost_node::tasks::blocking;
use tailpost_protocol::outbox::Target;
use tailpost_protocol::{Code, Error, MessageId};
use tailpost_store::home::make_dir;
use tailpost_store::request::View;

use super::Server;
use super::context::{Admitted, Connection};
use super::limits::{declared_length, read_body};
use super::mail::said_in;
use super::reply::{self, Refusal};

const LONGEST_HOLD: Duration = Duration::from_mins(1);

fn created(is_new: bool) -> StatusCode {
    if is_new { StatusCode::CREATED } else { StatusCode::OK }
}

pub(super) async fn prepare(
    State(server): State<Server>,
    Extension(from): Extension<Admitted>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Refusal> {
    let body = read_body(body).await?;
    let (id, prepared) = server.api_for(&from).prepare(&body, from.cap(), said_in(&headers)).await?;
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
    let peer = server.api_for(&from);
    let id: MessageId = id.parse().map_err(|_| no_such_request())?;
    let Reservation { index, upload, expires_at } = peer.reservation(&id, &token).await?;
    if declared_length(&headers)? != upload.size {
        return Err(Code::TooLarge
            .because(format!("Content-Length is not the declared size, {}", upload.size))
            .into());
    }
    let _only_copy = connection.allowance.upload(&token)?;
    let room = Room { home: server.here.home.clone(), reserve: from.config.min_free_bytes };
    let path = upload_file(&room.home, &id, index, &upload.sha256);
    let folder = path.parent().unwrap_or(&path);
    let scratch = scratch_file(folder.into(), room.clone(), upload.size).await?;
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
    let is_new = peer.note_upload(id, upload).await?;
    Ok(reply::json(created(is_new), &receipt))
}

/// It is removed when dropped, so a cut upload leaves nothing behind.
async fn scratch_file(folder: PathBuf, room: Room, size: u64) -> Result<tempfile::TempPath, Error> {
    blocking(move || {
        room.check(size)?;
        make_dir(&folder)?;
        Ok(tempfile::NamedTempFile::new_in(folder)?.into_temp_path())
    })
    .await
}

#[derive(Serialize)]
struct StatusAnswer {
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
    let (peer, id) = (server.api_for(&from), id.parse().map_err(|_| no_such_request())?);
    let mut request = peer.request(&id).await?;
    if let Some(reason) = query.get("refused") {
        peer.refuse_result(&request, reason.clone()).await?;
    }
    if let Some(after) = query.get("after").and_then(|after| after.parse().ok()) {
        let seat = connection.allowance.holds.try_acquire();
        let wait = query.get("wait").filter(|_| seat.is_ok()).and_then(|wait| wait.parse().ok()).unwrap_or(0);
        request = peer.await_news(request, after, Duration::from_secs(wait).min(LONGEST_HOLD)).await?;
        // The caller may have lost its rights while it waited.
        server.admitted(&connection, false).await?;
    }
    Ok(reply::json(StatusCode::OK, &StatusAnswer { ok: true, request: peer.view(request).await? }))
}

impl Server {
    /// What a peer found too large to push may be a result. A poll then takes it after all, or records why not.
    pub(super) async fn look_for_results(&self, peer: &Principal) {
        let target = Target::Node(peer.id.clone());
        let looked = self.on_disk(move |here| {
            if here.read(|db| db.awaits_pushes_from(&target))? {
                drop(here.write(move |tx| tx.poll_again(&target)));
            }
            Ok(())
        });
        // If this fails, the peer is still asked at the deadline.
        let _ = looked.await;
    }
}
