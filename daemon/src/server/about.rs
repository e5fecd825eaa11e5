//! `GET /info` and `GET /health`. Neither shows a path, an adapter or a secret.

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use serde_json::json;
use tailpost_node::agents;
use tailpost_protocol::Result;

use super::context::Admitted;
use super::{Server, reply};

const AGENTS_LISTED: usize = 32;

pub(super) async fn info(
    State(server): State<Server>,
    Extension(from): Extension<Admitted>,
) -> Result<Response, reply::Refusal> {
    let (config, name) = (from.config, from.caller.origin.receiver.clone());
    let mut body =
        json!(server.on_disk(move |here| agents::own_info(here, &config, name, AGENTS_LISTED)).await?);
    (body["ok"], body["v"]) = (true.into(), 1.into());
    Ok(reply::json(StatusCode::OK, &body))
}

pub(super) async fn health(State(server): State<Server>) -> Response {
    let me = server.identities.me().await;
    let parts = server.here.signals.health.troubled_parts();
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
            "reasons": reasons, "instance": server.here.signals.health.report().instance,
        },
        "receiver_identity": {"status": if me.is_ok() { "ok" } else { "unavailable" }, "restart_required": false},
    });
    reply::json(StatusCode::OK, &body)
}
