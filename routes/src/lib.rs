//! jq, for `routes`: expressions that are checked, and tried on an event in order until one matches.

mod condition;
pub mod lint;

use jaq_core::data::JustLut;
use jaq_core::load::{Arena, File, Loader};
use jaq_core::{Compiler, Ctx, Vars};
use jaq_json::Val;
use serde::{Deserialize, Serialize};
use tailpost_config::routing::RouteRule;
use tailpost_config::{Config, ConfigError, Place, text};

use crate::condition::Condition;

/// How one rule took to an event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tried {
    pub id: String,
    pub matched: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// Why a rule with `=` for `==` fails. To let it match would give it every event.
const ASSIGNS: &str = "it has = where a comparison needs ==";

/// The rules, compiled as one program so that jq's library is loaded once.
pub struct Router {
    ids: Vec<String>,
    filter: jaq_core::Filter<JustLut<Val>>,
}

fn compile(rules: &[RouteRule]) -> Result<jaq_core::Filter<JustLut<Val>>, String> {
    // One output for each rule: whether it matched, or its error as a string.
    let each = |rule: &RouteRule| {
        if Condition::parse(&rule.expr).is_some_and(|condition| condition.assigns()) {
            return format!("\"{ASSIGNS}\", ");
        }
        format!("(try ([first({}\n)] | .[0] | not | not) catch tostring), ", rule.expr)
    };
    let code = rules.iter().map(each).chain(["empty".into()]).collect::<String>();
    let arena = Arena::default();
    let library = jaq_core::defs().chain(jaq_std::defs()).chain(jaq_json::defs());
    let modules = Loader::new(library)
        .load(&arena, File { code: code.as_str(), path: () })
        .map_err(|_| "it is not valid jq")?;
    Compiler::default()
        .with_funs(jaq_core::funs().chain(jaq_std::funs()).chain(jaq_json::funs()))
        .compile(modules)
        .map_err(|errors| {
            format!(
                "jq has no {}",
                text::list(errors.iter().flat_map(|(_, unknown)| unknown).map(|(name, _)| name))
            )
        })
}

impl Router {
    /// Fails with the place of the first bad rule.
    pub fn new(rules: &[RouteRule]) -> Result<Self, (usize, String)> {
        let mut ids = std::collections::HashSet::new();
        for (index, RouteRule { id, expr, action }) in rules.iter().enumerate() {
            let fault = match () {
                () if !ids.insert(id) => "another route has this id",
                () if action.drop != action.to.is_empty() => "its action needs either `to` or `drop`",
                () if action.to.iter().any(|dest| matches!(dest.place, Place::Source(_))) => {
                    "a route sends to agents, not to a source"
                }
                () if Condition::parse(expr).is_none() => {
                    return Err((index, text::syntax_error("its expr is not valid jq", expr)));
                }
                () => continue,
            };
            return Err((index, fault.into()));
        }
        let blame = |why| {
            rules
                .chunks(1)
                .enumerate()
                .find_map(|(index, rule)| Some((index, compile(rule).err()?)))
                .unwrap_or((0, why))
        };
        Ok(Self {
            ids: rules.iter().map(|rule| rule.id.clone()).collect(),
            filter: compile(rules).map_err(blame)?,
        })
    }

    /// The rules that were tried. The last has matched or failed, unless none did. A failure ends the search,
    /// since a later rule might take what was meant for this one.
    /// `starting` is told the place of each rule as it is begun. jq has no limits, so this may never return.
    pub fn trace(&self, event_json: &str, starting: impl Fn(usize)) -> Vec<Tried> {
        let event = jaq_json::read::parse_single(event_json.as_bytes()).unwrap_or_default();
        let mut outputs =
            self.filter.id.run((Ctx::<JustLut<Val>>::new(&self.filter.lut, Vars::new([])), event));
        let mut tried = Vec::new();
        for (place, id) in self.ids.iter().enumerate() {
            starting(place);
            let (matched, error) = match outputs.next() {
                Some(Ok(Val::Bool(matched))) => (matched, None),
                Some(Ok(error)) => {
                    (false, Some(text::prefix(error.to_string().trim_matches('"'), 300).into()))
                }
                _ => (false, Some("the expression halted".into())),
            };
            let ends = matched || error.is_some();
            tried.push(Tried { id: id.clone(), matched, error });
            if ends {
                break;
            }
        }
        tried
    }
}

/// A [`tailpost_config::routing::RouteCheck`].
pub fn check(rules: &[RouteRule]) -> Result<(), (usize, String)> {
    if rules.is_empty() { Ok(()) } else { Router::new(rules).map(drop) }
}

/// Reads a config, and compiles its routes to check them.
pub fn parse_config(text: &str) -> Result<Config, ConfigError> {
    Config::parse_with(text, check)
}

#[cfg(test)]
mod tests {
    use tailpost_config::routing::Action;

    use super::*;

    fn router(exprs: &[&str]) -> Result<Router, (usize, String)> {
        let rule = |expr: &&str| RouteRule {
            id: (*expr).into(),
            expr: (*expr).into(),
            action: Action { drop: true, ..Action::default() },
        };
        Router::new(&exprs.iter().map(rule).collect::<Vec<_>>())
    }

    #[test]
    fn the_search_ends_at_a_match_or_a_failure() {
        let rules = router(&["empty", ".a # comment", ".b | startswith(\"x\")", "true"]).unwrap();
        let ends = |event| {
            rules.trace(event, drop).pop().map(|last| (last.id, last.matched, last.error.is_some())).unwrap()
        };
        assert_eq!(ends(r#"{"a": 0}"#), (".a # comment".into(), true, false));
        assert_eq!(ends(r#"{"b": 1}"#), (".b | startswith(\"x\")".into(), false, true));
        assert_eq!(ends(r#"{"b": "y"}"#), ("true".into(), true, false));
    }

    #[test]
    fn curly_quotes_are_named() {
        let config = r#"{"routes": [{"id": "a", "expr": ".kind == “ci”", "action": "drop"}]}"#;
        assert!(parse_config(config).unwrap_err().to_string().contains("curly"));
    }

    #[test]
    fn a_bad_expression_is_found_by_its_place() {
        assert_eq!(router(&["true", "true) or (true"]).err().unwrap().0, 1);
        assert_eq!(router(&["true", "startwith(1)"]).err(), Some((1, "jq has no startwith".into())));
    }
}
