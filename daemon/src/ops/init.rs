//! `init`: a first config, made for the tailnet that this machine is on.

use std::collections::HashSet;

use serde::Serialize;
use serde_json::json;
use tailpost_config::{Config, DEFAULT_PORT, UserPath};
use tailpost_mailbox::home::{Keep, replace_file};
use tailpost_mailbox::{Code, Result};
use tailpost_tailnet::{LocalApi, Netmap};

use super::peers::Machine;
use super::plan::Consent;
use crate::App;

#[derive(Debug, Serialize)]
pub struct Initialised {
    pub node: Option<Machine>,
    /// Why there is no `node`.
    pub tailscale_error: Option<String>,
    pub path: std::path::PathBuf,
    pub config: String,
    /// For the tailnet's policy file, unless that already allows everything.
    pub grant: serde_json::Value,
    pub applied: bool,
}

fn has_several_users(netmap: &Netmap) -> bool {
    let own = netmap
        .peers
        .iter()
        .chain([&netmap.me.node])
        .filter(|node| node.tags.is_empty() && netmap.me.tailnet.owns(&node.dns_name));
    own.map(|node| &node.user).collect::<HashSet<_>>().len() > 1
}

fn first_config(netmap: Option<&Netmap>, socket: Option<&UserPath>, port: u16) -> String {
    let owners = netmap.map_or(vec!["user:you@example.com".into()], |netmap| {
        tailpost_config::owner_terms(&netmap.me.node.user, &netmap.me.node.tags)
    });
    let access = if netmap.is_some_and(has_several_users) {
        format!(
            "// This tailnet has several users, so only this machine's owner may write.\n  \"access_policy\": \"allowlist\",\n  \"allow\": {},",
            json!(owners)
        )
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

impl App {
    pub async fn init(&self, socket: Option<UserPath>, consent: Consent) -> Result<Initialised> {
        let (path, present) = (self.home.config(), self.config());
        let socket = socket.or_else(|| present.tailscale_socket.clone());
        let netmap = LocalApi::new(socket.as_ref().map(|path| path.resolve(self.home.path()))).netmap().await;
        let config = first_config(netmap.as_ref().ok(), socket.as_ref(), present.port.get());
        self.parse_config(&config)?;
        if consent.apply {
            let _only_editor = self.home.lock("config")?;
            if path.exists()
                && !consent.replace
                && self.config_text().ok().flatten().as_ref() != Some(&config)
            {
                return Err(Code::AlreadySet
                    .because(format!("{} exists", path.display()))
                    .hint("add --replace to start afresh; a backup is kept"));
            }
            replace_file(
                &path.with_extension("schema.json"),
                format!("{:#}\n", Config::json_schema()).as_bytes(),
                Keep::Durably,
            )?;
            self.install_config(&config)?;
        }
        let tailscale_error = netmap.as_ref().err().map(ToString::to_string);
        let node = netmap.ok().map(|netmap| netmap.me.node);
        let owners = node.as_ref().map_or(vec!["autogroup:member".into()], |node| {
            if node.tags.is_empty() { vec![node.user.clone()] } else { node.tags.clone() }
        });
        let grant = json!({"src": owners, "dst": owners, "ip": [format!("tcp:{}", present.port)]});
        Ok(Initialised {
            node: node.map(Into::into),
            tailscale_error,
            path,
            config,
            grant,
            applied: consent.apply,
        })
    }
}
