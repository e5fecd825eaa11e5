//! `init`: a first config, made for the tailnet that this machine is on.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::json;
use tailpost_config::{Config, DEFAULT_PORT, UserPath, owner_terms};
use tailpost_node::api::peers::Machine;
use tailpost_protocol::{Code, Result};
use tailpost_store::Mailbox;
use tailpost_store::home::{Keep, replace_file};
use tailpost_tailnet::{LocalApi, Netmap};

use super::plan::Consent;
use crate::plan;

#[derive(Debug, Serialize)]
pub struct Initialised {
    pub node: Option<Machine>,
    /// Why there is no `node`.
    pub tailscale_error: Option<String>,
    pub path: std::path::PathBuf,
    pub config: String,
    /// For the tailnet's policy file, unless that already allows everything.
    pub grant: serde_json::Value,
    /// Another config is there, and only `--replace` writes over it.
    pub needs_replace: bool,
    pub applied: bool,
}

/// Whom a first config admits: this machine's owner, and with only one user in sight, that user and every tag.
/// It is never everyone, because the tailnet's policy may hide other users.
fn trusted(netmap: &Netmap) -> (Vec<String>, &'static str) {
    let me = &netmap.me;
    let own = netmap.peers.iter().chain([&me.node]).filter(|node| me.tailnet.owns(&node.dns_name));
    let owners: BTreeSet<String> = own.flat_map(|node| owner_terms(&node.user, &node.tags)).collect();
    if owners.iter().filter(|owner| owner.starts_with("user:")).count() > 1 {
        let why = "This tailnet has several users, so only this machine's owner may write.";
        return (owner_terms(&me.node.user, &me.node.tags), why);
    }
    (owners.into_iter().rev().collect(), "The user and the tags that this tailnet shows today may write.")
}

/// An owner as a policy file spells it. Headscale takes a login with no `@` for a host's name.
fn in_policy(owner: &str) -> String {
    match owner.strip_prefix("user:") {
        Some(login) if login.contains('@') => login.into(),
        Some(login) => format!("{login}@"),
        None => owner.into(),
    }
}

fn first_config(netmap: Option<&Netmap>, socket: Option<&UserPath>, port: u16) -> String {
    let owners = netmap.map_or(vec!["user:you@example.com".into()], |netmap| {
        owner_terms(&netmap.me.node.user, &netmap.me.node.tags)
    });
    let access = if let Some((allowed, why)) = netmap.map(trusted) {
        format!("// {why}\n  \"access_policy\": \"allowlist\",\n  \"allow\": {},", json!(allowed))
    } else {
        "// Every other node of this tailnet may write. \"allowlist\" admits only \"allow\".\n  \"access_policy\": \"tailnet\",".into()
    };
    let place = [
        socket.map(|path| format!("  \"tailscale_socket\": {},\n", json!(path))),
        (port != DEFAULT_PORT).then(|| format!("  \"port\": {port},\n")),
    ];
    format!(
        r#"{{
  "$schema": "./config.schema.json",
{}
  {access}

  "wake_policy": {{
    // Nobody may wake an agent until a rule here says "now". The first match wins.
    "peers": {{
      // {}: "now",
    }},
    // One wake for what quiet hours or the rate limit held back.
    "catch_up": true,
  }},
}}
"#,
        place.into_iter().flatten().collect::<String>(),
        json!(owners[0]),
    )
}

pub async fn init(mailbox: &Mailbox, socket: Option<UserPath>, consent: Consent) -> Result<Initialised> {
    let (path, present) = (mailbox.home.config(), mailbox.config());
    let socket = socket.or_else(|| present.tailscale_socket.clone());
    let netmap = LocalApi::new(socket.as_ref().map(|path| path.resolve(mailbox.home.path()))).netmap().await;
    let config = first_config(netmap.as_ref().ok(), socket.as_ref(), present.port.get());
    mailbox.parse_config(&config)?;
    let _only_editor = mailbox.home.lock("config")?;
    let is_in_the_way =
        path.exists() && !consent.replace && mailbox.config_text().ok().flatten().as_ref() != Some(&config);
    if is_in_the_way && consent.apply {
        return Err(Code::AlreadySet
            .because(format!("{} exists", path.display()))
            .hint("add --replace to start afresh; a backup is kept"));
    }
    if consent.apply {
        replace_file(
            &path.with_extension("schema.json"),
            format!("{:#}\n", Config::json_schema()).as_bytes(),
            Keep::Durably,
        )?;
        plan::install_config(mailbox, &config)?;
    }
    let tailscale_error = netmap.as_ref().err().map(ToString::to_string);
    let owners = netmap.as_ref().map_or(vec!["autogroup:member".into()], |netmap| {
        trusted(netmap).0.iter().map(|owner| in_policy(owner)).collect()
    });
    let node = netmap.ok().map(|netmap| netmap.me.node);
    let grant = json!({"src": owners, "dst": owners, "ip": [format!("tcp:{}", present.port)]});
    Ok(Initialised {
        node: node.map(Into::into),
        tailscale_error,
        path,
        config,
        grant,
        needs_replace: is_in_the_way,
        applied: consent.apply,
    })
}
