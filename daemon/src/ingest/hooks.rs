//! The listener for `POST /hooks/NAME`. It serves nothing else, so it may face the internet.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::{HeaderMap, Method, Request, StatusCode};
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use serde_json::json;
use tailpost_config::{Config, Source, SourceKind, text};
use tailpost_mailbox::ingest::Delivered;
use tailpost_mailbox::{Code, Error, Result};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use super::lobby::{Lobby, Seat};
use super::verify::{header, is_genuine, proof};
use crate::files::blocking;
use crate::lock;
use crate::server::reply::{self, Refusal};
use crate::server::{Server, serve_http};

pub(crate) const LARGEST_BODY: usize = 25 << 20;
/// A longer body is examined away from the thread that serves the network.
const QUICK: usize = 128 << 10;
const BODY_TIME: Duration = Duration::from_secs(30);

struct Hooks {
    server: Server,
}

/// A refusal, and the cause that only the owner is told.
struct TurnedAway {
    refusal: Refusal,
    cause: String,
}

impl From<Error> for TurnedAway {
    fn from(error: Error) -> Self {
        Self { cause: error.to_string(), refusal: error.into() }
    }
}

/// The daemon's task. It listens only while a source needs that.
pub(crate) async fn listen(server: Server, connections: TaskTracker) -> Result<()> {
    let app = server.app.clone();
    let wanted = || {
        Some(app.config())
            .filter(|config| config.sources.values().any(|s| s.kind != SourceKind::Telegram))
            .map(|c| c.ingest_listen)
    };
    let (hooks, lobby) = (Arc::new(Hooks { server }), Arc::new(Lobby::default()));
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
                let (hooks, seat) = (hooks.clone(), lobby.enter().await);
                connections.spawn(async move { hooks.attend(stream, caller, &seat).await });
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
    Code::TooLarge.because(format!("body too large (max {LARGEST_BODY} bytes)"))
}

/// The source that a path ends with, even if the rest of it is wrong.
fn meant_source(config: &Config, path: &str) -> Option<(String, Source)> {
    let name = path.trim_end_matches('/').rsplit('/').next()?;
    Some((name.into(), config.sources.get(name)?.clone()))
}

/// Why a request is no delivery. The caller is told only "not found", so that it learns of no source.
fn misdirected(config: &Config, method: &Method, path: &str) -> Option<String> {
    let shown = text::prefix(path, 80);
    let Some((name, source)) = meant_source(config, path) else {
        let typed = path.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        let near = text::nearest(typed, config.sources.keys().map(String::as_str));
        let advice = near.map_or_default(|near| format!("; did it mean /hooks/{near}?"));
        return Some(format!("{shown} is the path of no source{advice}"));
    };
    if source.kind == SourceKind::Telegram {
        Some("a Telegram source is polled, and takes no webhook".into())
    } else if path.trim_end_matches('/').strip_prefix("/hooks/") != Some(&name) {
        Some(format!("the path is {shown}, not /hooks/{name}; a proxy may have changed it"))
    } else {
        (method != Method::POST)
            .then(|| format!("the method is {}, not POST", text::prefix(method.as_str(), 20)))
    }
}

impl Hooks {
    async fn attend(&self, stream: TcpStream, caller: SocketAddr, seat: &Seat) {
        let app = &self.server.app;
        // The source of the request that is under way, if one is.
        let under_way = Mutex::new(None);
        let answer = async |request: Request<Incoming>| {
            let (config, path) = (app.config(), request.uri().path());
            let (source, fault) = (meant_source(&config, path), misdirected(&config, request.method(), path));
            *lock(&under_way) = source.as_ref().map(|(name, _)| name.clone());
            let delivered = match (source, fault) {
                (Some((name, source)), None) => self.deliver(caller, name, &source, request, seat).await,
                (_, cause) => Err(TurnedAway {
                    refusal: Refusal::new(StatusCode::NOT_FOUND, "not found"),
                    cause: cause.unwrap_or_default(),
                }),
            };
            seat.handle_answer(delivered.is_ok());
            let name = lock(&under_way).take();
            Ok::<_, Infallible>(delivered.unwrap_or_else(|TurnedAway { refusal, cause }| {
                app.note_refused(name.as_deref(), &format!("HTTP {}: {cause}", refusal.status.as_u16()));
                refusal.into_response()
            }))
        };
        let ended = seat.leave.run_until_cancelled(serve_http(stream, &app.signals.stop, answer)).await;
        match (ended, lock(&under_way).take()) {
            (None, Some(name)) => {
                app.note_refused(Some(&name), "the body came too slowly, while others waited")
            }
            (Some(Some(malformed)), _) => app
                .note_refused(None, &format!("{}; HTTPS needs a proxy before the listener", malformed.error)),
            _ => {}
        }
    }

    /// Verifies the raw bytes, stores them, and only then answers.
    async fn deliver(
        &self,
        caller: SocketAddr,
        name: String,
        source: &Source,
        request: Request<Incoming>,
        seat: &Seat,
    ) -> Result<Response, TurnedAway> {
        let (app, (head, body)) = (&self.server.app, request.into_parts());
        let by_whois = self.is_allowed_peer(source, caller, &head.headers).await;
        let proof = proof(source.kind, &head.headers).map(str::to_owned);
        let has_proof = proof.is_some();
        let unauthorized = || TurnedAway {
            refusal: Refusal::new(StatusCode::UNAUTHORIZED, "bad or missing signature"),
            cause: self.why_not_authentic(source, has_proof),
        };
        let (secrets, kind) = (app.secrets_of(source), source.kind);

        let is_authentic = move |body: &[u8]| {
            by_whois
                || proof
                    .as_ref()
                    .is_some_and(|proof| secrets.iter().any(|secret| is_genuine(kind, secret, proof, body)))
        };
        // A bearer token does not depend on the body, so a wrong one need not be given room for it.
        if (!has_proof || kind == SourceKind::Generic) && !is_authentic(&[]) {
            return Err(unauthorized());
        }
        let body = timeout(BODY_TIME, read_body(body, seat))
            .await
            .map_err(|_| Code::Timeout.because("the body did not arrive in time"))??;
        let event_name =
            header(&head.headers, &["x-forgejo-event", "x-gitea-event", "x-github-event"]).to_owned();
        let is_large = body.len() > QUICK;
        let examine = move || {
            is_authentic(&body).then(|| Delivered::parse(&name, kind, &event_name, &body)).transpose()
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

    fn why_not_authentic(&self, source: &Source, has_proof: bool) -> String {
        match (self.server.app.secret_faults(source), source.kind, has_proof) {
            (Some(faults), ..) => format!("the source's secret cannot be used ({faults})"),
            (None, SourceKind::Generic, true) => "the bearer token is not the source's secret".into(),
            (None, SourceKind::Generic, false) => {
                "it has no bearer token, and allow does not admit the caller".into()
            }
            (None, _, true) => "the signature was not made with the source's secret".into(),
            (None, kind, false) => {
                format!("it has no {kind} signature; give the webhook the source's secret")
            }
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
    if room > LARGEST_BODY {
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
            if room == LARGEST_BODY {
                return Err(too_large());
            }
            room = if room == QUICK { 8 * QUICK } else { LARGEST_BODY };
            seat.reserve(room).await;
        }
        bytes.extend_from_slice(&chunk);
    }
    seat.handle_body_end();
    Ok(bytes)
}
