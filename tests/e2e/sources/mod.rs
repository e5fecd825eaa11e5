//! What each provider really sends, and what the owner is told of slips and refusals.

mod cairn;
mod encodings;
mod forges;
mod refusals;
mod slips;

use serde_json::{Value, json};
use tailpost_testkit::World;

use crate::crew::Hub;

/// A hub whose one route gives every event to `lead`.
fn open_hub(edit: impl FnOnce(&mut Value)) -> Hub {
    Hub::start(&World::new(), |config| {
        config["routes"] = json!([{"id": "all", "expr": "true", "action": {"to": ["@lead"]}}]);
        edit(config);
    })
}

/// The envelope of the last message that an event has made.
#[track_caller]
fn envelope(hub: &Hub, event: &Value) -> Value {
    let id = event["messages"].as_array().and_then(|ids| ids.last()).unwrap_or_else(|| panic!("{event}"));
    hub.json(&format!("show {id}"))["envelope"].take()
}

fn write(hub: &Hub, name: &str, bytes: impl AsRef<[u8]>) {
    std::fs::write(hub.world.path(name), bytes).unwrap();
}
