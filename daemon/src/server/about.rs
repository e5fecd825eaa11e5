//! `GET /info` and `GET /health`. Neither shows a path, an adapter or a secret.

use std::collections::BTreeSet;

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use serde_json::json;
use tailpost_config::{AgentName, Config, Time};
use tailpost_mailbox::Result;
use tailpost_mailbox::outbox::Addressing;

use super::Server;
use super::layers::Admitted;
use super::reply;
use crate::link::AgentInfo;
use crate::{App, Info, VERSION};

const AGENTS_LISTED: usize = 32;

impl App {
    /// What this machine says of itself. Agents that have roles come first, so that a cut list keeps them.
    pub(crate) fn own_info(&self, config: &Config, node: String, most: usize) -> Result<Info> {
        let sessions = self.read(crate::ops::sessions::bound)?;
        let describe = |name: &AgentName| AgentInfo {
            agent: name.clone(),
            default: config.default_agent.as_ref() == Some(name),
            roles: config.agent(Some(name)).roles.clone(),
            session: sessions.get(name).cloned(),
        };
        let mut agents: Vec<AgentInfo> = config.agent_names().into_iter().map(describe).collect();
        let roles: BTreeSet<String> =
            agents.iter().flat_map(|agent| &agent.roles).chain(&config.roles).cloned().collect();
        let agents_total = agents.len();
        if agents_total > most {
            agents.sort_by_key(|agent| agent.roles.is_empty());
            agents.truncate(most);
        }
        Ok(Info {
            product: Some("tailpost".into()),
            version: Some(VERSION.into()),
            node,
            capabilities: [
                Addressing::REQUESTS,
                Addressing::PULL,
                Addressing::TAILPOST,
                Addressing::AGENT_REPORT,
            ]
            .map(String::from)
            .into(),
            agents,
            roles: roles.into_iter().collect(),
            agents_total,
            agents_truncated: agents_total > most,
            generated_at: Some(Time::now()),
        })
    }
}

pub(super) async fn info(
    State(server): State<Server>,
    Extension(from): Extension<Admitted>,
) -> Result<Response, reply::Refusal> {
    let mut body =
        json!(server.app.own_info(&from.config, from.caller.origin.receiver.clone(), AGENTS_LISTED)?);
    (body["ok"], body["v"]) = (true.into(), 1.into());
    Ok(reply::json(StatusCode::OK, &body))
}

pub(super) async fn health(State(server): State<Server>) -> Response {
    let me = server.identities.me().await;
    let parts = server.app.signals.health.troubled_parts();
    let mut reasons: Vec<&str> = parts.iter().map(String::as_str).collect();
    if me.is_err() && !reasons.contains(&"tailscale") {
        reasons.push("tailscale");
    }
    let status = if reasons.is_empty() { "healthy" } else { "degraded" };
    let has_store = !reasons.iter().any(|reason| reason.starts_with("store"));
    let part = |task| if reasons.contains(&task) || !has_store { "failed" } else { "ok" };
    let body = json!({
        "ok": reasons.is_empty(), "v": 1, "node": me.as_ref().ok().map(|me| me.node.name()),
        "receiver_alive": true, "status": status,
        "maintenance": {
            "supported": true, "status": status,
            "components": {"requests": part("requests"), "responses": part("outbox"), "attachments": part("files")},
            "reasons": reasons, "instance": server.app.signals.health.report().instance,
        },
        "receiver_identity": {"status": if me.is_ok() { "ok" } else { "unavailable" }, "restart_required": false},
    });
    reply::json(StatusCode::OK, &body)
}
