//! `inbox`, `show`, `fetch`, `ack` and `wake`.

use std::collections::HashMap;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tailpost_config::{Time, text};
use tailpost_daemon::App;
use tailpost_daemon::ops::inbox::Limit;
use tailpost_mailbox::inbox::{Filter, Message, State};
use tailpost_mailbox::record::InboxRow;
use tailpost_mailbox::{Result, Sender};

use crate::args::mail::{Ids, Inbox};
use crate::args::work::{Token, Watch};
use crate::print::{COLUMNS, Printer, local, preview, say};

pub async fn list(app: &App, args: Inbox, out: &mut Printer) -> Result<()> {
    app.tick_if_able().await;
    let states = match (args.pending, args.unresolved) {
        (true, _) => State::PENDING,
        (_, true) => &[State::Held],
        _ if args.state.is_empty() => State::LISTED,
        _ => &args.state,
    };
    // Of a queue one wants the head, and of a history the tail.
    let limit = args.limit.map(if states.iter().all(|state| state.is_pending()) {
        Limit::Oldest
    } else {
        Limit::Newest
    });
    super::warn_of_unknown(app, args.agent.as_ref());
    let filter = Filter { agent: args.agent, states: states.into() };
    let (mut short_names, now, own_port) = (HashMap::new(), Time::now(), app.config().port.get());
    app.list_inbox(&filter, limit.unwrap_or(Limit::All), |message| {
        out.row(&message.row(now), |out, row| {
            let name = short_names.entry(row.from.clone()).or_insert_with(|| app.short_name(&row.from));
            list_row(out, row, &address(message, name, own_port));
        })
    })?;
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
    row.set_aside.iter().for_each(|why| say!(out, "     set aside: {why}"));
    if row.files_lapsed {
        say!(out, "     the offer of its files has lapsed");
    }
    let Some(work) = &row.work else { return };
    let attempts = text::count(work.attempts, "attempt");
    match (work.reason, work.outcome) {
        (Some(reason), _) => {
            say!(out, "     held, {reason}, after {attempts}: {}", work.last_error.unwrap_or_default());
            work.run_id
                .zip(work.run_status)
                .iter()
                .for_each(|(id, status)| say!(out, "     run {id} {status}"));
            work.artifacts.iter().for_each(|path| say!(out, "     {}", path.display()));
            say!(out, "     next: tailpost why {}", row.id);
        }
        (_, Some(outcome)) => {
            say!(
                out,
                "     {}",
                preview(format!("{}: {}", outcome.state, outcome.text).trim_end_matches(": "), COLUMNS - 5)
            );
            outcome.links.iter().for_each(|link| say!(out, "     {link}"));
        }
        _ => say!(out, "     {}, {attempts}", row.state),
    }
}

pub async fn show(app: &App, id: &str, out: &mut Printer) -> Result<()> {
    app.tick_if_able().await;
    let message = app.message(id)?;
    out.result(&message.record(), |out, _| describe(app, out, &message));
    Ok(())
}

pub fn describe(app: &App, out: &mut Printer, message: &Message) {
    let (envelope, row) = (&message.envelope, message.row(Time::now()));
    out.field("id", &envelope.id);
    out.field("from", address(message, &row.from, app.config().port.get()));
    row.set_aside.iter().for_each(|why| out.field("set aside", why));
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
    envelope.reply_to.iter().for_each(|id| out.field("reply to", id));
    out.field("wake", format_args!("{} ({})", message.wake.effective, message.wake.reason));
    if let Some(wake) = &message.wake_delivery {
        let error = text::because(wake.error.as_ref());
        let attempts = text::count(wake.attempts, "attempt");
        out.field("adapter", format_args!("{}, {} after {attempts}{error}", wake.adapter, wake.state));
    }
    out.field(
        "state",
        if message.work.is_some() {
            super::work::summary(&message.clone().into())
        } else {
            message.state.to_string()
        },
    );
    if let Some(ext) = &envelope.ext {
        let whose = if message.sender.peer().is_some() { " (the forwarder's claim)" } else { "" };
        ext.origin.iter().for_each(|origin| out.field("origin", format_args!("{origin}{whose}")));
        ext.title.iter().for_each(|title| out.field("title", title));
        ext.tags.iter().for_each(|tag| out.field("tag", tag));
        ext.links.iter().for_each(|link| out.field("link", link));
        ext.payload.iter().for_each(|payload| out.field("payload", preview(payload.get(), 8 * COLUMNS)));
    }
    message.deadline.into_iter().for_each(|deadline| out.field("deadline", local(deadline)));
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
        outcome.links.iter().for_each(|link| out.field("link", link));
        outcome.files.iter().for_each(|path| out.field("file", path.display()));
        out.quote(&outcome.text);
    }
}

pub async fn watch(app: &App, args: Watch, out: &mut Printer) -> Result<()> {
    let after = args.after.map(|cursor| cursor.try_into().unwrap_or(i64::MAX));
    app.watch(args.agent, after, |message| out.event(&message.row(Time::now()))).await
}

pub async fn fetch(app: &App, id: &str, out: &mut Printer) -> Result<()> {
    let message = app.message(id)?;
    // It draws only on a terminal.
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}");
    let bar = ProgressBar::new(message.envelope.file_bytes())
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let fetched = app.fetch(&message, &|done| bar.set_position(done)).await;
    bar.finish_and_clear();
    for file in fetched? {
        out.row(&file, |out, file| out.line(file.path.display()));
    }
    out.end_rows("This message has no files.");
    Ok(())
}

pub async fn ack(app: &App, args: Ids, out: &mut Printer) -> Result<()> {
    let token = |id: &str| super::work::token_for(id, Token { token: args.token.token.clone() });
    let ids = args.ids.iter().map(|id| (id.clone(), token(id))).collect();
    out.result(&app.ack(ids).await?, |out, all| {
        for acked in all {
            say!(out, "{}  {}", acked.id, if acked.already { "was already acked" } else { "acked" });
        }
    });
    Ok(())
}

pub async fn wake(app: &App, id: &str, out: &mut Printer) -> Result<()> {
    out.result(&app.wake(id).await?, |out, wake| {
        say!(out, "The {} adapter ran, and succeeded.", wake.adapter)
    });
    Ok(())
}
