//! NATS JetStream, with one replica on file and an fsync before each acknowledgement.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use memchr::memmem;
use serde_json::{Value, json};

use super::Process;
use crate::TEXT_BYTES;
use crate::load::Server;

const CONFIG: &str = "jetstream { store_dir: \"data\", sync_interval: always }";

pub struct JetStream {
    process: Process,
    /// A stream syncs its messages one by one, so senders do better spread over several.
    streams: usize,
    text: String,
}

impl JetStream {
    pub fn start(streams: usize) -> Self {
        let process = Process::start(CONFIG, |port| format!("nats-server -c config -a 127.0.0.1 -p {port}"));
        let server = Self { process, streams, text: "x".repeat(TEXT_BYTES) };
        for name in (0..streams).map(|n| format!("s{n}")) {
            server.ask(&format!("STREAM.CREATE.{name}"), &json!({"name": name, "storage": "file"}));
        }
        server
    }

    /// A connection that has greeted the server, and hears what is sent to `inbox`.
    fn open(&self, inbox: &str) -> BufReader<TcpStream> {
        let mut reader = BufReader::new(self.process.connect());
        write!(reader.get_mut(), "CONNECT {{\"verbose\":false}}\r\nSUB {inbox} 1\r\nPING\r\n").unwrap();
        assert!((&mut reader).lines().any(|line| line.unwrap() == "PONG"));
        reader
    }

    fn ask(&self, subject: &str, body: &Value) -> Value {
        let (mut reader, body) = (self.open("admin"), body.to_string());
        write!(reader.get_mut(), "PUB $JS.API.{subject} admin {}\r\n{body}\r\n", body.len()).unwrap();
        let answer: Value =
            reader.lines().find_map(|line| serde_json::from_str(&line.unwrap()).ok()).unwrap();
        assert!(answer["error"].is_null(), "{answer}");
        answer
    }
}

impl Server for JetStream {
    fn connect(&self, sender: usize) -> TcpStream {
        self.open(&format!("ack{sender}")).into_inner()
    }

    fn request(&self, sender: usize, count: usize, bytes: &mut Vec<u8>) {
        for _ in 0..count {
            write!(bytes, "PUB s{} ack{sender} {TEXT_BYTES}\r\n{}\r\n", sender % self.streams, self.text)
                .unwrap();
        }
    }

    fn is_answered(&self, count: usize, bytes: &[u8]) -> bool {
        assert_eq!(memmem::find(bytes, b"\"error\""), None);
        bytes.ends_with(b"\n") && memchr::memchr_iter(b'}', bytes).count() >= count
    }

    fn stored(&self) -> usize {
        let held =
            |n| self.ask(&format!("STREAM.INFO.s{n}"), &json!({}))["state"]["messages"].as_u64().unwrap();
        (0..self.streams).map(held).sum::<u64>().try_into().unwrap()
    }
}
