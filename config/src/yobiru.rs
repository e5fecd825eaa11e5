//! Yobiru's `config.json`, in our terms.

use serde_json::{Map, Value, json};

use crate::Config;

/// Gives our config, and a note for each thing that had to change.
pub fn translate(mut old: Map<String, Value>) -> (Value, Vec<String>) {
    let mut notes = Vec::new();
    if let Some(argv) = old.remove("on_message").filter(|argv| !argv.is_null())
        && old.get("wake_adapter").is_none_or(Value::is_null)
    {
        notes.push("on_message became wake_adapter, with the type exec".into());
        old.insert("wake_adapter".into(), json!({"type": "exec", "argv": argv}));
    }
    if let Some(command) = old.remove("tailscale_cmd").filter(|command| *command != json!(["tailscale"])) {
        let words: Vec<&str> = command.as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let joined = words.iter().find_map(|word| word.strip_prefix("--socket="));
        match joined.or_else(|| words.windows(2).find(|pair| pair[0] == "--socket").map(|pair| pair[1])) {
            Some(socket) => {
                notes.push("tailscale_cmd's socket became tailscale_socket".into());
                old.insert("tailscale_socket".into(), socket.into());
            }
            None => notes.push("tailscale_cmd was dropped: tailpost talks to tailscaled itself".into()),
        }
    }
    // To Yobiru even an empty `allow` means allowlist.
    if old.contains_key("allow") && !old.contains_key("access_policy") {
        old.insert("access_policy".into(), "allowlist".into());
    }
    let known = json!(Config::default());
    let mut drop_unknown = |object: &mut Map<String, Value>, is_known: &dyn Fn(&str) -> bool, place: &str| {
        object.retain(|key, value| {
            if !is_known(key) {
                notes.push(format!("{place}{key} was dropped: tailpost has no such key"));
            }
            is_known(key) && !value.is_null()
        });
    };
    drop_unknown(&mut old, &|key| known.get(key).is_some(), "");
    for (name, agent) in old.get_mut("agents").and_then(Value::as_object_mut).into_iter().flatten() {
        if let Some(agent) = agent.as_object_mut() {
            drop_unknown(
                agent,
                &|key| ["wake_adapter", "wake_max"].contains(&key),
                &format!("agents.{name}."),
            );
        }
    }
    (old.into(), notes)
}
