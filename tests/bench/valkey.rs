//! Valkey's XADD, with an fsync before each answer.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use crate::TEXT_BYTES;
use crate::load::Server;
use crate::support::{Running, World, eventually};

pub struct Valkey {
    port: u16,
    command: Vec<u8>,
    _process: Running,
    _world: World,
}

impl Valkey {
    pub fn start() -> Self {
        let (world, port) = (crate::world(), tailpost_tailnet::sim::free_port().unwrap());
        let mut server = Command::new("valkey-server");
        server.args([
            "--bind",
            "127.0.0.1",
            "--port",
            &port.to_string(),
            "--save",
            "",
            "--appendonly",
            "yes",
        ]);
        server
            .args(["--appendfsync", "always", "--auto-aof-rewrite-percentage", "0", "--dir"])
            .arg(world.path(""));
        let process = Running::start(server.stdout(Stdio::null()));
        eventually("valkey-server", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        let words = ["XADD", "s", "*", "text", &"x".repeat(TEXT_BYTES)]
            .map(|word| format!("${}\r\n{word}\r\n", word.len()));
        Self { port, command: format!("*5\r\n{}", words.concat()).into(), _process: process, _world: world }
    }
}

impl Server for Valkey {
    fn connect(&self) -> TcpStream {
        TcpStream::connect(("127.0.0.1", self.port)).unwrap()
    }

    fn request(&self, count: usize, bytes: &mut Vec<u8>) {
        (0..count).for_each(|_| bytes.extend(&self.command));
    }

    fn is_answered(&self, count: usize, bytes: &[u8]) -> bool {
        assert_ne!(bytes.first(), Some(&b'-'));
        memchr::memchr_iter(b'\n', bytes).count() == 2 * count
    }

    fn stored(&self) -> usize {
        let mut stream = self.connect();
        stream.write_all(b"XLEN s\r\n").unwrap();
        BufReader::new(stream).lines().next().unwrap().unwrap()[1..].parse().unwrap()
    }
}
