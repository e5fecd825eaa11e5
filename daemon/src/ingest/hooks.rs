//! The listener for `POST /hooks/NAME`. It serves nothing else, so it may face the internet.

use std::convert::Infallible;
use std::io::{Read, Seek, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderMap, Method, Request, StatusCode};
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use serde_json::json;
use tailpost_config::{Source, SourceKind};
use tailpost_mailbox::ingest::Delivered;
use tailpost_mailbox::{Code, Error, Result};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use super::verify::{header, is_genuine, proof};
use crate::files::blocking;
use crate::server::reply::{self, Refusal};
use crate::server::{Server, serve_http};

const LARGEST: usize = 25 << 20;
/// A longer body waits on disk for its turn, so that unverified callers cannot fill the memory.
const IN_MEMORY: usize = 128 << 10;
const BODY_TIME: Duration = Duration::from_secs(30);
/// Further callers wait in the system's queue: a forge never tries again, so none is refused.
const CONNECTIONS: usize = 1024;

struct Hooks {
    server: Server,
    large_bodies: Semaphore,
}

/// The daemon's task. It listens only while a source needs that.
pub(crate) async fn listen(server: Server, connections: TaskTracker) -> Result<()> {
    let app = server.app.clone();
    let wanted = || {
        Some(app.config())
            .filter(|config| config.sources.values().any(|s| s.kind != SourceKind::Telegram))
            .map(|c| c.ingest_listen)
    };
    let (hooks, seats) =
        (Arc::new(Hooks { server, large_bodies: Semaphore::new(1) }), Arc::new(Semaphore::new(CONNECTIONS)));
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
            while let Ok(seat) = seats.clone().acquire_owned().await {
                // The listener stays open, or the deliveries in its queue would be lost.
                let accepted = listener.accept().await;
                let Ok((stream, caller)) =
                    accepted.inspect_err(|error| tracing::warn!(%error, "cannot accept a hook"))
                else {
                    sleep(Duration::from_millis(100)).await;
                    continue;
                };
                let (hooks, stop) = (hooks.clone(), app.signals.stop.clone());
                connections.spawn(async move {
                    let answer = async |request| {
                        Ok::<_, Infallible>(hooks.deliver(caller, request).await.into_response())
                    };
                    serve_http(stream, &stop, answer).await;
                    drop(seat);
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
    async fn deliver(&self, caller: SocketAddr, request: Request<Incoming>) -> Result<Response, Refusal> {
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
            tracing::info!(
                source = name,
                unusable_secret = app.secret_faults(&source),
                "a delivery was not authentic"
            );
            Refusal::new(StatusCode::UNAUTHORIZED, "bad or missing signature")
        };
        let by_whois = self.is_allowed_peer(&source, caller, &head.headers).await;
        let proof = proof(source.kind, &head.headers).map(str::to_owned);
        if !by_whois && proof.is_none() {
            return Err(unauthorized());
        }
        let mut spool = timeout(BODY_TIME, self.spool(body))
            .await
            .map_err(|_| Code::Timeout.because("the body did not arrive in time"))??;
        let _turn = if spool.is_rolled() { self.large_bodies.acquire().await.ok() } else { None };
        let (secrets, kind) = (app.secrets_of(&source), source.kind);
        let event_name =
            header(&head.headers, &["x-forgejo-event", "x-gitea-event", "x-github-event"]).to_owned();
        let (is_large, source_name) = (spool.is_rolled(), name.clone());
        let mut examine = move || {
            let mut body = Vec::new();
            spool.rewind().and_then(|()| spool.read_to_end(&mut body))?;
            let is_authentic = by_whois
                || proof
                    .as_ref()
                    .is_some_and(|proof| secrets.iter().any(|secret| is_genuine(kind, secret, proof, &body)));
            is_authentic.then(|| Delivered::parse(&source_name, kind, &event_name, &body)).transpose()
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

    async fn spool(&self, mut body: Incoming) -> Result<tempfile::SpooledTempFile> {
        let (home, mut size) = (&self.server.app.home, 0);
        if body.size_hint().lower() > LARGEST as u64 {
            return Err(too_large());
        }
        let mut spool = tempfile::spooled_tempfile_in(IN_MEMORY, home.state());
        while let Some(frame) = body.frame().await {
            let chunk = frame
                .map_err(|_| Code::BadEnvelope.because("the body was cut short"))?
                .into_data()
                .unwrap_or_default();
            size += chunk.len();
            if size > LARGEST {
                return Err(too_large());
            } else if size > IN_MEMORY {
                home.check_space(chunk.len() as u64, self.server.app.config().min_free_bytes)?;
            }
            spool.write_all(&chunk)?;
        }
        Ok(spool)
    }
}
