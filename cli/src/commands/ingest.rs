//! `source`, `route` and `events`.

use tailpost_admin::sources;
use tailpost_config::routing::Action;
use tailpost_config::{Source, text};
use tailpost_ingest::refusals::RefusedDelivery;
use tailpost_ingest::sources::SourceRow;
use tailpost_ingest::{dry_run, events};
use tailpost_node::LocalNode;
use tailpost_node::api::page::visit_all;
use tailpost_protocol::event::{Event, EventState};
use tailpost_protocol::{Code, Result};
use tailpost_store::ingest::Stored;

use super::config::{plan, user_path};
use crate::args::ingest::{self, AddSource, Events, EventsAction, Route};
use crate::print::{COLUMNS, Printer, local, preview, say};

pub async fn source(here: &LocalNode, args: ingest::Source, out: &mut Printer) -> Result<()> {
    match args {
        ingest::Source::Add(args) => {
            let AddSource {
                name,
                kind,
                secret_file,
                secret_env,
                authors,
                accounts,
                allow,
                server,
                tags,
                chat_id,
                agent,
                rate,
                consent,
            } = *args;
            let (secret_file, accounts) = (
                secret_file.iter().map(|path| user_path(path)).collect::<Result<_>>()?,
                accounts.into_iter().collect(),
            );
            let source = Source {
                kind,
                secret_file,
                secret_env,
                authors,
                accounts,
                allow,
                server,
                tags,
                chat_id,
                agent,
                wake_rate: rate,
            };
            out.result(&sources::add_source(here, &name, source, consent.into()).await?, plan);
        }
        ingest::Source::List => list_sources(&tailpost_ingest::sources::sources(here), out),
        ingest::Source::Remove { name, consent } => {
            out.result(&sources::remove_source(here, &name, consent.into())?, plan)
        }
    }
    Ok(())
}

fn list_sources(rows: &[SourceRow], out: &mut Printer) {
    let refusal = |out: &mut Printer, it: &RefusedDelivery| {
        say!(out, "  refused {}, last at {}: {}", text::count(it.count, "time"), local(it.at), it.reason)
    };
    for row in rows {
        out.row(row, |out, it| {
            say!(out, "{:<12} {:<9} {}", it.name, it.source.kind, it.url.as_deref().unwrap_or("(polled)"));
            if let Some(chat) = &it.moved_to {
                say!(out, "  its group has become the supergroup {chat}");
            }
            for it in it.refusals.iter().filter(|it| it.source.is_some()) {
                refusal(out, it);
            }
        });
    }
    let listened = rows.iter().find(|row| row.url.is_some()).into_iter().flat_map(|row| &row.refusals);
    let strays: Vec<_> = listened.filter(|it| it.source.is_none()).collect();
    if out.is_text() && !strays.is_empty() {
        say!(out, "Calls that named no source:");
        for it in strays {
            refusal(out, it);
        }
    }
    out.end_rows("No sources yet; see `tailpost source add --help`.");
}

fn effect(action: &Action) -> String {
    if action.to.is_empty() {
        "drop".into()
    } else {
        format!("to {}, wake {}", text::list(&action.to), action.wake)
    }
}

pub async fn route(here: &LocalNode, args: Route, out: &mut Printer) -> Result<()> {
    let Route::Test { what, source, event } = args else {
        for rule in &here.config().routes {
            out.row(rule, |out, rule| {
                say!(out, "{}: {}", rule.id, effect(&rule.action));
                say!(out, "    {}", rule.expr);
            });
        }
        out.end_rows("The config has no routes.");
        return Ok(());
    };
    out.result(&dry_run::test_route(here, &what, source.as_deref(), event.as_deref()).await?, |out, it| {
        describe(out, &it.event);
        for tried in &it.routed.trace {
            let verdict =
                tried.error.as_ref().map_or(if tried.matched { "matches" } else { "no" }.into(), |error| {
                    format!("fails: {error}")
                });
            out.field("rule", format_args!("{}: {verdict}", tried.id));
        }
        let effect = (it.routed.state == EventState::Routed).then(|| effect(&it.routed.action));
        out.field(
            "result",
            text::list(
                [Some(it.routed.state.to_string()), effect, it.routed.reason.clone()].into_iter().flatten(),
            ),
        );
    });
    Ok(())
}

pub async fn events(here: &LocalNode, args: Events, out: &mut Printer) -> Result<()> {
    match args.action {
        None => {
            let page_at = async |cursor| events::events(here, args.state, args.limit, cursor);
            visit_all(page_at, |stored| out.row(&stored, list_row)).await?;
            out.end_rows("No such events.");
        }
        Some(EventsAction::Show { id }) => out.result(&events::event(here, &id)?, |out, it| {
            out.field("id", format_args!("{}, received {}", it.stored.id, local(it.stored.received_at)));
            describe(out, &it.stored.event);
            out.field("result", fate(&it.stored));
            for id in &it.stored.routing.messages {
                out.field("message", id);
            }
            out.quote(&it.stored.event.text);
        }),
        Some(EventsAction::Replay { id, again }) => {
            let stored = events::replay(here, &id, again).await?;
            out.result(&stored, list_row);
            if stored.state == EventState::Failed {
                return Err(Code::WrongState.because("the event could not be routed"));
            }
        }
    }
    Ok(())
}

fn fate(stored: &Stored) -> String {
    let rule = stored
        .routing
        .route
        .as_ref()
        .filter(|_| stored.state != EventState::Quarantined)
        .map_or_default(|id| format!(" by \"{id}\""));
    format!("{}{rule}{}", stored.state, text::because(stored.routing.reason.as_ref()))
}

fn list_row(out: &mut Printer, stored: &Stored) {
    let Event { source, kind, action, title, text, .. } = &stored.event;
    say!(
        out,
        "{}  {}  {}",
        stored.id,
        &local(stored.received_at)[5..16],
        preview(&format!("{source} {kind} {action}"), COLUMNS - 35)
    );
    say!(out, "    {}", preview(if title.is_empty() { text } else { title }, COLUMNS - 4));
    say!(out, "    {}", fate(stored));
}

fn describe(out: &mut Printer, event: &Event) {
    let Event { source, kind, action, author, repo, branch, title, url, .. } = event;
    let tags = text::list(&event.tags);
    let writer = event.writer().filter(|writer| writer != author).unwrap_or_default().to_owned();
    let fields = [
        ("source", source),
        ("kind", kind),
        ("action", action),
        ("author", author),
        ("writer", &writer),
        ("repo", repo),
        ("branch", branch),
        ("title", title),
        ("url", url),
        ("tags", &tags),
    ];
    for (label, value) in fields.into_iter().filter(|(_, value)| !value.is_empty()) {
        out.field(label, value);
    }
}
