//! What a request must pass before any handler sees it.

use std::sync::Arc;

use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use tailpost_config::access::{self, Refused};
use tailpost_config::wake::PeerCap;
use tailpost_config::{Config, Host};
use tailpost_store::mailbox::lock;

use super::Server;
use super::context::{Admitted, Connection, part};
use super::reply::Refusal;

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

/// The same for mail, which goes by the config as it was last seen. The writer then checks that for a whole group.
pub(super) async fn admit_mail(
    State(server): State<Server>,
    mut request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let connection = part::<Arc<Connection>>(&request);
    refuse_strangers(&server, connection, request.headers()).await?;
    let length = request.body().size_hint().lower();
    let admitted = match server.admitted_by(server.here.last_config(), connection, false).await {
        Ok(admitted) if length <= admitted.config.max_msg_bytes as u64 => admitted,
        // Nobody is refused by a config that may be old. Boxed, so that this does not swell every request's future.
        _ => Box::pin(server.admitted(connection, false)).await?,
    };
    request.extensions_mut().insert(admitted);
    Ok(next.run(request).await)
}

impl Server {
    /// `invited` waives `allow`, but not `deny`: a file and the metrics have permissions of their own.
    pub(super) async fn admitted(&self, connection: &Connection, invited: bool) -> Result<Admitted, Refusal> {
        let config = self.on_disk(|here| Ok(here.config())).await?;
        self.admitted_by(config, connection, invited).await
    }

    async fn admitted_by(
        &self,
        config: Arc<Config>,
        connection: &Connection,
        invited: bool,
    ) -> Result<Admitted, Refusal> {
        let caller = self.identities.caller(connection.address, &connection.caller).await?;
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
