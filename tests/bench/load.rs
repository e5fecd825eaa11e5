//! One load generator for every server, so that none gets a cheaper client.

use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::report::{median, millis};
use crate::size::sized;

/// Long enough for a new store's files to reach their working size.
pub const WARM_UP: Duration = Duration::from_millis(400);

pub fn length() -> Duration {
    Duration::from_millis(sized(1500, 300))
}

/// A server under test, and its protocol.
pub trait Server {
    /// Senders are numbered from 0.
    fn connect(&self, sender: usize) -> std::net::TcpStream;
    /// Appends a request that stores `count` messages.
    fn request(&self, sender: usize, count: usize, bytes: &mut Vec<u8>);
    /// Whether `bytes` is the whole answer to such a request. It panics on a refusal.
    fn is_answered(&self, count: usize, bytes: &[u8]) -> bool;
    /// How many messages it holds.
    fn stored(&self) -> usize;
}

pub struct Figures {
    pub accepted: usize,
    pub per_second: f64,
    pub p50_millis: f64,
}

/// Keeps `senders` connections busy, each with one request of `count` messages at a time.
pub fn drive(server: &dyn Server, senders: usize, count: usize) -> Figures {
    drive_for(WARM_UP, server, 4, 100);
    drive_for(length(), server, senders, count)
}

pub fn drive_for(length: Duration, server: &dyn Server, senders: usize, count: usize) -> Figures {
    let before = server.stored();
    let streams: Vec<_> = (0..senders).map(|n| (n, server.connect(n))).collect();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let started = Instant::now();
    let sender = async |(n, stream): (usize, std::net::TcpStream)| {
        stream.set_nonblocking(true).and_then(|()| stream.set_nodelay(true)).unwrap();
        let mut stream = TcpStream::from_std(stream).unwrap();
        let (mut times, mut request, mut answer) = (Vec::new(), Vec::new(), Vec::with_capacity(1 << 17));
        while started.elapsed() < length {
            request.clear();
            answer.clear();
            server.request(n, count, &mut request);
            let sent = Instant::now();
            stream.write_all(&request).await.unwrap();
            while !server.is_answered(count, &answer) {
                assert!(stream.read_buf(&mut answer).await.unwrap() > 0, "the server closed the connection");
            }
            times.push(millis(sent.elapsed()));
        }
        times
    };
    let times = runtime.block_on(futures_util::future::join_all(streams.into_iter().map(sender))).concat();
    let (elapsed, accepted) = (started.elapsed(), times.len() * count);
    assert_eq!(server.stored() - before, accepted, "what was stored is not what was accepted");
    Figures { accepted, per_second: per_second(accepted, elapsed), p50_millis: median(times) }
}

pub fn per_second(count: usize, time: Duration) -> f64 {
    f64::from(u32::try_from(count).unwrap()) / time.as_secs_f64()
}

/// Whether `bytes` is one whole HTTP response, which must be a success.
pub fn is_http_success(bytes: &[u8]) -> bool {
    let Some(end) = memchr::memmem::find(bytes, b"\r\n\r\n") else { return false };
    let head = str::from_utf8(&bytes[..end]).unwrap();
    assert!(head.starts_with("HTTP/1.1 20"), "{}", String::from_utf8_lossy(bytes));
    let length = head
        .lines()
        .filter_map(|line| line.split_once(": "))
        .find(|(name, _)| name.eq_ignore_ascii_case("content-length"));
    bytes.len() == end + 4 + length.unwrap().1.parse::<usize>().unwrap()
}
