//! Accepting connections, and ending them without losing the last answer.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::http::{Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tailpost_config::access;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

use super::Server;
use super::context::Connection;
use super::identity::Memo;
use super::limits::HEADER_TIME;
use super::reply::Refusal;

/// Connections whose caller is still being looked up. Further ones wait in the system's queue.
const UNIDENTIFIED: usize = 128;

/// Serves a listener until the future is dropped. Its connections go on, in `tasks`, until `stop`.
pub(crate) async fn accept(
    server: Server,
    listener: TcpListener,
    tasks: TaskTracker,
    stop: CancellationToken,
) {
    let (router, unidentified) = (server.router(), Arc::new(Semaphore::new(UNIDENTIFIED)));
    while let Ok(turn) = unidentified.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, address)) => {
                tasks.spawn(attend(server.clone(), router.clone(), (stream, address), turn, stop.clone()));
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn attend(
    server: Server,
    router: Router,
    (stream, address): (TcpStream, SocketAddr),
    unidentified: OwnedSemaphorePermit,
    stop: CancellationToken,
) {
    // In userspace mode tailscaled forgets a source port at close, so ask at once.
    let caller = Memo::default();
    let known = server.identities.caller(address, &caller).await.ok();
    let key = known.as_ref().map_or_else(|| address.ip().to_string(), |caller| caller.peer.id.stable_name());
    let allowance = server.allowances.of(key);
    let is_stranger =
        known.as_ref().is_none_or(|caller| access::admit(&server.here.last_config(), &caller.peer).is_err());
    let _seat = match server.allowances.seat(&allowance, is_stranger) {
        Ok(seat) => seat,
        Err(why) => {
            let refusal = Refusal::new(StatusCode::TOO_MANY_REQUESTS, why);
            drop(server.trace(address.ip(), known.as_ref().map(|caller| &caller.peer), &refusal));
            let Ok(_waiting) = allowance.turned_away.try_acquire() else {
                return turn_away_at_once(stream, &refusal);
            };
            drop(unidentified);
            return turn_away(stream, &refusal).await;
        }
    };
    drop(unidentified);
    if let Some(caller) = known {
        let _ = server.here.signals.called.send(Some(caller.peer.id.clone()));
    }
    let connection = Arc::new(Connection { address, caller, admitted: Mutex::default(), allowance });
    let answer = |mut request: Request<Incoming>| {
        request.extensions_mut().insert(connection.clone());
        async {
            let mut response = router.clone().oneshot(request).await?;
            server.trace_answer(&connection, &mut response).await;
            Ok(response)
        }
    };
    if let Some(refusal) = serve_http(stream, &stop, answer).await {
        server.trace_on(&connection, &refusal).await;
    }
}

/// Answers a connection's requests. After `stop` it finishes the one under way, and takes no more.
/// Gives the refusal of a request that was too malformed to reach `answer`.
pub(crate) async fn serve_http<F, R>(
    mut stream: TcpStream,
    stop: &CancellationToken,
    answer: F,
) -> Option<Refusal>
where
    F: Fn(Request<Incoming>) -> R,
    R: Future<Output = Result<axum::response::Response, std::convert::Infallible>>,
{
    let _ = stream.set_nodelay(true);
    let ended = {
        let mut http = std::pin::pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(HEADER_TIME)
                .max_buf_size(256 << 10)
                .half_close(true)
                .serve_connection(TokioIo::new(&mut stream), hyper::service::service_fn(answer))
        );
        let Some(ended) = stop.run_until_cancelled(http.as_mut()).await else {
            http.as_mut().graceful_shutdown();
            let _ = http.await;
            return None;
        };
        ended
    };
    if ended.as_ref().is_err_and(hyper::Error::is_timeout) {
        let why = format!("no request within {} s", HEADER_TIME.as_secs());
        turn_away(stream, &Refusal::new(StatusCode::REQUEST_TIMEOUT, why)).await;
        return None;
    }
    stop.run_until_cancelled(linger(stream)).await;
    let malformed = ended.err().filter(hyper::Error::is_parse);
    malformed.map(|error| Refusal::new(StatusCode::BAD_REQUEST, format!("not a plain HTTP request: {error}")))
}

fn on_the_wire(refusal: &Refusal) -> String {
    let body = serde_json::json!(refusal).to_string();
    let status = refusal.status;
    let head = format!("HTTP/1.1 {status}\r\nContent-Type: application/json\r\nConnection: close\r\n");
    format!("{head}Content-Length: {}\r\n\r\n{body}", body.len())
}

/// Answers without having read a request.
async fn turn_away(mut stream: TcpStream, refusal: &Refusal) {
    if timeout(Duration::from_secs(1), stream.write_all(on_the_wire(refusal).as_bytes())).await.is_ok() {
        linger(stream).await;
    }
}

/// The same with no waiting at all, so that a flood holds no descriptors.
fn turn_away_at_once(stream: TcpStream, refusal: &Refusal) {
    use std::io::{Read, Write};
    if let Ok(mut stream) = stream.into_std() {
        let _ = stream.read(&mut [0; 4096]);
        let _ = stream.write(on_the_wire(refusal).as_bytes());
    }
}

/// Closing with unread input resets the connection, and the peer may then never see why it was refused.
async fn linger(mut stream: TcpStream) {
    let _ = stream.shutdown().await;
    let _ =
        timeout(Duration::from_secs(1), tokio::io::copy(&mut stream.take(32 << 20), &mut tokio::io::sink()))
            .await;
}

/// Gives a listener that belongs to the network thread. The usual queue, of 128 callers, is too short for a burst.
pub(crate) fn bind(address: SocketAddr, network: &Handle) -> std::io::Result<TcpListener> {
    let _entered = network.enter();
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // On Windows this would let another program take the port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(4096)
}
