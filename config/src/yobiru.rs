//! Yobiru's `config.json`, in our terms.
//!
//! Yobiru checks only its access rules and its agents. It reads the rest as Python would, when it needs it: an empty
//! value is as good as none, and a number may be a string. Each such value gets the meaning that it had there.

use std::net::IpAddr;

use jsonc_parser::ParseOptions;
use serde_json::{Map, Value, json};

use crate::{AgentName, Config, ConfigError, Rule};

type Object = Map<String, Value>;

/// A fault in these stops Yobiru too. To drop one could admit a peer that was meant to be refused.
const ACCESS_KEYS: [&str; 3] = ["access_policy", "allow", "deny"];
const DAY_MINUTES: i64 = 24 * 60;

/// Gives our config's text, and a note for each thing that had to change.
pub fn translate(text: &str) -> Result<(String, Vec<String>), ConfigError> {
    let syntax = ParseOptions { allow_non_finite_numbers: true, ..crate::parse::SYNTAX };
    let root = jsonc_parser::parse_to_ast(text, &jsonc_parser::CollectOptions::default(), &syntax)?.value;
    let Some(Value::Object(config)) = root.map(Value::from) else {
        return Err(ConfigError {
            line: 1,
            column: 1,
            path: String::new(),
            message: "it is not an object".into(),
        });
    };
    let mut translation = Translation { config, notes: Vec::new() };
    translation.access();
    translation.numbers();
    translation.tailscale();
    translation.top_adapter();
    translation.wake_policy();
    translation.quiet_hours();
    translation.agents();
    translation.drop_the_rest();
    let text = format!("{:#}\n", Value::from(translation.config));
    Config::parse(&text)?;
    Ok((text, translation.notes))
}

/// What Python takes for true.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(truth) => *truth,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(keys) => !keys.is_empty(),
    }
}

fn number(value: &Value) -> Option<f64> {
    let number = match value {
        Value::Bool(truth) => Some(u8::from(*truth).into()),
        Value::String(text) => text.trim().parse().ok(),
        _ => value.as_f64(),
    };
    number.filter(|number| !number.is_nan())
}

/// Why tailpost would refuse a config.
fn fault(config: &Value) -> Option<String> {
    Config::parse(&config.to_string()).err().map(|error| error.message)
}

struct Translation {
    config: Object,
    notes: Vec<String>,
}

impl Translation {
    fn dropped(&mut self, what: &str, why: &str) {
        self.notes.push(format!("{what} was dropped: {why}"));
    }

    /// Takes a key out, and gives its value unless that is empty.
    fn take(&mut self, key: &str) -> Option<Value> {
        self.config.shift_remove(key).filter(is_set)
    }

    fn keep_only(&mut self, object: &mut Object, keys: &[&str], place: &str) {
        object.retain(|key, _| {
            let is_read = keys.contains(&key.as_str());
            if !is_read {
                self.dropped(&format!("{place}.{key}"), "Yobiru did not read it");
            }
            is_read
        });
    }

    fn access(&mut self) {
        // To Yobiru even an empty `allow` means allowlist.
        if self.config.contains_key("allow") && self.config.get("access_policy").is_none_or(Value::is_null) {
            self.config.insert("access_policy".into(), "allowlist".into());
        }
        let matches_nobody = |rule: &str| {
            let rule = rule.to_lowercase();
            let is_address = rule.trim_end_matches('.').parse::<IpAddr>().is_ok();
            rule.parse::<Rule>().is_err()
                && !rule.contains(['*', ' '])
                && (is_address || rule.starts_with("node:") || rule.starts_with("user:"))
        };
        for key in ["allow", "deny"] {
            let Some(Value::Array(rules)) = self.config.get_mut(key) else { continue };
            for rule in
                rules.extract_if(.., |rule| rule.as_str().is_some_and(matches_nobody)).collect::<Vec<_>>()
            {
                self.dropped(&format!("{rule} in {key}"), "it could match nobody");
            }
        }
    }

    fn numbers(&mut self) {
        const MOST_TRIES: f64 = 1e9;
        const MOST_BYTES: f64 = 1e15;
        // Each key, what Yobiru puts for an empty value, and our range.
        for (key, if_empty, least, most) in [
            ("hook_timeout_s", 120.0, 0.001, 1e6),
            ("wake_backoff_s", 0.0, 0.0, 1e6),
            ("outbox_ttl_hours", 0.0, 0.0, 1e6),
            ("port", 7766.0, 1.0, 65535.0),
            ("wake_attempts", 3.0, 1.0, MOST_TRIES),
            ("wake_rate", 0.0, 0.0, MOST_TRIES),
            ("max_msg_bytes", 0.0, 0.0, MOST_BYTES),
            ("max_fetch_bytes", 0.0, 0.0, MOST_BYTES),
        ] {
            // A null is the default, but for a rate it means never.
            let Some(old) = self.config.get_mut(key).filter(|old| !old.is_null() || key == "wake_rate")
            else {
                continue;
            };
            let Some(meant) = (if is_set(old) { number(old) } else { Some(if_empty) }) else { continue };
            let takes_fractions = key.ends_with("_s") || key.ends_with("_hours");
            let meant = if takes_fractions { meant } else { meant.trunc() }.clamp(least, most);
            // A whole number is printed, and so read again, without a fraction.
            let new: Value = meant.to_string().parse().unwrap_or_default();
            if old.as_f64() != Some(meant) {
                self.notes.push(format!("{key} was {old}, and is now {new}"));
            }
            *old = new;
        }
    }

    fn tailscale(&mut self) {
        if let Some(command) = self.take("tailscale_cmd").filter(|command| *command != json!(["tailscale"])) {
            let words = command.as_array().into_iter().flatten().filter_map(Value::as_str);
            let mut words =
                words.flat_map(|word| word.splitn(if word.starts_with('-') { 2 } else { 1 }, '='));
            match words.find(|word| ["--socket", "-socket"].contains(word)).and_then(|_| words.next()) {
                Some(socket) => {
                    self.notes.push("tailscale_cmd's socket became tailscale_socket".into());
                    self.config.insert("tailscale_socket".into(), socket.into());
                }
                None => self.dropped("tailscale_cmd", "tailpost talks to tailscaled itself"),
            }
        }
        if let Some(bind) = self.take("bind") {
            match bind.as_str().and_then(|ip| ip.parse().ok()) {
                // Yobiru listens on IPv4 alone, where Tailscale's range is 100.64.0.0/10.
                Some(IpAddr::V4(ip)) if matches!(ip.octets(), [100, 64..=127, ..]) => {
                    self.config.insert("bind".into(), bind);
                }
                _ => self.dropped("bind", "tailpost listens on this node's tailnet addresses only"),
            }
        }
    }

    fn top_adapter(&mut self) {
        let adapter = match (self.take("wake_adapter"), self.take("on_message")) {
            (None, Some(argv)) => {
                self.notes.push("on_message became wake_adapter, with the type exec".into());
                Some(json!({"type": "exec", "argv": argv}))
            }
            (Some(adapter), Some(_)) => {
                self.dropped("on_message", "wake_adapter took its place");
                Some(adapter)
            }
            (adapter, None) => adapter,
        };
        if let Some(adapter) = adapter.and_then(|adapter| self.adapter(adapter, "wake_adapter")) {
            self.config.insert("wake_adapter".into(), adapter);
        }
    }

    fn adapter(&mut self, mut adapter: Value, place: &str) -> Option<Value> {
        if let Value::Object(keys) = &mut adapter {
            // An empty scheme sends the bare key.
            if let Some(scheme) = keys.get_mut("scheme").filter(|scheme| !is_set(scheme)) {
                *scheme = "".into();
            }
            keys.retain(|key, value| is_set(value) || key == "scheme");
            let read: &[&str] = match keys.get("type").and_then(Value::as_str) {
                Some("webhook") => {
                    &["type", "url_env", "url_file", "secret_env", "secret_file", "header", "scheme"]
                }
                _ => &["type", "argv"],
            };
            self.keep_only(keys, read, place);
        }
        let Some(fault) = fault(&json!({"wake_adapter": adapter})) else { return Some(adapter) };
        self.dropped(place, &fault);
        None
    }

    fn wake_policy(&mut self) {
        let mut policy = match self.take("wake_policy") {
            Some(Value::Object(policy)) => policy,
            Some(_) => return self.dropped("wake_policy", "it is not an object"),
            None => return,
        };
        self.keep_only(&mut policy, &["default_max", "peers"], "wake_policy");
        if let Some(level) = policy.get_mut("default_max") {
            *level = self.level(level.take(), "wake_policy.default_max");
        }
        let (mut peers, mut seen) = (Object::new(), Vec::new());
        match policy.shift_remove("peers").filter(is_set) {
            Some(Value::Object(old)) => {
                for (typed, level) in old {
                    let place = format!("'{typed}' in wake_policy.peers");
                    // Yobiru has neither rules of several terms nor capabilities, so these must not begin to match.
                    let is_ours =
                        typed.contains(char::is_whitespace) || typed.to_lowercase().starts_with("cap:");
                    match typed.parse::<Rule>().ok().filter(|_| !is_ours) {
                        None => self.dropped(&place, "it could match nobody"),
                        Some(rule) if seen.contains(&rule) => {
                            self.dropped(&place, "an earlier rule is the same")
                        }
                        Some(rule) => {
                            seen.push(rule);
                            peers.insert(typed, self.level(level, &place));
                        }
                    }
                }
            }
            Some(_) => self.dropped("wake_policy.peers", "it is not an object"),
            None => {}
        }
        policy.insert("peers".into(), peers.into());
        self.config.insert("wake_policy".into(), policy.into());
    }

    fn level(&mut self, level: Value, place: &str) -> Value {
        if matches!(level.as_str(), Some("none" | "batch" | "now")) {
            return level;
        }
        self.notes.push(format!("{place} was {level}, which Yobiru took for batch"));
        "batch".into()
    }

    fn quiet_hours(&mut self) {
        let Some(old) = self.take("quiet_hours") else { return };
        let minutes = |key: &str| {
            let mut parts =
                old[key].as_str()?.split(':').map(|part| part.trim().parse::<i32>().ok().map(i64::from));
            Some((parts.next()?? * 60 + parts.next()??).clamp(0, DAY_MINUTES))
        };
        let (Some(start), Some(end), Value::Object(mut hours)) =
            (minutes("start"), minutes("end"), old.clone())
        else {
            return self.dropped("quiet_hours", "Yobiru could not read its times, and ignored it");
        };
        if (start, end) == (0, DAY_MINUTES) {
            self.notes.push("quiet_hours lasted all day, and became a wake_rate of 0".into());
            self.config.insert("wake_rate".into(), 0.into());
        } else if start % DAY_MINUTES == end % DAY_MINUTES {
            self.dropped("quiet_hours", "it ended as it started");
        } else {
            self.keep_only(&mut hours, &["start", "end", "tz"], "quiet_hours");
            hours.retain(|_, value| is_set(value));
            for (key, minutes) in [("start", start), ("end", end)] {
                hours.insert(key.into(), format!("{:02}:{:02}", minutes / 60, minutes % 60).into());
            }
            self.config.insert("quiet_hours".into(), hours.into());
        }
    }

    fn agents(&mut self) {
        let old = match self.take("agents") {
            Some(Value::Object(old)) => old,
            Some(_) => return self.dropped("agents", "it is not an object"),
            None => return,
        };
        let mut agents = Object::new();
        for (typed, agent) in old {
            let place = format!("agents.{typed}");
            let name = match typed.parse::<AgentName>() {
                Ok(name) => name,
                Err(error) => {
                    self.dropped(&place, &error.0);
                    continue;
                }
            };
            let mut keys = agent.as_object().cloned().unwrap_or_default();
            self.keep_only(&mut keys, &["wake_adapter", "wake_max"], &place);
            keys.retain(|_, value| is_set(value));
            if let Some(adapter) = keys.shift_remove("wake_adapter") {
                let adapter = self.adapter(adapter, &format!("{place}.wake_adapter"));
                keys.extend(adapter.map(|adapter| ("wake_adapter".into(), adapter)));
            }
            if agents.insert(name.to_string(), keys.into()).is_some() {
                self.dropped(&format!("an earlier {place}"), "the two names are the same in NFC");
            }
        }
        // Beside a name that differs only in case, tailpost would take these for slips unless they are listed.
        for key in ["default_agent", "self_agent"] {
            if let Some(name) = self.config.get(key).and_then(|name| name.as_str()?.parse::<AgentName>().ok())
                && agents.keys().any(|other| other.eq_ignore_ascii_case(name.as_str()))
            {
                agents.entry(name.as_str()).or_insert(json!({}));
            }
        }
        self.config.insert("agents".into(), agents.into());
    }

    fn drop_the_rest(&mut self) {
        let known = json!(Config::default());
        for (key, value) in std::mem::take(&mut self.config) {
            if known.get(&key).is_none() {
                self.dropped(&key, "tailpost has no such key");
            } else if let Some(fault) = fault(&json!({&key: value}))
                && !value.is_null()
                && !ACCESS_KEYS.contains(&key.as_str())
                && key != "agents"
            {
                self.dropped(&key, &fault);
            } else if !value.is_null() {
                self.config.insert(key, value);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translated(old: &str) -> (Config, String) {
        let (text, notes) = translate(old).unwrap_or_else(|error| panic!("{old}: {error}"));
        (Config::parse(&text).unwrap(), notes.join("\n"))
    }

    #[test]
    fn what_yobiru_takes_keeps_its_meaning() {
        for (old, ours) in [
            (r#"{"agents": {"a": null}, "on_message": [], "quiet_hours": {}}"#, r#"{"agents": {"a": {}}}"#),
            (
                r#"{"agents": [], "wake_policy": null, "wake_adapter": {}, "bind": "", "tailscale_cmd": null}"#,
                "{}",
            ),
            (r#"{"wake_attempts": 0, "hook_timeout_s": 0, "wake_backoff_s": null}"#, "{}"),
            (r#"{"wake_attempts": -1, "wake_rate": null}"#, r#"{"wake_attempts": 1, "wake_rate": 0}"#),
            (
                r#"{"port": "7000", "wake_rate": 2.9, "wake_backoff_s": "0.5"}"#,
                r#"{"port": 7000, "wake_rate": 2, "wake_backoff_s": 0.5}"#,
            ),
            (
                r#"{"max_msg_bytes": 1e6, "max_fetch_bytes": Infinity}"#,
                r#"{"max_msg_bytes": 1000000, "max_fetch_bytes": 1000000000000000}"#,
            ),
            (r#"{"port": 1, "port": 2, "bind": "100.64.0.1"}"#, r#"{"port": 2, "bind": "100.64.0.1"}"#),
            (
                r#"{"tailscale_cmd": ["sudo", "tailscale", "-socket=/a=b"]}"#,
                r#"{"tailscale_socket": "/a=b"}"#,
            ),
            (
                r#"{"wake_adapter": {}, "on_message": ["x"]}"#,
                r#"{"wake_adapter": {"type": "exec", "argv": ["x"]}}"#,
            ),
            (
                r#"{"wake_adapter": {"type": "webhook", "url_env": "", "url_file": "u", "scheme": null}}"#,
                r#"{"wake_adapter": {"type": "webhook", "url_file": "u", "scheme": ""}}"#,
            ),
            (
                r#"{"quiet_hours": {"start": "22:00:00", "end": "7:5", "tz": ""}}"#,
                r#"{"quiet_hours": {"start": "22:00", "end": "07:05"}}"#,
            ),
            (r#"{"quiet_hours": {"start": "00:00", "end": "24:00"}}"#, r#"{"wake_rate": 0}"#),
            (
                r#"{"wake_policy": {"default_max": null, "peers": {"A": "none", "a.": "now", "b": "Now"}}}"#,
                r#"{"wake_policy": {"peers": {"a": "none", "b": "batch"}}}"#,
            ),
            (r#"{"allow": ["100.64.0.1"]}"#, r#"{"access_policy": "allowlist"}"#),
            (
                r#"{"default_agent": "A", "agents": {"a": {"wake_adapter": null, "wake_max": null}}}"#,
                r#"{"default_agent": "A", "agents": {"a": {}, "A": {}}}"#,
            ),
        ] {
            assert_eq!(translated(old).0, Config::parse(ours).unwrap(), "{old}");
        }
    }

    #[test]
    fn what_had_no_effect_is_dropped_by_name() {
        for (old, named) in [
            (r#"{"bind": "0.0.0.0"}"#, "bind"),
            (r#"{"deny": ["node:ff"]}"#, "node:ff"),
            (r#"{"retention": true}"#, "retention"),
            (r#"{"wake_attempts": "many"}"#, "wake_attempts"),
            (r#"{"wake_adapter": {"type": "mail"}}"#, "wake_adapter"),
            (r#"{"quiet_hours": "22:00-07:00"}"#, "quiet_hours"),
            (r#"{"quiet_hours": {"start": "08:00", "end": "8:00"}}"#, "quiet_hours"),
            (r#"{"quiet_hours": {"start": "08:00", "end": "09:00", "tz": "Mars/Base"}}"#, "quiet_hours"),
            (r#"{"wake_policy": {"_comment": "mine"}}"#, "wake_policy._comment"),
            (r#"{"wake_policy": {"peers": {"*": "now"}}}"#, "'*'"),
            (r#"{"wake_policy": {"peers": {"a tag:ci": "now"}}}"#, "'a tag:ci'"),
        ] {
            let (config, notes) = translated(old);
            assert!(config == Config::default() && notes.contains(named), "{old}: {notes}");
        }
    }

    #[test]
    fn no_value_of_a_key_that_yobiru_leaves_unchecked_stops_the_import() {
        let values =
            json!([null, true, false, 0, -1, 2.5, 1e300, "", "x", "5", [], [1], ["x"], {}, {"x": 1}]);
        let keys = "port bind tailscale_cmd wake_adapter on_message hook_timeout_s wake_attempts wake_backoff_s \
                    outbox_ttl_hours max_msg_bytes max_fetch_bytes wake_policy quiet_hours wake_rate routes sources";
        for value in values.as_array().unwrap() {
            for key in keys.split(' ') {
                drop(translated(&json!({key: value}).to_string()));
            }
            let nested = json!({
                "wake_policy": {"default_max": value, "peers": value},
                "quiet_hours": {"start": "01:00", "end": "02:00", "tz": value},
                "wake_adapter": {"type": "webhook", "url_file": "u", "header": value, "scheme": value},
                "agents": {"a": {"wake_adapter": value}, "b": {"wake_adapter": {"type": "exec", "argv": value}}},
            });
            translated(&nested.to_string());
        }
    }

    #[test]
    fn access_rules_that_yobiru_refuses_are_not_dropped() {
        for old in [r#"{"deny": "a"}"#, r#"{"deny": ["user:*"]}"#, r#"{"access_policy": "none"}"#, "[]"] {
            assert!(translate(old).is_err(), "{old}");
        }
    }
}
