//! A trace of system calls shows that each answer, and each printed id, comes after its sync.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tailpost_testkit::{Machine, World, eventually, until};

/// One successful call.
#[derive(Clone)]
struct Call {
    name: String,
    arguments: String,
    start: f64,
    end: f64,
}

impl Call {
    /// Reads `START NAME(ARGUMENTS) = RESULT <SECONDS>`.
    fn parse(line: &str) -> Option<Self> {
        let (start, rest) = line.split_once(' ')?;
        let ((name, arguments), start) = (rest.split_once('(')?, start.parse().ok()?);
        let seconds: f64 = arguments.rsplit_once('<')?.1.strip_suffix('>')?.parse().ok()?;
        Some(Self { name: name.into(), arguments: arguments.into(), start, end: start + seconds })
    }

    /// What its first argument, a descriptor, stands for.
    fn target(&self) -> &Path {
        Path::new(self.arguments.split(['<', '>']).nth(1).unwrap_or_default())
    }

    fn paths(&self) -> Vec<&Path> {
        self.arguments.split('"').skip(1).step_by(2).map(Path::new).collect()
    }

    fn writes(&self, words: &str) -> bool {
        (self.name.contains("write") || self.name.starts_with("send")) && self.arguments.contains(words)
    }

    fn is_sync(&self) -> bool {
        self.name.ends_with("sync")
    }

    fn makes(&self, path: &Path) -> bool {
        let creates = self.name.starts_with("open") && self.arguments.contains("O_CREAT");
        (creates || self.name.starts_with("mkdir") || self.name.starts_with("rename"))
            && self.paths().last() == Some(&path)
    }
}

/// Everything that a process had done by the time that it began to make a promise.
struct Before(Vec<Call>);

impl Before {
    /// The promise is the first thing that goes to a socket or a pipe, and has all of `words`.
    fn promise(machine: &Machine, words: &[&str]) -> Self {
        until("the promise to be in the trace", || {
            let threads = std::fs::read_dir(machine.home.with_extension("trace")).unwrap();
            let traces: Vec<_> =
                threads.map(|it| std::fs::read_to_string(it.unwrap().path()).unwrap()).collect();
            let mut calls: Vec<Call> =
                traces.iter().flat_map(|it| it.lines()).filter_map(Call::parse).collect();
            calls.sort_by(|a, b| a.start.total_cmp(&b.start));
            let is_it = |call: &&Call| call.target().is_relative() && words.iter().all(|it| call.writes(it));
            let at = calls.iter().find(is_it)?.start;
            Some(Self(calls.into_iter().filter(|call| call.end <= at).collect()))
        })
    }

    fn has_synced(&self, path: &Path, since: f64) -> bool {
        self.0.iter().any(|call| call.is_sync() && call.target() == path && call.start >= since)
    }

    /// What a power cut could still take of the file that `content` went to: its data, or a name on its path.
    fn at_risk(&self, content: &str) -> Vec<PathBuf> {
        let write = self.0.iter().find(|call| call.target().is_absolute() && call.writes(content));
        let write = write.unwrap_or_else(|| panic!("{content} was not written before the promise"));
        let moved =
            self.0.iter().find(|call| call.name.starts_with("rename") && call.paths()[0] == write.target());
        let path = moved.map_or(write.target(), |call| call.paths()[1]);
        let loose_names = path.ancestors().filter_map(|step| {
            let (made, folder) = (self.0.iter().find(|call| call.makes(step))?, step.parent()?);
            (!self.has_synced(folder, made.end)).then_some(folder)
        });
        let is_synced = [write.target(), path].iter().any(|name| self.has_synced(name, write.end));
        (!is_synced).then_some(path).into_iter().chain(loose_names).map(Into::into).collect()
    }

    #[track_caller]
    fn assert_durable(&self, content: &str) {
        assert_eq!(self.at_risk(content), [] as [PathBuf; 0], "{content}");
    }
}

fn traced(machine: &Machine, line: &str) -> Command {
    let trace = machine.home.with_extension("trace");
    let _ = std::fs::remove_dir_all(&trace);
    std::fs::create_dir(&trace).unwrap();
    let mut strace = Command::new("strace");
    // With -D the traced process is our own child, so killing it ends both.
    // Each thread gets a file of its own: in a shared one, calls that overlap are cut in two.
    strace.args(["-D", "-ff", "-z", "-y", "-ttt", "-T", "-s", "9000", "-o"]).arg(trace.join("thread"));
    strace.arg("-etrace=/^(open|mkdir|rename|p?write|send|f(data)?sync)");
    machine.wrap(&mut strace, line);
    strace
}

fn serve_traced(machine: &Machine) {
    machine.launch(&mut traced(machine, "serve"));
    machine.await_listening();
}

/// Runs a command, and gives what it had done before it printed.
fn printing(machine: &Machine, line: &str) -> (Before, Value) {
    let output = traced(machine, &format!("--json {line}")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    (Before::promise(machine, &["1<pipe:"]), serde_json::from_slice(&output.stdout).unwrap())
}

fn file(world: &World, content: &str) {
    std::fs::write(world.path("file"), content).unwrap();
}

#[test]
fn a_daemon_syncs_before_each_2xx() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.node("server", |_| {}));
    let hooks = format!("127.0.0.1:{}", tailpost_tailnet::sim::free_port().unwrap());
    server.configure(
        &json!({"ingest_listen": hooks, "sources": {"ci": {"type": "generic", "secret_env": "TZ"}}}),
    );
    serve_traced(&server);
    let answered = |status: &str, id: &str| Before::promise(&server, &[&format!("HTTP/1.1 {status}"), id]);

    let id = laptop.id("send server the-message");
    answered("202", &id).assert_durable("the-message");

    let lines = ["first-line", "last-line"].map(|text| laptop.envelope(&server, &json!({"text": text})));
    let (body, kind) = (format!("{}\n{}", lines[0], lines[1]), ("Content-Type", "application/x-ndjson"));
    laptop.connect(&server).request("POST /v1/batch", &[kind], Some(body.as_bytes()));
    answered("200", lines[1]["id"].as_str().unwrap()).assert_durable("last-line");

    file(&world, "the-upload");
    let id = laptop.id("request send server the-request --transport pull --file file");
    answered("201", "sha256").assert_durable("the-upload");
    answered("202", &id).assert_durable("the-request");

    let mut wire = tailpost_testkit::http::Wire::new(std::net::TcpStream::connect(hooks).unwrap());
    let event =
        wire.request("POST /hooks/ci", &[("Authorization", "Bearer UTC")], Some(br#"{"key": "the-event"}"#));
    answered("202", event.json()["id"].as_str().unwrap()).assert_durable("the-event");
}

/// A daemon may be killed between writing a commit and syncing it, and the next one finds that commit.
#[test]
fn after_a_crash_a_repeat_is_confirmed_only_once_the_log_is_synced() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &json!({})));
    let envelope = laptop.envelope(&server, &json!({}));
    assert_eq!(laptop.connect(&server).post("/msg", &envelope).status, 202);
    server.kill();
    serve_traced(&server);
    assert_eq!(laptop.connect(&server).post("/msg", &envelope).status, 200);
    let log = server.home.join("state/tailpost.db-wal");
    assert!(Before::promise(&server, &["HTTP/1.1 200"]).has_synced(&log, 0.0));
}

#[test]
fn a_command_syncs_before_it_prints() {
    let world = World::new();
    let (laptop, server) =
        (world.node("laptop", |_| {}), world.daemon("server", &json!({"prefetch_bytes": 0})));

    // The first command in a home also makes the store and its folders.
    file(&world, "the-snapshot");
    let (before, sent) = printing(&laptop, "request send server the-request --file file");
    before.assert_durable("the-request");
    before.assert_durable("the-snapshot");

    laptop.serve();
    printing(&server, &format!("fetch {}", sent["id"])).0.assert_durable("the-snapshot");
    file(&world, "the-result-file");
    let (before, _) = printing(&server, &format!("request respond {} the-answer --file file", sent["id"]));
    before.assert_durable("the-answer");
    before.assert_durable("the-result-file");
    eventually("the result", || {
        laptop.json(&format!("request status {}", sent["id"]))["state"] == "completed"
    });

    // Each sync is missed if it is left out: the file's, its folder's, and that of the folder above.
    let without = |path: &Path| {
        Before(before.0.iter().filter(|call| call.target() != path || !call.is_sync()).cloned().collect())
    };
    let snapshot = before.0.iter().find(|call| call.writes("the-result-file")).unwrap().target();
    for path in snapshot.ancestors().take(3) {
        assert_eq!(without(path).at_risk("the-result-file"), [path]);
    }
}
