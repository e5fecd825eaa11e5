//! `request` and its actions.

use tailpost_config::text;
use tailpost_daemon::App;
use tailpost_daemon::ops::requests::{Response, Status, shortfall};
use tailpost_mailbox::envelope::Transport;
use tailpost_mailbox::request::{Direction, RequestState, Responded, View};
use tailpost_mailbox::{Code, Result};

use super::send::{self, read_content, waking};
use crate::args::request::Request;
use crate::print::{Printer, local, note, say};

pub async fn run(app: &App, args: Request, out: &mut Printer) -> Result<()> {
    match args {
        Request::Send(mut args) => {
            if args.message.kind.replace("request".into()).is_some_and(|kind| kind != "request") {
                return Err(Code::Usage.because("a request's kind is always request"));
            }
            return send::send(app, *args, out).await;
        }
        Request::Respond(args) => {
            let (text, files) = (read_content(app, &args.text)?, args.files);
            let response = Response {
                files: files.files,
                ttl_hours: files.ttl_hours,
                ..Response::new(args.state, text)
            };
            return responded(
                app,
                &app.respond(
                    &args.request.id,
                    super::work::token_for(&args.request.id, args.token),
                    response,
                )
                .await?,
                out,
            );
        }
        Request::Status(args) => {
            out.result(&app.request_status(&args.request.id, args.direction, args.refresh).await?, status)
        }
        Request::Wait { request, timeout } => {
            let view = app.await_request(&request.id, timeout.map(|limit| limit.0), |_| false).await?;
            out.result(&view, result);
            return shortfall(&view).map_or(Ok(()), Err);
        }
        Request::List { limit } => {
            app.list_requests(limit, |view| out.row(&view, list_row)).await?;
            out.end_rows("No requests.");
        }
        Request::Resume(request) => return send::report(&[app.resume(&request.id).await?], false, out),
        Request::Maintain => out.result(&app.maintain().await?, |out, done| {
            done.phases.flush.iter().for_each(|line| super::outbox::flushed(out, line));
            say!(
                out,
                "{}",
                if done.complete { "Everything is up to date." } else { "Some peers could not be reached." }
            );
        }),
    }
    Ok(())
}

pub fn responded(app: &App, responded: &Responded, out: &mut Printer) -> Result<()> {
    out.result(responded, |out, it| {
        let route = match (it.replayed, it.transport) {
            (true, _) => "the same result was already stored",
            (false, Transport::Pull) => "stored for the asker to collect",
            (false, Transport::Push) if it.queued => "stored, and on its way",
            (false, Transport::Push) => "delivered",
        };
        say!(out, "{}  {}{}: {route}", it.id, it.state, if it.late { " (late)" } else { "" });
    });
    if responded.transport == Transport::Pull && !app.home.daemon_runs()? {
        note("No daemon runs here, so it can be collected only once `tailpost serve` does.");
    }
    Ok(())
}

/// Only the result's own text goes to standard output, so that a script can use it.
pub fn result(out: &mut Printer, view: &View) {
    let Some(answer) = view.answer().filter(|_| view.outcome_known) else { return };
    out.verbatim(answer.text());
    out.flush();
    answer.ext.iter().flat_map(|ext| &ext.links).for_each(|link| note(format_args!("link: {link}")));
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

fn status(out: &mut Printer, status: &Status) {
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
    status.refresh_error.iter().for_each(|error| out.field("refresh", format_args!("failed: {error}")));
    if let Some(answer) = view.answer() {
        out.field("response", format_args!("{}, at {}", answer.id, local(answer.ts)));
        answer.attachments().iter().for_each(|file| out.field("file", &file.name));
        answer.ext.iter().flat_map(|ext| &ext.links).for_each(|link| out.field("link", link));
        out.quote(answer.text());
    }
}
