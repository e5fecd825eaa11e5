//! `init`, `service`, `status`, `doctor`, `prune` and `backup`.

use std::path::Path;

use indicatif::HumanBytes;
use tailpost_admin::doctor::{self, Finding, Severity};
use tailpost_admin::service;
use tailpost_admin::status::{self, Status};
use tailpost_config::{Config, Dest, text};
use tailpost_node::{LocalNode, prune};
use tailpost_protocol::{Cause, Code, Result};
use tailpost_store::db::Salvaged;
use tailpost_store::{Home, Mailbox};

use super::config::{plan, user_path};
use crate::args::machine::{Init, Prune, Service, ServiceAction};
use crate::print::{Printer, say};

pub async fn init(home: Home, args: Init, out: &mut Printer) -> Result<()> {
    let socket = args.tailscale_socket.as_deref().map(user_path).transpose()?;
    out.result(
        &tailpost_admin::init::init(&Mailbox::open_for_repair(home)?, socket, args.consent.into()).await?,
        |out, it| {
            match &it.node {
                Some(node) => say!(out, "This machine is {} ({}).", node.node, super::machine::owner(node)),
                None => out.prose(format!(
                    "Only local mail will work for now: {}.",
                    it.tailscale_error.as_deref().unwrap_or_default()
                )),
            }
            let verb = match (it.applied, it.needs_replace) {
                (true, _) => "Wrote",
                (false, true) => "A config exists. With --replace, this would overwrite",
                (false, false) => "Would write",
            };
            say!(out, "{} {}:", verb, it.path.display());
            for line in it.config.lines() {
                say!(out, "  {line}");
            }
            say!(out, "If your tailnet's policy does not allow everything, add this to its grants:");
            say!(out, "  {}", it.grant);
            say!(out, "Next:");
            let first = (!it.applied).then_some(if it.needs_replace {
                "init --replace --apply"
            } else {
                "init --apply"
            });
            let rest = [
                "service install --apply",
                "wake-config --agent NAME --exec PROGRAM --peer-max PEER=now --apply",
                "doctor PEER",
            ];
            for step in first.into_iter().chain(rest) {
                say!(out, "  tailpost {step}");
            }
        },
    );
    Ok(())
}

pub fn service(here: &LocalNode, args: &Service, out: &mut Printer) -> Result<()> {
    let manager = args.manager;
    match args.action {
        ServiceAction::Install(consent) => {
            out.result(&service::install_service(here, manager, consent.into())?, plan)
        }
        ServiceAction::Uninstall(consent) => {
            out.result(&service::uninstall_service(here, manager, consent.into())?, plan)
        }
        ServiceAction::Status => out.result(&service::service_status(here, manager)?, |out, it| {
            out.field("installed", if it.installed { it.path.display().to_string() } else { "no".into() });
            out.field(&it.manager.to_string(), if it.active { "active" } else { "not active" });
            out.field(
                "daemon",
                it.daemon.as_ref().map_or("not running".into(), |daemon| format!("pid {}", daemon.pid)),
            );
        }),
    }
    Ok(())
}

pub async fn status(here: &LocalNode, out: &mut Printer) -> Result<()> {
    out.result(&status::status(here).await?, |out, status| describe(out, status, &here.config()));
    Ok(())
}

/// Senders choose the names of unknown agents, and can make any number of them.
const MOST_UNKNOWN: usize = 10;

fn describe(out: &mut Printer, status: &Status, config: &Config) {
    match &status.daemon {
        None => out.field("daemon", "not running; start it with `tailpost service install --apply`"),
        Some(daemon) => {
            out.field("daemon", format_args!("running, version {}, pid {}", daemon.version, daemon.pid));
            for address in &daemon.listening {
                out.field("listening", address);
            }
            let own =
                daemon.problems.iter().filter(|(part, _)| !["tailscale", "config"].contains(&part.as_str()));
            for (part, problem) in own {
                out.field("degraded", format_args!("{part}: {problem}"));
            }
        }
    }
    if let Some(me) = &status.tailnet {
        out.field("tailnet", me.node.name());
    }
    if let Some(error) = &status.tailnet_error {
        out.field("tailnet", error);
    }
    if let Some(error) = &status.config_error {
        out.field("config", format_args!("the last good config is in force: {error}"));
    }
    if let Some(restore) = &status.restore {
        out.field("restored", format_args!("{restore}; see `tailpost resolve --restored`"));
    }
    let (known, unknown): (Vec<_>, Vec<_>) = status
        .pending
        .chunk_by(|a, b| a.agent == b.agent)
        .partition(|counts| counts[0].agent.as_ref().is_none_or(|agent| config.knows(agent)));
    for counts in known.iter().chain(unknown.iter().take(MOST_UNKNOWN)) {
        let agent = counts[0].agent.as_ref().map_or("(no agent)".into(), |agent| format!("@{agent}"));
        out.field(
            "pending",
            format_args!(
                "{agent}: {}",
                text::list(counts.iter().map(|it| format!("{} {}", it.count, it.state)))
            ),
        );
    }
    if let Some(rest) = unknown.get(MOST_UNKNOWN..).filter(|rest| !rest.is_empty()) {
        let count: u64 = rest.iter().copied().flatten().map(|it| it.count).sum();
        out.field(
            "pending",
            format_args!("{count} for {} that no agent here has", text::count(rest.len(), "other name")),
        );
    }
    for sender in &status.at_limit {
        out.field("at limit", format_args!("{}: {}", sender.sender, sender.reason));
    }
    for line in &status.outbox {
        out.field("outbox", format_args!("{}: {} queued", line.to, line.queued));
        if let Some(error) = &line.error {
            out.field("", error);
        }
    }
    for (label, is_empty) in [("pending", status.pending.is_empty()), ("outbox", status.outbox.is_empty())] {
        is_empty.then(|| out.field(label, "nothing"));
    }
    let census = &status.census;
    out.field(
        "requests",
        format_args!(
            "{} to answer, {} awaited",
            census.open_requests_incoming, census.open_requests_outgoing
        ),
    );
    for (label, count, what) in [
        ("holds", status.holds, "need a decision; see `tailpost inbox --unresolved`"),
        ("wakes", census.wakes_failed, "failed; they are marked ! in `tailpost inbox --pending`"),
        ("wakes", census.wakes_held_back, "held back by quiet hours or the rate limit"),
        ("outbox", census.undelivered, "refused or expired; see `tailpost outbox`"),
        ("set aside", census.set_aside, "cannot be read or advanced; see `tailpost doctor`"),
        ("events", census.events_waiting, "quarantined or failed; see `tailpost events`"),
    ] {
        (count > 0).then(|| out.field(label, format_args!("{count} {what}")));
    }
}

pub async fn doctor(home: Result<Home>, peer: Option<&Dest>, out: &mut Printer) -> Result<()> {
    let findings = match home.and_then(LocalNode::open_for_repair) {
        Ok(here) => doctor::doctor(&here, peer).await?,
        Err(error) if error.code == Code::HomeMissing => return Err(error),
        Err(error) if error.cause == Some(Cause::Busy) => vec![Finding::of("store_locked", &error, "")],
        Err(error) if error.code == Code::Storage => vec![Finding::damaged_store(&error)],
        Err(error) => vec![Finding::of(
            if error.code == Code::DiskFull { "disk_low" } else { error.code.into() },
            &error,
            "",
        )],
    };
    out.result(&findings, |out, all| {
        for finding in all {
            say!(out, "{} [{}]", finding.severity, finding.code);
            out.field("  what", &finding.message);
            out.field("  fix", &finding.fix);
        }
        all.is_empty().then(|| {
            say!(out, "Nothing is wrong{}.", peer.map_or_default(|peer| format!(" here, and {peer} answers")))
        });
    });
    match findings.iter().filter(|finding| finding.severity == Severity::Error).count() {
        0 => Ok(()),
        errors => Err(Code::Unhealthy.because(format!("{} found", text::count(errors, "error")))),
    }
}

pub async fn prune(here: &LocalNode, args: &Prune, out: &mut Printer) -> Result<()> {
    out.result(&prune::prune(here, args.older_than.0, args.consent.apply).await?, |out, it| {
        let what = format!("{} received, {} sent, {}", it.received, it.sent, text::count(it.events, "event"));
        say!(
            out,
            "{} {what}: {}.",
            if it.applied { "Removed" } else { "Would remove" },
            HumanBytes(it.bytes)
        );
        (!it.applied).then(|| say!(out, "Nothing has changed yet. Add --apply to do this."));
    });
    Ok(())
}

pub async fn backup(home: Home, file: &Path, salvage: bool, out: &mut Printer) -> Result<()> {
    let interrupted = crate::signals::interruption()?;
    let backup = tokio::select! {
        backup = tailpost_admin::backup::backup(home, file, salvage) => backup?,
        () = interrupted => return Err(Code::Timeout.because("the backup was interrupted, and nothing was written")),
    };
    out.result(&backup, |out, it| {
        if let Some(Salvaged { messages, sent, damaged_tables }) = &it.salvaged {
            say!(out, "Saved {messages} received and {sent} sent.");
            if !damaged_tables.is_empty() {
                out.prose(format_args!("Some rows are lost, of: {}.", text::list(damaged_tables)));
            }
        }
        say!(out, "Wrote {} ({}).", it.path.display(), HumanBytes(it.bytes));
        say!(out, "To restore it, unpack it with `tar -x` into a new home, made with `mkdir -m 700`.");
    });
    Ok(())
}
