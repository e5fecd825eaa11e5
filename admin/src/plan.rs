//! Changes to the config: planned first, applied on request, and backed up.

use std::path::PathBuf;

use serde::Serialize;
use tailpost_config::edit::{EditError, Editor};
use tailpost_config::lint::Warning;
use tailpost_config::{Config, Host, Principal, Rule, Term, text};
use tailpost_node::LocalNode;
use tailpost_protocol::{Code, Error, Result};
use tailpost_store::Mailbox;
use tailpost_store::home::{Keep, Lock, replace_file};
use tailpost_store::mailbox::read_text;
use tailpost_tailnet::Node;

use crate::warnings;

/// What the user has allowed a command to do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Consent {
    pub apply: bool,
    pub replace: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Plan {
    pub changes: Vec<String>,
    /// What follows from the changes.
    pub notes: Vec<String>,
    pub warnings: Vec<Warning>,
    pub applied: bool,
    pub backup: Option<PathBuf>,
}

#[derive(Debug, Serialize)]
pub struct Checked {
    pub path: PathBuf,
    pub exists: bool,
    pub warnings: Vec<Warning>,
}

/// An edit under way. Two commands never edit at once, so neither loses the other's change.
pub(crate) struct ConfigEdit {
    pub editor: Editor,
    pub before: Config,
    pub notes: Vec<String>,
    consent: Consent,
    _only_editor: Lock,
}

pub(crate) fn edit_error(error: EditError) -> Error {
    match error {
        EditError::AlreadySet { .. } => Code::AlreadySet.because(error).hint("add --replace to overwrite it"),
        EditError::Missing(_) => Code::NotFound.because(error).hint("`tailpost policy show` lists the rules"),
        EditError::Invalid(fault) => Code::Usage.because(format!("{}: {}", fault.path, fault.message)),
    }
}

impl ConfigEdit {
    pub fn set(&mut self, path: &[&str], value: impl Serialize) -> Result<()> {
        self.editor.set(path, value).map_err(edit_error)
    }

    pub fn set_some(&mut self, path: &[&str], value: Option<impl Serialize>) -> Result<()> {
        value.map_or(Ok(()), |value| self.set(path, value))
    }

    pub fn config(&self) -> Result<Config> {
        self.editor.config().map_err(edit_error)
    }
}

/// The rule among `rules` that `typed` means: itself, or the only one that pins that name to an owner.
pub(crate) fn written_as<'a>(typed: &Rule, rules: impl Iterator<Item = &'a Rule> + Clone) -> Option<Rule> {
    let mut pinned = rules.clone().filter(|rule| typed.bare_name().is_some() && typed.covers(rule));
    let only = pinned.next().filter(|_| pinned.next().is_none());
    rules.into_iter().find(|rule| *rule == typed).or(only).cloned()
}

pub(crate) fn begin_edit(mailbox: &Mailbox, consent: Consent) -> Result<ConfigEdit> {
    let lock = mailbox.home.lock("config")?;
    mailbox.reload_config();
    if let Some(problem) = mailbox.config_problem() {
        return Err(problem);
    }
    let text = mailbox.config_text()?.unwrap_or_else(|| "{\n}\n".into());
    let before = mailbox.parse_config(&text)?;
    let editor = Editor::new(&text, consent.replace).map_err(|error| Code::BadConfig.because(error))?;
    Ok(ConfigEdit { editor, before, notes: Vec::new(), consent, _only_editor: lock })
}

pub(crate) fn finish_edit(here: &LocalNode, draft: ConfigEdit) -> Result<Plan> {
    let edited = draft.editor.finish(tailpost_routes::check).map_err(edit_error)?;
    let warnings = warnings::warnings(here, &edited.config);
    let mut plan = Plan { changes: edited.changes, notes: draft.notes, warnings, ..Plan::default() };
    plan.applied = draft.consent.apply;
    if plan.applied && !plan.changes.is_empty() {
        plan.backup = Some(install_config(here, &edited.text)?);
    }
    Ok(plan)
}

/// Narrows a granting rule that is a bare name to that name's present owner.
pub(crate) async fn pin(here: &LocalNode, rule: &Rule, draft: &mut ConfigEdit) -> Result<Rule> {
    let Some(name) = rule.bare_name() else {
        // The plan's warnings hold the rule against the nodes.
        warnings::look_around(here).await;
        return Ok(rule.clone());
    };
    let hint = format!(
        "any member can take a free name, so give its owner too: '{name} user:LOGIN' or '{name} tag:TAG'"
    );
    let netmap = here.netmap().await.map_err(|error| error.hint(hint.clone()))?;
    let is_short = matches!(rule.terms(), [Term::Label(_)]);
    let nodes = netmap.peers.iter().chain([&netmap.me.node]);
    let nodes = nodes.filter(|node| !is_short || netmap.me.tailnet.owns(&node.dns_name));
    let Ok(Some(node)) = Node::pick(&Host::Name(name.into()), nodes) else {
        let near = text::nearest(name, netmap.peers.iter().map(Node::label));
        return Err(Code::UnknownPeer
            .because(format!("no machine on this tailnet is '{name}', unless the tailnet's policy hides it"))
            .hint(near.map_or(hint.clone(), |near| format!("did you mean '{near}'? If not, {hint}"))));
    };
    let pinned = rule.pinned_to(&here.whois(&netmap.me, node).await?);
    draft.notes.push(format!(
        "\"{rule}\" is written as \"{pinned}\", so that a later holder of the name gains nothing"
    ));
    Ok(pinned)
}

/// The machine that a rule names, if it is a bare name and Tailscale knows it.
pub(crate) async fn named_by(here: &LocalNode, rule: &Rule) -> Option<Principal> {
    let node = here.resolve(&Host::Name(rule.bare_name()?.into())).await.ok()?;
    here.whois(&here.last_me().ok()??, &node).await.ok()
}

pub async fn check_config(here: &LocalNode) -> Result<Checked> {
    let path = here.home.config();
    if let Some(problem) = here.config_problem() {
        return Err(problem);
    }
    warnings::look_around(here).await;
    Ok(Checked { exists: path.exists(), path, warnings: warnings::warnings(here, &here.config()) })
}

/// Restores the last good config if the file is bad, and otherwise undoes the last applied change.
pub fn rollback_config(here: &LocalNode, apply: bool) -> Result<Plan> {
    let _only_editor = here.home.lock("config")?;
    let good = here.config_problem().map(|_| here.good_config()).transpose()?;
    let (text, what) = match good.flatten() {
        Some(text) => (text, "the last valid config, which is still in force"),
        None => match read_text(&config_backup(here)) {
            Ok(text) => (text, "the config from before the last applied change"),
            Err(_) => return Err(Code::NotFound.because("there is no earlier config to go back to")),
        },
    };
    let config = tailpost_routes::parse_config(&text)
        .map_err(|error| Code::BadConfig.because(format!("the backup is invalid: {error}")))?;
    let (old, new) = (serde_json::json!(here.config()), serde_json::json!(config));
    let keys = new.as_object().into_iter().flatten().filter(|(key, value)| old[key] != **value);
    let mut changes = vec![format!("restore {what}")];
    changes.extend(keys.map(|(key, value)| format!("set {key} to {value} (was {})", old[key])));
    let backup = apply.then(|| install_config(here, &text)).transpose()?;
    Ok(Plan {
        changes,
        warnings: warnings::warnings(here, &config),
        applied: apply,
        backup,
        ..Plan::default()
    })
}

fn config_backup(mailbox: &Mailbox) -> PathBuf {
    mailbox.home.config().with_extension("json.bak")
}

/// Replaces the file, and gives the path of the old one's copy.
pub(crate) fn install_config(mailbox: &Mailbox, text: &str) -> Result<PathBuf> {
    // Someone who keeps the file with their dotfiles has a symlink here.
    let path = fs_err::canonicalize(mailbox.home.config()).unwrap_or_else(|_| mailbox.home.config());
    let old = if path.exists() { fs_err::read(&path)? } else { b"{}\n".into() };
    replace_file(&config_backup(mailbox), &old, Keep::Durably)?;
    replace_file(&path, text.as_bytes(), Keep::Durably)?;
    mailbox.reload_config();
    Ok(config_backup(mailbox))
}
