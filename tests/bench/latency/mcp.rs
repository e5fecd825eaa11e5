//! MCP tool calls, against the commands that do the same.

use serde_json::json;

use crate::TEXT_BYTES;
use crate::accepts::Tailpost;
use crate::load::Server;
use crate::mcp::Client;
use crate::report::Goal::AtMost;
use crate::report::{compare, in_turn, timed_with};
use crate::size::samples;

const MESSAGES: usize = 20;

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
            assert!(answer.contains(expected), "{tool}: {answer}");
            time
        };
        let command = format!("--json {command}");
        let mut by_tool = || checked(timed_with(|| client.call(tool, &arguments)));
        let mut by_command = || checked(timed_with(|| machine.ok(&command)));
        let [ours, base] = in_turn(samples(), [&mut by_tool, &mut by_command]);
        compare(&format!("MCP {tool}, ms"), ours, ("the command", base), AtMost(1.0));
    }
    assert_eq!(pair.stored(), MESSAGES + 2 * samples());
}
