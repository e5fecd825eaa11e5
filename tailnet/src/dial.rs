//! Connections that cannot leave the tailnet.

use std::io;
use std::net::{IpAddr, SocketAddr};

use reqwest::{Method, StatusCode};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpSocket;

use crate::{Error, LocalApi, Me, Node, root_cause};

/// A connection to a peer.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error(transparent)]
    Tailscale(#[from] Error),
    /// The node's address is stale.
    #[error("Tailscale no longer has this node at {0}")]
    Moved(IpAddr),
    #[error("this node and the peer have no address family in common")]
    NoAddress,
    #[error("{0}")]
    Connect(#[from] io::Error),
}

impl LocalApi {
    /// Connects to a node. The caller has asked WhoIs that the address is still that node's. Safe to drop.
    pub async fn dial(&self, me: &Me, node: &Node, port: u16) -> Result<Box<dyn Stream>, DialError> {
        let (own, ip) = me.path_to(node).ok_or(DialError::NoAddress)?;
        let address = SocketAddr::new(ip, port);
        if me.userspace {
            return self.dial_through_tailscaled(address).await;
        }
        let socket = if ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // With Tailscale down this fails, where an unbound socket would take the default route.
        socket.bind(SocketAddr::new(own, 0))?;
        let stream = socket.connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(Box::new(stream))
    }

    async fn dial_through_tailscaled(&self, address: SocketAddr) -> Result<Box<dyn Stream>, DialError> {
        let response = self
            .call(Method::POST, "dial", |request| {
                request
                    .header("Connection", "upgrade")
                    .header("Upgrade", "ts-dial")
                    .header("Dial-Host", address.ip().to_string())
                    .header("Dial-Port", address.port())
            })
            .await?;
        let failure = match response.status() {
            StatusCode::SWITCHING_PROTOCOLS => match response.upgrade().await {
                Ok(stream) => return Ok(Box::new(stream)),
                Err(error) => root_cause(&error),
            },
            // tailscaled invites us to dial it ourselves, outside the tailnet.
            StatusCode::OK => return Err(DialError::Moved(address.ip())),
            _ => response.text().await.unwrap_or_default().trim().into(),
        };
        let kind =
            if failure.contains("refused") { io::ErrorKind::ConnectionRefused } else { io::ErrorKind::Other };
        Err(io::Error::new(kind, failure).into())
    }
}
