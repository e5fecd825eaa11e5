//! The tool list, and the arguments of each. Every word here costs the model tokens in every turn.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tailpost_config::{Dest, WakeLevel};
use tailpost_mailbox::envelope::Transport;
use tailpost_mailbox::request::RequestState;
use tailpost_mailbox::work::HandoffState;

#[derive(Deserialize)]
#[serde(tag = "tool", content = "arguments", rename_all = "snake_case", deny_unknown_fields)]
pub enum Call {
    Inbox {
        all: Option<bool>,
        limit: Option<u32>,
    },
    Read {
        id: String,
    },
    Fetch {
        id: String,
    },
    Send {
        to: Dest,
        text: String,
        wake: Option<WakeLevel>,
        key: Option<String>,
        files: Option<Vec<PathBuf>>,
    },
    Reply {
        id: String,
        text: String,
        wake: Option<WakeLevel>,
        files: Option<Vec<PathBuf>>,
    },
    Request(Box<Ask>),
    RequestStatus {
        id: String,
        wait_seconds: Option<u64>,
    },
    Respond {
        id: String,
        text: String,
        state: Option<RequestState>,
        files: Option<Vec<PathBuf>>,
    },
    Claim {
        id: Option<String>,
    },
    Handoff {
        id: String,
        state: HandoffState,
        owner: Option<String>,
        thread: Option<String>,
        notes: Option<Value>,
    },
    Finish {
        id: String,
        outcome: Finish,
        text: Option<String>,
        token: Option<String>,
        files: Option<Vec<PathBuf>>,
    },
    Ack {
        id: String,
    },
    Agents {
        peer: Option<Dest>,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ask {
    pub to: Dest,
    pub text: String,
    pub wake: Option<WakeLevel>,
    pub timeout_seconds: Option<u32>,
    pub transport: Option<Transport>,
    pub notify: Option<bool>,
    pub files: Option<Vec<PathBuf>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    Completed,
    Failed,
    Retry,
    Release,
}

#[derive(Clone, Copy, PartialEq)]
enum Reach {
    Reads,
    /// It changes only this machine's own records.
    Local,
    Sends,
}

/// Each is a name, a description, a reach, and parameters: `name`, `name?` if optional, and `=a|b` for a choice.
const TOOLS: &[(&str, &str, Reach, &str)] = &[
    ("inbox", "List your pending mail", Reach::Reads, "all? limit?"),
    ("read", "Read a message", Reach::Reads, "id"),
    ("fetch", "Download a message's files; gives paths", Reach::Local, "id"),
    ("send", "Send to HOST/AGENT, @AGENT or tag:NAME", Reach::Sends, "to text wake? key? files?"),
    ("reply", "Answer a message; completes a request", Reach::Sends, "id text wake? files?"),
    (
        "request",
        "Ask for work, tracked",
        Reach::Sends,
        "to text wake? timeout_seconds? transport?=push|pull notify? files?",
    ),
    ("request_status", "State and result of a request", Reach::Reads, "id wait_seconds?"),
    (
        "respond",
        "Give a request's progress or one final result",
        Reach::Sends,
        "id text state?=running|completed|failed|rejected|blocked files?",
    ),
    ("claim", "Take a message, or the next, as yours", Reach::Local, "id?"),
    (
        "handoff",
        "Pass a claim to one owner",
        Reach::Local,
        "id state=dispatching|dispatched|dispatch_uncertain owner? thread? notes?",
    ),
    ("finish", "End a claim", Reach::Sends, "id outcome=completed|failed|retry|release text? token? files?"),
    ("ack", "Mark a message dealt with", Reach::Local, "id"),
    ("agents", "List agents, here or on a peer", Reach::Reads, "peer?"),
];

fn schema_of(name: &str, choices: Option<&str>) -> Value {
    match (name, choices) {
        (_, Some(choices)) => json!({"type": "string", "enum": choices.split('|').collect::<Vec<_>>()}),
        ("wake", _) => schema_of("", Some("none|batch|now")),
        ("all" | "notify", _) => json!({"type": "boolean"}),
        ("limit" | "timeout_seconds" | "wait_seconds", _) => json!({"type": "integer"}),
        ("files", _) => json!({"type": "array", "items": {"type": "string"}}),
        ("notes", _) => json!({"type": "object"}),
        _ => json!({"type": "string"}),
    }
}

pub fn list() -> Value {
    let describe = |&(name, description, reach, parameters): &(&str, &str, Reach, &str)| {
        let (mut properties, mut required) = (Map::new(), Vec::new());
        for parameter in parameters.split(' ') {
            let (marked, choices) =
                parameter.split_once('=').map_or((parameter, None), |(name, choices)| (name, Some(choices)));
            let name = marked.trim_end_matches('?');
            properties.insert(name.into(), schema_of(name, choices));
            required.extend((name == marked).then_some(name));
        }
        let annotations = match reach {
            Reach::Reads => json!({"readOnlyHint": true}),
            _ => json!({"destructiveHint": false, "openWorldHint": reach == Reach::Sends}),
        };
        let input = json!({"type": "object", "properties": properties, "required": required});
        json!({"name": name, "description": description, "inputSchema": input, "annotations": annotations})
    };
    TOOLS.iter().map(describe).collect()
}
