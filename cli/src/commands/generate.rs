//! What is made from the arguments and the schema: completions, man pages and the two references.

use clap::CommandFactory;
use serde_json::Value;
use tailpost_config::{Config, text};
use tailpost_protocol::Result;

use crate::args::Cli;
use crate::args::machine::Generate;
use crate::print::{Printer, say};

pub fn completions(shell: clap_complete::Shell, out: &mut Printer) {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tailpost", &mut script);
    out.result(&*String::from_utf8_lossy(&script), Printer::verbatim);
}

pub fn run(args: &Generate, out: &mut Printer) -> Result<()> {
    let mut command = Cli::command().disable_help_subcommand(true);
    match args {
        Generate::Man { dir } => {
            fs_err::create_dir_all(dir).and_then(|()| clap_mangen::generate_to(command, dir))?
        }
        Generate::Cli => {
            say!(out, "# Command reference");
            say!(out, "");
            say!(out, "Made by `tailpost generate cli`. Every command takes the options of the first table.");
            command.build();
            describe_command(out, &mut command, true);
        }
        Generate::Config => {
            let schema = Config::json_schema();
            say!(out, "# Config reference");
            say!(out, "");
            say!(
                out,
                "Made by `tailpost generate config`, from the schema that `tailpost config schema` prints."
            );
            describe_type(out, "config.json", &schema);
            for (name, shape) in schema["$defs"].as_object().into_iter().flatten() {
                describe_type(out, name, shape);
            }
        }
    }
    Ok(())
}

fn cell(words: impl std::fmt::Display) -> String {
    words.to_string().replace('\n', " ").replace('|', "\\|")
}

fn section(out: &mut Printer, lines: &[String]) {
    say!(out, "");
    for line in lines {
        out.line(line);
    }
}

fn describe_command(out: &mut Printer, command: &mut clap::Command, is_top: bool) {
    let usage = command.render_usage().to_string();
    section(out, &[format!("## {}", command.get_bin_name().unwrap_or("tailpost"))]);
    section(out, &[cell(command.get_about().unwrap_or_default()) + "."]);
    section(
        out,
        &usage
            .trim_start_matches("Usage:")
            .lines()
            .map(|line| format!("    {}", line.trim()))
            .collect::<Vec<_>>(),
    );
    let is_shown = |argument: &&clap::Arg| {
        argument.get_id() != "help" && (is_top || argument.get_help_heading() != Some(crate::args::GLOBAL))
    };
    let row = |argument: &clap::Arg| {
        let defaults = argument
            .get_default_values()
            .iter()
            .filter(|_| argument.get_action().takes_values())
            .map(|value| format!(" [default: {}]", value.display()));
        format!(
            "| `{}` | {}{} |",
            cell(argument),
            cell(argument.get_help().unwrap_or_default()),
            text::list(defaults)
        )
    };
    let rows: Vec<String> = command.get_arguments().filter(is_shown).map(row).collect();
    if !rows.is_empty() {
        section(out, &[vec!["| Argument | Meaning |".into(), "|-|-|".into()], rows].concat());
    }
    for inner in
        command.get_subcommands_mut().filter(|inner| !inner.is_hide_set() && inner.get_name() != "help")
    {
        describe_command(out, inner, false);
    }
}

fn type_name(shape: &Value) -> String {
    let either = |shapes: &Value| {
        shapes
            .as_array()
            .into_iter()
            .flatten()
            .map(type_name)
            .filter(|name| name != "null")
            .collect::<Vec<_>>()
            .join(" or ")
    };
    match shape {
        Value::String(name) => name.clone(),
        _ if let Some(name) = shape["$ref"].as_str() => name.trim_start_matches("#/$defs/").into(),
        _ if shape["const"].is_string() => format!("`{}`", shape["const"]),
        _ if shape["items"].is_object() => format!("list of {}", type_name(&shape["items"])),
        _ if shape["additionalProperties"].is_object() => {
            format!("names, each with {}", type_name(&shape["additionalProperties"]))
        }
        _ if shape["anyOf"].is_array() => either(&shape["anyOf"]),
        _ if shape["type"].is_array() => either(&shape["type"]),
        _ => shape["type"].as_str().unwrap_or("any").into(),
    }
}

fn describe_type(out: &mut Printer, name: &str, shape: &Value) {
    section(out, &[format!("## {name}")]);
    for shape in [shape].into_iter().chain(shape["oneOf"].as_array().into_iter().flatten()) {
        let values = shape["enum"]
            .as_array()
            .into_iter()
            .flatten()
            .chain(shape.get("const"))
            .map(|value| format!("`{value}`"));
        let words = [
            Some(text::list(values)).filter(|values| !values.is_empty()),
            shape["description"].as_str().map(cell),
        ];
        if words.iter().any(Option::is_some) {
            section(out, &[words.into_iter().flatten().collect::<Vec<_>>().join(": ")]);
        }
        let row = |(key, value): (&String, &Value)| {
            let default = value
                .get("default")
                .filter(|default| !default.is_null() && !default.is_object())
                .map(|default| format!("`{default}`"));
            format!(
                "| `{key}` | {} | {} | {} |",
                type_name(value),
                default.unwrap_or_default(),
                cell(value["description"].as_str().unwrap_or_default())
            )
        };
        if let Some(keys) = shape["properties"].as_object() {
            section(
                out,
                &[
                    vec!["| Key | Type | Default | Meaning |".into(), "|-|-|-|-|".into()],
                    keys.iter().map(row).collect(),
                ]
                .concat(),
            );
        }
    }
}
