//! An HTTP connection to one peer's daemon. What comes back over it is untrusted.

use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, Response, header, request};
use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tailpost_config::{Host, NodeId, text};
use tailpost_protocol::outbox::Addressing;
use tailpost_protocol::wire::{PORT_HEADER, REPEATS_HEADER, SLOWEST};
use tailpost_protocol::{Code, Origin, Sender};
use tailpost_tailnet::{DialError, Me, Node, root_cause};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::LocalNode;

/// How long a connection may take to open, and a request to be answered.
pub(crate) const CONNECT: Duration = Duration::from_secs(10);
pub(crate) const ANSWER: Duration = Duration::from_secs(20);
/// How much an answer may be larger than `max_msg_bytes`.
const ANSWER_ROOM: usize = 2 << 20;

/// Why a peer gave no answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Tailscale(String),
    #[error("the node is no longer on the tailnet, or the tailnet's policy hides it")]
    Gone,
    #[error("held, because the node's id now belongs to another machine, {0}")]
    Replaced(String),
    #[error("the node's Tailscale key has expired, so it must log in again")]
    Expired,
    #[error("Tailscale reports the node offline")]
    Offline,
    #[error("no answer on port {0}; the tailnet's policy may block it")]
    Silent(u16),
    #[error("nothing listens on port {0} there; is `tailpost serve` running?")]
    NotListening(u16),
    #[error("its answer is larger than {0} bytes, which max_msg_bytes allows")]
    TooLarge(usize),
    #[error("the connection failed: {0}")]
    Broken(String),
}

/// A whole response.
pub struct HttpAnswer {
    pub status: u16,
    pub retry_after: Option<Duration>,
    pub body: Bytes,
}

impl HttpAnswer {
    pub fn json<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&self.body).ok()
    }

    /// The status and the peer's own words, for a person to read.
    pub fn complaint(&self) -> String {
        let body = self.json::<serde_json::Value>().unwrap_or_default();
        complaint(self.status, body["error"].as_str())
    }
}

pub(crate) fn complaint(status: u16, error: Option<&str>) -> String {
    format!("{} (HTTP {status})", text::prefix(error.unwrap_or("no reason given"), 400))
}

pub fn retry_after(headers: &header::HeaderMap) -> Option<Duration> {
    headers.get(header::RETRY_AFTER)?.to_str().ok()?.parse().ok().map(Duration::from_secs)
}

pub struct Link {
    here: LocalNode,
    node: NodeId,
    port: u16,
    /// How long a connection may take to open.
    pub patience: Duration,
    open: Option<Open>,
}

struct Open {
    sender: SendRequest<Body>,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
    me: Me,
    peer: Node,
}

impl Link {
    pub fn new(here: &LocalNode, node: &NodeId, port: u16) -> Self {
        Self { here: here.clone(), node: node.clone(), port, patience: CONNECT, open: None }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Hands over the connection, and leaves a link that would open another.
    pub fn take(&mut self) -> Self {
        Self { here: self.here.clone(), node: self.node.clone(), open: self.open.take(), ..*self }
    }

    pub fn close(&mut self) {
        self.open = None;
    }

    pub fn is_open(&self) -> bool {
        self.open.as_ref().is_some_and(|open| !open.sender.is_closed())
    }

    /// Opens a connection unless one is open, and names its two ends. Safe to drop.
    pub async fn connect(&mut self) -> Result<Addressing, Failure> {
        let from_port = self.here.config().port.get();
        let open = self.ready().await?;
        Ok(Addressing {
            from_port,
            from_name: open.me.node.name(),
            from_stable: open.me.node.id.wire_name(),
            to_name: open.peer.name(),
            to_stable: open.peer.id.wire_name(),
            ..Addressing::default()
        })
    }

    /// Who is at the other end of the last connection, as WhoIs has it now.
    pub async fn origin(&self) -> tailpost_protocol::Result<Origin> {
        let Open { me, peer, .. } =
            self.open.as_ref().ok_or_else(|| Code::Unreachable.because(Failure::Gone))?;
        Ok(Origin::new(
            Sender::Peer(self.here.whois(me, peer).await?),
            me.node.name(),
            me.node.id.wire_name(),
        ))
    }

    pub async fn get(&mut self, path: &str) -> Result<HttpAnswer, Failure> {
        self.call(Request::get(path), Body::empty(), ANSWER).await
    }

    /// `repeats` is for [`REPEATS_HEADER`].
    pub async fn post(
        &mut self,
        path: &str,
        content_type: &str,
        body: String,
        repeats: usize,
    ) -> Result<HttpAnswer, Failure> {
        let limit = ANSWER + Duration::from_secs((body.len() / SLOWEST) as u64);
        let request =
            Request::post(path).header(header::CONTENT_TYPE, content_type).header(REPEATS_HEADER, repeats);
        self.call(request, body.into(), limit).await
    }

    /// Sends a request and reads its whole answer.
    pub async fn call(
        &mut self,
        request: request::Builder,
        body: Body,
        limit: Duration,
    ) -> Result<HttpAnswer, Failure> {
        self.ready().await?;
        let exchange = async {
            let (head, body) = self.start(request, body).await?.into_parts();
            let largest = self.here.config().max_msg_bytes.saturating_add(ANSWER_ROOM);
            let body = Limited::new(body, largest).collect().await.map_err(|error| {
                if error.is::<LengthLimitError>() { Failure::TooLarge(largest) } else { broken(&*error) }
            })?;
            Ok(HttpAnswer {
                status: head.status.as_u16(),
                retry_after: retry_after(&head.headers),
                body: body.to_bytes(),
            })
        };
        let answer = timeout(limit, exchange)
            .await
            .unwrap_or_else(|_| Err(Failure::Broken("no answer in time".into())));
        if answer.is_err() {
            self.close();
        }
        answer
    }

    /// Sends a request, and leaves the answer's body to the caller.
    pub async fn start(
        &mut self,
        request: request::Builder,
        body: Body,
    ) -> Result<Response<Incoming>, Failure> {
        let (port, own_port) = (self.port, self.here.config().port.get());
        let open = self.ready().await?;
        // An address is always one of the peer's names, even in the moment after a rename.
        let host = open.peer.ips.first().map_or_default(|ip| format!("{}:{port}", Host::Ip(*ip)));
        let request = request
            .header(header::HOST, host)
            .header(PORT_HEADER, own_port)
            .body(body)
            .map_err(|error| broken(&error))?;
        open.sender.send_request(request).await.map_err(|error| broken(&error))
    }

    async fn ready(&mut self) -> Result<&mut Open, Failure> {
        let mut open = self.open.take();
        if let Some(old) = &mut open
            && old.sender.ready().await.is_err()
        {
            open = None;
        }
        let open = match open {
            Some(open) => open,
            None => self.dial_or_ask_again().await?,
        };
        Ok(self.open.insert(open))
    }

    async fn dial_or_ask_again(&self) -> Result<Open, Failure> {
        let dialled = match self.dial().await {
            // The stored list of nodes may simply be old.
            Err(Failure::Gone | Failure::Expired) if self.here.netmap().await.is_ok() => self.dial().await,
            dialled => dialled,
        };
        dialled.map_err(|failure| match self.here.read(|db| db.successor(&self.node)) {
            Ok(Some(successor)) if failure == Failure::Gone => Failure::Replaced(successor.name()),
            _ => failure,
        })
    }

    async fn dial(&self) -> Result<Open, Failure> {
        let tailscale = |error: tailpost_protocol::Error| Failure::Tailscale(error.to_string());
        let me = self.here.me().await.map_err(tailscale)?;
        let peer: Node = self.here.read(|db| db.peer(&self.node)).map_err(tailscale)?.ok_or(Failure::Gone)?;
        match self.here.whois(&me, &peer).await {
            Ok(_) => {}
            Err(error) if error.code != Code::UnknownPeer => return Err(tailscale(error)),
            Err(_) if peer.expired => return Err(Failure::Expired),
            Err(_) => return Err(Failure::Gone),
        }
        let stream = match timeout(self.patience, self.here.tailscaled().dial(&me, &peer, self.port)).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(DialError::Moved(_))) => return Err(Failure::Gone),
            Ok(Err(DialError::Connect(error))) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                return Err(Failure::NotListening(self.port));
            }
            Ok(Err(DialError::Connect(_))) | Err(_) if !peer.online => return Err(Failure::Offline),
            Ok(Err(DialError::Connect(error))) => return Err(broken(&error)),
            Ok(Err(error)) => return Err(Failure::Tailscale(error.to_string())),
            Err(_) => return Err(Failure::Silent(self.port)),
        };
        let (sender, driver) = hyper::client::conn::http1::Builder::new()
            .title_case_headers(true)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(|error| broken(&error))?;
        Ok(Open { sender, _driver: AbortOnDropHandle::new(tokio::spawn(driver)), me, peer })
    }
}

pub(crate) fn broken(error: &(dyn std::error::Error + 'static)) -> Failure {
    Failure::Broken(root_cause(error))
}
