//! One machine: its home, its daemon, and commands run on it.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Mutex;

use serde_json::{Value, json};
use tailpost_config::Time;
use tailpost_protocol::MessageId;

use crate::http::Wire;
use crate::{World, eventually, merged, until};

pub struct Machine {
    pub name: String,
    pub home: PathBuf,
    /// Further variables for every command.
    pub environment: Vec<(&'static str, OsString)>,
    // Declared before `world`, so that it is killed before its folder goes.
    daemon: Mutex<Option<Running>>,
    pub world: World,
}

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<std::process::Output> for Output {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

/// A process that is killed when it is dropped.
pub struct Running {
    pub child: Child,
    stdout: Option<BufReader<ChildStdout>>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        Self { stdout: child.stdout.take().map(BufReader::new), child }
    }

    /// The next line of its output, which is empty at the end.
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.as_mut().unwrap().read_line(&mut line).unwrap();
        line
    }

    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("kill")
                .args([&format!("-{name}"), &self.child.id().to_string()])
                .status()
                .unwrap()
                .success()
        );
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        until("the process to end", || self.child.try_wait().unwrap()).code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Machine {
    pub(super) fn new(world: &World, name: &str) -> Self {
        let home = world.path(name);
        std::fs::create_dir_all(&home).unwrap();
        Self {
            name: name.into(),
            home,
            environment: Vec::new(),
            daemon: Mutex::default(),
            world: world.clone(),
        }
    }

    pub fn start_tailscale(&self) {
        let _inside = self.world.runtime.enter();
        self.world.net.start(&self.name).unwrap();
    }

    /// The same node and home, for another thread to own. It has no daemon of its own.
    pub fn stand_in(&self) -> Self {
        Self::new(&self.world, &self.name)
    }

    pub fn port(&self) -> u16 {
        self.world.net.node(&self.name).port
    }

    pub fn dns_name(&self) -> String {
        self.world.net.node(&self.name).dns_name
    }

    /// Replaces the config, but keeps the machine's own port and socket.
    pub fn configure(&self, config: &Value) {
        let place = json!({"port": self.port(), "tailscale_socket": self.world.net.socket(&self.name)});
        let path = self.home.join("config.json");
        let text = format!("{:#}", merged(config.clone(), &place));
        tailpost_store::home::replace_file(&path, text.as_bytes(), tailpost_store::home::Keep::AsCopy)
            .unwrap();
    }

    /// The binary with `line`, split as a shell would, and nothing of this machine's environment but PATH.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(crate::program());
        command.args(shlex::split(line).unwrap()).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.env("TAILPOST_HOME", &self.home).env("HOME", self.world.path("")).env("TZ", "UTC");
        command.current_dir(self.world.path("")).stdin(Stdio::null()).stdout(Stdio::piped());
        command.envs(self.environment.iter().cloned());
        command
    }

    /// Makes `wrapper`, such as `strace`, run [`Self::command`].
    pub fn wrap(&self, wrapper: &mut Command, line: &str) {
        let plain = self.command(line);
        wrapper.arg(plain.get_program()).args(plain.get_args()).current_dir(self.world.path(""));
        wrapper.env_clear().envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
        wrapper.stdin(Stdio::null()).stdout(Stdio::piped());
    }

    pub fn spawn(&self, line: &str) -> Running {
        Running::start(&mut self.command(line))
    }

    pub fn run(&self, line: &str) -> Output {
        self.command(line).output().unwrap().into()
    }

    pub fn run_with_input(&self, line: &str, input: &[u8]) -> Output {
        let mut child = self.command(line).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let _ = child.stdin.take().unwrap().write_all(input);
        child.wait_with_output().unwrap().into()
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        let output = self.run(line);
        assert_eq!(output.code, Some(0), "{line}: {output:#?}");
        output.stdout
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("--json {line}"))).unwrap()
    }

    #[track_caller]
    pub fn rows(&self, line: &str) -> Vec<Value> {
        serde_json::from_value(self.json(line)).unwrap()
    }

    /// Runs a command that sends a message, and gives its id.
    #[track_caller]
    pub fn id(&self, line: &str) -> String {
        self.json(line)["id"].as_str().unwrap().into()
    }

    /// Runs a command that must fail with `code`, and gives the error.
    #[track_caller]
    pub fn error(&self, line: &str, code: &str) -> Value {
        let output = self.run(&format!("--json-envelope {line}"));
        let envelope: Value = serde_json::from_str(&output.stdout).unwrap();
        assert_eq!(envelope["error"]["code"], code, "{line}: {output:#?}");
        let exit = match code {
            "usage" | "unknown_role" => 2,
            "nothing_to_claim" => 3,
            _ => 1,
        };
        assert_eq!(output.code, Some(exit), "{line}: {output:#?}");
        envelope["error"].clone()
    }

    /// The texts in the inbox, oldest first.
    pub fn texts(&self) -> Vec<String> {
        self.rows("inbox").iter().map(|row| row["text_preview"].as_str().unwrap().into()).collect()
    }

    /// The lines of a file in the home, which need not exist.
    pub fn lines(&self, file: &str) -> Vec<String> {
        std::fs::read_to_string(self.home.join(file)).unwrap_or_default().lines().map(Into::into).collect()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.world.path(&format!("{}.log", self.name))).unwrap_or_default()
    }

    /// A connection to the store, for tests that hold it up or spoil it.
    pub fn store(&self) -> rusqlite::Connection {
        let store = rusqlite::Connection::open(self.home.join("state/tailpost.db")).unwrap();
        store.execute_batch("PRAGMA busy_timeout = 60000").unwrap();
        store
    }

    /// The message of the finding with this code, if `doctor` has one.
    pub fn finding(&self, code: &str) -> Option<String> {
        let findings: Vec<Value> = serde_json::from_str(&self.run("--json doctor").stdout).unwrap();
        let messages: Vec<_> = findings
            .iter()
            .filter(|it| it["code"] == code)
            .map(|it| it["message"].as_str().unwrap())
            .collect();
        (!messages.is_empty()).then(|| messages.join("\n"))
    }

    /// Starts the daemon, and waits until it listens.
    pub fn serve(&self) {
        self.launch(&mut self.command("serve"));
        self.await_listening();
    }

    pub fn launch(&self, command: &mut Command) {
        let log = std::fs::File::options()
            .append(true)
            .create(true)
            .open(self.world.path(&format!("{}.log", self.name)));
        self.kill();
        *self.daemon.lock().unwrap() = Some(Running::start(command.stderr(log.unwrap())));
    }

    pub fn await_listening(&self) {
        eventually("the daemon to listen", || {
            assert!(self.with_daemon(|daemon| daemon.child.try_wait().unwrap().is_none()), "{}", self.log());
            TcpStream::connect(("127.0.0.1", self.port())).is_ok()
        });
    }

    pub fn with_daemon<T>(&self, look: impl FnOnce(&mut Running) -> T) -> T {
        look(self.daemon.lock().unwrap().as_mut().unwrap())
    }

    /// How many files and sockets the daemon has open, on Linux.
    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.with_daemon(|daemon| daemon.child.id())))
            .unwrap()
            .count()
    }

    /// `kill -9`.
    pub fn kill(&self) {
        self.daemon.lock().unwrap().take();
    }

    /// Signals the daemon, if there is one.
    pub fn signal(&self, name: &str) {
        if let Some(daemon) = &*self.daemon.lock().unwrap() {
            daemon.signal(name);
        }
    }

    /// Kills the daemon, and puts an archive that `backup` made in the place of all that is in the home.
    pub fn restore(&self, archive: &std::path::Path) {
        self.kill();
        for path in std::fs::read_dir(&self.home).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() { std::fs::remove_dir_all(path) } else { std::fs::remove_file(path) }.unwrap();
        }
        let mut tar = Command::new("tar");
        assert!(
            tar.args(["--no-same-owner", "-mxf"])
                .arg(archive)
                .arg("-C")
                .arg(&self.home)
                .status()
                .unwrap()
                .success()
        );
    }

    /// A raw connection that `to` sees as coming from this node.
    pub fn connect(&self, to: &Self) -> Wire<TcpStream> {
        self.try_connect(to).expect("nothing listens")
    }

    pub fn try_connect(&self, to: &Self) -> Option<Wire<TcpStream>> {
        let stream = self
            .world
            .runtime
            .block_on(self.world.net.connect(&self.name, &to.name))
            .ok()?
            .into_std()
            .unwrap();
        stream.set_nonblocking(false).unwrap();
        stream.set_read_timeout(Some(std::time::Duration::from_mins(1))).unwrap();
        Some(Wire::new(stream))
    }

    /// A valid envelope from this node, with the keys of `extra` on top.
    pub fn envelope(&self, to: &Self, extra: &Value) -> Value {
        let now = Time::now();
        let base = json!({"v": 1, "id": MessageId::new(now), "from": self.dns_name(), "to": to.dns_name(), "ts": now});
        merged(base, extra)
    }

    /// Posts an envelope over a connection of its own.
    pub fn post(&self, to: &Self, extra: &Value) -> crate::http::Reply {
        self.connect(to).post("/msg", &self.envelope(to, extra))
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = writeln!(std::io::stderr(), "--- the log of {} ---\n{}", self.name, self.log());
        }
    }
}
