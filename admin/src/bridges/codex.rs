//! Installing and removing the Codex bridge, and its MCP server in Codex's own config.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tailpost_agents::bridge;
use tailpost_agents::bridge::codex::rpc::AppServer;
use tailpost_config::{Adapter, AgentName, CodexBridge, text};
use tailpost_node::LocalNode;
use tailpost_protocol::{Code, Error, Result};
use tailpost_store::Mailbox;
use tailpost_store::home::{Keep, replace_file};
use toml_edit::{Array, DocumentMut, Item, Table, value};

use crate::plan::{self, Consent, Plan};

pub struct CodexInstall {
    pub agent: AgentName,
    /// With an empty `thread_id`, the threads are listed instead.
    pub bridge: CodexBridge,
    pub allow_replies: bool,
}

/// Codex's `config.toml`, with its comments and layout kept.
struct CodexConfig {
    path: PathBuf,
    before: String,
    document: DocumentMut,
}

impl CodexConfig {
    fn read(bridge: &CodexBridge, home: &Path) -> Result<Self> {
        let folder = bridge
            .codex_home
            .as_ref()
            .map(|path| path.resolve(home))
            .or_else(|| Some(std::env::home_dir()?.join(".codex")));
        let path = folder.unwrap_or_default().join("config.toml");
        let before = if path.exists() { fs_err::read_to_string(&path)? } else { String::new() };
        let document = before.parse().map_err(|error: toml_edit::TomlError| {
            Code::BadConfig.because(format!("{}: {}", path.display(), error.message()))
        })?;
        Ok(Self { path: fs_err::canonicalize(&path).unwrap_or(path), before, document })
    }

    fn servers(&mut self) -> Result<&mut dyn toml_edit::TableLike> {
        let mut fresh = Table::new();
        fresh.set_implicit(true);
        let servers = self.document.entry("mcp_servers").or_insert(Item::Table(fresh));
        servers
            .as_table_like_mut()
            .ok_or_else(|| Code::BadConfig.because("mcp_servers in Codex's config is not a table"))
    }

    /// Whether the server called tailpost has these arguments. `None` if there is none.
    fn is_registered_as(&mut self, arguments: &[String]) -> Result<Option<bool>> {
        let has_them = |args: &Array| {
            args.iter().map(|word| word.as_str()).eq(arguments.iter().map(|word| Some(&**word)))
        };
        Ok(self
            .servers()?
            .get("tailpost")
            .map(|server| server.get("args").and_then(Item::as_array).is_some_and(has_them)))
    }

    fn is_changed(&self) -> bool {
        self.document.to_string() != self.before
    }

    fn back_up(&self) -> Result<()> {
        Ok(replace_file(
            &self.path.with_extension("toml.before-tailpost"),
            self.before.as_bytes(),
            Keep::Durably,
        )?)
    }

    fn save(&self) -> Result<()> {
        Ok(replace_file(&self.path, self.document.to_string().as_bytes(), Keep::Durably)?)
    }

    /// A model that could write the home could rewrite the rules that restrain it.
    fn check_sandbox(&self, home: &Path) -> Result<()> {
        let roots = self
            .document
            .get("sandbox_workspace_write")
            .and_then(|sandbox| sandbox.get("writable_roots")?.as_array());
        match roots
            .into_iter()
            .flatten()
            .filter_map(|root| root.as_str())
            .find(|root| home.starts_with(root) || Path::new(root).starts_with(home))
        {
            Some(root) => Err(Code::BadConfig
                .because(format!(
                    "Codex's sandbox may write to {root}, which would let the model change tailpost's rules"
                ))
                .hint("take it out of writable_roots; the MCP server needs no such access")),
            None => Ok(()),
        }
    }
}

pub async fn install_codex(here: &LocalNode, install: CodexInstall, consent: Consent) -> Result<Plan> {
    let CodexInstall { agent, bridge, allow_replies } = install;
    if bridge.thread_id.is_empty() {
        return Err(which_thread(here, &bridge).await);
    }
    let mut codex = CodexConfig::read(&bridge, here.home.path())?;
    codex.check_sandbox(here.home.path())?;
    let draft = super::draft_bridge(here, &agent, &Adapter::Codex(bridge), allow_replies, consent)?;
    let after = draft.config()?.agent(Some(&agent)).into_owned();
    if !matches!(after.wake_adapter, Some(Adapter::Codex(_))) {
        return plan::finish_edit(here, draft);
    }
    let may_reply = after.allow_replies;
    let (program, arguments) = bridge::mcp_command(here, &agent)?;
    if codex.is_registered_as(&arguments)? == Some(false) && !consent.replace {
        return Err(Code::AlreadySet
            .because("Codex already has another MCP server called tailpost")
            .hint("add --replace to overwrite it"));
    }
    let server = codex.servers()?.entry("tailpost").or_insert(Item::Table(Table::new()));
    (server["command"], server["args"]) = (value(program), value(Array::from_iter(&arguments)));
    if may_reply {
        server["default_tools_approval_mode"] = value("approve");
    }
    let mut plan = plan::finish_edit(here, draft)?;
    if codex.is_changed() {
        plan.changes.push(format!(
            "register the MCP server `tailpost {}` in {}",
            arguments.join(" "),
            codex.path.display()
        ));
        plan.changes.extend(
            may_reply
                .then(|| "let its tools run without a prompt, since nobody is there to answer one".into()),
        );
        consent.apply.then(|| codex.back_up().and_then(|()| codex.save())).transpose()?;
    }
    plan.notes.push(
        "Codex's sandbox blocks the tailpost command, so it uses the MCP tools; restart Codex to load them"
            .into(),
    );
    plan.notes.push(format!(
        "never make {} writable to Codex, nor run Codex in a folder above it",
        here.home.path().display()
    ));
    Ok(plan)
}

pub fn rollback_codex(here: &LocalNode, agent: &AgentName, consent: Consent) -> Result<Plan> {
    let (mut plan, Adapter::Codex(bridge)) = super::remove_bridge(here, "codex", agent, consent)? else {
        return Ok(Plan::default());
    };
    let mut codex = CodexConfig::read(&bridge, here.home.path())?;
    if codex.is_registered_as(&bridge::mcp_command(here, agent)?.1)? == Some(true) {
        codex.servers()?.remove("tailpost");
        plan.changes.push(format!("remove the MCP server tailpost from {}", codex.path.display()));
        consent.apply.then(|| codex.save()).transpose()?;
    }
    Ok(plan)
}

async fn which_thread(mailbox: &Mailbox, bridge: &CodexBridge) -> Error {
    let listed = async {
        AppServer::open(bridge, mailbox.home.path()).await?.call("thread/list", json!({"limit": 10})).await
    }
    .await;
    let describe = |thread: &Value| {
        let title = thread["name"].as_str().or(thread["preview"].as_str()).unwrap_or_default();
        json!({"id": thread["id"], "title": text::prefix(title, 60), "cwd": thread["cwd"]})
    };
    let error = Code::Usage.because("choose the thread to wake with --thread-id");
    match listed {
        Ok(page) => error.details(json!({"threads": page["data"].as_array().into_iter().flatten().map(describe).collect::<Vec<_>>()})),
        Err(cause) => error.hint(format!("open Codex to have them listed here ({cause}), or use its /status")),
    }
}
