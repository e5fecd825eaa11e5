//! Yobiru's config and session bindings. What has been changed here since the last import stays.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailpost_config::{AgentName, text};
use tailpost_node::agents::bound_sessions;
use tailpost_node::sessions::Session;
use tailpost_node::{LocalNode, unavailable};
use tailpost_protocol::{Code, Result};
use tailpost_store::Db;
use tailpost_store::db::Meta;
use tailpost_store::home::{Keep, replace_file};
use tailpost_tailnet::LocalApi;

use super::{Import, if_there, not_yobirus};
use crate::plan;

/// What Yobiru had at the last import, by which a later change there is told from one here.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Earlier {
    config: Option<String>,
    sessions: BTreeMap<AgentName, Value>,
}

fn earlier(db: &Db<'_>) -> Result<Earlier> {
    Ok(db.meta(Meta::Imported)?.unwrap_or_default())
}

/// An entry of `sessions.json`.
#[derive(Deserialize)]
struct Binding {
    runtime: Option<String>,
    session_id: Option<String>,
    display_name: Option<String>,
    confirmed_title: Option<String>,
    confirmed_at: Option<String>,
}

#[derive(Deserialize)]
struct Bindings {
    agents: BTreeMap<String, Value>,
}

/// Gives what became of it.
pub(super) async fn import_config(here: &LocalNode, folder: &Path) -> Result<Vec<String>> {
    let Some(old) = if_there(fs_err::read(folder.join("config.json")))? else { return Ok(Vec::new()) };
    let old = text::decode(&old)
        .map_err(|error| Code::BadConfig.because(format!("Yobiru's config.json is {error}")))?;
    let bad = |error: tailpost_config::ConfigError| {
        let place = if error.path.is_empty() { format!("line {}", error.line) } else { error.path };
        Code::BadConfig
            .because(format!("Yobiru's config.json cannot be brought over: {place}: {}", error.message))
            .hint("nothing was imported; correct that in a copy of the folder")
    };
    let (text, mut notes) = tailpost_config::yobiru::translate(&old).map_err(bad)?;
    let (config, present) = (tailpost_routes::parse_config(&text).map_err(bad)?, here.config_text()?);
    let last = here.read(earlier)?.config;
    if present.is_some() && last.as_ref() == Some(&text) {
        return Ok(Vec::new());
    }
    if present.is_none() || present == last {
        // An import that cannot go on must not leave its config in force.
        if here.last_me()?.is_none() {
            let socket = config.tailscale_socket.as_ref().map(|path| path.resolve(here.home.path()));
            LocalApi::new(socket).me().await.map_err(unavailable)?;
        }
        plan::install_config(here, &text)?;
        notes.push(format!("the config is now {}", here.home.config().display()));
    } else if config != *here.config() {
        let aside = here.home.path().join("config.imported.json");
        replace_file(&aside, text.as_bytes(), Keep::Durably)?;
        notes.push(format!("this home has a config, so Yobiru's is in {} for you to merge", aside.display()));
    }
    here.write(move |tx| {
        let now = Earlier { config: Some(text.clone()), ..earlier(tx)? };
        tx.set_meta(Meta::Imported, &now)
    })
    .await?;
    Ok(notes)
}

impl Import<'_> {
    pub(super) async fn sessions(&mut self) -> Result<()> {
        let path = self.folder.join("sessions.json");
        let read = || -> Result<_> {
            let Some(bytes) = if_there(fs_err::read(&path))? else { return Ok(BTreeMap::new()) };
            Ok(serde_json::from_slice::<Bindings>(&bytes).map_err(not_yobirus)?.agents)
        };
        let Some(bindings) = self.note(path.display(), read())? else { return Ok(()) };
        let mut theirs = BTreeMap::new();
        for (name, binding) in bindings {
            match self.note(format!("the session of @{name}"), shown(&name, binding))? {
                Some((agent, Some(session))) => drop(theirs.insert(agent, session)),
                Some((agent, None)) => self
                    .done
                    .left_behind
                    .push(format!("the session of @{agent}: sessions.json gives it no id")),
                None => {}
            }
        }
        let merged = self.here.write(move |tx| {
            let (mut ours, last) = (bound_sessions(tx)?, earlier(tx)?);
            let (mut brought, mut kept) = (0, Vec::new());
            ours.retain(|agent, session| {
                theirs.contains_key(agent) || last.sessions.get(agent) != Some(session)
            });
            for (agent, session) in theirs.iter().filter(|(agent, it)| last.sessions.get(*agent) != Some(it))
            {
                if ours.get(agent).is_none_or(|present| last.sessions.get(agent) == Some(present)) {
                    ours.insert(agent.clone(), session.clone());
                    brought += 1;
                } else {
                    kept.push(format!("the session of @{agent}: it has been bound here, and that stays"));
                }
            }
            tx.set_meta(Meta::Sessions, &ours)?;
            tx.set_meta(Meta::Imported, &Earlier { sessions: theirs.clone(), ..last })?;
            Ok((brought, kept))
        });
        let (brought, kept) = merged.await?;
        self.done.sessions = brought;
        self.done.left_behind.extend(kept);
        Ok(())
    }
}

/// A binding as `/info` shows it. One with no id only described the session of Yobiru's Codex bridge.
fn shown(name: &str, binding: Value) -> Result<(AgentName, Option<Value>)> {
    let binding: Binding = serde_json::from_value(binding).map_err(not_yobirus)?;
    let session = binding.session_id.map(|id| {
        let runtime = binding.runtime.unwrap_or_else(|| "other".into());
        let mut shown = Session { runtime, id, name: binding.display_name }.shown();
        shown["confirmed_title"] = binding.confirmed_title.into();
        shown["confirmed_at"] = binding.confirmed_at.into();
        shown
    });
    Ok((name.parse()?, session))
}
