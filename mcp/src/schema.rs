//! A tool's arguments: some of the fields of one of the API's inputs.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};
use tailpost_config::text;
use tailpost_protocol::{Code, Result};

/// The input's own schema, cut down to the fields that are offered. Every word costs the model tokens in every turn.
pub(crate) fn of<Input: JsonSchema>(offered: &[&str]) -> Value {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let whole = settings.into_generator().into_root_schema_for::<Input>().to_value();
    let properties: Map<String, Value> =
        offered.iter().map(|name| ((*name).into(), terse(&whole["properties"][name]))).collect();
    let is_required =
        |name: &&&str| whole["required"].as_array().is_some_and(|all| all.iter().any(|it| it == **name));
    let required: Vec<_> = offered.iter().filter(is_required).collect();
    json!({"type": "object", "properties": properties, "required": required})
}

/// Only the type and the choices. What may be null may also be left out, so null is not mentioned.
fn terse(schema: &Value) -> Value {
    let is_not_null = |it: &&Value| !it.is_null() && **it != "null" && it["type"] != "null";
    if let Some(inner) = schema["anyOf"].as_array().and_then(|any| any.iter().find(is_not_null)) {
        return terse(inner);
    }
    // An enum whose variants are documented comes in parts.
    let parts = schema["oneOf"].as_array().map_or(std::slice::from_ref(schema), Vec::as_slice);
    let mut choices = Vec::new();
    for part in parts {
        choices.extend(
            part["enum"].as_array().into_iter().flatten().chain([&part["const"]]).filter(is_not_null),
        );
    }
    let kind = &parts[0]["type"];
    let mut short =
        json!({"type": kind.as_array().and_then(|all| all.iter().find(is_not_null)).unwrap_or(kind)});
    if !choices.is_empty() {
        short["enum"] = json!(choices);
    }
    if let Some(items) = schema.get("items") {
        short["items"] = terse(items);
    }
    short
}

/// Refuses a field that is not offered, whether or not the input has it.
pub(crate) fn check(mut arguments: Map<String, Value>, offered: &[&str]) -> Result<Value> {
    if let Some(unknown) = arguments.keys().find(|name| !offered.contains(&name.as_str())) {
        return Err(Code::Usage
            .because(format!("unknown field `{unknown}`, expected one of {}", text::list(offered))));
    }
    arguments.retain(|_, value| !value.is_null());
    Ok(arguments.into())
}
