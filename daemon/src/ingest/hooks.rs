//! The listener for `POST /hooks/NAME`. It serves nothing else, so it may face the internet.

use std::collections::HashMap;
use std::convert::Infallible;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, Method, Request, StatusCode};
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use serde_json::json;
use tailpost_config::{Source, SourceKind};
use tailpost_mailbox::ingest::Delivered;
use tailpost_mailbox::{Code, Error, Result};
use tokio::net::{TcpListener, TcpSocket};

use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use super::lobby::{Lobby, Seat};
use super::verify::{header, is_genuine, proof};
use crate::files::blocking;
use crate::server::reply::{self, Refusal};
use crate::server::{Server, serve_http};

const LARGEST: usize = 25 << 20;
/// A longer body is examined away from the thread that serves the network.
const QUICK: usize = 128 << 10;
const BODY_TIME: Duration = Duration::from_secs(30);

struct Hooks {
    server: Server,
    /// When a caller was last logged as not authentic, by the source and what was wrong with its secrets.
    last_logged: Mutex<HashMap<(String, Option<String>), Instant>>,
}

/// The daemon's task. It listens only while a source needs that.
pub(crate) async fn listen(server: Server, connections: TaskTracker) -> Result<()> {
    let app = server.app.clone();
    let wanted = || {
        Some(app.config())
            .filter(|config| config.sources.values().any(|s| s.kind != SourceKind::Telegram))
            .map(|c| c.ingest_listen)
    };
    let (hooks, lobby) =
        (Arc::new(Hooks { server, last_logged: Mutex::default() }), Arc::new(Lobby::default()));
    let mut changed = app.signals.config.subscribe();
    while !app.signals.stop.is_cancelled() {
        let address = wanted();
        let serve = async {
            let Some(address) = address else { return std::future::pending().await };
            let bound = bind(address);
            app.signals.health.set(
                "ingest_listener",
                bound
                    .as_ref()
                    .err()
                    .map(|error| format!("cannot listen on {address} (ingest_listen): {error}")),
            );
            let Ok(listener) = bound else { return sleep(Duration::from_secs(1)).await };
            tracing::info!(%address, "listening for hooks");
            loop {
                // The listener stays open, or the deliveries in its queue would be lost.
                let accepted = listener.accept().await;
                let Ok((stream, caller)) =
                    accepted.inspect_err(|error| tracing::warn!(%error, "cannot accept a hook"))
                else {
                    sleep(Duration::from_millis(100)).await;
                    continue;
                };
                let (hooks, stop, seat) = (hooks.clone(), app.signals.stop.clone(), lobby.enter().await);
                connections.spawn(async move {
                    let answer = async |request| {
                        let delivered = hooks.deliver(caller, request, &seat).await;
                        seat.handle_answer(delivered.is_ok());
                        Ok::<_, Infallible>(delivered.into_response())
                    };
                    seat.leave.run_until_cancelled(serve_http(stream, &stop, answer)).await;
                });
            }
        };
        tokio::select! {
            () = serve => {}
            _ = changed.wait_for(|()| wanted() != address) => app.signals.health.set("ingest_listener", None),
            () = app.signals.stop.cancelled() => {}
        }
    }
    Ok(())
}

/// The usual queue, of 128 callers, is too short for a burst.
fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // On Windows this would let another program take the port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(4096)
}

fn too_large() -> Error {
    Code::TooLarge.because(format!("body too large (max {LARGEST} bytes)"))
}

impl Hooks {
    /// Verifies the raw bytes, stores them, and only then answers.
    async fn deliver(
        &self,
        caller: SocketAddr,
        request: Request<Incoming>,
        seat: &Seat,
    ) -> Result<Response, Refusal> {
        let (app, (head, body)) = (&self.server.app, request.into_parts());
        let name = head
            .uri
            .path()
            .strip_prefix("/hooks/")
            .filter(|_| head.method == Method::POST)
            .unwrap_or_default()
            .to_owned();
        let source = app
            .source(&name)
            .ok()
            .filter(|source| source.kind != SourceKind::Telegram)
            .ok_or_else(|| Code::NotFound.because("not found"))?;
        let unauthorized = || {
            self.log_unauthentic(&name, app.secret_faults(&source).as_deref());
            Refusal::new(StatusCode::UNAUTHORIZED, "bad or missing signature")
        };
        let by_whois = self.is_allowed_peer(&source, caller, &head.headers).await;
        let proof = proof(source.kind, &head.headers).map(str::to_owned);
        let (secrets, kind) = (app.secrets_of(&source), source.kind);
        // A bearer token does not depend on the body, so a wrong one need not be given room for it.
        let is_hopeless = proof.is_none();
        let is_authentic = move |body: &[u8]| {
            by_whois
                || proof
                    .as_ref()
                    .is_some_and(|proof| secrets.iter().any(|secret| is_genuine(kind, secret, proof, body)))
        };
        if (is_hopeless || kind == SourceKind::Generic) && !is_authentic(&[]) {
            return Err(unauthorized());
        }
        let body = timeout(BODY_TIME, read_body(body, seat))
            .await
            .map_err(|_| Code::Timeout.because("the body did not arrive in time"))??;
        let event_name =
            header(&head.headers, &["x-forgejo-event", "x-gitea-event", "x-github-event"]).to_owned();
        let (is_large, source_name) = (body.len() > QUICK, name.clone());
        let examine = move || {
            is_authentic(&body).then(|| Delivered::parse(&source_name, kind, &event_name, &body)).transpose()
        };
        let Delivered { key, event, payload } =
            if is_large { blocking(examine).await } else { examine() }?.ok_or_else(unauthorized)?;
        let (id, duplicate) =
            app.change(move |tx, config, now| tx.receive_event(config, &key, &event, &payload, now)).await?;
        Ok(reply::json(
            if duplicate { StatusCode::OK } else { StatusCode::ACCEPTED },
            &json!({"ok": true, "id": id, "duplicate": duplicate}),
        ))
    }

    /// Anyone may call, and must not be able to fill the log.
    fn log_unauthentic(&self, source: &str, unusable_secret: Option<&str>) {
        let (mut logged, key) =
            (crate::lock(&self.last_logged), (source.to_owned(), unusable_secret.map(str::to_owned)));
        if logged.get(&key).is_none_or(|at| at.elapsed() >= Duration::from_secs(1)) {
            logged.insert(key, Instant::now());
            tracing::info!(source, unusable_secret, "a delivery was not authentic");
        }
    }

    /// A web page must not spend its machine's identity here either.
    async fn is_allowed_peer(&self, source: &Source, caller: SocketAddr, headers: &HeaderMap) -> bool {
        if source.allow.is_empty() || headers.contains_key("origin") {
            return false;
        }
        let Ok(caller) = self.server.identities.caller(caller, &crate::server::Memo::default()).await else {
            return false;
        };
        let is_denied = self.server.app.config().deny.iter().any(|rule| rule.denies(&caller.peer).is_ok());
        !is_denied && source.allow.iter().any(|rule| rule.grants(&caller.peer).is_ok())
    }
}

async fn read_body(mut body: Incoming, seat: &Seat) -> Result<Vec<u8>> {
    let declared = body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
    let mut room = declared.unwrap_or(QUICK);
    if room > LARGEST {
        return Err(too_large());
    }
    seat.reserve(room).await;
    let mut bytes = Vec::with_capacity(room);
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|_| Code::BadEnvelope.because("the body was cut short"))?;
        let chunk = frame.into_data().unwrap_or_default();
        seat.handle_bytes(chunk.len());
        // Only a chunked body outgrows its room.
        while bytes.len() + chunk.len() > room {
            if room == LARGEST {
                return Err(too_large());
            }
            room = if room == QUICK { 8 * QUICK } else { LARGEST };
            seat.reserve(room).await;
        }
        bytes.extend_from_slice(&chunk);
    }
    seat.handle_body_end();
    Ok(bytes)
}
