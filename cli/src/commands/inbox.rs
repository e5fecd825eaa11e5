//! `inbox`, `show`, `fetch`, `ack` and `wake`.

use std::collections::HashMap;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tailpost_agents::wakes;
use tailpost_config::{Time, text};
use tailpost_node::LocalNode;
use tailpost_node::api::inbox::{ById, ListInbox};
use tailpost_node::api::page::visit_all;
use tailpost_protocol::work::State;
use tailpost_protocol::{Result, Sender};
use tailpost_store::Mailbox;
use tailpost_store::inbox::Message;
use tailpost_store::record::InboxRow;

use super::environment::token_for;
use super::words;
use crate::args::Token;
use crate::args::mail::{Ids, Inbox};
use crate::args::work::Watch;
use crate::print::{COLUMNS, Printer, local, preview, say};

pub async fn list(here: &LocalNode, args: Inbox, out: &mut Printer) -> Result<()> {
    let states = match (args.pending, args.unresolved) {
        (true, _) => State::PENDING,
        (_, true) => &[State::Held],
        _ if args.state.is_empty() => State::LISTED,
        _ => &args.state,
    };

    super::warn_of_unknown(here, args.agent.as_ref());
    let list =
        ListInbox { agent: args.agent, states: states.into(), limit: args.limit, ..ListInbox::default() };
    let page_at = async |cursor| here.as_operator().inbox(ListInbox { cursor, ..list.clone() }).await;
    let (mut short_names, now, own_port) = (HashMap::new(), Time::now(), here.config().port.get());
    visit_all(page_at, |message| {
        out.row(&message.row(now), |out, row| {
            let name = short_names.entry(row.from.clone()).or_insert_with(|| here.short_name(&row.from));
            list_row(out, row, &address(&message, name, own_port));
        })
    })
    .await?;
    out.end_rows(if states == State::LISTED {
        "Nothing in the inbox."
    } else {
        "Nothing like that in the inbox."
    });
    Ok(())
}

/// The sender, as `send` would take it.
fn address(message: &Message, machine: &str, own_port: u16) -> String {
    let port = message.reply_port.filter(|port| *port != own_port).map_or_default(|port| format!(":{port}"));
    match (&message.sender, &message.envelope.from_agent) {
        (Sender::Local, Some(agent)) => format!("@{agent}"),
        (_, Some(agent)) => format!("{machine}{port}/{agent}"),
        (_, None) => format!("{machine}{port}"),
    }
}

fn list_row(out: &mut Printer, row: &InboxRow<'_>, from: &str) {
    let unacked = if row.state.is_pending() { '*' } else { ' ' };
    let failed = if row.wake_failed { '!' } else { ' ' };
    let doubt = if row.agent_known { "" } else { "?" };
    let to = row.agent.map_or_default(|agent| format!(" -> @{agent}{doubt}"));
    say!(out, "{unacked}{failed} {}  {}  {from}{to}", row.id, &local(row.received_at)[5..16]);
    let kind = if row.kind == "text" { String::new() } else { format!("[{}] ", row.kind) };
    let files = if row.files == 0 { String::new() } else { format!("({}) ", text::count(row.files, "file")) };
    say!(
        out,
        "     {}",
        preview(&format!("{kind}{files}{}", row.title.unwrap_or(row.text_preview)), COLUMNS - 5)
    );
    if let Some(why) = &row.set_aside {
        say!(out, "     set aside: {why}");
    }
    if row.files_lapsed {
        say!(out, "     the offer of its files has lapsed");
    }
    let Some(work) = &row.work else { return };
    let attempts = text::count(work.attempts, "attempt");
    match (work.reason, work.outcome) {
        (Some(reason), _) => {
            say!(out, "     held, {reason}, after {attempts}: {}", work.last_error.unwrap_or_default());
            if let Some((id, status)) = &work.run_id.zip(work.run_status) {
                say!(out, "     run {id} {status}");
            }
            for path in work.artifacts {
                say!(out, "     {}", path.display());
            }
            say!(out, "     next: tailpost why {}", row.id);
        }
        (_, Some(outcome)) => {
            say!(
                out,
                "     {}",
                preview(format!("{}: {}", outcome.state, outcome.text).trim_end_matches(": "), COLUMNS - 5)
            );
            for link in &outcome.links {
                say!(out, "     {link}");
            }
        }
        _ => say!(out, "     {}, {attempts}", row.state),
    }
}

pub async fn show(here: &LocalNode, id: &str, out: &mut Printer) -> Result<()> {
    let message = here.as_operator().read(id).await?;
    out.result(&message, |out, message| describe(here, out, message));
    Ok(())
}

pub fn describe(mailbox: &Mailbox, out: &mut Printer, message: &Message) {
    let (envelope, row) = (&message.envelope, message.row(Time::now()));
    out.field("id", &envelope.id);
    out.field("from", address(message, &row.from, mailbox.config().port.get()));
    if let Some(why) = &row.set_aside {
        out.field("set aside", why);
    }
    if let Some(peer) = message.sender.peer() {
        out.field("verified", format_args!("{} at {}, {}", peer.owner(), peer.ip, peer.membership));
    }
    match row.agent {
        Some(agent) if row.agent_known => out.field("to", format_args!("@{agent}")),
        Some(agent) => out.field("to", format_args!("@{agent}, which is no agent here")),
        None => {}
    }
    out.field("received", local(message.received_at));
    out.field("kind", row.kind);
    if let Some(id) = &envelope.reply_to {
        out.field("reply to", id);
    }
    out.field("wake", format_args!("{} ({})", message.wake.effective, message.wake.reason));
    if let Some(wake) = &message.wake_delivery {
        let error = text::because(wake.error.as_ref());
        let attempts = text::count(wake.attempts, "attempt");
        out.field("adapter", format_args!("{}, {} after {attempts}{error}", wake.adapter, wake.state));
    }
    out.field(
        "state",
        if message.work.is_some() {
            words::summary(&message.clone().into())
        } else {
            message.state.to_string()
        },
    );
    if let Some(ext) = &envelope.ext {
        let whose = if message.sender.peer().is_some() { " (the forwarder's claim)" } else { "" };
        if let Some(origin) = &ext.origin {
            out.field("origin", format_args!("{origin}{whose}"));
        }
        if let Some(title) = &ext.title {
            out.field("title", title);
        }
        for tag in &ext.tags {
            out.field("tag", tag);
        }
        for link in &ext.links {
            out.field("link", link);
        }
        if let Some(payload) = &ext.payload {
            out.field("payload", preview(payload.get(), 8 * COLUMNS));
        }
    }
    if let Some(deadline) = message.deadline {
        out.field("deadline", local(deadline));
    }
    let whereabouts = match (message.files_fetched, row.files_lapsed) {
        (true, _) => "here",
        (false, true) => "not fetched, and the offer has lapsed",
        (false, false) => "not fetched",
    };
    for file in envelope.attachments() {
        out.field("file", format_args!("{} ({}, {whereabouts})", file.name, HumanBytes(file.size)));
    }
    out.quote(envelope.text());
    if let Some(outcome) = message.work.as_ref().and_then(|work| work.outcome.as_ref()) {
        out.field("outcome", format_args!("{} at {}", outcome.state, local(outcome.at)));
        for link in &outcome.links {
            out.field("link", link);
        }
        for path in &outcome.files {
            out.field("file", path.display());
        }
        out.quote(&outcome.text);
    }
}

pub async fn watch(here: &LocalNode, args: Watch, out: &mut Printer) -> Result<()> {
    let after = args.after.map(|cursor| cursor.try_into().unwrap_or(i64::MAX));
    here.as_operator().watch(args.agent, after, |message| out.event(&message.row(Time::now()))).await
}

pub async fn fetch(here: &LocalNode, id: &str, out: &mut Printer) -> Result<()> {
    // It draws only on a terminal.
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}");
    let bar = ProgressBar::no_length().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let progress = |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    };
    let fetched = here.as_operator().fetch(id, progress).await;
    bar.finish_and_clear();
    for file in fetched? {
        out.row(&file, |out, file| out.line(file.path.display()));
    }
    out.end_rows("This message has no files.");
    Ok(())
}

pub async fn ack(here: &LocalNode, args: Ids, out: &mut Printer) -> Result<()> {
    let token = |id: &str| token_for(id, Token { token: args.token.token.clone() });
    let ids = args.ids.iter().map(|id| ById { id: id.clone(), token: token(id) }).collect();
    out.result(&here.as_operator().ack(ids).await?, |out, all| {
        for acked in all {
            say!(out, "{}  {}", acked.id, if acked.already { "was already acked" } else { "acked" });
        }
    });
    Ok(())
}

pub async fn wake(here: &LocalNode, id: &str, out: &mut Printer) -> Result<()> {
    out.result(&wakes::wake_again(here, id).await?, |out, wake| {
        say!(out, "The {} adapter ran, and succeeded.", wake.adapter)
    });
    Ok(())
}
