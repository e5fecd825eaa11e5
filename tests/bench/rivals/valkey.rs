//! Valkey's XADD, with an fsync before each answer.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use super::Process;
use crate::TEXT_BYTES;
use crate::load::Server;

/// It never stops to take a snapshot, or to rewrite its log.
const CONFIG: &str = "save \"\"\nappendonly yes\nappendfsync always\nauto-aof-rewrite-percentage 0";

pub struct Valkey {
    process: Process,
    command: Vec<u8>,
}

impl Valkey {
    pub fn start() -> Self {
        let process =
            Process::start(CONFIG, |port| format!("valkey-server config --bind 127.0.0.1 --port {port}"));
        let words = ["XADD", "s", "*", "text", &"x".repeat(TEXT_BYTES)]
            .map(|word| format!("${}\r\n{word}\r\n", word.len()));
        Self { process, command: format!("*5\r\n{}", words.concat()).into() }
    }
}

impl Server for Valkey {
    fn connect(&self, _: usize) -> TcpStream {
        self.process.connect()
    }

    fn request(&self, _: usize, count: usize, bytes: &mut Vec<u8>) {
        for _ in 0..count {
            bytes.extend(&self.command);
        }
    }

    fn is_answered(&self, count: usize, bytes: &[u8]) -> bool {
        assert_ne!(bytes.first(), Some(&b'-'));
        memchr::memchr_iter(b'\n', bytes).count() == 2 * count
    }

    fn stored(&self) -> usize {
        let mut stream = self.process.connect();
        stream.write_all(b"XLEN s\r\n").unwrap();
        BufReader::new(stream).lines().next().unwrap().unwrap()[1..].parse().unwrap()
    }
}
