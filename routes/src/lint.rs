//! Sources and routes that are valid, but cannot do what was meant.

use tailpost_config::lint::Warning;
use tailpost_config::routing::{RouteRule, renamed_kind};
use tailpost_config::{Config, Source, SourceKind, text};

use super::ASSIGNS;
use super::condition::{Condition, FIELDS};

/// The fields that only some events have.
const FACTS: [&str; 14] = [
    "payload",
    "writer",
    "writer_name",
    "other_writers",
    "conclusion",
    "issue",
    "lane",
    "size",
    "reply",
    "message_id",
    "is_command",
    "topic",
    "moved_to",
    "extra",
];

/// The usual kinds. A forge may send others, so only a slip of the finger counts against a name.
const KINDS: [&str; 19] = [
    "issue",
    "issue_comment",
    "pull_request",
    "pr_comment",
    "review",
    "ci",
    "push",
    "ping",
    "release",
    "discussion",
    "discussion_comment",
    "handoff",
    "artifact",
    "comment",
    "reaction",
    "chat",
    "chat_forward",
    "chat_service",
    "generic",
];

/// `seen` gives the logins that have acted or written in a source's events.
pub fn warnings(config: &Config, seen: impl Fn(&str) -> Vec<String>) -> Vec<Warning> {
    let of_sources = (config.sources.iter()).flat_map(|(name, source)| {
        [of_source(name, source), unseen_logins(name, source, &seen(name))].concat()
    });
    let of_routes = (0..config.routes.len()).flat_map(|place| of_route(config, place));
    of_sources.chain(of_routes).collect()
}

fn of_source(name: &str, source: &Source) -> Vec<Warning> {
    let mut found = Vec::new();
    if source.is_open_group() {
        found.push(Warning {
            code: "group_without_authors",
            message: format!("source:{name} is a group with no authors, so whoever joins it is obeyed"),
            fix: format!("list the user ids that count in sources.{name}.authors, or \"*\" for everyone"),
        });
    }
    for (key, typed) in listed_logins(source) {
        let fix = match source.kind.logins(typed) {
            Ok(logins) if logins == [typed] => continue,
            Ok(logins) => format!("write {}", text::list(logins.iter().map(|login| format!("\"{login}\"")))),
            Err(why) => why.to_string(),
        };
        let message = format!("\"{typed}\" in sources.{name}.{key} matches nobody");
        found.push(Warning { code: "author_matches_nobody", message, fix });
    }
    found
}

/// Each with the key that has it.
fn listed_logins(source: &Source) -> impl Iterator<Item = (&'static str, &str)> {
    let authors = source.authors.iter().map(|login| ("authors", login.as_str()));
    authors.chain(source.accounts.keys().map(|login| ("accounts", login.as_str())))
}

/// The logins of a source that have sent no event, though one much like them has, or is among its other logins.
fn unseen_logins(name: &str, source: &Source, seen: &[String]) -> Vec<Warning> {
    let is_in = |key: &str, login: &str| {
        listed_logins(source).any(|listed| listed.0 == key && listed.1.eq_ignore_ascii_case(login))
    };
    let is_seen = |login: &str| seen.iter().any(|it| it.eq_ignore_ascii_case(login));
    let warning = |(key, typed): (&str, &str)| {
        let is_well_formed = source.kind.logins(typed).is_ok_and(|logins| logins == [typed]);
        if typed == "*" || !is_well_formed || is_seen(typed) {
            return None;
        }
        let senders = seen.iter().map(String::as_str).filter(|login| !is_in(key, login));
        let authors = source.authors.iter().map(String::as_str).filter(|login| !is_in(key, login));
        let near = if is_in("authors", typed) {
            text::nearest(typed, senders.filter(|login| !is_in("authors", login)))
        } else {
            text::nearest(typed, senders.chain(authors))
        }?;
        Some(Warning {
            code: "author_matches_nobody",
            message: format!(
                "\"{typed}\" in sources.{name}.{key} matches nobody known; the nearest is '{near}'"
            ),
            fix: format!(
                "if '{near}' is who you mean, and no imitator, write that and replay what is quarantined"
            ),
        })
    };
    listed_logins(source).filter_map(warning).collect()
}

fn of_route(config: &Config, place: usize) -> Vec<Warning> {
    let (RouteRule { id, expr, .. }, later) = (&config.routes[place], &config.routes[place + 1..]);
    let Some(condition) = Condition::parse(expr) else { return Vec::new() };
    let mut found = Vec::new();
    let mut warn = |code, fault: String, fix: String| {
        found.push(Warning { code, message: format!("the route \"{id}\" {fault}"), fix });
    };
    if condition.assigns() {
        let fix = "write ==, then `tailpost events replay` what has failed";
        warn("route_assigns", format!("fails every event that reaches it: {ASSIGNS}"), fix.into());
    } else if condition.always_matches() && !later.is_empty() {
        let hidden = text::list(later.iter().map(|rule| format!("\"{}\"", rule.id)));
        let fault = format!("matches every event, so nothing reaches {hidden}");
        warn("route_always_matches", fault, "narrow it, or put it last".into());
    } else if condition.always_matches() && !condition.is_catch_all() {
        let fix = "in jq only false and null do not match; write true if that is meant";
        warn("route_always_matches", "matches every event".into(), fix.into());
    }
    if let Some(earlier) = config.routes[..place].iter().find(|rule| rule.expr.trim() == expr.trim()) {
        let fault = format!("never applies, because \"{}\" has the same expr and comes first", earlier.id);
        warn("rule_hidden", fault, "give one route all the addresses".into());
    }
    for (field, value) in condition.comparisons() {
        if let Some((typed, meant)) = slip(config, field, value) {
            warn("route_matches_nothing", format!("tests {typed}, which no event has"), meant);
        }
    }
    found
}

/// What a comparison has wrong, and the advice.
fn slip(config: &Config, field: &str, value: Option<&str>) -> Option<(String, String)> {
    let advice = |near: Option<&str>, otherwise: &str| {
        near.map_or(otherwise.into(), |it| format!("did you mean '{it}'?"))
    };
    if !FIELDS.contains(&field) && !FACTS.contains(&field) {
        let near = text::nearest(field, FIELDS.into_iter().chain(FACTS));
        return Some((format!(".{field}"), advice(near, "the provider's own keys are under .payload")));
    }
    let value = value?;
    let fix = match field {
        "source" if !config.sources.is_empty() && !config.sources.contains_key(value) => advice(
            text::nearest(value, config.sources.keys().map(String::as_str)),
            "see `tailpost source list`",
        ),
        "kind" => advice(Some(renamed_kind(value).or_else(|| mistyped(value, KINDS))?), ""),
        "author" | "writer" => {
            // Numbers are alike by chance, and `authors` does not care for case, so it may not have the true one.
            let sources = config.sources.values().filter(|source| source.kind != SourceKind::Telegram);
            let logins = sources.flat_map(listed_logins).map(|(_, login)| login);
            advice(Some(mistyped(value, logins).filter(|near| !near.eq_ignore_ascii_case(value))?), "")
        }
        _ => return None,
    };
    Some((format!("the {field} \"{value}\""), fix))
}

/// The known word that this one is but for case and a letter or two, unless it is known itself.
fn mistyped<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let distance = |word: &str| strsim::osa_distance(&typed.to_lowercase(), &word.to_lowercase());
    let near = known.into_iter().min_by_key(|word| (distance(word), *word != typed))?;
    (near != typed && distance(near) <= if near.len() > 6 { 2 } else { 1 }).then_some(near)
}
