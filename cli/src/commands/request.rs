//! `request` and its actions.

use tailpost_config::text;
use tailpost_node::LocalNode;
use tailpost_node::api::outcome::Respond;
use tailpost_node::api::page::visit_all;
use tailpost_node::api::requests::{AboutRequest, ListRequests, RequestStatus, shortfall};
use tailpost_protocol::Result;
use tailpost_protocol::envelope::RequestState;
use tailpost_protocol::request::Direction;
use tailpost_store::request::View;

use super::environment::{self, token_for};
use super::input::read_content;
use super::send;
use super::words::{self, responded, waking};
use crate::args::request::Request;
use crate::print::{Printer, local, note, say};

pub async fn run(here: &LocalNode, args: Request, out: &mut Printer) -> Result<()> {
    let api = environment::api(here);
    match args {
        Request::Send(args) => return send::send(here, *args, true, out).await,
        Request::Respond(args) => {
            let respond = Respond {
                token: token_for(&args.request.id, args.token),
                id: args.request.id,
                text: read_content(here, &args.text)?,
                state: args.state,
                files: args.files.files,
                ttl_hours: args.files.ttl_hours,
            };
            return responded(here, &api.respond(respond).await?, out);
        }
        Request::Status(args) => {
            let about = AboutRequest {
                id: args.request.id,
                direction: args.direction,
                refresh: args.refresh,
                wait_seconds: None,
            };
            out.result(&api.request_status(about).await?, status);
        }
        Request::Wait { request, timeout } => {
            let view = api.await_request(&request.id, timeout).await?;
            out.result(&view, result);
            return shortfall(&view).map_or(Ok(()), Err);
        }
        Request::List { limit } => {
            let page_at = async |cursor| api.requests(ListRequests { limit, cursor }).await;
            visit_all(page_at, |view| out.row(&view, list_row)).await?;
            out.end_rows("No requests.");
        }
        Request::Resume(request) => return send::report(api.resume(&request.id).await, false, out),
        Request::Maintain => out.result(&api.maintain().await?, |out, done| {
            for line in &done.phases.flush {
                words::flushed(out, line);
            }
            out.line(if done.complete {
                "Everything is up to date."
            } else {
                "Some peers could not be reached."
            });
        }),
    }
    Ok(())
}

/// Only the result's own text goes to standard output, so that a script can use it.
pub fn result(out: &mut Printer, view: &View) {
    let Some(answer) = view.answer().filter(|_| view.outcome_known) else { return };
    out.verbatim(answer.text());
    out.flush();
    for link in answer.ext.iter().flat_map(|ext| &ext.links) {
        note(format_args!("link: {link}"));
    }
    if answer.file_count() > 0 {
        note(format_args!(
            "It has {}: `tailpost fetch {}`",
            text::count(answer.file_count(), "file"),
            answer.id
        ));
    }
}

fn other_end(view: &View) -> String {
    let (word, agent) =
        if view.direction == Direction::Outgoing { ("to", &view.agent) } else { ("from", &view.from_agent) };
    format!("{word} {}{}", view.peer, agent.as_ref().map_or_default(|agent| format!("/{agent}")))
}

fn list_row(out: &mut Printer, view: &View) {
    let state = if view.never_ran { "never ran".into() } else { view.state.to_string() };
    let refused = if view.refused_for().is_some() { " (the asker refused its result)" } else { "" };
    say!(out, "{}  {state:<9}  {}{refused}", view.id, other_end(view));
}

fn status(out: &mut Printer, status: &RequestStatus) {
    let view = &status.view;
    out.field("request", format_args!("{}, {} by {}", view.id, other_end(view), view.transport));
    let meaning = match view.state {
        _ if view.never_ran => ": it never ran, because it never arrived",
        _ if view.refused_for().is_some() => ", but the asker does not have the result",
        RequestState::Pending => ": no response yet",
        RequestState::Received => ": it is stored, but no start is confirmed",
        RequestState::TimedOut => ": whether it ran is unknown",
        _ if view.late => ", after it had timed out",
        _ => "",
    };
    out.field("state", format_args!("{}{meaning}", view.state));
    if let Some(refusal) = &view.refusal {
        let since = if refusal.overcome { "; it has taken it since" } else { "" };
        out.field("refused", format_args!("the asker refused the result: {}{since}", refusal.reason));
    }
    out.field("deadline", local(view.deadline));
    if let Some(submission) = view.submission {
        out.field("submission", format_args!("{submission}{}", text::because(view.error.as_ref())));
    }
    if view.wake.is_some() && !view.start_confirmed && !view.outcome_known && view.refusal.is_none() {
        out.field("wake", waking(view.wake.as_ref(), view.wake_requested));
    }
    if !view.clock_shift_seconds.is_zero() {
        let shift = view.clock_shift_seconds.0;
        let (seconds, way) = (shift.unsigned_abs(), if shift > 0 { "behind" } else { "ahead of" });
        out.field(
            "clock",
            format_args!("this machine's clock is about {seconds} s {way} the peer's, which is allowed for"),
        );
    } else if let Some(ahead) = view.peer_clock_ahead_seconds {
        out.field("clock", format_args!("this machine's clock is about {ahead} s behind the peer's"));
    }
    if let Some(error) = &status.refresh_error {
        out.field("refresh", format_args!("failed: {error}"));
    }
    if let Some(answer) = view.answer() {
        out.field("response", format_args!("{}, at {}", answer.id, local(answer.ts)));
        for file in &answer.attachments() {
            out.field("file", &file.name);
        }
        for link in answer.ext.iter().flat_map(|ext| &ext.links) {
            out.field("link", link);
        }
        out.quote(answer.text());
    }
}
