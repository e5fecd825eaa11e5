//! One simulated tailscaled: LocalAPI on a Unix socket.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Query, Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixListener};
use tokio_util::sync::CancellationToken;

use super::{Link, Tailnet, replies};

/// How long a dial waits for a node that does not answer.
const DIAL_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) struct Tailscaled {
    pub net: Tailnet,
    pub key: String,
    pub stopped: CancellationToken,
}

type Params = Query<HashMap<String, String>>;

impl Tailscaled {
    pub(super) async fn serve(self, listener: UnixListener) {
        let app = Router::new()
            .route("/localapi/v0/whois", get(whois))
            .route("/localapi/v0/status", get(status))
            .route("/localapi/v0/prefs", get(prefs))
            .route("/localapi/v0/watch-ipn-bus", get(bus))
            .route("/localapi/v0/dial", post(dial))
            .layer(middleware::from_fn(check_host))
            .with_state(self.clone());
        while let Some(Ok((stream, _))) = self.stopped.run_until_cancelled(listener.accept()).await {
            let connection = hyper::server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(stream), TowerToHyperService::new(app.clone()))
                .with_upgrades();
            tokio::spawn(self.stopped.clone().run_until_cancelled_owned(connection));
        }
    }

    /// Carries one connection until either end closes it, or the link is blocked.
    async fn relay(self, to: String, caller: hyper::upgrade::OnUpgrade, peer: TcpStream) -> io::Result<()> {
        let source = (to.clone(), peer.local_addr()?.port());
        let (mut from_caller, mut to_caller) =
            tokio::io::split(TokioIo::new(caller.await.map_err(io::Error::other)?));
        let (mut from_peer, mut to_peer) = peer.into_split();
        let link = || self.net.state().link(&self.key, &to);
        let (posted, carried) = (AtomicBool::new(false), AtomicUsize::new(0));
        let passing = |size: usize| match (carried.fetch_add(size, Ordering::Relaxed), link()) {
            (before, Link::BreaksAfter(most)) => size.min(most.saturating_sub(before)),
            _ => size,
        };
        let outward = async {
            let mut buffer = vec![0; 1 << 16];
            while let size @ 1.. = from_caller.read(&mut buffer).await? {
                posted.fetch_or(buffer.starts_with(b"POST"), Ordering::Relaxed);
                let passed = passing(size);
                to_peer.write_all(&buffer[..passed]).await?;
                if passed < size {
                    break;
                }
            }
            io::Result::Ok(())
        };
        let homeward = async {
            let mut buffer = vec![0; 1 << 16];
            while let size @ 1.. = from_peer.read(&mut buffer).await? {
                if link() == Link::LosesReplies && posted.load(Ordering::Relaxed) {
                    break;
                }
                let passed = passing(size);
                to_caller.write_all(&buffer[..passed]).await?;
                if passed < size {
                    break;
                }
            }
            io::Result::Ok(())
        };
        let mut changed = self.net.changed.subscribe();
        let result = tokio::select! {
            // A peer may refuse and close before it has read everything; its answer must still get home.
            Ok(()) = outward => Ok(()),
            result = homeward => result,
            _ = changed.wait_for(|()| link() == Link::Blocked) => Ok(()),
            () = self.stopped.cancelled() => Ok(()),
        };
        self.net.state().sources.remove(&source);
        result
    }
}

fn refusal(status: StatusCode, text: &str) -> Response {
    (status, format!("{text}\n")).into_response()
}

async fn check_host(request: Request, next: Next) -> Response {
    let headers = request.headers();
    let ours = headers.get("host").is_some_and(|host| host == "local-tailscaled.sock");
    if !ours || headers.contains_key("origin") || headers.contains_key("referer") {
        return refusal(StatusCode::FORBIDDEN, "invalid localapi request");
    }
    next.run(request).await
}

async fn whois(State(me): State<Tailscaled>, Query(params): Params) -> Response {
    let text = params.get("addr").map_or("", String::as_str);
    let Ok(address) = text.parse().or_else(|_| text.parse().map(|ip: IpAddr| SocketAddr::new(ip, 0))) else {
        return refusal(StatusCode::BAD_REQUEST, "invalid 'addr' parameter");
    };
    let state = me.net.state();
    let found = if address.ip().is_loopback() {
        state.sources.get(&(me.key.clone(), address.port())).and_then(|key| state.nodes.get(key))
    } else {
        state.nodes.values().find(|node| node.ips.contains(&address.ip()))
    };
    match found.filter(|_| state.nodes[&me.key].state == "Running") {
        Some(node) => Json(replies::whois(node)).into_response(),
        None => refusal(StatusCode::NOT_FOUND, "no match for IP:port"),
    }
}

async fn status(State(me): State<Tailscaled>, Query(params): Params) -> Response {
    let state = me.net.state();
    let with_peers = params.get("peers").is_none_or(|peers| peers != "false");
    Json(replies::status(&state, &state.nodes[&me.key], with_peers)).into_response()
}

async fn prefs(State(me): State<Tailscaled>) -> Response {
    Json(json!({"ShieldsUp": me.net.node(&me.key).shields_up})).into_response()
}

async fn bus(State(me): State<Tailscaled>) -> Response {
    let start = (me.net.changed.subscribe(), me, true);
    let lines = futures_util::stream::unfold(start, |(mut changed, me, first)| async move {
        if !first {
            changed.changed().await.ok()?;
        }
        let line = {
            let state = me.net.state();
            replies::notification(&state, state.nodes.get(&me.key)?, first)
        };
        Some((Ok::<_, Infallible>(format!("{line}\n")), (changed, me, false)))
    });
    ([("content-type", "application/json")], Body::from_stream(lines)).into_response()
}

async fn dial(State(me): State<Tailscaled>, headers: HeaderMap, mut request: Request) -> Response {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    if !header("connection").contains("upgrade") || header("upgrade") != "ts-dial" {
        return refusal(StatusCode::BAD_REQUEST, "bad ts-dial upgrade");
    }
    let holds = |node: &super::SimNode| header("dial-host").parse().is_ok_and(|ip| node.ips.contains(&ip));
    let Some(to) = me.net.state().nodes.iter().find(|(_, node)| holds(node)).map(|(key, _)| key.clone())
    else {
        return [("dial-self", "true")].into_response();
    };
    let mut changed = me.net.changed.subscribe();
    let open = changed.wait_for(|()| me.net.state().link(&me.key, &to) != Link::Blocked);
    if tokio::time::timeout(DIAL_PATIENCE, open).await.is_err() {
        return refusal(StatusCode::BAD_GATEWAY, "dial failure: operation timed out");
    }
    let Ok(peer) = me.net.connect(&me.key, &to).await else {
        return refusal(StatusCode::BAD_GATEWAY, "dial failure: connection was refused");
    };
    tokio::spawn(me.relay(to, hyper::upgrade::on(&mut request), peer));
    (StatusCode::SWITCHING_PROTOCOLS, [("upgrade", "ts-dial"), ("connection", "upgrade")]).into_response()
}
