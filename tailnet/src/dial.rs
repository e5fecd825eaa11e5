//! Connections that cannot leave the tailnet.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use reqwest::{Method, StatusCode};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};

use crate::{Error, LocalApi, Me, Node, root_cause};

/// Spare attempts fill the second before TCP's own first retransmission.
const SPARES: usize = 3;
const SPARE_EVERY: Duration = Duration::from_millis(250);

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
        let connect = || connect_from(own, address);
        let stream = if node.online { with_spares(connect).await } else { connect().await }?;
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

async fn connect_from(own: IpAddr, address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // With Tailscale down this fails, where an unbound socket would take the default route.
    socket.bind(SocketAddr::new(own, 0))?;
    let stream = socket.connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// The first packets to a node whose tailscaled has restarted go out under its old WireGuard session, and are
/// lost. Spare attempts, one at a time, get through sooner. The first attempt goes on, for links that are slow.
async fn with_spares<F: Future>(attempt: impl Fn() -> F) -> F::Output {
    let spares = async {
        sleep(SPARE_EVERY).await;
        for _ in 0..SPARES {
            if let Ok(outcome) = timeout(SPARE_EVERY, attempt()).await {
                return Some(outcome);
            }
        }
        None
    };
    tokio::select! {
        biased;
        outcome = attempt() => outcome,
        Some(outcome) = spares => outcome,
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::future::pending;

    use super::*;

    #[tokio::test]
    async fn a_spare_gets_through_where_the_first_attempts_are_lost() {
        let made = Cell::new(0);
        let attempt = || async {
            made.set(made.get() + 1);
            if made.get() < 3 { pending().await } else { made.get() }
        };
        assert_eq!(with_spares(attempt).await, 3);
    }

    #[tokio::test]
    async fn the_first_attempt_outlasts_the_spares_on_a_slow_link() {
        let made = Cell::new(0);
        let attempt = || async {
            let number = made.replace(made.get() + 1);
            sleep(SPARE_EVERY * 5).await;
            number
        };
        assert_eq!(with_spares(attempt).await, 0);
    }
}
