//! MCP tool calls, against the commands that do the same.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::TEXT_BYTES;
use crate::accepts::Tailpost;
use crate::load::Server;
use crate::report::Goal::AtMost;
use crate::report::{compare, in_turn, timed_with};
use crate::size::samples;
use crate::support::{Machine, Running};

const MESSAGES: usize = 20;

struct Client(Running);

impl Client {
    fn start(machine: &Machine) -> Self {
        let mut client = Self(Running::start(machine.command("mcp --agent a").stdin(Stdio::piped())));
        let me = json!({"name": "bench", "version": "1"});
        client.ask(
            "initialize",
            &json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": me}),
        );
        client.write(&json!({"jsonrpc": "2.0", "method": "notifications/initialized"}));
        client
    }

    fn write(&mut self, message: &Value) {
        self.0.child.stdin.as_mut().unwrap().write_all(format!("{message}\n").as_bytes()).unwrap();
    }

    fn ask(&mut self, method: &str, params: &Value) -> String {
        self.write(&json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}));
        self.0.line()
    }
}

pub fn run() {
    let pair = Tailpost::start(&json!({"agents": {"a": {}, "b": {}}}), &json!({"agent": "a"}));
    let (machine, text) = (&pair.receiver, "x".repeat(TEXT_BYTES));
    pair.post(&mut pair.sender.connect(machine), MESSAGES);
    let id = machine.rows("inbox")[0]["id"].as_str().unwrap().to_owned();
    let mut client = Client::start(machine);

    // Each tool, its arguments, its command, and words that both must answer with.
    for (tool, arguments, command, expected) in [
        ("inbox", json!({"limit": MESSAGES}), "inbox --pending --agent a".into(), id.as_str()),
        ("read", json!({"id": id}), format!("show {id}"), text.as_str()),
        ("send", json!({"to": "@b", "text": text}), format!("send @b {text} --as a"), "delivered"),
    ] {
        let checked = |(time, answer): (f64, String)| {
            assert!(answer.contains(expected) && !answer.contains("\"isError\":true"), "{tool}: {answer}");
            time
        };
        let (call, command) = (json!({"name": tool, "arguments": arguments}), format!("--json {command}"));
        let mut by_tool = || checked(timed_with(|| client.ask("tools/call", &call)));
        let mut by_command = || checked(timed_with(|| machine.ok(&command)));
        let [ours, base] = in_turn(samples(), [&mut by_tool, &mut by_command]);
        compare(&format!("MCP {tool}, ms"), ours, ("the command", base), AtMost(1.0));
    }
    assert_eq!(pair.stored(), MESSAGES + 2 * samples());
}
