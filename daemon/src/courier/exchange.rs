//! One request that carries parcels, and what its answer proves about each.

use std::time::Duration;

use serde::Deserialize;
use tailpost_mailbox::intake::WakeReport;
use tailpost_mailbox::outbox::{Parcel, Verdict};

use crate::link::{Answer, Link, complaint};

pub(super) struct Reply {
    /// One for each parcel.
    pub verdicts: Vec<Verdict>,
    pub reached: bool,
    pub asked_for: Option<Duration>,
}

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

pub(super) async fn exchange(app: &crate::App, link: &mut Link, parcels: &[Parcel]) -> Reply {
    if let [parcel @ Parcel { uploads: Some(uploads), .. }] = parcels
        && let Err(stopped) = super::upload::stage(app, link, parcel, uploads).await
    {
        return stopped;
    }
    let answer = if let [only] = parcels {
        link.post("/msg", "application/json", only.json.clone()).await
    } else {
        let lines = parcels.iter().flat_map(|parcel| [parcel.json.as_str(), "\n"]).collect();
        link.post("/v1/batch", "application/x-ndjson", lines).await
    };
    match answer {
        Ok(answer) => {
            Reply { verdicts: read(&answer, parcels), reached: true, asked_for: answer.retry_after }
        }
        Err(failure) => Reply {
            verdicts: vec![Verdict::Unknown(failure.to_string()); parcels.len()],
            reached: false,
            asked_for: None,
        },
    }
}

fn read(answer: &Answer, parcels: &[Parcel]) -> Vec<Verdict> {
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
        200 | 202 if receipt.id.as_deref() == Some(parcel.id.as_str()) => Verdict::Delivered(receipt.wake),
        200..=299 => not_a_receipt(),
        _ => Verdict::of_failure(status, complaint(status, receipt.error.as_deref())),
    }
}

fn not_a_receipt() -> Verdict {
    Verdict::Unknown("the answer was not a receipt for this message".into())
}
