//! `routes`, as they are written. The `routes` crate runs them.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Dest, WakeLevel};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RouteRule {
    /// The name that `why` and `events` give for it.
    pub id: String,
    /// A jq expression over the event. It matches unless its first output is false or null.
    pub expr: String,
    #[serde(deserialize_with = "action")]
    pub action: Action,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Action {
    /// Each gets one message.
    pub to: Vec<Dest>,
    pub wake: WakeLevel,
    /// Send nothing. The event stays listed.
    pub drop: bool,
}

/// An action, or just the word "drop".
fn action<'de, D: Deserializer<'de>>(value: D) -> Result<Action, D::Error> {
    match serde_json::Value::deserialize(value)? {
        word if word == "drop" => Ok(Action { drop: true, ..Action::default() }),
        object => Action::deserialize(object).map_err(serde::de::Error::custom),
    }
}

/// The kind of event that a forge's name stands for, where the two differ.
pub fn renamed_kind(name: &str) -> Option<&'static str> {
    match name {
        "issues" => Some("issue"),
        "pull_request_review_comment" => Some("pr_comment"),
        "pull_request_review"
        | "pull_request_approved"
        | "pull_request_rejected"
        | "pull_request_comment" => Some("review"),
        _ if name.starts_with("workflow_run") || name.starts_with("action_run_") => Some("ci"),
        _ => None,
    }
}

/// Fails with the place of the first bad rule, and what is wrong with it.
pub type RouteCheck = fn(&[RouteRule]) -> Result<(), (usize, String)>;
