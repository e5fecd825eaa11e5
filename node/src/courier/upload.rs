//! The steps before a pull request is committed. All of them can be repeated.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, header};
use futures_util::StreamExt;
use serde::Deserialize;
use tailpost_protocol::Error;
use tailpost_protocol::envelope::Upload;
use tailpost_protocol::outbox::Verdict;
use tailpost_store::Mailbox;
use tailpost_store::outbox::Parcel;

use super::exchanged::Exchanged;
use crate::files::{read_from, snapshot_file};
use crate::link::{Failure, HttpAnswer, Link};

/// How long an upload may stand still. That includes the receiver's fsync at the end.
const STALL: Duration = Duration::from_mins(1);

#[derive(Deserialize)]
struct Reserved {
    id: String,
    committed: bool,
    #[serde(default)]
    uploaded: Vec<String>,
}

/// Nothing runs before the commit, so no failure here leaves any doubt.
fn stopped(verdict: Verdict, reached: bool) -> Exchanged {
    let verdict = if let Verdict::Unknown(error) = verdict { Verdict::Later(error) } else { verdict };
    Exchanged { reached, is_particular: reached, ..Exchanged::unanswered(verdict, 1) }
}

fn succeeded(answer: Result<HttpAnswer, Failure>) -> Result<HttpAnswer, Exchanged> {
    match answer {
        Ok(answer) if matches!(answer.status, 200 | 201) => Ok(answer),
        Ok(answer) => Err(stopped(Verdict::of_failure(answer.status, answer.complaint()), true)),
        Err(failure) => Err(stopped(Verdict::Later(failure.to_string()), false)),
    }
}

/// Brings a pull request to the point of its commit, unless it is cancelled or expires on the way.
pub(super) async fn stage(
    mailbox: &Mailbox,
    link: &mut Link,
    parcel: &Parcel,
    uploads: &[Upload],
) -> Result<(), Exchanged> {
    let not_sent = |why: String| stopped(Verdict::Later(why), true);
    let withdrawn = || not_sent("it left the queue before it was committed".into());
    let has_left = mailbox.until(|db| Ok((!db.is_queued(&parcel.id)?).then_some(())));
    tokio::select! {
        uploaded = upload_all(mailbox, link, parcel, uploads) => uploaded?,
        left = has_left => {
            link.close();
            return Err(left.map_or_else(|error| not_sent(error.to_string()), |()| withdrawn()));
        }
    }
    link.connect().await.map_err(|failure| stopped(Verdict::Later(failure.to_string()), false))?;
    let id = parcel.id.clone();
    match mailbox.change(move |tx, _, now| tx.release_parcel(&id, now)).await {
        Ok(true) => Ok(()),
        Ok(false) => Err(withdrawn()),
        Err(error) => Err(not_sent(error.to_string())),
    }
}

async fn upload_all(
    mailbox: &Mailbox,
    link: &mut Link,
    parcel: &Parcel,
    uploads: &[Upload],
) -> Result<(), Exchanged> {
    let no_receipt = || stopped(Verdict::Later("the answer was not a receipt for this request".into()), true);
    let answer = succeeded(
        link.post("/requests/prepare", "application/json", parcel.json.clone(), usize::from(parcel.doubtful))
            .await,
    )?;
    let reserved = answer
        .json::<Reserved>()
        .filter(|reserved| reserved.id == parcel.id.as_str())
        .ok_or_else(no_receipt)?;
    let is_missing =
        |(_, upload): &(usize, &Upload)| !reserved.committed && !reserved.uploaded.contains(&upload.token);
    for (index, upload) in uploads.iter().enumerate().filter(is_missing) {
        let lost = || stopped(Verdict::Refused(format!("the snapshot of {} is gone", upload.name)), true);
        let unread = |error: Error| {
            if error.may_pass() { stopped(Verdict::Later(error.to_string()), true) } else { lost() }
        };
        let offer = mailbox.read(|db| db.offer_of(&parcel.id)).map_err(unread)?.ok_or_else(lost)?;
        let chunks = read_from(&snapshot_file(&mailbox.home, &offer.snapshot, index), 0..upload.size)
            .await
            .map_err(|error| unread(error.into()))?;
        let moved = Arc::new(AtomicBool::new(true));
        let watched = moved.clone();
        let body = Body::from_stream(chunks.inspect(move |_| watched.store(true, Ordering::Relaxed)));
        let request = Request::put(format!("/requests/{}/uploads/{}", parcel.id, upload.token))
            .header(header::CONTENT_TYPE, "application/octet-stream")
            .header(header::CONTENT_LENGTH, upload.size);
        let stall = async {
            while moved.swap(false, Ordering::Relaxed) {
                tokio::time::sleep(STALL).await;
            }
        };
        let answer = tokio::select! {
            answer = link.call(request, body, Duration::from_hours(24)) => answer,
            () = stall => Err(Failure::Broken("the upload stalled".into())),
        };
        let receipt =
            succeeded(answer.inspect_err(|_| link.close()))?.json::<serde_json::Value>().unwrap_or_default();
        if receipt["id"] != parcel.id.as_str()
            || receipt["token"] != upload.token
            || receipt["sha256"] != upload.sha256
            || receipt["size"] != upload.size
        {
            return Err(no_receipt());
        }
    }
    Ok(())
}
