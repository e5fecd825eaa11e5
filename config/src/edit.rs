//! Changes to the config's text that keep its comments and layout.

use std::str::FromStr;

use jsonc_parser::cst::{CstInputValue, CstNode, CstObject, CstObjectProp, CstRootNode};
use serde::Serialize;
use serde_json::Value;

use crate::parse::SYNTAX;
use crate::routing::RouteCheck;
use crate::{AgentName, Config, ConfigError, Rule};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EditError {
    #[error("{path} is already {old}")]
    AlreadySet { path: String, old: String },
    #[error("{0} is not in the config")]
    Missing(String),
    #[error("the result would be invalid: {0}")]
    Invalid(#[from] ConfigError),
}

/// A config being edited, and the list of what has changed.
pub struct Editor {
    root: CstRootNode,
    replace: bool,
    changes: Vec<String>,
}

/// The result of an edit.
pub struct Edited {
    pub text: String,
    pub config: Config,
    pub changes: Vec<String>,
}

impl Editor {
    /// `replace` lets [`Self::set`] overwrite a value.
    pub fn new(text: &str, replace: bool) -> Result<Self, ConfigError> {
        Ok(Self { root: CstRootNode::parse(text, &SYNTAX)?, replace, changes: Vec::new() })
    }

    /// Sets a key, making the objects above it.
    pub fn set(&mut self, path: &[&str], value: impl Serialize) -> Result<(), EditError> {
        let new = json(value);
        match self.get(path) {
            Some(old) if old != new && !self.replace => {
                Err(EditError::AlreadySet { path: dotted(path), old: old.to_string() })
            }
            _ => {
                self.overwrite(path, new);
                Ok(())
            }
        }
    }

    /// Sets a key whatever it held.
    pub fn overwrite(&mut self, path: &[&str], value: impl Serialize) {
        let (new, old) = (json(value), self.get(path));
        if old.as_ref() == Some(&new) {
            return;
        }
        let was = old.map_or_default(|old| format!(" (was {old})"));
        self.changes.push(format!("set {} to {new}{was}", dotted(path)));
        if let Some(property) = self.property(path) {
            property.set_value(input(new));
        } else if let [parents @ .., key] = path {
            self.object(parents).append(key, input(new));
        }
    }

    /// Removes a key, and says whether it was there.
    pub fn remove(&mut self, path: &[&str]) -> bool {
        let Some(old) = self.get(path) else { return false };
        self.changes.push(format!("remove {} (was {old})", dotted(path)));
        self.property(path).into_iter().for_each(CstObjectProp::remove);
        true
    }

    /// Moves a key to stand just before its sibling `before`.
    pub fn move_before(&mut self, path: &[&str], before: &str) -> Result<(), EditError> {
        let missing = |key: &str| EditError::Missing(format!("\"{key}\""));
        let [parents @ .., key] = path else { return Ok(()) };
        let object = self.object(parents);
        let index = |key| find(&object, key).map(|found| found.property_index()).ok_or_else(|| missing(key));
        let (from, to) = (index(key)?, index(before)?);
        if from != to && from + 1 != to {
            // Sorting carries each key's comments along.
            let rank = |property: &CstObjectProp| match property.property_index() {
                index if index == from => (to, 0),
                index => (index, 1),
            };
            object.sort_properties().by_key(rank);
            self.changes.push(format!("move \"{key}\" before \"{before}\" in {}", parents.join(".")));
        }
        Ok(())
    }

    /// Adds an item to a list, unless it is there.
    pub fn push(&mut self, path: &[&str], item: impl Serialize) {
        let item = json(item);
        if let ([parents @ .., key], None) = (path, self.element(path, |other| same_item(other, &item))) {
            self.changes.push(format!("add {item} to {}", dotted(path)));
            self.object(parents).array_value_or_set(key).append(input(item));
        }
    }

    /// Takes an item from a list, and says whether it was there.
    pub fn pull(&mut self, path: &[&str], item: impl Serialize) -> bool {
        let item = json(item);
        let Some(element) = self.element(path, |other| same_item(other, &item)) else { return false };
        element.remove();
        self.changes.push(format!("remove {item} from {}", dotted(path)));
        true
    }

    /// The value of a key. Null counts as unset.
    pub fn get(&self, path: &[&str]) -> Option<Value> {
        self.property(path)?.value()?.to_serde_value().filter(|value| !value.is_null())
    }

    /// The config as edited so far.
    pub fn config(&self) -> Result<Config, EditError> {
        Ok(Config::parse(&self.root.to_string())?)
    }

    pub fn finish(self, check_routes: RouteCheck) -> Result<Edited, EditError> {
        let text = self.root.to_string();
        Ok(Edited { config: Config::parse_with(&text, check_routes)?, text, changes: self.changes })
    }

    fn property(&self, path: &[&str]) -> Option<CstObjectProp> {
        let (key, parents) = path.split_last()?;
        let descend = |object: CstObject, key: &&str| find(&object, key)?.object_value();
        find(&parents.iter().try_fold(self.root.object_value()?, descend)?, key)
    }

    fn element(&self, path: &[&str], is: impl Fn(&Value) -> bool) -> Option<CstNode> {
        let elements = self.property(path)?.array_value()?.elements();
        elements.into_iter().find(|element| element.to_serde_value().is_some_and(|value| is(&value)))
    }

    fn object(&self, path: &[&str]) -> CstObject {
        path.iter().fold(self.root.object_value_or_set(), |object, key| match find(&object, key) {
            Some(property) => property.object_value_or_set(),
            None => object.object_value_or_set(key),
        })
    }
}

/// Finds a key however the file spells it: a rule in any case, an agent in any Unicode form.
fn find(object: &CstObject, key: &str) -> Option<CstObjectProp> {
    let holds_rules =
        object.parent().and_then(|p| p.as_object_prop()?.decoded_name()).is_some_and(|p| p == "peers");
    let same = if holds_rules { same::<Rule> } else { same::<AgentName> };
    object
        .properties()
        .into_iter()
        .find(|property| property.decoded_name().is_some_and(|name| same(&name, key)))
}

fn same<T: FromStr + PartialEq>(a: &str, b: &str) -> bool {
    a == b || matches!((a.parse::<T>(), b.parse::<T>()), (Ok(a), Ok(b)) if a == b)
}

fn same_item(a: &Value, b: &Value) -> bool {
    a == b || a.as_str().zip(b.as_str()).is_some_and(|(a, b)| same::<Rule>(a, b))
}

/// Keys joined by dots, with quotes round any that is more than a word.
fn dotted(path: &[&str]) -> String {
    let key = |key: &&str| if key.contains([' ', '.', ':']) { format!("\"{key}\"") } else { (*key).into() };
    path.iter().map(key).collect::<Vec<_>>().join(".")
}

fn json(value: impl Serialize) -> Value {
    serde_json::json!(value)
}

fn input(value: Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(flag) => flag.into(),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => text.into(),
        Value::Array(items) => CstInputValue::Array(items.into_iter().map(input).collect()),
        Value::Object(map) => CstInputValue::Object(map.into_iter().map(|(k, v)| (k, input(v))).collect()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = r#"{
  "wake_policy": {
    "peers": {
      // builds
      "Tag:CI": "now",
      "user:me": "batch", // me
    },
  },
}"#;

    #[test]
    fn a_moved_rule_keeps_its_comment() {
        let mut editor = Editor::new(TEXT, false).unwrap();
        editor.move_before(&["wake_policy", "peers", "user:me"], "tag:ci").unwrap();
        let text = editor.finish(|_| Ok(())).unwrap().text;
        assert!(text.contains("\"user:me\": \"batch\", // me\n      // builds\n      \"Tag:CI\""), "{text}");
    }

    #[test]
    fn a_value_is_overwritten_only_on_request() {
        let path = ["wake_policy", "peers", "tag:ci"];
        assert!(matches!(
            Editor::new(TEXT, false).unwrap().set(&path, "none"),
            Err(EditError::AlreadySet { .. })
        ));
        let mut editor = Editor::new(TEXT, true).unwrap();
        editor.set(&path, "none").unwrap();
        assert_eq!(editor.finish(|_| Ok(())).unwrap().text, TEXT.replace("\"now\"", "\"none\""));
    }
}
