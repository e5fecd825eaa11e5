//! One request that carries parcels, and what its answer proves about each.

use serde::Deserialize;
use tailpost_config::text;
use tailpost_protocol::outbox::Verdict;
use tailpost_protocol::wake::WakeReport;
use tailpost_store::outbox::Parcel;

use super::exchanged::Exchanged;
use crate::link::{HttpAnswer, Link, complaint};

/// The answer to `/msg`, or one result of `/v1/batch`.
#[derive(Deserialize)]
struct Receipt {
    id: Option<String>,
    status: Option<u16>,
    error: Option<String>,
    wake: Option<WakeReport>,
}

#[derive(Deserialize)]
struct Batch {
    results: Vec<Receipt>,
}

pub(super) async fn exchange(here: &crate::LocalNode, link: &mut Link, parcels: &[Parcel]) -> Exchanged {
    if let [parcel @ Parcel { uploads: Some(uploads), .. }] = parcels
        && let Err(stopped) = super::upload::stage(here, link, parcel, uploads).await
    {
        return stopped;
    }
    // A dial can take long, and what was cancelled meanwhile must not go out at the end of it.
    if !link.is_open() {
        return Exchanged::unanswered(
            Verdict::Later("the connection closed before anything was sent".into()),
            parcels.len(),
        );
    }
    let repeats = parcels.iter().rposition(|parcel| parcel.doubtful).map_or(0, |last| last + 1);
    let answer = if let [only] = parcels {
        link.post("/msg", "application/json", only.json.clone(), repeats).await
    } else {
        let lines = parcels.iter().flat_map(|parcel| [parcel.json.as_str(), "\n"]).collect();
        link.post("/v1/batch", "application/x-ndjson", lines, repeats).await
    };
    match answer {
        Ok(answer) => Exchanged {
            verdicts: read(&answer, parcels),
            reached: true,
            is_particular: if parcels.len() == 1 { answer.status != 503 } else { answer.status == 200 },
            asked_for: answer.retry_after,
            stops_line: false,
        },
        Err(failure) => Exchanged::unanswered(Verdict::Unknown(failure.to_string()), parcels.len()),
    }
}

fn read(answer: &HttpAnswer, parcels: &[Parcel]) -> Vec<Verdict> {
    let verdict = match (answer.status, parcels) {
        (200..=299, [only]) => answer.json().map(|receipt| judge(only, answer.status, receipt)),
        (200, _) => match answer.json::<Batch>().filter(|batch| batch.results.len() == parcels.len()) {
            Some(batch) => {
                let each =
                    |(parcel, receipt): (_, Receipt)| judge(parcel, receipt.status.unwrap_or(500), receipt);
                return parcels.iter().zip(batch.results).map(each).collect();
            }
            None => None,
        },
        // The peer is no longer tailpost. The failure makes the courier read `/info` again.
        (404 | 405 | 501, [_, _, ..]) => Some(Verdict::Later("the peer no longer takes batches".into())),
        (status, _) => Some(Verdict::of_failure(status, answer.complaint())),
    };
    vec![verdict.unwrap_or_else(not_a_receipt); parcels.len()]
}

/// A 2xx proves nothing unless it names the message: any web server might be on that port.
fn judge(parcel: &Parcel, status: u16, receipt: Receipt) -> Verdict {
    match status {
        200 | 202 if receipt.id.as_deref() == Some(parcel.id.as_str()) => {
            // It is stored, and the peer may have made it any length.
            let short = |wake: WakeReport| WakeReport {
                reason: text::prefix(&wake.reason, 400).to_owned().into(),
                ..wake
            };
            Verdict::Delivered(receipt.wake.map(short))
        }
        200..=299 => not_a_receipt(),
        _ => Verdict::of_failure(status, complaint(status, receipt.error.as_deref())),
    }
}

fn not_a_receipt() -> Verdict {
    Verdict::Unknown("the answer was not a receipt for this message".into())
}
