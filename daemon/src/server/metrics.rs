//! `GET /metrics`, in Prometheus's text format, for the peers that `metrics_allow` names.

use std::collections::BTreeMap;

use axum::Extension;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use tailpost_admin::status;
use tailpost_config::{Config, Rule};
use tailpost_node::LocalNode;
use tailpost_protocol::Code;

use super::Server;
use super::context::Admitted;
use super::reply::Refusal;

fn label(name: &str, value: impl std::fmt::Display) -> String {
    format!(
        "{name}=\"{}\"",
        value.to_string().replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
    )
}

fn family(name: &str, kind: &str, help: &str, samples: impl IntoIterator<Item = (String, u64)>) -> String {
    let sample = |(labels, value): (String, u64)| {
        if labels.is_empty() {
            format!("tailpost_{name} {value}\n")
        } else {
            format!("tailpost_{name}{{{labels}}} {value}\n")
        }
    };
    [format!("# HELP tailpost_{name} {help}\n# TYPE tailpost_{name} {kind}\n")]
        .into_iter()
        .chain(samples.into_iter().map(sample))
        .collect()
}

pub(super) async fn metrics(
    State(server): State<Server>,
    Extension(from): Extension<Admitted>,
) -> Result<impl IntoResponse, Refusal> {
    let peer = &from.caller.peer;
    if !from.config.metrics_allow.iter().any(|rule| rule.grants(peer).is_ok()) {
        return Err(Code::Forbidden
            .because(format!(
                "adding \"{}\" to metrics_allow there would admit this peer",
                Rule::granting(peer)
            ))
            .into());
    }
    let body = server.on_disk(move |here| render(here, &from.config)).await?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], body))
}

fn render(here: &LocalNode, config: &Config) -> tailpost_protocol::Result<String> {
    let (counts, census, received) =
        here.read(|db| Ok((db.inbox_counts()?, db.census()?, db.received_total()?)))?;
    let mut messages = BTreeMap::new();
    for count in counts.iter().filter(|count| tailpost_protocol::work::State::LISTED.contains(&count.state)) {
        // A sender chooses the names of unknown agents, and must not be able to mint series.
        let agent =
            count.agent.as_ref().filter(|agent| config.knows(agent)).map_or("", |agent| agent.as_str());
        *messages.entry(format!("{},{}", label("agent", agent), label("state", count.state))).or_default() +=
            count.count;
    }
    let one = |value| [(String::new(), value)];
    let open = [("incoming", census.open_requests_incoming), ("outgoing", census.open_requests_outgoing)];
    let body = [
        family(
            "build_info",
            "gauge",
            "The daemon's version.",
            [(label("version", tailpost_protocol::VERSION), 1)],
        ),
        family(
            "degraded_parts",
            "gauge",
            "Parts of the daemon that have a problem.",
            one(here.signals.health.troubled_parts().len() as u64),
        ),
        family("received_total", "counter", "Messages and responses ever stored.", one(received)),
        family("messages", "gauge", "Messages in the inbox.", messages),
        family(
            "outbox_queued",
            "gauge",
            "Messages that wait for a peer.",
            status::waiting_mail(here)?.iter().map(|line| (label("peer", &line.to), line.queued)),
        ),
        family(
            "outbox_undelivered",
            "gauge",
            "Messages that were refused or have expired.",
            one(census.undelivered),
        ),
        family(
            "requests_open",
            "gauge",
            "Requests with no outcome.",
            open.map(|(direction, count)| (label("direction", direction), count)),
        ),
        family(
            "wakes_failed",
            "gauge",
            "Ready messages whose wake failed or is uncertain.",
            one(census.wakes_failed),
        ),
        family(
            "events_waiting",
            "gauge",
            "Events that are quarantined or failed.",
            one(census.events_waiting),
        ),
        family(
            "disk_free_bytes",
            "gauge",
            "Free space on the home's disk.",
            one(here.home.free_bytes().unwrap_or(0)),
        ),
    ];
    Ok(body.concat())
}
