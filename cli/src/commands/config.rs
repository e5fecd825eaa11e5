//! `config`, `wake-config` and `agents`, and how a plan is printed.

use std::path::{Path, PathBuf};

use tailpost_admin::agents::{AgentRow, NewAgent};
use tailpost_admin::plan::{self, Plan};
use tailpost_admin::wake_config::{self, WakeChange};
use tailpost_config::lint::Warning;
use tailpost_config::{Adapter, Config, Dest, UserPath, Webhook, text};
use tailpost_node::LocalNode;
use tailpost_node::api::roles::ListAgents;
use tailpost_protocol::{Code, Result};

use super::words::describe_session;
use crate::args::policy::{self, Agents, AgentsAction, WakeConfig};
use crate::print::{Printer, say};

pub fn plan(out: &mut Printer, plan: &Plan) {
    say!(
        out,
        "{}",
        match (plan.changes.is_empty(), plan.applied) {
            (true, _) => "Nothing to change.",
            (false, true) => "Applied:",
            (false, false) => "Plan:",
        }
    );
    for change in &plan.changes {
        say!(out, "  {change}");
    }
    for note in &plan.notes {
        out.prose(format_args!("note: {note}"));
    }
    warnings(out, &plan.warnings);
    if !plan.applied && !plan.changes.is_empty() {
        say!(out, "Nothing has changed yet. Add --apply to do this.");
    }
}

pub fn warnings(out: &mut Printer, warnings: &[Warning]) {
    for warning in warnings {
        out.prose(format_args!("warning: {}", warning.message));
        say!(out, "  fix: {}", warning.fix);
    }
}

pub async fn run(
    here: impl FnOnce() -> Result<LocalNode>,
    args: &policy::Config,
    out: &mut Printer,
) -> Result<()> {
    match args {
        policy::Config::Check => out.result(&plan::check_config(&here()?).await?, |out, checked| {
            let verdict = if checked.exists { "is valid" } else { "does not exist, so the defaults apply" };
            say!(out, "{} {verdict}.", checked.path.display());
            warnings(out, &checked.warnings);
        }),
        policy::Config::Schema => {
            out.result(&Config::json_schema(), |out, schema| {
                for line in format!("{schema:#}").lines() {
                    out.line(line);
                }
            });
        }
        policy::Config::Rollback(consent) => {
            out.result(&plan::rollback_config(&here()?, consent.apply)?, plan)
        }
    }
    Ok(())
}

pub async fn wake_config(here: &LocalNode, args: WakeConfig, out: &mut Printer) -> Result<()> {
    let webhook = Webhook {
        url_env: args.url_env,
        url_file: args.url_file.as_deref().map(user_path).transpose()?,
        secret_env: args.secret_env,
        secret_file: args.secret_file.as_deref().map(user_path).transpose()?,
        ..Webhook::default()
    };
    let exec = args.exec.map(argv).transpose()?.map(|argv| Adapter::Exec { argv });
    let change = WakeChange {
        peer_max: args.peer_max,
        before: args.before,
        remove_peer: args.remove_peer,
        default_max: args.default_max,
        quiet_hours: args.quiet_hours,
        tz: args.tz,
        agent: args.agent,
        rate: args.rate,
        wake_max: args.wake_max,
        adapter: exec.or(args.webhook.then_some(Adapter::Webhook(webhook))),
        remove_adapter: args.remove_adapter,
    };
    out.result(&wake_config::wake_config(here, change, args.consent.into()).await?, plan);
    Ok(())
}

/// A path as typed here, in a form that means the same to a daemon that runs elsewhere.
pub fn user_path(path: &Path) -> Result<UserPath> {
    let path = if path.starts_with("~") { path.into() } else { std::path::absolute(path)? };
    let text = path.into_os_string().into_string();
    text.map(UserPath)
        .map_err(|path| Code::Usage.because(format!("the path {} is not UTF-8", path.display())))
}

/// One word may be a whole command line or a JSON array, unless a file has that name.
pub fn argv(words: Vec<String>) -> Result<Vec<String>> {
    let mut argv = match words.as_slice() {
        [only] if !Path::new(only).exists() => serde_json::from_str(only).ok().or_else(|| shlex::split(only)),
        _ => Some(words),
    }
    .ok_or_else(|| Code::Usage.because("the command has a quote that is not closed"))?;
    for word in &mut argv {
        let is_relative_file =
            word.contains('/') && Path::new(word).is_relative() && PathBuf::from(&word).exists();
        if is_relative_file || word.starts_with("./") {
            *word = user_path(Path::new(word))?.0;
        }
    }
    Ok(argv)
}

pub async fn agents(here: &LocalNode, args: Agents, out: &mut Printer) -> Result<()> {
    match args.action {
        None if let Some(peer) = &args.peer => {
            for listed in here.as_operator().agents(ListAgents { peer: Some(peer.clone()) }).await?.agents {
                out.row(&listed, |out, it| {
                    let roles = (!it.roles.is_empty()).then(|| format!("roles [{}]", text::list(&it.roles)));
                    let facts = [
                        it.default.then(|| "default".into()),
                        roles,
                        it.session.as_ref().map(describe_session),
                    ];
                    say!(
                        out,
                        "{}  {}",
                        Dest { agent: Some(it.agent.clone()), ..peer.clone() },
                        text::list(facts.into_iter().flatten())
                    );
                });
            }
            out.end_rows("It has no agents.");
        }
        None | Some(AgentsAction::List) => {
            for agent in tailpost_admin::agents::agents(here) {
                out.row(&agent, agent_row);
            }
            out.end_rows("No agents yet. Add one with `tailpost agents add NAME --apply`.");
        }
        Some(AgentsAction::Add(add)) => {
            let agent = NewAgent {
                name: add.name,
                default: add.default,
                accept_from: add.accept_from,
                roles: add.roles,
            };
            out.result(&tailpost_admin::agents::add_agent(here, agent, add.consent.into()).await?, plan);
        }
        Some(AgentsAction::Remove { name, consent }) => {
            out.result(&tailpost_admin::agents::remove_agent(here, &name, consent.into())?, plan)
        }
    }
    Ok(())
}

pub fn agent_row(out: &mut Printer, agent: &AgentRow) {
    let facts = [
        agent.default.then(|| "default".into()),
        Some(agent.adapter.map_or("no wake adapter".into(), |kind| format!("woken by {kind}"))),
        (!agent.roles.is_empty()).then(|| format!("roles [{}]", text::list(&agent.roles))),
        (!agent.allow_replies).then(|| "only reads".into()),
        agent.session.as_ref().map(describe_session),
        agent.wake_max.map(|max| format!("at most {max}")),
        agent.accept_from.as_ref().map(|rules| format!("only from [{}]", text::list(rules))),
    ];
    say!(out, "@{:<12} {}", agent.agent, text::list(facts.into_iter().flatten()));
}
