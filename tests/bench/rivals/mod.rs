//! Other servers that store a message before they answer, each at its fastest durable settings.

mod jetstream;
mod ntfy;
mod valkey;

use std::net::TcpStream;
use std::process::{Command, Stdio};

use tailpost_testkit::{Running, World, eventually};

pub use self::jetstream::JetStream;
pub use self::ntfy::Ntfy;
pub use self::valkey::Valkey;

/// A server that listens on loopback, and keeps its data in a new folder.
struct Process {
    port: u16,
    _running: Running,
    world: World,
}

impl Process {
    /// `line` is given the port. The server runs in its folder, where `config` is a file of that name.
    fn start(config: &str, line: impl FnOnce(u16) -> String) -> Self {
        let (world, port) = (crate::world(), tailpost_tailnet::sim::free_port().unwrap());
        std::fs::write(world.path("config"), config).unwrap();
        let words = shlex::split(&line(port)).unwrap();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).current_dir(world.path("")).stdout(Stdio::null()).stderr(Stdio::null());
        let running = Running::start(&mut command);
        eventually(&words[0], || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { port, _running: running, world }
    }

    fn connect(&self) -> TcpStream {
        TcpStream::connect(("127.0.0.1", self.port)).unwrap()
    }
}
