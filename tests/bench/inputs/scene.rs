//! Three machines that are set up for one size of input, and the cost of a step on them.

use std::process::{Command, Stdio};

use serde_json::{Map, Value, json};
use tailpost_testkit::{Machine, script};

use crate::mcp::Client;
use crate::process::megabytes;
use crate::report::timed_with;

#[derive(Clone, Copy)]
pub struct Size {
    pub text: usize,
    pub files: usize,
    pub rules: usize,
    pub peers: usize,
}

impl Size {
    pub const TINY: Self = Self { text: 1, files: 1, rules: 1, peers: 1 };
}

pub struct Cost {
    pub millis: f64,
    /// The process's peak. An MCP server's is for its whole life so far.
    pub megabytes: f64,
}

/// `here` and `there` have a daemon, and `alone` has none.
pub struct Scene {
    clients: [Client; 3],
    machines: [Machine; 3],
    text: String,
    files: Vec<String>,
    /// The last that a step has printed.
    id: String,
    token: String,
}

/// The rule that matches comes last in every list.
pub fn config(rules: usize) -> Value {
    let others = || (1..rules).map(|n| format!("host-{n} user:owner-{n}@example.com"));
    let all = || others().chain(["user:me@example.com".into(), "tag:ci".into()]);
    let route = |n| {
        let expr = format!(r#".kind == "generic" and (.title | startswith("project-{n}:"))"#);
        json!({"id": format!("route-{n}"), "expr": expr, "action": {"to": ["@a"]}})
    };
    json!({
        "allow": all().collect::<Vec<_>>(),
        "deny": (1..rules).map(|n| format!("tag:gone-{n}")).collect::<Vec<_>>(),
        "wake_policy": {"peers": all().map(|rule| (rule, "now".into())).collect::<Map<_, _>>()},
        "routes": (0..rules).rev().map(route).collect::<Vec<_>>(),
        "sources": {"ci": {"type": "generic", "secret_env": "TZ"}},
        "ingest_listen": format!("127.0.0.1:{}", tailpost_tailnet::sim::free_port().unwrap()),
        "agents": {"a": {"wake_adapter": script("true")}},
        "self_agent": "a",
        "prefetch_bytes": 0,
    })
}

impl Scene {
    pub fn set(size: Size) -> Self {
        let world = crate::world();
        for n in 0..size.peers {
            world.net.add(&format!("host-{n}"), |node| node.online = false).unwrap();
        }
        let machines = ["here", "there", "alone"].map(|name| world.node(name, |_| {}));
        world.net.update("there", |node| node.tags = vec!["tag:ci".into()]);
        for machine in &machines {
            machine.configure(&config(size.rules));
        }
        machines[..2].iter().for_each(Machine::serve);
        let text: String = "A line, \"quoted\" and déjà vu.\n".chars().cycle().take(size.text).collect();
        std::fs::write(world.path("text"), &text).unwrap();
        std::fs::write(world.path("event"), r#"{"key": "k", "title": "project-0: a title"}"#).unwrap();
        let files: Vec<String> = (0..size.files).map(|n| format!("file-{n}.log")).collect();
        for name in &files {
            std::fs::write(world.path(name), [b'x'; 10_000]).unwrap();
        }
        let clients = machines.each_ref().map(Client::start);
        Self { clients, machines, text, files, id: String::new(), token: String::new() }
    }

    /// Runs `MACHINE: COMMAND` or `MACHINE: mcp TOOL ARGUMENTS`, with its placeholders filled in.
    pub fn play(&mut self, step: &str) -> Cost {
        let step = step.replace("ID", &self.id).replace("TOKEN", &self.token);
        let (name, line) = step.split_once(": ").unwrap();
        let place = self.machines.iter().position(|machine| machine.name == name).unwrap();
        let (cost, output) = match line.strip_prefix("mcp ") {
            Some(call) => self.call(place, call),
            None => self.command(place, line),
        };
        for (key, last) in [("id", &mut self.id), ("token", &mut self.token)] {
            if let Some(value) = output[key].as_str().or(output["sent"][0][key].as_str()) {
                *last = value.into();
            }
        }
        cost
    }

    fn call(&mut self, place: usize, call: &str) -> (Cost, Value) {
        let call = call.replace("FILES", &json!(self.files).to_string());
        let call = call.replace("TEXT", &json!(self.text).to_string());
        let (client, (tool, arguments)) = (&mut self.clients[place], call.split_once(' ').unwrap());
        let arguments = serde_json::from_str(arguments).unwrap();
        let (millis, answer) = timed_with(|| client.call(tool, &arguments));
        let mut answer: Value = serde_json::from_str(&answer).unwrap();
        let megabytes = megabytes(client.0.child.id(), "VmHWM").unwrap();
        (Cost { millis, megabytes }, answer["result"]["structuredContent"].take())
    }

    fn command(&self, place: usize, line: &str) -> (Cost, Value) {
        let machine = &self.machines[place];
        let _ = std::fs::remove_file(machine.world.path("backup.tar"));
        let line = line.replace("FILES", &format!("--file {}", self.files.join(" --file ")));
        // With a bare name, the spawn would fork this large process, and that would be timed too.
        let mut command = Command::new("/usr/bin/time");
        command.args(["--format", "%M"]).stderr(Stdio::piped());
        machine.wrap(&mut command, &format!("--json {}", line.replace("TEXT", "-")));
        command.stdin(std::fs::File::open(machine.world.path("text")).unwrap());
        let (millis, output) = timed_with(|| command.output().unwrap());
        let remarks = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{line}: {remarks}");
        let kibibytes: f64 = remarks.lines().last().unwrap().parse().unwrap();
        (
            Cost { millis, megabytes: kibibytes * 1024.0 / 1e6 },
            serde_json::from_slice(&output.stdout).unwrap(),
        )
    }
}
