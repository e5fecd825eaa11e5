//! The listener for `POST /hooks/NAME`. It serves nothing else, so it may face the internet.

mod inlets;
mod lobby;
mod verify;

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
use tailpost_ingest::refusals::Refusals;
use tailpost_ingest::sources::LARGEST_BODY;
use tailpost_node::outside::secret;
use tailpost_node::tasks::blocking;
use tailpost_protocol::event::Delivered;
use tailpost_protocol::{Code, Error, Result};
use tailpost_store::mailbox::lock;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use self::inlets::{Inlet, Inlets, last_part, meant_source};
use self::lobby::{Lobby, Seat};
use self::verify::{header, is_genuine, proof};
use crate::server::reply::{self, Refusal};
use crate::server::{Server, bind, serve_http};

/// A longer body is examined away from the thread that serves the network.
const QUICK: usize = 128 << 10;
const BODY_TIME: Duration = Duration::from_secs(30);

struct Hooks {
    server: Server,
    refusals: Refusals,
    inlets: Inlets,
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
pub(crate) async fn listen(
    server: Server,
    refusals: Refusals,
    connections: TaskTracker,
    network: Handle,
) -> Result<()> {
    let here = server.here.clone();
    let wanted = || {
        Some(here.config())
            .filter(|config| config.sources.values().any(|s| s.kind != SourceKind::Telegram))
            .map(|c| c.ingest_listen)
    };
    let (hooks, lobby) =
        (Arc::new(Hooks { server, refusals, inlets: Inlets::default() }), Arc::new(Lobby::default()));
    let mut changed = here.signals.config.subscribe();
    while !here.signals.stop.is_cancelled() {
        let address = wanted();
        let serve = async {
            let Some(address) = address else { return std::future::pending().await };
            let bound = bind(address, &network);
            here.signals.health.set(
                "ingest_listener",
                bound
                    .as_ref()
                    .err()
                    .map(|error| format!("cannot listen on {address} (ingest_listen): {error}")),
            );
            let Ok(listener) = bound else { return sleep(Duration::from_secs(1)).await };
            tracing::info!(%address, "listening for hooks");
            let accept = hooks.clone().accept(listener, lobby.clone(), connections.clone());
            let _ = AbortOnDropHandle::new(network.spawn(accept)).await;
        };
        tokio::select! {
            () = serve => {}
            _ = changed.wait_for(|()| wanted() != address) => here.signals.health.set("ingest_listener", None),
            () = here.signals.stop.cancelled() => {}
        }
    }
    Ok(())
}

fn too_large() -> Error {
    Code::TooLarge.because(format!("body too large (max {LARGEST_BODY} bytes)"))
}

/// Why a request is no delivery. The caller is told only "not found", so that it learns of no source.
fn misdirected(config: &Config, method: &Method, path: &str) -> Option<String> {
    let shown = text::prefix(path, 80);
    let Some((name, source)) = meant_source(config, path) else {
        let typed = last_part(path);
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
    async fn accept(self: Arc<Self>, listener: TcpListener, lobby: Arc<Lobby>, connections: TaskTracker) {
        loop {
            // The listener stays open, or the deliveries in its queue would be lost.
            match listener.accept().await {
                Ok((stream, caller)) => {
                    let (hooks, seat) = (self.clone(), lobby.enter().await);
                    connections.spawn(async move { hooks.attend(stream, caller, &seat).await });
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a hook");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn attend(&self, stream: TcpStream, caller: SocketAddr, seat: &Seat) {
        let here = &self.server.here;
        // The source of the request that is under way, if one is.
        let under_way = Mutex::new(None);
        let answer = async |request: Request<Incoming>| {
            let delivered = self.receive(caller, request, seat, &under_way).await;
            seat.handle_answer(delivered.is_ok());
            let name = lock(&under_way).take();
            Ok::<_, Infallible>(match delivered {
                Ok(response) => response,
                Err(TurnedAway { refusal, cause }) => {
                    let reason = format!("HTTP {}: {cause}", refusal.status.as_u16());
                    self.refusals.note(name.as_deref(), &reason).await;
                    refusal.into_response()
                }
            })
        };
        let ended = seat.leave.run_until_cancelled(serve_http(stream, &here.signals.stop, answer)).await;
        let name = lock(&under_way).take();
        match (ended, name) {
            (None, Some(name)) => {
                self.refusals.note(Some(&name), "the body came too slowly, while others waited").await
            }
            (Some(Some(malformed)), _) => {
                let reason = format!("{}; HTTPS needs a proxy before the listener", malformed.error);
                self.refusals.note(None, &reason).await;
            }
            _ => {}
        }
    }

    /// Finds a request's source, and names it in `under_way`.
    async fn receive(
        &self,
        caller: SocketAddr,
        request: Request<Incoming>,
        seat: &Seat,
        under_way: &Mutex<Option<String>>,
    ) -> Result<Response, TurnedAway> {
        let look = self.inlets.look(&self.server, request.uri().path()).await?;
        let (config, inlet) = (look.config.clone(), look.inlet.clone());
        *lock(under_way) = inlet.as_ref().map(|inlet| inlet.name.clone());
        match (inlet, misdirected(&config, request.method(), request.uri().path())) {
            (Some(inlet), None) => self.deliver(caller, inlet, config, request, seat).await,
            (_, cause) => Err(TurnedAway {
                refusal: Refusal::new(StatusCode::NOT_FOUND, "not found"),
                cause: cause.unwrap_or_default(),
            }),
        }
    }

    /// Verifies the raw bytes, stores them, and only then answers.
    async fn deliver(
        &self,
        caller: SocketAddr,
        Inlet { name, source, secrets }: Inlet,
        config: Arc<Config>,
        request: Request<Incoming>,
        seat: &Seat,
    ) -> Result<Response, TurnedAway> {
        let (here, (head, body)) = (&self.server.here, request.into_parts());
        let by_whois = self.is_allowed_peer(&config, &source, caller, &head.headers).await;
        let proof = proof(source.kind, &head.headers).map(str::to_owned);
        let has_proof = proof.is_some();
        let kind = source.kind;
        let is_authentic = move |body: &[u8]| {
            by_whois
                || proof
                    .as_ref()
                    .is_some_and(|proof| secrets.iter().any(|secret| is_genuine(kind, secret, proof, body)))
        };
        // A bearer token does not depend on the body, so a wrong one need not be given room for it.
        if (!has_proof || kind == SourceKind::Generic) && !is_authentic(&[]) {
            return Err(self.unauthorized(source, has_proof).await);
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
        let examined = if is_large { blocking(examine).await? } else { examine()? };
        let Some(Delivered { key, event, payload }) = examined else {
            return Err(self.unauthorized(source, has_proof).await);
        };
        let stored = here.change_under(config, move |tx, config, now| {
            tx.receive_event(config, &key, &event, &payload, now)
        });
        let (id, duplicate) = stored.await?;
        Ok(reply::json(
            if duplicate { StatusCode::OK } else { StatusCode::ACCEPTED },
            &json!({"ok": true, "id": id, "duplicate": duplicate}),
        ))
    }

    async fn unauthorized(&self, source: Source, has_proof: bool) -> TurnedAway {
        let kind = source.kind;
        let faults = self.server.on_disk(move |here| Ok(secret::secret_faults(here, &source))).await;
        let cause = match (faults.unwrap_or_default(), kind, has_proof) {
            (Some(faults), ..) => format!("the source's secret cannot be used ({faults})"),
            (None, SourceKind::Generic, true) => "the bearer token is not the source's secret".into(),
            (None, SourceKind::Generic, false) => {
                "it has no bearer token, and allow does not admit the caller".into()
            }
            (None, _, true) => "the signature was not made with the source's secret".into(),
            (None, kind, false) => {
                format!("it has no {kind} signature; give the webhook the source's secret")
            }
        };
        TurnedAway { refusal: Refusal::new(StatusCode::UNAUTHORIZED, "bad or missing signature"), cause }
    }

    /// A web page must not spend its machine's identity here either.
    async fn is_allowed_peer(
        &self,
        config: &Config,
        source: &Source,
        caller: SocketAddr,
        headers: &HeaderMap,
    ) -> bool {
        if source.allow.is_empty() || headers.contains_key("origin") {
            return false;
        }
        let Ok(caller) = self.server.identities.caller(caller, &crate::server::Memo::default()).await else {
            return false;
        };
        let is_denied = config.deny.iter().any(|rule| rule.denies(&caller.peer).is_ok());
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
