//! The one judge of a campaign.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::evidence::{Evidence, Found, id};
use super::site::CAPPED;
use super::traffic::Sent;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promise {
    /// An accepted message is there once. Only a request that ran out of time may be missing, and says so.
    ThereOnce,
    /// For each sender and recipient agent.
    InOrder,
    /// A requester has the same final result as its answerer.
    ResultsReturn,
    /// No adapter or command runs twice for a message.
    NeverRepeated,
    /// Whoever may wake an agent does, or the message shows that it failed. Nobody else does.
    RightWakes,
    SameFiles,
    /// Other peers' mail arrives while one misbehaves and a worker is stopped.
    KeepsFlowing,
    /// What a restore has touched may be lost, but is not said never to have arrived if it did.
    NoFalseDenial,
}

/// Gives each broken promise, with the text or the id of the message.
pub fn check(sent: &[Sent], evidence: &Evidence) -> Vec<(Promise, String)> {
    let mut broken = Vec::new();
    let mut arrivals: HashMap<&str, Vec<(&str, &Value)>> = HashMap::new();
    for (name, found) in &evidence.found {
        for row in &found.inbox {
            arrivals.entry(row["text_preview"].as_str().unwrap()).or_default().push((name, row));
        }
        for log in [&found.woken, &found.runs] {
            let mut seen = HashSet::new();
            broken.extend(
                log.iter().filter(|id| !seen.insert(*id)).map(|id| (Promise::NeverRepeated, id.clone())),
            );
        }
    }
    let stalled = evidence.probes.iter().filter(|(_, has_arrived)| !has_arrived);
    broken.extend(stalled.map(|(what, _)| (Promise::KeepsFlowing, what.clone())));
    let mut latest = HashMap::new();
    for sent in sent {
        let (sender, receiver) = (&evidence.found[&sent.from], &evidence.found[&sent.to]);
        let is_in_doubt = [Some(&sent.text), sent.id.as_ref()]
            .into_iter()
            .flatten()
            .any(|key| evidence.in_doubt.contains(key));
        let kept = match arrivals.remove(sent.text.as_str()).unwrap_or_default()[..] {
            [] if is_in_doubt => Vec::new(),
            [(_, row)] if is_in_doubt => {
                vec![(Promise::NoFalseDenial, sender.outbox.get(id(row)).is_none_or(may_have_arrived))]
            }
            [] => vec![(Promise::ThereOnce, may_be_missing(sent, sender))],
            [(name, row)] if name == sent.to => {
                let before =
                    latest.insert((&sent.from, &sent.to, sent.agent), row["cursor"].as_i64()).flatten();
                let mut kept = check_arrival(sent, row, sender, receiver);
                kept.push((Promise::InOrder, before < row["cursor"].as_i64()));
                kept
            }
            _ => vec![(Promise::ThereOnce, false)],
        };
        let about = |(promise, _)| (promise, format!("{} {:?}", sent.text, sent.id));
        broken.extend(kept.into_iter().filter(|(_, is_kept)| !is_kept).map(about));
    }
    broken.extend(arrivals.into_keys().map(|text| (Promise::ThereOnce, format!("nobody sent {text}"))));
    broken
}

fn may_have_arrived(entry: &Value) -> bool {
    entry["state"] == "delivered" || entry["maybe_delivered"] == true
}

fn may_be_missing(sent: &Sent, sender: &Found) -> bool {
    let has_expired = |id| sender.outbox.get(id).is_some_and(|entry| entry["state"] == "expired");
    sent.id.as_ref().is_none_or(|id| sent.is_hasty && has_expired(id))
}

fn check_arrival(sent: &Sent, row: &Value, sender: &Found, receiver: &Found) -> Vec<(Promise, bool)> {
    let id = id(row);

    let is_the_one = sent.id.as_ref().is_none_or(|printed| printed == id);
    let (may_wake, woke) =
        (sent.asks_to_wake && sent.from != CAPPED, receiver.woken.iter().any(|it| it == id));
    let has_the_file = |found: &Found| {
        let read = |path| std::fs::read(path).ok();
        sent.file.as_ref().map(read) == found.files.get(id).map(|path| read(path.as_ref()?))
    };
    let mut kept = vec![
        (Promise::ThereOnce, is_the_one && sender.outbox.get(id).is_some_and(may_have_arrived)),
        (Promise::RightWakes, if may_wake { woke || row["wake_failed"] == true } else { !woke }),
        (Promise::SameFiles, has_the_file(receiver)),
    ];
    if let Some(answered) = receiver.requests.get(id).filter(|view| view["outcome_known"] == true) {
        let asked = sender.requests.get(id).unwrap_or(&Value::Null);
        kept.push((
            Promise::ResultsReturn,
            ["state", "response"].iter().all(|key| asked[key] == answered[key]),
        ));
        // The service returns the file that it was given.
        kept.push((Promise::SameFiles, asked["state"] != "completed" || has_the_file(sender)));
    }
    kept
}
