//! HTTP by hand, so that tests control every byte: a client, and a server that plays the other side.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::Value;

/// A request or a response.
#[derive(Clone, Debug, Default)]
pub struct Reply {
    pub status: u16,
    /// `METHOD PATH`, for a request.
    pub target: String,
    headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// Checks a refusal's status, and that its error has `words` in it.
    #[track_caller]
    pub fn assert_refused(&self, status: u16, words: &str) {
        let body = self.json();
        assert!(
            self.status == status && body["error"].as_str().is_some_and(|e| e.contains(words)),
            "{} {body}",
            self.status
        );
    }
}

pub struct Wire<S>(pub BufReader<S>);

impl<S: Read + Write> Wire<S> {
    pub fn new(stream: S) -> Self {
        Self(BufReader::new(stream))
    }

    pub fn get(&mut self, path: &str) -> Reply {
        self.request(&format!("GET {path}"), &[], None)
    }

    pub fn post(&mut self, path: &str, body: &Value) -> Reply {
        self.request(
            &format!("POST {path}"),
            &[("Content-Type", "application/json")],
            Some(body.to_string().as_bytes()),
        )
    }

    /// Posts envelopes as one batch, and gives the status of each.
    pub fn batch(&mut self, envelopes: impl IntoIterator<Item = Value>) -> Vec<u64> {
        let lines: Vec<_> = envelopes.into_iter().map(|envelope| envelope.to_string()).collect();
        let reply = self.request(
            "POST /v1/batch",
            &[("Content-Type", "application/x-ndjson")],
            Some(lines.join("\n").as_bytes()),
        );
        reply.json()["results"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| it["status"].as_u64().unwrap())
            .collect()
    }

    pub fn request(&mut self, target: &str, headers: &[(&str, &str)], body: Option<&[u8]>) -> Reply {
        self.send(&request_bytes(target, headers, body));
        self.receive().expect("the connection closed with no answer")
    }

    /// A server may refuse and close before it has read everything, so a failed write is no error.
    pub fn send(&mut self, bytes: &[u8]) {
        let _ = self.0.get_mut().write_all(bytes);
    }

    /// Reads a message whose body has a Content-Length, or is the first chunk of a chunked one.
    pub fn receive(&mut self) -> Option<Reply> {
        let first = self.line()?;
        let words: Vec<&str> = first.split(' ').collect();
        let mut reply =
            Reply { status: words[1].parse().unwrap_or(0), target: words[..2].join(" "), ..Reply::default() };
        while let Some((name, value)) = self.line()?.split_once(':') {
            reply.headers.push((name.into(), value.trim().into()));
        }
        let length = match reply.header("transfer-encoding") {
            Some(_) => u64::from_str_radix(&self.line()?, 16).ok()?,
            None => reply.header("content-length").map_or(0, |length| length.parse().unwrap()),
        };
        (&mut self.0).take(length).read_to_end(&mut reply.body).ok()?;
        Some(reply)
    }

    fn line(&mut self) -> Option<String> {
        let mut line = String::new();
        (self.0.read_line(&mut line).ok()? > 0).then(|| line.trim_end().into())
    }
}

pub fn request_bytes(target: &str, headers: &[(&str, &str)], body: Option<&[u8]>) -> Vec<u8> {
    let mut head = vec![format!("{target} HTTP/1.1")];
    if !headers.iter().any(|(name, _)| *name == "Host") {
        head.push("Host: 127.0.0.1".into());
    }
    head.extend(headers.iter().map(|(name, value)| format!("{name}: {value}")));
    head.extend(body.map(|body| format!("Content-Length: {}", body.len())));
    [head.join("\r\n").as_bytes(), b"\r\n\r\n", body.unwrap_or_default()].concat()
}

/// An HTTP/1.0 response. `headers` ends with its own line break.
pub fn response(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    [format!("HTTP/1.0 {status} X\r\n{headers}Content-Length: {}\r\n\r\n", body.len()).as_bytes(), body]
        .concat()
}

pub fn json_response(status: u16, body: &Value) -> Vec<u8> {
    response(status, "Content-Type: application/json\r\n", body.to_string().as_bytes())
}

/// A loopback server that answers one request on each connection, as Yobiru does, and keeps them all.
pub struct Mock {
    pub port: u16,
    seen: Arc<Mutex<Vec<Reply>>>,
    stopped: Arc<AtomicBool>,
}

impl Mock {
    /// Port 0 is any free one.
    pub fn start(port: u16, answer: impl Fn(&Reply) -> Vec<u8> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let mock = Self {
            port: listener.local_addr().unwrap().port(),
            seen: Arc::default(),
            stopped: Arc::default(),
        };
        let (seen, stopped, answer) = (mock.seen.clone(), mock.stopped.clone(), Arc::new(answer));
        std::thread::spawn(move || {
            for stream in listener.incoming().take_while(|_| !stopped.load(Ordering::SeqCst)).flatten() {
                let (seen, answer) = (seen.clone(), answer.clone());
                std::thread::spawn(move || {
                    let mut wire = Wire::new(stream);
                    if let Some(request) = wire.receive() {
                        seen.lock().unwrap().push(request.clone());
                        wire.send(&answer(&request));
                    }
                });
            }
        });
        mock
    }

    /// The requests so far whose method and path start with `target`.
    pub fn seen(&self, target: &str) -> Vec<Reply> {
        self.seen
            .lock()
            .unwrap()
            .iter()
            .filter(|request| request.target.starts_with(target))
            .cloned()
            .collect()
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}
