//! What a request must pass before any handler sees it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use tailpost_config::access::{self, Refused};
use tailpost_config::wake::PeerCap;
use tailpost_config::{Config, Host, NodeId, Principal, Rule, Time};
use tailpost_mailbox::{Code, Error, peers};

use super::Server;
use super::connection::Connection;
use super::identity::Caller;
use super::reply::Refusal;
use crate::lock;

/// A caller that the access policy admits, and the config that it was judged by.
#[derive(Clone)]
pub(super) struct Admitted {
    pub caller: Arc<Caller>,
    pub config: Arc<Config>,
    wake_rule: Option<usize>,
}

impl Admitted {
    pub fn cap(&self) -> PeerCap<'_> {
        PeerCap::at(&self.config, self.wake_rule)
    }
}

pub(super) fn part<T: Send + Sync + 'static>(request: &Request) -> &T {
    request.extensions().get().expect("an outer layer adds it")
}

fn forbidden(why: &str) -> Refusal {
    Refusal::new(StatusCode::FORBIDDEN, why)
}

/// Refuses addresses outside the tailnet, and browsers: a web page must not spend its machine's identity.
async fn refuse_strangers(
    server: &Server,
    connection: &Connection,
    headers: &HeaderMap,
) -> Result<(), Refusal> {
    let ip = connection.address.ip().to_canonical();
    if !ip.is_loopback() && !tailpost_tailnet::is_tailnet_address(ip) {
        return Err(forbidden("not a tailnet address"));
    }
    if headers.contains_key(header::ORIGIN) {
        return Err(forbidden("requests from a web page (with an Origin header) are refused"));
    }
    if let Some(host) = headers.get(header::HOST) {
        let host = Authority::try_from(host.as_bytes()).ok().and_then(|host| host.host().parse().ok());
        match host {
            Some(Host::Ip(_)) => {}
            Some(name) if server.identities.me().await?.node.is(&name) => {}
            _ => return Err(forbidden("the Host header is neither an address nor a name of this node")),
        }
    }
    Ok(())
}

/// Lets in anything on the tailnet but a browser.
pub(super) async fn on_tailnet(
    State(server): State<Server>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    refuse_strangers(&server, part::<Arc<Connection>>(&request), request.headers()).await?;
    Ok(next.run(request).await)
}

/// Lets in a caller whom WhoIs identifies and the access policy admits.
pub(super) async fn admit<const INVITED: bool>(
    State(server): State<Server>,
    mut request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let connection = part::<Arc<Connection>>(&request);
    refuse_strangers(&server, connection, request.headers()).await?;
    let admitted = server.admitted(connection, INVITED).await?;
    request.extensions_mut().insert(admitted);
    Ok(next.run(request).await)
}

/// Whose refusal was stored within the last second, so that a refused peer cannot keep the disk busy.
#[derive(Default)]
pub(super) struct RefusalLog(Mutex<HashMap<NodeId, Instant>>);

impl Server {
    /// `invited` waives `allow`, but not `deny`: a file and the metrics have permissions of their own.
    pub(super) async fn admitted(&self, connection: &Connection, invited: bool) -> Result<Admitted, Refusal> {
        let caller = self.identities.caller(connection.address, &connection.caller).await?;
        let config = self.app.config();
        let still_holds =
            |last: &Admitted| Arc::ptr_eq(&last.caller, &caller) && Arc::ptr_eq(&last.config, &config);
        if let Some(last) = lock(&connection.admitted).clone().filter(still_holds) {
            return Ok(last);
        }
        let admitted = Admitted { wake_rule: PeerCap::place(&config, &caller.peer), caller, config };
        let peer = &admitted.caller.peer;
        match access::admit(&admitted.config, peer) {
            Ok(_) => Ok(lock(&connection.admitted).insert(admitted.clone()).clone()),
            Err(Refused::NotAllowed) if invited => Ok(admitted),
            Err(refused) => {
                Box::pin(self.note_refusal(peer, &refused)).await;
                Err(Code::Forbidden.because(refused.explain(peer)).into())
            }
        }
    }

    pub(super) async fn note_refusal(&self, peer: &Principal, refused: &Refused) {
        self.trace(peer, refused.to_string(), refused.admitting_rule(peer)).await;
    }

    /// Notes a refusal if it was for lack of room.
    pub(super) async fn note_limit(&self, peer: &Principal, error: &Error) {
        if matches!(error.code, Code::OverQuota | Code::TooLarge | Code::DiskFull) {
            self.trace(peer, error.to_string(), None).await;
        }
    }

    /// Logs a refusal, and keeps it for `policy show`.
    async fn trace(&self, peer: &Principal, reason: String, admitted_by: Option<Rule>) {
        {
            let mut recent = lock(&self.refusals.0);
            recent.retain(|_, at| at.elapsed() < Duration::from_secs(1));
            if recent.contains_key(&peer.id) {
                return;
            }
            recent.insert(peer.id.clone(), Instant::now());
        }
        tracing::info!(peer = peer.name(), reason, "refused");
        let refusal = peers::Refusal { at: Time::now(), peer: peer.clone(), reason, admitted_by };
        // The refusal stands, and goes out, even if the store is held up.
        let _ =
            tokio::time::timeout(Duration::from_secs(1), self.app.write(move |tx| tx.note_refusal(&refusal)))
                .await;
    }
}
