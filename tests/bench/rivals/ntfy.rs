//! ntfy, with its SQLite cache in WAL mode and an fsync before each answer.

use std::net::TcpStream;

use memchr::memmem;
use tailpost_testkit::http::request_bytes;

use super::Process;
use crate::TEXT_BYTES;
use crate::load::Server;

/// The pragmas are in the file's name, because startup queries reach only one connection of its pool.
/// `cache-batch-size` stays off, because it answers before it has stored.
const CONFIG: &str = "cache-file: cache.db?_journal_mode=WAL&_synchronous=FULL
visitor-request-limit-exempt-hosts: 127.0.0.1
log-level: error";

pub struct Ntfy {
    process: Process,
    request: Vec<u8>,
}

impl Ntfy {
    pub fn start() -> Self {
        let process = Process::start(CONFIG, |port| format!("ntfy serve -c config -l 127.0.0.1:{port}"));
        Self { process, request: request_bytes("POST /topic", &[], Some(&[b'x'; TEXT_BYTES])) }
    }
}

impl Server for Ntfy {
    fn connect(&self, _: usize) -> TcpStream {
        self.process.connect()
    }

    fn request(&self, _: usize, count: usize, bytes: &mut Vec<u8>) {
        for _ in 0..count {
            bytes.extend(&self.request);
        }
    }

    fn is_answered(&self, count: usize, bytes: &[u8]) -> bool {
        assert_eq!(memmem::find(bytes, b"\"error\""), None);
        memmem::find_iter(bytes, b"}\n").count() == count
    }

    fn stored(&self) -> usize {
        crate::store::count_in(&self.process.world.path("cache.db"), "messages")
    }
}
