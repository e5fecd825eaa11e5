//! Whether a connection to this node's tailnet address arrives at this home's daemon.
//!
//! A listener can outlive its network. When Tailscale's container restarts, it gets a new network namespace, and
//! a daemon that shared the old one goes on listening where nothing arrives.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper_util::rt::TokioIo;
use tailpost_protocol::{Code, Error};
use tailpost_store::mailbox::health::DaemonReport;
use tailpost_tailnet::{DialError, Me, Node, Stream};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::LocalNode;

const CONNECT: Duration = Duration::from_secs(2);
const ANSWER: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WayIn {
    Open,
    /// Tailscale is not up, or the daemon does not listen yet.
    NotYet,
    /// An older tailscaled in userspace mode cannot connect to its own address.
    Untestable,
    /// tailscaled's network is not the daemon's.
    OtherNetwork(SocketAddr),
    /// Something else is in the way.
    Blocked(SocketAddr, String),
}

pub async fn way_in(here: &LocalNode, me: &Me, daemon: &DaemonReport) -> WayIn {
    let config = here.config();
    let is_served = |ip: &IpAddr| me.userspace || daemon.listening.iter().any(|at| at.ip() == *ip);
    let (Some(ip), Some(listener)) = (me.node.ips.iter().copied().find(is_served), daemon.listening.first())
    else {
        return WayIn::NotYet;
    };
    if listener.port() != config.port.get() {
        return WayIn::NotYet;
    }
    let (address, node) = (SocketAddr::new(ip, listener.port()), Node { ips: vec![ip], ..me.node.clone() });
    let blocked = |why: &str| WayIn::Blocked(address, why.into());
    let stream = match timeout(CONNECT, here.tailscaled().dial(me, &node, address.port())).await {
        Ok(Ok(stream)) => stream,
        Ok(Err(DialError::Connect(error))) => {
            return match (me.userspace, error.kind()) {
                (true, ErrorKind::ConnectionRefused) | (false, ErrorKind::AddrNotAvailable) => {
                    WayIn::OtherNetwork(address)
                }
                (true, _) => WayIn::Untestable,
                (false, _) => blocked(&error.to_string()),
            };
        }
        Ok(Err(DialError::Tailscale(_))) => return WayIn::NotYet,
        Ok(Err(_)) => return WayIn::Untestable,
        Err(_) if me.userspace => return WayIn::Untestable,
        Err(_) => return blocked("the connection is neither taken nor refused"),
    };
    match timeout(ANSWER, health(stream, address)).await {
        Ok(Some((StatusCode::TOO_MANY_REQUESTS, _))) => WayIn::Untestable,
        // A daemon of 0.1.0 does not publish its instance.
        Ok(Some((_, Some(instance)))) if daemon.instance.as_ref().is_none_or(|own| *own == instance) => {
            WayIn::Open
        }
        Ok(Some(_)) => blocked("another program answers there"),
        Ok(None) | Err(_) => blocked("the connection is taken, but nothing answers"),
    }
}

/// The status of `GET /health`, and the instance that it names.
async fn health(stream: Box<dyn Stream>, address: SocketAddr) -> Option<(StatusCode, Option<String>)> {
    let (mut sender, driver) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.ok()?;
    let _driver = AbortOnDropHandle::new(tokio::spawn(driver));
    let request =
        Request::get("/health").header(header::HOST, address.to_string()).body(Body::empty()).ok()?;
    let (head, body) = sender.send_request(request).await.ok()?.into_parts();
    let body = Limited::new(body, 64 << 10).collect().await.map_or_default(|body| body.to_bytes());
    let health: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    Some((head.status, health["maintenance"]["instance"].as_str().map(Into::into)))
}

pub fn port_taken(address: SocketAddr) -> Error {
    Code::PortTaken.because(format!("another program listens on {address}")).hint(format!(
        "stop it (`lsof -i :{}` names it; it may be Yobiru, or a daemon whose home was replaced), or set another port in the config",
        address.port()
    ))
}
