//! The work queue's commands.

use std::time::Duration;

use tailpost_config::Time;
use tailpost_daemon::App;
use tailpost_daemon::ops::requests::Response;
use tailpost_daemon::ops::work::{By, Claimed, Standing};
use tailpost_daemon::worker::{Report, Shift};
use tailpost_mailbox::inbox::State;
use tailpost_mailbox::request::RequestState;
use tailpost_mailbox::work::{Act, Claimant, Handoff};
use tailpost_mailbox::{Code, Result};

use super::input::read_json;
use super::send::read_content;
use crate::args::work::{self, Held, Token};
use crate::print::{Printer, local, note, say};

pub async fn claim(app: &App, args: work::Claim, out: &mut Printer) -> Result<()> {
    let config = app.config();
    let own =
        config.self_agent.clone().or_else(|| config.default_agent.clone()).filter(|_| args.id.is_none());
    let claimant = Claimant {
        agent: args.agent.or(own),
        lease: args.lease,
        resource_key: args.resource_key,
        wake_only: false,
        run: None,
    };
    let wait = args.wait.then(|| args.timeout.map_or(Duration::MAX, |limit| limit.0));
    let claim = app.claim(args.id.as_deref(), &claimant, wait).await?;
    out.result(&Claimed::from(&claim), |out, claimed| {
        out.field("token", claimed.token);
        claimed.lease_until.iter().for_each(|until| {
            out.field("lease", format_args!("until {}, attempt {}", local(*until), claimed.attempt))
        });
        super::inbox::describe(app, out, &claim.message);
    });
    Ok(())
}

/// The claim in a worker's environment.
fn own_claim() -> Option<(String, String)> {
    std::env::var("TAILPOST_CLAIM_ID").ok().zip(std::env::var("TAILPOST_CLAIM_TOKEN").ok())
}

/// The token that was given, or the worker's if `id` is the worker's message.
pub fn token_for(id: &str, given: Token) -> Option<String> {
    given.token.or_else(|| {
        own_claim().filter(|(own, _)| !id.is_empty() && own.starts_with(id)).map(|(_, token)| token)
    })
}

/// Sorts out `[ID] [TEXT]`: inside a worker's command, a lone argument that is not the id is the text.
fn held(app: &App, claim: Held, text: Option<String>) -> Result<(String, Option<String>, Option<String>)> {
    let is_id = |word: &str| {
        text.is_some()
            || claim.token.token.is_some()
            || app.message(word).is_ok_and(|m| m.id().as_str() == word)
    };
    match (claim.id.clone(), own_claim()) {
        (Some(word), Some((id, token))) if !is_id(&word) => Ok((id, Some(token), Some(word))),
        (Some(id), _) | (None, Some((id, _))) => Ok((id.clone(), token_for(&id, claim.token), text)),
        (None, None) => Err(Code::Usage
            .because("which message?")
            .hint("give its ID and --token, as `tailpost claim` printed them")),
    }
}

fn required(token: Option<String>) -> Result<String> {
    token.ok_or_else(|| Code::Usage.because("this needs the claim's --token"))
}

pub async fn act(app: &App, claim: Held, act: Act, out: &mut Printer) -> Result<()> {
    let (id, token, None) = held(app, claim, None)? else {
        return Err(Code::Usage.because("that is not the id of a message here"));
    };
    out.result(&app.act(&id, &required(token)?, act).await?, standing);
    Ok(())
}

pub async fn complete(app: &App, args: work::Complete, out: &mut Printer) -> Result<()> {
    let (id, token, text) = held(app, args.claim, args.text)?;
    let response =
        Response::with_text(RequestState::Completed, text.map(|text| read_content(app, &text)).transpose()?);
    let response =
        Response { links: args.links, files: args.files.files, ttl_hours: args.files.ttl_hours, ..response };
    out.result(&app.finish_work(&id, By::Token(token), response).await?, standing);
    Ok(())
}

pub async fn fail(app: &App, args: work::Fail, out: &mut Printer) -> Result<()> {
    let (id, token, text) = held(app, args.claim, args.text)?;
    let text = read_content(
        app,
        &text.ok_or_else(|| Code::Usage.because("say what went wrong: tailpost fail ID TEXT"))?,
    )?;
    let failed = if args.retry {
        app.act(&id, &required(token)?, Act::Retry(text)).await?
    } else {
        app.finish_work(&id, By::Token(token), Response::new(RequestState::Failed, text)).await?
    };
    out.result(&failed, standing);
    Ok(())
}

pub async fn handoff(app: &App, args: work::Handoff, out: &mut Printer) -> Result<()> {
    let work::Handoff { claim, state, owner, thread, host, project_path, project_id, marker, notes } = args;
    let (id, token, None) = held(app, claim, None)? else {
        return Err(Code::Usage.because("that is not the id of a message here"));
    };
    let notes = notes
        .map(|notes| {
            Ok::<_, tailpost_mailbox::Error>(serde_json::from_str(read_json(app, "--notes", &notes)?.get())?)
        })
        .transpose()?;
    let handoff =
        Handoff { state, owner, thread, host, project_path, project_id, marker, notes, at: Time::now() };
    out.result(&app.handoff(&id, &required(token)?, handoff).await?, standing);
    Ok(())
}

pub async fn resolve(app: &App, args: work::Resolve, out: &mut Printer) -> Result<()> {
    let Some(id) = &args.id else {
        out.result(&app.release_restored(args.apply).await?, super::config::plan);
        return Ok(());
    };

    let resolved = if args.requeue {
        app.requeue(id).await?
    } else {
        let state = if args.failed { RequestState::Failed } else { RequestState::Completed };
        let text = args.text.map(|text| read_content(app, &text)).transpose()?;
        app.finish_work(id, By::Person, Response::with_text(state, text)).await?
    };
    out.result(&resolved, standing);
    Ok(())
}

pub async fn work(app: &App, args: work::Work, out: &mut Printer) -> Result<()> {
    let work::Work { agent, drain, concurrency, run_timeout, complete_on_exit, wake_only, lease, command } =
        args;
    let shift = Shift {
        agent,
        command,
        drain,
        concurrency: concurrency.get(),
        lease,
        run_timeout,
        complete_on_exit,
        wake_only,
    };
    let report = |report: Report<'_>| match report {
        Report::Note(text) => note(text),
        Report::Ended(ended) => note(format_args!("{}  {}", ended.id, summary(ended))),
    };
    out.result(&app.work(&shift, report).await?, |out, it| {
        let runs = tailpost_config::text::count(it.runs, "run");
        say!(
            out,
            "{runs}: {} completed, {} failed, {} held, {} still open.",
            it.completed,
            it.failed,
            it.held,
            it.open
        );
        if it.unresolved > 0 {
            say!(out, "{} held in all; see `tailpost inbox --unresolved`.", it.unresolved);
        }
    });
    Ok(())
}

pub async fn why(app: &App, id: &str, out: &mut Printer) -> Result<()> {
    out.result(&app.why(id).await?, |out, why| {
        say!(out, "{} is {}.", why.id, why.state);
        why.timeline
            .iter()
            .for_each(|it| say!(out, "{}  {:<9}  {}", &local(it.at)[5..], it.event, it.detail));
        why.next.iter().for_each(|next| out.line(next));
    });
    Ok(())
}

pub fn summary(it: &Standing) -> String {
    let retry = match it.retry_at {
        _ if it.overdue && (it.state == State::Ready || it.retry_at.is_some()) => {
            format!("; it is overdue, so nobody is given it before `tailpost resolve {} --requeue`", it.id)
        }
        Some(at) => format!("; it is tried again at {}", local(at)),
        None => String::new(),
    };
    match (&it.outcome, &it.hold, it.lease_until) {
        (Some(outcome), ..) => outcome.state.to_string(),
        (_, Some(hold), _) => format!("held, {}: {}{retry}", hold.reason, hold.error),
        (.., Some(until)) => format!("claimed until {}", local(until)),
        _ => format!("{}{retry}", it.state),
    }
}

fn standing(out: &mut Printer, it: &Standing) {
    say!(out, "{}  {}", it.id, summary(it));
    if let Some(handoff) = it.handoff.as_ref().filter(|_| it.outcome.is_none()) {
        out.field("handoff", handoff.state);
        handoff.marker.iter().for_each(|marker| out.field("marker", marker));
    }
    it.token
        .iter()
        .for_each(|token| out.field("token", format_args!("{token} (the owner's; the old one has ended)")));
}
