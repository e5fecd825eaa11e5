//! The work queue's commands.

use tailpost_admin::restore;
use tailpost_agents::worker::{self, WorkerNews, WorkerOptions};
use tailpost_node::LocalNode;
use tailpost_node::api::inbox::ById;
use tailpost_node::api::outcome::{Finish, FinishWork, Resolution, Standing};
use tailpost_node::api::work::{ClaimWork, HandOff};
use tailpost_protocol::{Code, Result, bug};
use tailpost_store::Mailbox;

use super::environment::{own_claim, token_for};
use super::input::{read_content, read_json};
use super::words::summary;
use crate::args::work::{self, Held};
use crate::print::{Printer, local, note, say};

pub async fn claim(here: &LocalNode, args: work::Claim, out: &mut Printer) -> Result<()> {
    let work::Claim { id, agent, lease, resource_key, wait, timeout } = args;
    let claim = ClaimWork { id, agent, lease: Some(lease), resource_key, wait, timeout };
    out.result(&here.as_operator().claim(claim).await?, |out, claimed| {
        out.field("token", &claimed.token);
        if let Some(until) = &claimed.lease_until {
            out.field("lease", format_args!("until {}, attempt {}", local(*until), claimed.attempt));
        }
        super::inbox::describe(here, out, &claimed.record);
    });
    Ok(())
}

/// Sorts out `[ID] [TEXT]`: inside a worker's command, a lone argument that is not the id is the text.
fn held(
    mailbox: &Mailbox,
    claim: Held,
    text: Option<String>,
) -> Result<(String, Option<String>, Option<String>)> {
    let is_id = |word: &str| {
        text.is_some()
            || claim.token.token.is_some()
            || mailbox.read(|db| db.find_message(word)).is_ok_and(|m| m.id().as_str() == word)
    };
    match (claim.id.clone(), own_claim()) {
        (Some(word), Some((id, token))) if !is_id(&word) => Ok((id, Some(token), Some(word))),
        (Some(id), _) | (None, Some((id, _))) => Ok((id.clone(), token_for(&id, claim.token), text)),
        (None, None) => Err(Code::Usage
            .because("which message?")
            .hint("give its ID and --token, as `tailpost claim` printed them")),
    }
}

fn required(token: Option<String>) -> Result<Option<String>> {
    token.map(Some).ok_or_else(|| Code::Usage.because("this needs the claim's --token"))
}

/// For the commands that take no text, and need a token.
fn claimed(mailbox: &Mailbox, claim: Held) -> Result<ById> {
    let (id, token, None) = held(mailbox, claim, None)? else {
        return Err(Code::Usage.because("that is not the id of a message here"));
    };
    Ok(ById { id, token: required(token)? })
}

pub async fn heartbeat(here: &LocalNode, args: work::Heartbeat, out: &mut Printer) -> Result<()> {
    out.result(&here.as_operator().heartbeat(claimed(here, args.claim)?, args.lease).await?, standing);
    Ok(())
}

pub async fn release(here: &LocalNode, claim: Held, out: &mut Printer) -> Result<()> {
    let ById { id, token } = claimed(here, claim)?;
    let release = FinishWork { id, outcome: Finish::Release, token, ..FinishWork::default() };
    out.result(&here.as_operator().finish(release).await?, standing);
    Ok(())
}

pub async fn complete(here: &LocalNode, args: work::Complete, out: &mut Printer) -> Result<()> {
    let (id, token, text) = held(here, args.claim, args.text)?;
    let finish = FinishWork {
        id,
        outcome: Finish::Completed,
        text: text.map(|text| read_content(here, &text)).transpose()?,
        links: args.links,
        files: args.files.files,
        ttl_hours: args.files.ttl_hours,
        token,
    };
    out.result(&here.as_operator().finish(finish).await?, standing);
    Ok(())
}

pub async fn fail(here: &LocalNode, args: work::Fail, out: &mut Printer) -> Result<()> {
    let (id, token, text) = held(here, args.claim, args.text)?;
    let text = read_content(
        here,
        &text.ok_or_else(|| Code::Usage.because("say what went wrong: tailpost fail ID TEXT"))?,
    )?;
    let (outcome, token) =
        if args.retry { (Finish::Retry, required(token)?) } else { (Finish::Failed, token) };
    let finish = FinishWork { id, outcome, text: Some(text), token, ..FinishWork::default() };
    out.result(&here.as_operator().finish(finish).await?, standing);
    Ok(())
}

pub async fn handoff(here: &LocalNode, args: work::Handoff, out: &mut Printer) -> Result<()> {
    let work::Handoff { claim, state, owner, thread, host, project_path, project_id, marker, notes } = args;
    let ById { id, token } = claimed(here, claim)?;
    let notes = match notes {
        Some(notes) => Some(serde_json::from_str(read_json(here, "--notes", &notes)?.get()).map_err(bug)?),
        None => None,
    };
    let handoff = HandOff { id, state, owner, thread, host, project_path, project_id, marker, notes, token };
    out.result(&here.as_operator().handoff(handoff).await?, standing);
    Ok(())
}

pub async fn resolve(here: &LocalNode, args: work::Resolve, out: &mut Printer) -> Result<()> {
    let Some(id) = &args.id else {
        out.result(&restore::release_restored(here, args.apply).await?, super::config::plan);
        return Ok(());
    };

    let text = || args.text.map(|text| read_content(here, &text)).transpose();
    let resolution = match (args.requeue, args.failed) {
        (true, _) => Resolution::Requeue,
        (false, true) => Resolution::Failed(text()?),
        (false, false) => Resolution::Completed(text()?),
    };
    out.result(&here.as_operator().resolve(id, resolution).await?, standing);
    Ok(())
}

pub async fn work(here: &LocalNode, args: work::Work, out: &mut Printer) -> Result<()> {
    let work::Work { agent, drain, concurrency, run_timeout, complete_on_exit, wake_only, lease, command } =
        args;
    let options = WorkerOptions {
        agent,
        command,
        drain,
        concurrency: concurrency.get(),
        lease,
        run_timeout,
        complete_on_exit,
        wake_only,
    };
    let report = |report: WorkerNews<'_>| match report {
        WorkerNews::Note(text) => note(text),
        WorkerNews::Ended(ended) => note(format_args!("{}  {}", ended.id, summary(ended))),
    };
    out.result(&worker::work(here, &options, crate::signals::interruption, report).await?, |out, it| {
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

pub async fn why(here: &LocalNode, id: &str, out: &mut Printer) -> Result<()> {
    out.result(&here.as_operator().why(id).await?, |out, why| {
        say!(out, "{} is {}.", why.id, why.state);
        for it in &why.timeline {
            say!(out, "{}  {:<9}  {}", &local(it.at)[5..], it.event, it.detail);
        }
        if let Some(next) = &why.next {
            out.line(next);
        }
    });
    Ok(())
}

fn standing(out: &mut Printer, it: &Standing) {
    say!(out, "{}  {}", it.id, summary(it));
    if let Some(handoff) = it.handoff.as_ref().filter(|_| it.outcome.is_none()) {
        out.field("handoff", handoff.state);
        if let Some(marker) = &handoff.marker {
            out.field("marker", marker);
        }
    }
    if let Some(token) = &it.token {
        out.field("token", format_args!("{token} (the owner's; the old one has ended)"));
    }
}
