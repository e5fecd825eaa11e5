//! This node and the others.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;
use tailpost_config::{AgentName, NodeId};
use tailpost_protocol::wire::Info;
use tailpost_protocol::{Code, Result};
use tailpost_tailnet::{Node, TailnetName};

use crate::link::Link;
use crate::{Api, LocalNode};

const ASKED_AT_ONCE: usize = 128;
pub(super) const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Debug, Serialize, JsonSchema)]
pub struct Machine {
    pub node: String,
    pub stable_name: String,
    pub ips: Vec<IpAddr>,
    pub user: String,
    pub tags: Vec<String>,
}

impl From<Node> for Machine {
    fn from(node: Node) -> Self {
        Self {
            node: node.name(),
            stable_name: node.id.stable_name(),
            ips: node.ips,
            user: node.user,
            tags: node.tags,
        }
    }
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct WhoAmI {
    #[serde(flatten)]
    pub machine: Machine,
    #[schemars(with = "serde_json::Value")]
    pub tailnet: TailnetName,
    pub userspace: bool,
    pub port: u16,
    pub self_agent: Option<AgentName>,
    pub home: PathBuf,
    pub daemon: bool,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Peer {
    #[serde(flatten)]
    pub machine: Machine,
    pub online: bool,
    /// Its key has expired, so it must log in again.
    pub expired: bool,
    /// What it runs, by its own account.
    pub product: Option<String>,
    pub version: Option<String>,
    pub agents: Vec<AgentName>,
    /// Why an online peer's `/info` could not be read.
    pub error: Option<String>,
}

impl Api {
    pub async fn whoami(&self) -> Result<WhoAmI> {
        self.require_operator()?;
        let (me, config) = (self.here.me().await?, self.here.config());
        Ok(WhoAmI {
            // Other machines know nothing of a mark that this one has given itself.
            machine: Node { id: me.node.id.unmarked(), ..me.node }.into(),
            tailnet: me.tailnet,
            userspace: me.userspace,
            port: config.port.get(),
            self_agent: config.self_agent.clone(),
            home: self.here.home.path().into(),
            daemon: self.here.home.daemon_runs()?,
        })
    }

    /// Every other node, with what each online one says that it runs.
    pub async fn peers(&self) -> Result<Vec<Peer>> {
        self.require_operator()?;
        let port = self.here.config().port.get();
        let peers = self.here.netmap().await?.peers;
        let ask = async |node: Node| {
            let answer = if node.online { Some(read_info(&self.here, &node.id, port).await) } else { None };
            let error = answer.as_ref().and_then(|answer| Some(answer.as_ref().err()?.to_string()));
            let info = answer.and_then(Result::ok).unwrap_or_default();
            let agents = info.agents.into_iter().map(|listed| listed.agent).collect();
            Peer {
                online: node.online,
                expired: node.expired,
                machine: node.into(),
                product: info.product,
                version: info.version,
                agents,
                error,
            }
        };
        let mut peers: Vec<Peer> =
            stream::iter(peers).map(ask).buffer_unordered(ASKED_AT_ONCE).collect().await;
        peers.sort_by(|a, b| a.machine.node.cmp(&b.machine.node));
        Ok(peers)
    }
}

/// Reads a peer's `/info`.
pub(crate) async fn read_info(here: &LocalNode, node: &NodeId, port: u16) -> Result<Info> {
    let mut link = Link::new(here, node, port);
    link.patience = PATIENCE;
    let asked = link.call(axum::http::Request::get("/info"), axum::body::Body::empty(), PATIENCE).await;
    let answer = asked.map_err(|failure| Code::Unreachable.because(failure))?;
    match (answer.status, answer.json::<Info>()) {
        (200, Some(info)) if !info.node.is_empty() => Ok(info),
        (200, _) => {
            Err(Code::Refused.because(format!("something other than tailpost answers on port {port}")))
        }
        _ => Err(Code::Refused.because(answer.complaint())),
    }
}
