//! Reads `config.json`, and says where it is wrong.

use std::collections::HashSet;
use std::fmt;

use jsonc_parser::ast::Value;
use jsonc_parser::common::Ranged;
use jsonc_parser::{CollectOptions, ParseOptions};
use serde_path_to_error::Segment;

use crate::routing::RouteCheck;
use crate::{Config, text};

/// A fault in the config's text, with its place.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, thiserror::Error)]
pub struct ConfigError {
    pub line: usize,
    pub column: usize,
    /// The keys that lead to it, joined by dots.
    pub path: String,
    pub message: String,
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, column {}: ", self.line, self.column)?;
        if !self.path.is_empty() {
            write!(f, "{}: ", self.path)?;
        }
        f.write_str(&self.message)
    }
}

impl From<jsonc_parser::errors::ParseError> for ConfigError {
    fn from(error: jsonc_parser::errors::ParseError) -> Self {
        let (line, column) = (error.line_display(), error.column_display());
        Self { line, column, path: String::new(), message: error.kind().to_string() }
    }
}

/// Comments and trailing commas, as in Tailscale's policy file, and nothing looser.
pub(crate) const SYNTAX: ParseOptions = ParseOptions {
    allow_comments: true,
    allow_trailing_commas: true,
    allow_loose_object_property_names: false,
    allow_missing_commas: false,
    allow_single_quoted_strings: false,
    allow_hexadecimal_numbers: false,
    allow_unary_plus_numbers: false,
    allow_bare_decimal_point_numbers: false,
    allow_non_finite_numbers: false,
    allow_extended_string_escapes: false,
};

/// A fault found by its keys, before it has a line.
struct Fault(Vec<String>, String);

impl Fault {
    fn at(path: &[&str], message: impl Into<String>) -> Self {
        Self(path.iter().map(ToString::to_string).collect(), message.into())
    }
}

impl Config {
    /// Leaves the routes' expressions unchecked. `tailpost_routes::parse_config` checks those too.
    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        Self::parse_with(text, |_| Ok(()))
    }

    pub fn parse_with(text: &str, check_routes: RouteCheck) -> Result<Self, ConfigError> {
        let parsed =
            jsonc_parser::parse_to_ast(text, &CollectOptions::default(), &SYNTAX).map_err(|error| {
                let error = ConfigError::from(error);
                let line = text.lines().nth(error.line.saturating_sub(1)).unwrap_or_default();
                ConfigError { message: text::syntax_error(&error.message, line), ..error }
            })?;
        let Some(root @ Value::Object(_)) = parsed.value else {
            let message = "the file is empty or holds no object; for the defaults, write {}".into();
            return Err(ConfigError { line: 1, column: 1, path: String::new(), message });
        };
        let checked = read(&root).and_then(|config| match check_routes(&config.routes) {
            Ok(()) => Ok(config),
            Err((index, why)) => Err(Fault::at(&["routes", &index.to_string()], why)),
        });
        checked.map_err(|Fault(path, message)| {
            let before = &text[..offset(&root, &path)];
            let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
            ConfigError { line: before.matches('\n').count() + 1, column, path: path.join("."), message }
        })
    }
}

fn read(root: &Value<'_>) -> Result<Config, Fault> {
    if let Some(path) = repeated_key(root) {
        return Err(Fault(path, "this key is given twice".into()));
    }
    let config =
        serde_path_to_error::deserialize(serde_json::Value::from(root.clone())).map_err(|error| {
            let path = error.path().iter().filter_map(|segment| match segment {
                Segment::Seq { index } => Some(index.to_string()),
                Segment::Map { key } => Some(key.clone()),
                Segment::Enum { .. } | Segment::Unknown => None,
            });
            Fault(path.collect(), reword(&error.inner().to_string()))
        })?;
    check(&config)?;
    Ok(config)
}

/// Turns serde's "unknown field `x`, expected one of `a`, `b`" into advice.
fn reword(message: &str) -> String {
    let kind = match message {
        _ if message.starts_with("unknown field") => "key",
        _ if message.starts_with("unknown variant") => "value",
        _ => return in_plain_words(message),
    };
    let mut quoted = message.split('`').skip(1).step_by(2);
    let typed = quoted.next().unwrap_or_default();
    let advice = match (typed, text::nearest(typed, quoted.clone())) {
        ("on_message", _) => "use wake_adapter, with the type exec".into(),
        ("tailscale_cmd", _) => "tailpost talks to tailscaled itself; see tailscale_socket".into(),
        (_, Some(near)) => format!("did you mean '{near}'?"),
        (_, None) => format!("use one of {}", text::list(quoted)),
    };
    format!("unknown {kind} '{typed}'; {advice}")
}

/// serde says what it expected by the name of the Rust type.
fn in_plain_words(message: &str) -> String {
    let Some((found, expected)) = message.rsplit_once(", expected ") else { return message.into() };
    let expected = match expected {
        "u32" | "u64" | "usize" => "a whole number from 0",
        "i64" => "a whole number",
        "f64" => "a number",
        "a nonzero u16" => "a port, from 1 to 65535",
        "a nonzero u32" => "a whole number from 1",
        "a sequence" => "a list",
        _ if expected == "a map" || expected.contains("struct ") || expected.contains("enum ") => "an object",
        _ => expected,
    };
    format!("{found}, expected {expected}")
}

/// What the types cannot say.
fn check(config: &Config) -> Result<(), Fault> {
    for (key, value, least) in [
        ("hook_timeout_s", config.hook_timeout_s, 0.001),
        ("wake_backoff_s", config.wake_backoff_s, 0.0),
        ("outbox_ttl_hours", config.outbox_ttl_hours.unwrap_or_default(), 0.0),
    ] {
        if !(least..=1e6).contains(&value) {
            return Err(Fault::at(&[key], format!("must be between {least} and 1000000")));
        }
    }
    if config.bind.is_some_and(|ip| ip.is_unspecified()) {
        return Err(Fault::at(
            &["bind"],
            "must be one of this node's tailnet addresses; omit it for all of them",
        ));
    }
    if config.quiet_hours.as_ref().is_some_and(|quiet| quiet.start == quiet.end) {
        return Err(Fault::at(
            &["quiet_hours"],
            "start and end are the same; to wake nobody, set wake_rate to 0",
        ));
    }
    if let Some(fault) = config.wake_adapter.as_ref().and_then(crate::Adapter::fault) {
        return Err(Fault::at(&["wake_adapter"], fault));
    }
    if matches!(config.wake_adapter, Some(crate::Adapter::Codex(_) | crate::Adapter::Claude(_))) {
        return Err(Fault::at(&["wake_adapter"], "a bridge belongs to one agent; put it under agents.NAME"));
    }
    for (key, name) in [("default_agent", &config.default_agent), ("self_agent", &config.self_agent)] {
        let Some(name) = name.as_ref().filter(|name| !config.agents.contains_key(*name)) else { continue };
        if let Some(meant) = config.agents.keys().find(|it| it.as_str().eq_ignore_ascii_case(name.as_str())) {
            return Err(Fault::at(&[key], format!("agent names keep their case; did you mean '{meant}'?")));
        }
    }
    for (name, source) in &config.sources {
        let bad_name = (!crate::names::is_source_name(name))
            .then_some("a source's name is 1 to 40 of a-z, 0-9, '-' and '_'");
        if let Some(fault) = bad_name.or_else(|| source.fault()) {
            return Err(Fault::at(&["sources", name], fault));
        }
    }
    for (name, agent) in &config.agents {
        if agent
            .excluded_kind_adapter
            .as_ref()
            .is_some_and(|adapter| adapter.kind() != "exec" || adapter.fault().is_some())
        {
            return Err(Fault::at(
                &["agents", name.as_str(), "excluded_kind_adapter"],
                "it must have the type exec, and name a program",
            ));
        }
        if let Some(other) = agent.escalate_to.as_ref().filter(|other| !config.knows(other)) {
            return Err(Fault::at(
                &["agents", name.as_str(), "escalate_to"],
                format!("there is no agent '{other}' on this machine"),
            ));
        }
        if let Some(fault) = agent.wake_adapter.as_ref().and_then(crate::Adapter::fault) {
            return Err(Fault::at(&["agents", name.as_str(), "wake_adapter"], fault));
        }
    }
    Ok(())
}

fn repeated_key(value: &Value<'_>) -> Option<Vec<String>> {
    let within = |step: String, rest: Vec<String>| [vec![step], rest].concat();
    match value {
        Value::Object(object) => {
            let mut seen = HashSet::new();
            object.properties.iter().find_map(|property| {
                let key = property.name.as_str();
                let rest = if seen.insert(key) { repeated_key(&property.value)? } else { Vec::new() };
                Some(within(key.into(), rest))
            })
        }
        Value::Array(array) => (array.elements.iter().enumerate())
            .find_map(|(index, element)| Some(within(index.to_string(), repeated_key(element)?))),
        _ => None,
    }
}

/// Where the last step of `path` that exists begins.
fn offset(root: &Value<'_>, path: &[String]) -> usize {
    let (mut value, mut start) = (root, root.start());
    for step in path {
        let next = match value {
            Value::Object(object) => {
                object.properties.iter().rfind(|p| p.name.as_str() == step).map(|p| (&p.value, p.start()))
            }
            Value::Array(array) => {
                step.parse().ok().and_then(|i: usize| array.elements.get(i)).map(|e| (e, e.start()))
            }
            _ => None,
        };
        let Some(next) = next else { break };
        (value, start) = next;
    }
    start
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(text: &str) -> String {
        Config::parse(text).unwrap_err().to_string()
    }

    #[test]
    fn a_file_as_people_save_it_means_the_same() {
        let clean =
            r#"{"allow": ["tag:ci", "a.x.ts.net"], "quiet_hours": {"start": "08:00", "end": "09:30"}}"#;
        let saved = "\u{feff}// mine\r\n{\"allow\": [\"Tag:CI\", \"A.x.ts.net.\",], /* nap */\r\n\
                     \"quiet_hours\": {\"start\": \"8:00\", \"end\": \"9:30\"},}\r\n";
        assert_eq!(Config::parse(saved).unwrap(), Config::parse(clean).unwrap());
    }

    #[test]
    fn faults_have_a_place_and_the_nearest_name() {
        assert_eq!(
            error("{\n  \"wake_polcy\": {}\n}"),
            "line 2, column 3: wake_polcy: unknown key 'wake_polcy'; did you mean 'wake_policy'?"
        );
        assert_eq!(error("{\"port\": 1,\n\"port\": 2}"), "line 2, column 1: port: this key is given twice");
        assert!(
            error("{\"deny\": [\"a\",\n \"group:x\"]}").starts_with("line 2, column 2: deny.1: 'group:x'")
        );
        assert!(error(r#"{"wake_policy": {"peers": {"a": "Now"}}}"#).ends_with("did you mean 'now'?"));
        assert!(error(r#"{"wake_policy": {"peers": {"a": "now", "A": "none"}}}"#).contains("given twice"));
        assert!(error(r#"{"wake_adapter": {"type": "exec", "args": []}}"#).contains("did you mean 'argv'?"));
        assert!(error(r#"{"hook_timeout_s": -1}"#).contains("must be between"));
        assert!(error(r#"{"wake_rate": "6"}"#).ends_with("expected a whole number from 0"));
        assert!(error(r#"{"wake_policy": "now"}"#).ends_with("expected an object"));
        assert!(error(" ").contains("empty"));
        assert!(error("{\n“agents”: {}}").contains("curly quotes"));
        assert!(!error("{\n// it’s mine\nagents: {}}").contains("curly"));
    }
}
