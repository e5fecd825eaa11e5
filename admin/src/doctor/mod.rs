//! `doctor`: checks, each with a stable code and a fix.

mod addressees;
mod mail;
mod store;
mod way_in;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use tailpost_agents::check;
use tailpost_config::{Config, Dest, Time, WakeLevel, text};
use tailpost_node::link::Failure;
use tailpost_node::outside::secret::secret_fault;
use tailpost_node::{LocalNode, poller};
use tailpost_protocol::outbox::Addressing;
use tailpost_protocol::wire::Info;
use tailpost_protocol::{Code, Error, Hint, Result, VERSION};
use tailpost_store::Mailbox;
use tailpost_store::mailbox::health::DaemonReport;
use tailpost_tailnet::Me;

use crate::warnings;

/// Of many findings of one kind, only so many are spelled out.
const MOST_NAMED: usize = 50;

const NOTABLE_SKEW: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    Warning,
    Error,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub code: &'static str,
    pub severity: Severity,
    pub message: String,
    pub fix: String,
}

impl Finding {
    pub fn of(code: &'static str, error: &Error, fix: &str) -> Self {
        Self {
            code,
            severity: Severity::Error,
            message: error.to_string(),
            fix: error.hint.as_ref().and_then(Hint::as_words).unwrap_or(fix).into(),
        }
    }

    pub fn damaged_store(error: &Error) -> Self {
        Self::of(
            "store_damaged",
            error,
            "stop the daemon, move the home aside, and unpack a backup in its place",
        )
    }
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn error(&mut self, code: &'static str, message: impl Into<String>, fix: impl Into<String>) {
        self.0.push(Finding { code, severity: Severity::Error, message: message.into(), fix: fix.into() });
    }

    fn warn(&mut self, code: &'static str, message: impl Into<String>, fix: impl Into<String>) {
        self.0.push(Finding { code, severity: Severity::Warning, message: message.into(), fix: fix.into() });
    }
}

fn is_older(version: &str) -> bool {
    let numbers = |version: &str| {
        version.split(['.', '-']).map_while(|part| part.parse::<u32>().ok()).collect::<Vec<_>>()
    };
    numbers(version) < numbers(VERSION)
}

/// Gives only what is wrong.
pub async fn doctor(here: &LocalNode, peer: Option<&Dest>) -> Result<Vec<Finding>> {
    let (mut found, config) = (Findings::default(), here.config());
    let me = check_tailscale(here, &mut found).await;
    check_daemon(here, me.as_ref(), &config, &mut found)?;
    if let Some(me) = &me {
        way_in::check_way_in(here, me, &mut found).await;
    }
    warnings::look_around(here).await;
    check_settings(here, &config, &mut found);
    addressees::check_addressees(here, &mut found);
    check_home(here, &config, &mut found);

    store::check_store(here, &mut found).await;
    if let Some(peer) = peer.filter(|_| me.is_some()) {
        check_peer(here, peer, &mut found).await;
    }
    Ok(found.0)
}

async fn check_tailscale(here: &LocalNode, found: &mut Findings) -> Option<Me> {
    match here.tailscaled().me().await {
        Err(error @ tailpost_tailnet::Error::NotRunning(_)) => {
            found.error("tailscale_logged_out", error.to_string(), "run `tailscale up`")
        }
        Err(error) => found.error(
            "tailscaled_unreachable",
            error.to_string(),
            "start Tailscale, or set tailscale_socket in the config",
        ),
        Ok(me) => {
            found.0.extend(
                here.me()
                    .await
                    .err()
                    .filter(|error| error.code == Code::TailnetChanged)
                    .map(|e| Finding::of("tailnet_changed", &e, "")),
            );
            if here.tailscaled().shields_up().await == Ok(true) {
                found.error(
                    "shields_up",
                    "Tailscale blocks all incoming connections",
                    "run `tailscale set --shields-up=false`",
                );
            }
            return Some(me);
        }
    }
    None
}

fn check_daemon(mailbox: &Mailbox, me: Option<&Me>, config: &Config, found: &mut Findings) -> Result<()> {
    let Some(report) = DaemonReport::of(&mailbox.home)? else {
        found.error(
            "daemon_not_running",
            "no daemon serves this home",
            "run `tailpost service install --apply`, or `tailpost serve`",
        );
        let ip = me.and_then(|me| {
            if me.userspace { Some(Ipv4Addr::LOCALHOST.into()) } else { me.node.ips.first().copied() }
        });
        let is_taken = |address: &SocketAddr| {
            TcpListener::bind(address).is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse)
        };
        let taken = ip.map(|ip| SocketAddr::new(ip, config.port.get())).filter(is_taken);
        found.0.extend(
            taken.map(|address| Finding::of("port_taken", &tailpost_node::way_in::port_taken(address), "")),
        );
        return Ok(());
    };
    if is_older(&report.version) {
        let message = format!("the daemon is version {}, and this command is {VERSION}", report.version);
        found.warn(
            "daemon_outdated",
            message,
            "restart the daemon, as `tailpost service install --apply` does",
        );
    }
    for (part, problem) in report.problems {
        match part.as_str() {
            // These have checks of their own.
            "tailscale" | "config" | "store_locked" | "store_damaged" => {}
            "store_replaced" => found.error("store_replaced", problem, "restart the daemon"),
            "listener" | "ingest_listener" => found.error(
                "not_listening",
                problem,
                "stop what has the port, or correct port, bind or ingest_listen in the config",
            ),
            _ => found.error(
                "daemon_degraded",
                format!("{part}: {problem}"),
                "it keeps trying by itself; its log has more",
            ),
        }
    }
    Ok(())
}

fn check_settings(here: &LocalNode, config: &Config, found: &mut Findings) {
    found
        .0
        .extend(here.config_problem().map(|problem| Finding::of("bad_config", &problem, "correct the file")));
    for warning in warnings::warnings(here, config) {
        found.warn(warning.code, warning.message, warning.fix);
    }
    let own = config.agents.values().flat_map(|agent| [&agent.wake_adapter, &agent.excluded_kind_adapter]);
    for fault in
        own.chain([&config.wake_adapter]).flatten().flat_map(|adapter| check::adapter_faults(here, adapter))
    {
        found.error(
            "adapter_broken",
            fault,
            "put that right, or set another adapter with `tailpost wake-config --replace`",
        );
    }
    for (name, source) in &config.sources {
        for fault in source.secrets().filter_map(|secret| secret_fault(secret, here.home.path())) {
            found.error(
                "source_secret",
                format!("source:{name}: {fault}"),
                "save its secret there, readable by you alone",
            );
        }
    }
    let workers = here.read(|db| db.workers()).unwrap_or_default();
    for name in config.agent_names() {
        let is_wakeable =
            config.adapter_for(Some(name)).is_some() || workers.iter().any(|worker| worker.agent == *name);
        if !is_wakeable && config.agent(Some(name)).wake_max.is_none_or(|max| max == WakeLevel::Now) {
            let fix = format!(
                "tailpost wake-config --agent {name} --exec PROGRAM --apply; or --wake-max batch, if that is meant"
            );
            found.warn(
                "nothing_wakes",
                format!("nothing wakes @{name}, so its mail waits until it looks"),
                fix,
            );
        }
    }
}

fn check_home(mailbox: &Mailbox, config: &Config, found: &mut Findings) {
    let home = mailbox.home.path();
    let open: Vec<PathBuf> = [
        home.into(),
        mailbox.home.config(),
        mailbox.home.state(),
        mailbox.home.database(),
        home.join("inbox"),
        mailbox.home.snapshots(),
    ]
    .into_iter()
    .filter(|path| is_open_to_others(path))
    .collect();
    if !open.is_empty() {
        let message = format!("others have access to {}", text::list(open.iter().map(|path| path.display())));
        found.warn("file_modes", message, format!("chmod -R go-rwx {}", home.display()));
    }
    found.0.extend(mailbox.home.check_space(0, config.min_free_bytes).err().map(|error| {
        Finding::of(
            "disk_low",
            &error.hint("free some space; `tailpost prune --older-than 30d` shows what could go"),
            "",
        )
    }));
}

async fn check_peer(here: &LocalNode, peer: &Dest, found: &mut Findings) {
    let link =
        here.routes(peer).await.map(|routes| routes.first().and_then(|route| poller::link_to(here, route)));
    let mut link = match link {
        Ok(Some(link)) => link,
        Ok(None) => return,
        Err(error) => return found.0.push(Finding::of("peer_unknown", &error, "see `tailpost peers`")),
    };
    link.patience = Duration::from_secs(4);
    let answer = match link.get("/info").await {
        Ok(answer) => answer,
        Err(failure) => {
            let (code, fix) = match failure {
                Failure::Expired => ("peer_expired", "log in to Tailscale there; mail for it waits".into()),
                Failure::Offline | Failure::Gone | Failure::Replaced(_) => {
                    ("peer_offline", "mail for it waits, and leaves when it is back".into())
                }
                Failure::NotListening(_) => (
                    "peer_not_listening",
                    "start `tailpost serve` there, and check that both use the same port".into(),
                ),
                _ => (
                    "peer_blocked",
                    format!(
                        "grant tcp:{} to it in the tailnet's policy, and check its shields and firewall",
                        here.config().port
                    ),
                ),
            };
            return found.error(code, format!("{peer}: {failure}"), fix);
        }
    };
    let info = match (answer.status, answer.json::<Info>()) {
        (200, Some(info)) => info,
        (403, _) => {
            return found.error(
                "peer_refuses",
                format!("{peer}: {}", answer.complaint()),
                "add that rule there with `tailpost policy set --allow RULE --apply`",
            );
        }
        _ => {
            return found.error(
                "peer_unwell",
                format!("{peer}: {}", answer.complaint()),
                "run `tailpost doctor` there",
            );
        }
    };
    let is_listed = |name: &&tailpost_config::AgentName| {
        name.is_operator() || info.agents_truncated || info.agents.iter().any(|it| it.agent == **name)
    };
    if let Some(name) = peer.agent.as_ref().filter(|name| !is_listed(name)) {
        let machine = Dest { agent: None, ..peer.clone() };
        found.warn(
            "peer_lacks_agent",
            format!("{machine} lists no agent '{name}', so mail for it wakes nobody"),
            format!("see `tailpost agents {machine}`"),
        );
    }
    let (product, version) = (info.product.unwrap_or_default(), info.version.unwrap_or_default());
    if !info.capabilities.iter().any(|listed| listed == Addressing::TAILPOST) || is_older(&version) {
        found.warn(
            "peer_old_version",
            format!("{peer} runs {product} {version}, so some features are refused"),
            format!("install tailpost {VERSION} there"),
        );
    }
    let now = Time::now();
    if let Some(skew) = info
        .generated_at
        .map(|theirs| theirs.since(now).max(now.since(theirs)))
        .filter(|skew| *skew >= NOTABLE_SKEW)
    {
        let message = format!(
            "{peer}'s clock is about {} s from this machine's, which can shift the deadlines of its requests",
            skew.as_secs()
        );
        found.warn("clock_skew", message, "switch on time synchronisation on both");
    }
}

fn is_open_to_others(path: &Path) -> bool {
    #[cfg(unix)]
    let is_open = |about: std::fs::Metadata| std::os::unix::fs::MetadataExt::mode(&about) & 0o077 != 0;
    #[cfg(not(unix))]
    let is_open = |_| false;
    path.metadata().is_ok_and(is_open)
}
