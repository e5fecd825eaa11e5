//! The tools. Each offers some fields of one operation of the API, and shapes its result.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tailpost_config::{AgentName, Period};
use tailpost_node::Api;
use tailpost_node::api::inbox::{ById, ListInbox};
use tailpost_node::api::outcome::{FinishWork, Respond};
use tailpost_node::api::page::visit_all;
use tailpost_node::api::requests::AboutRequest;
use tailpost_node::api::roles::ListAgents;
use tailpost_node::api::send::{Replied, Reply, SendMessage};
use tailpost_node::api::work::{ClaimWork, HandOff};
use tailpost_protocol::{Code, Result};

use crate::schema;
use crate::views::{self, present, receipts, warned};

/// Clients give up on a call after a minute.
const LONGEST_WAIT_SECONDS: u64 = 50;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    Reads,
    /// It changes only this machine's own records.
    Local,
    Sends,
}

struct Tool {
    name: &'static str,
    description: &'static str,
    reach: Reach,
    schema: fn(&[&str]) -> Value,
    offered: &'static [&'static str],
}

const TOOLS: &[Tool] = &[
    Tool {
        name: "inbox",
        description: "List your pending mail",
        reach: Reach::Reads,
        schema: schema::of::<ListInbox>,
        offered: &["all", "limit"],
    },
    Tool {
        name: "read",
        description: "Read a message",
        reach: Reach::Reads,
        schema: schema::of::<ById>,
        offered: &["id"],
    },
    Tool {
        name: "fetch",
        description: "Download a message's files; gives paths",
        reach: Reach::Local,
        schema: schema::of::<ById>,
        offered: &["id"],
    },
    Tool {
        name: "send",
        description: "Send to HOST/AGENT, @AGENT or tag:NAME",
        reach: Reach::Sends,
        schema: schema::of::<SendMessage>,
        offered: &["to", "text", "wake", "key", "files"],
    },
    Tool {
        name: "reply",
        description: "Answer a message; completes a request",
        reach: Reach::Sends,
        schema: schema::of::<Reply>,
        offered: &["id", "text", "wake", "files"],
    },
    Tool {
        name: "request",
        description: "Ask for work, tracked",
        reach: Reach::Sends,
        schema: schema::of::<SendMessage>,
        offered: &["to", "text", "wake", "timeout_seconds", "transport", "notify", "files"],
    },
    Tool {
        name: "request_status",
        description: "State and result of a request",
        reach: Reach::Reads,
        schema: schema::of::<AboutRequest>,
        offered: &["id", "wait_seconds"],
    },
    Tool {
        name: "respond",
        description: "Give a request's progress or one final result",
        reach: Reach::Sends,
        schema: schema::of::<Respond>,
        offered: &["id", "text", "state", "files"],
    },
    Tool {
        name: "claim",
        description: "Take a message, or the next, as yours",
        reach: Reach::Local,
        schema: schema::of::<ClaimWork>,
        offered: &["id"],
    },
    Tool {
        name: "handoff",
        description: "Pass a claim to one owner",
        reach: Reach::Local,
        schema: schema::of::<HandOff>,
        offered: &["id", "state", "owner", "thread", "notes"],
    },
    Tool {
        name: "finish",
        description: "End a claim",
        reach: Reach::Sends,
        schema: schema::of::<FinishWork>,
        offered: &["id", "outcome", "text", "token", "files"],
    },
    Tool {
        name: "ack",
        description: "Mark a message dealt with",
        reach: Reach::Local,
        schema: schema::of::<ById>,
        offered: &["id"],
    },
    Tool {
        name: "agents",
        description: "List agents, here or on a peer",
        reach: Reach::Reads,
        schema: schema::of::<ListAgents>,
        offered: &["peer"],
    },
];

pub(crate) fn list() -> Value {
    let describe = |tool: &Tool| {
        let annotations = match tool.reach {
            Reach::Reads => json!({"readOnlyHint": true}),
            reach => json!({"destructiveHint": false, "openWorldHint": reach == Reach::Sends}),
        };
        let input = (tool.schema)(tool.offered);
        json!({"name": tool.name, "description": tool.description, "inputSchema": input, "annotations": annotations})
    };
    TOOLS.iter().map(describe).collect()
}

fn input<Input: DeserializeOwned>(arguments: Value) -> Result<Input> {
    serde_json::from_value(arguments).map_err(|error| Code::Usage.because(error))
}

/// One agent's connection.
pub(crate) struct McpSession {
    pub api: Api,
    pub agent: AgentName,
    pub lease: Period,
}

impl McpSession {
    pub async fn call(&self, name: &str, arguments: Map<String, Value>) -> Result<Value> {
        let unknown = || Code::Usage.because(format!("there is no tool `{name}`"));
        let tool = TOOLS.iter().find(|tool| tool.name == name).ok_or_else(unknown)?;
        let (api, given) = (&self.api, schema::check(arguments, tool.offered)?);
        Ok(match name {
            "inbox" => self.inbox(input(given)?).await?,
            "read" => warned(present(&api.read(&input::<ById>(given)?.id).await?, usize::MAX)),
            "fetch" => {
                let files = api.fetch(&input::<ById>(given)?.id, |_, _| {}).await?;
                warned(json!({"untrusted": {"files": files}}))
            }
            "send" => receipts(api.send(input(given)?).await, |sent| json!({"sent": sent}))?,
            "request" => receipts(api.request(input(given)?).await, |sent| json!({"sent": sent}))?,
            "reply" => match api.reply(input(given)?).await {
                Ok(Replied::Responded(responded)) => json!(responded),
                Ok(Replied::Sent(sent)) => receipts(Ok(vec![*sent]), |sent| json!(sent.first()))?,
                Err(error) => receipts(Err(error), |sent| json!(sent.first()))?,
            },
            "request_status" => {
                let about: AboutRequest = input(given)?;
                let wait_seconds = about.wait_seconds.map(|seconds| seconds.min(LONGEST_WAIT_SECONDS));
                views::request(
                    api.request_status(AboutRequest { refresh: true, wait_seconds, ..about }).await?.view,
                )
            }
            "respond" => json!(api.respond(input(given)?).await?),
            "claim" => {
                let claimed = api.claim(ClaimWork { lease: Some(self.lease), ..input(given)? }).await?;
                let mut shown = warned(present(&claimed.record, usize::MAX));
                shown["attempt"] = claimed.attempt.into();
                shown
            }
            "handoff" => json!(api.handoff(input(given)?).await?),
            "finish" => json!(api.finish(input(given)?).await?),
            "ack" => json!(api.ack(vec![input(given)?]).await?.pop()),
            "agents" => {
                let info = api.agents(input(given)?).await?;
                warned(json!({"you": self.agent, "untrusted": {"agents": info.agents}}))
            }
            _ => return Err(unknown()),
        })
    }

    async fn inbox(&self, list: ListInbox) -> Result<Value> {
        let list = ListInbox { limit: Some(list.limit.unwrap_or(20).min(200)), ..list };
        let page_at = async |cursor| self.api.inbox(ListInbox { cursor, ..list.clone() }).await;
        let mut messages = Vec::new();
        visit_all(page_at, |message| {
            messages.push(present(&message, 200));
            true
        })
        .await?;
        Ok(warned(json!({"messages": messages})))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_offered_field_is_one_that_its_input_has() {
        for tool in TOOLS {
            for (field, schema) in (tool.schema)(tool.offered)["properties"].as_object().unwrap() {
                assert!(schema["type"].is_string(), "{}: {field} has {schema}", tool.name);
            }
        }
    }
}
