//! What a request must pass before any handler sees it.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use tailpost_config::access::{self, Refused};
use tailpost_config::wake::PeerCap;
use tailpost_config::{Config, Host};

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
                Err(Refusal { by_policy: Some(refused.clone()), ..forbidden(&refused.explain(peer)) })
            }
        }
    }
}
