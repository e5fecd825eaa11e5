//! `GET /info` and `GET /health`. Neither shows a path, an adapter or a secret.

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use serde_json::json;
use tailpost_config::Time;
use tailpost_mailbox::outbox::Addressing;

use super::Server;
use super::layers::Admitted;
use super::reply;
use crate::link::AgentInfo;
use crate::{Info, VERSION};

const AGENTS_LISTED: usize = 32;

pub(super) async fn info(Extension(from): Extension<Admitted>) -> Response {
    let names = from.config.agent_names();
    let agents = names.iter().take(AGENTS_LISTED).map(|&name| AgentInfo {
        agent: name.clone(),
        default: from.config.default_agent.as_ref() == Some(name),
        session: None,
    });
    let mut body = json!(Info {
        product: Some("tailpost".into()),
        version: Some(VERSION.into()),
        node: from.caller.origin.receiver.clone(),
        capabilities: [Addressing::REQUESTS, Addressing::PULL, Addressing::TAILPOST].map(String::from).into(),
        agents: agents.collect(),
        agents_total: names.len(),
        agents_truncated: names.len() > AGENTS_LISTED,
        generated_at: Some(Time::now()),
    });
    (body["ok"], body["v"]) = (true.into(), 1.into());
    reply::json(StatusCode::OK, &body)
}

pub(super) async fn health(State(server): State<Server>) -> Response {
    let me = server.identities.me().await;
    let mut reasons: Vec<&str> = server.app.signals.health.problems().into_keys().collect();
    if me.is_err() && !reasons.contains(&"tailscale") {
        reasons.push("tailscale");
    }
    let status = if reasons.is_empty() { "healthy" } else { "degraded" };
    let part = |task| if reasons.contains(&task) || reasons.contains(&"store") { "failed" } else { "ok" };
    let body = json!({
        "ok": reasons.is_empty(), "v": 1, "node": me.as_ref().ok().map(|me| me.node.name()),
        "receiver_alive": true, "status": status,
        "maintenance": {
            "supported": true, "status": status,
            "components": {"requests": part("requests"), "responses": part("outbox"), "attachments": part("files")},
            "reasons": reasons, "instance": format!("{:016x}", server.instance),
        },
        "receiver_identity": {"status": if me.is_ok() { "ok" } else { "unavailable" }, "restart_required": false},
    });
    reply::json(StatusCode::OK, &body)
}
