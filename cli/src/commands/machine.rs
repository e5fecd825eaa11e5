//! `serve`, `whoami` and `peers`.

use tailpost_config::text;
use tailpost_node::LocalNode;
use tailpost_node::api::peers::{Machine, Peer};
use tailpost_protocol::Result;
use tailpost_store::Home;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder};

use crate::print::{Printer, say};

/// How many lines wait for a slow reader of the log.
const LOG_LINES: usize = 4096;

pub async fn serve(home: Home, out: &mut Printer) -> Result<()> {
    let level = std::env::var("TAILPOST_LOG")
        .ok()
        .and_then(|level| level.parse().ok())
        .unwrap_or(tracing::Level::INFO);
    // A reader that has stalled, such as `less`, costs lines of the log and holds up nothing else.
    let (writer, _flushed_at_the_end) =
        NonBlockingBuilder::default().buffered_lines_limit(LOG_LINES).finish(std::io::stderr());
    tokio::spawn(report_lost_lines(writer.error_counter()));
    let log = tracing_subscriber::fmt().with_writer(writer).with_target(false).with_max_level(level);
    // A log that cannot be written must not stop the mail.
    let log = log.log_internal_errors(false);
    let ours = || tracing_subscriber::filter::Targets::new().with_target("tailpost", level);
    {
        use tracing_subscriber::layer::SubscriberExt;
        use tracing_subscriber::util::SubscriberInitExt;
        // Libraries' logs are left out: they may quote a URL, and a URL may hold a secret.
        if out.is_text() { log.finish().with(ours()).init() } else { log.json().finish().with(ours()).init() }
    }
    #[cfg(unix)]
    crate::signals::end_when_told()?;
    let stop = crate::signals::interruption()?;
    crate::signals::raise_file_limit();
    tailpost_daemon::serve(home, stop).await
}

async fn report_lost_lines(lost: ErrorCounter) {
    let mut reported = 0;
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(10)).await;
        let lines = lost.dropped_lines();
        if std::mem::replace(&mut reported, lines) < lines {
            tracing::warn!(lines, "lines of this log have been lost, because it was not being read");
        }
    }
}

pub fn owner(machine: &Machine) -> String {
    tailpost_config::owner_terms(&machine.user, &machine.tags).join(" ")
}

pub async fn whoami(here: &LocalNode, out: &mut Printer) -> Result<()> {
    out.result(&here.as_operator().whoami().await?, |out, me| {
        out.field("node", &me.machine.node);
        out.field("stable", &me.machine.stable_name);
        out.field("owner", owner(&me.machine));
        out.field("addresses", text::list(&me.machine.ips));
        out.field(
            "tailnet",
            format_args!("{}{}", me.tailnet, if me.userspace { ", in userspace mode" } else { "" }),
        );
        out.field("port", me.port);
        if let Some(agent) = &me.self_agent {
            out.field("agent", agent);
        }
        out.field("home", me.home.display());
        out.field("daemon", if me.daemon { "running" } else { "not running" });
    });
    Ok(())
}

pub async fn peers(here: &LocalNode, out: &mut Printer) -> Result<()> {
    for peer in here.as_operator().peers().await? {
        out.row(&peer, peer_row);
    }
    out.end_rows("No other machine is on this tailnet, unless its policy hides some.");
    Ok(())
}

fn peer_row(out: &mut Printer, peer: &Peer) {
    say!(out, "{}  {}", peer.machine.node, owner(&peer.machine));
    let runs = format!(
        "{} {}",
        peer.product.as_deref().unwrap_or("tailmsg"),
        peer.version.as_deref().unwrap_or_default()
    );
    match &peer.error {
        _ if peer.expired => say!(out, "    its key has expired"),
        _ if !peer.online => say!(out, "    offline"),
        Some(error) => say!(out, "    {error}"),
        None if peer.agents.is_empty() => say!(out, "    {runs}"),
        None => say!(out, "    {runs}, with {}", text::list(&peer.agents)),
    }
}
