//! A client of `tailpost mcp`.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};
use tailpost_testkit::{Machine, Running};

pub struct Client(pub Running);

impl Client {
    /// It acts as the agent `a`.
    pub fn start(machine: &Machine) -> Self {
        let mut client = Self(Running::start(machine.command("mcp --agent a").stdin(Stdio::piped())));
        let me = json!({"name": "bench", "version": "1"});
        client.ask(
            "initialize",
            &json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": me}),
        );
        client.write(&json!({"jsonrpc": "2.0", "method": "notifications/initialized"}));
        client
    }

    /// Gives the answer's line, which must be a success.
    pub fn call(&mut self, tool: &str, arguments: &Value) -> String {
        let answer = self.ask("tools/call", &json!({"name": tool, "arguments": arguments}));
        assert!(answer.contains("\"isError\":false"), "{tool}: {answer}");
        answer
    }

    fn write(&mut self, message: &Value) {
        self.0.child.stdin.as_mut().unwrap().write_all(format!("{message}\n").as_bytes()).unwrap();
    }

    fn ask(&mut self, method: &str, params: &Value) -> String {
        self.write(&json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}));
        self.0.line()
    }
}
