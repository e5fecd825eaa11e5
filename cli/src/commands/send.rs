//! `send` and `reply`.

use tailpost_config::{AgentName, Dest, Place, WakeLevel};
use tailpost_daemon::App;
use tailpost_daemon::ops::await_work::{Until, Waited};
use tailpost_daemon::ops::content::is_blank;
use tailpost_daemon::ops::outbox::OutboxRow;
use tailpost_daemon::ops::send::{Draft, Replied, RequestKey, Sent, Tracking, refusal};
use tailpost_mailbox::envelope::Ext;
use tailpost_mailbox::outbox::Delivery;
use tailpost_mailbox::{Code, Result, intake};

use super::input::{read_json, read_text};
use crate::args::mail;
use crate::print::{Printer, local, note, say};

pub async fn send(app: &App, mut args: mail::Send, out: &mut Printer) -> Result<()> {
    let (dest, text) = address(app, &args).await?;
    let until = args.wait.then(|| args.until.iter().copied().min().unwrap_or(Until::InvokeExit));
    let is_tag = matches!(dest.place, Place::Tag(_));
    if until.is_some() && is_tag {
        return Err(Code::Usage.because("--wait follows one message, and a tag makes several"));
    }
    if until > Some(Until::Delivered) && !app.is_local(&dest).await? {
        if args.message.kind.get_or_insert_with(|| "request".into()) != "request"
            || args.tracking.legacy_request
        {
            return Err(Code::Usage
                .because("waiting on a peer makes this a tracked request, so its kind must be request"));
        }
        // The deadline must not end the wait before its own --timeout does.
        let seconds = args
            .timeout
            .map(|limit| u32::try_from(limit.0.as_secs()).unwrap_or(u32::MAX).clamp(900, 604_800));
        args.tracking.timeout_seconds = args.tracking.timeout_seconds.or(seconds);
    }
    let tracking = tracking(&args.tracking, args.message.kind.as_deref())?;
    if tracking.is_some() && args.reply_to.is_some() {
        return Err(Code::Usage.because("a tracked request cannot have --reply-to"));
    }
    let draft = Draft { reply_to: args.reply_to, tracking, ..draft(app, &text, args.message)? };
    let occupants = if args.wait { app.occupants().await? } else { Vec::new() };
    // A program is given the id only after the wait, so a signal must not end the command without it.
    let interrupted = (args.wait && !out.is_text()).then(tailpost_daemon::serve::interruption).transpose()?;
    let mut sent = app.send(&dest, draft).await?;
    let Some(until) = until.filter(|_| refusal(&sent).is_none()) else { return report(&sent, is_tag, out) };
    let mut sent = sent.remove(0);
    if out.is_text() {
        describe(out, &sent.row, false);
        out.flush();
    }
    let waited = tokio::select! {
        waited = app.await_sent(&sent.row.id, until, args.timeout.map(|limit| limit.0), &occupants) => waited,
        Some(()) = async { interrupted?.await; Some(()) } => {
            Err(Code::Timeout.because("the wait was interrupted"))
        }
    };
    let failure = match &waited {
        Ok(waited) => waited.failure.clone(),
        Err(error) => Some(error.clone().reworded(format!("{error}; {} stays sent", sent.row.id))),
    };
    let was_told = sent.row.stranded().is_some();
    sent.row = app.sent_row(&sent.row.id)?;
    sent.wait = Some(waited.unwrap_or_default());
    out.result(&sent, |out, sent| {
        sent.row.stranded().iter().filter(|_| !was_told).for_each(|stranded| say!(out, "  {stranded}"));
        sent.wait.iter().for_each(|waited| describe_wait(out, waited));
    });
    failure.map_or(Ok(()), Err)
}

/// Sorts out `[DEST] [TEXT]`, and finds the agent.
async fn address(app: &App, args: &mail::Send) -> Result<(Dest, String)> {
    let names_agent = args.message.agent.is_some() || args.role.is_some();
    let has_title = args.message.title.is_some();
    let (mut dest, text): (Dest, _) = match (&args.dest, &args.text) {
        (Some(dest), Some(text)) => (dest.parse()?, text.clone()),
        (Some(only), None) if names_agent => match only.parse::<Dest>() {
            // With a title either may have been left out, so it is the address only if it names a machine.
            Ok(dest)
                if has_title
                    && (!matches!(dest.place, Place::Host(_)) || app.is_local(&dest).await.is_ok()) =>
            {
                (dest, String::new())
            }
            _ => (Dest::local(None), only.clone()),
        },
        (Some(dest), None) if has_title => (dest.parse()?, String::new()),
        (None, _) if names_agent && has_title => (Dest::local(None), String::new()),
        _ => {
            return Err(Code::Usage
                .because("give an address and a text")
                .hint("as in: tailpost send dev-server/codex 'build is red'"));
        }
    };
    let agent = match &args.role {
        Some(role) => Some(app.agent_in_role(&dest, role).await?),
        None => args.message.agent.clone(),
    };
    if let (Some(one), Some(other)) = (&dest.agent, &agent)
        && one != other
    {
        return Err(Code::Usage
            .because(format!("the address names the agent '{one}', but an option names '{other}'")));
    }
    dest.agent = dest.agent.or(agent);
    Ok((dest, text))
}

fn describe_wait(out: &mut Printer, waited: &Waited) {
    waited.satisfied.iter().for_each(|until| say!(out, "  reached {until}"));
    if let Some(work) = &waited.work {
        say!(out, "  {}", super::work::summary(work));
        work.outcome.iter().for_each(|outcome| out.quote(&outcome.text));
    }
    if let Some(view) = &waited.request {
        say!(out, "  {}", view.state);
        view.answer().iter().for_each(|answer| out.quote(answer.text()));
    }
}

pub async fn reply(app: &App, args: mail::Reply, out: &mut Printer) -> Result<()> {
    let (agent, token) = (args.message.agent.clone(), super::work::token_for(&args.to.id, args.token));
    match app
        .reply(&args.to.id, agent, args.port, Draft { token, ..draft(app, &args.text, args.message)? })
        .await?
    {
        Replied::Sent(sent) => report(&[*sent], false, out),
        Replied::Responded(responded) => super::request::responded(app, &responded, out),
    }
}

fn draft(app: &App, text: &str, args: mail::Message) -> Result<Draft> {
    let mail::Message {
        wake, kind, from_agent, title, tags, files: mail::Files { files, ttl_hours }, ..
    } = args;
    super::warn_of_unknown(app, from_agent.as_ref());

    let payload = args.payload.map(|payload| read_json(app, "--payload", &payload)).transpose()?;
    let key = args
        .request_key
        .map(|key| RequestKey { key, keep_first: args.on_conflict.as_deref() == Some("keep") });
    let ext = Ext { title, payload, tags, ..Ext::default() };
    Ok(Draft {
        text: read_content(app, text)?,
        run_agent: run_agent(app),
        kind,
        wake,
        from_agent,
        files,
        ttl_hours,
        ext,
        key,
        ..Draft::default()
    })
}

/// A message's or a result's text. An empty pipe is a command that has failed, whatever else goes with it.
pub fn read_content(app: &App, argument: &str) -> Result<String> {
    let text = read_text(app, argument)?;
    if argument == "-" && is_blank(&text) {
        return Err(Code::Usage
            .because("standard input is empty, so nothing was sent or recorded")
            .hint("check the command that was to write it"));
    }
    Ok(text)
}

/// The agent whose worker, adapter or session started this command, unless `--home` leads away from its home.
fn run_agent(app: &App) -> Option<AgentName> {
    let home = std::env::var_os("TAILPOST_HOME").map(std::fs::canonicalize);
    if home.is_some_and(|home| home.ok() != app.home.path().canonicalize().ok()) {
        return None;
    }
    ["TAILMSG_AGENT", "TAILPOST_AGENT"].into_iter().find_map(|name| std::env::var(name).ok()?.parse().ok())
}

fn tracking(args: &mail::Tracking, kind: Option<&str>) -> Result<Option<Tracking>> {
    let mail::Tracking { timeout_seconds, transport, notify, legacy_request } = *args;
    if kind != Some("request")
        && (timeout_seconds.is_some() || transport.is_some() || notify || legacy_request)
    {
        return Err(Code::Usage
            .because("that option is for requests")
            .hint("use `tailpost request send`, or add --kind request"));
    }
    let timeout_seconds = timeout_seconds.unwrap_or(Tracking::DEFAULT.timeout_seconds);
    let tracking = Tracking { timeout_seconds, transport: transport.unwrap_or_default(), notify };
    Ok((kind == Some("request") && !legacy_request).then_some(tracking))
}

pub fn report(sent: &[Sent], as_list: bool, out: &mut Printer) -> Result<()> {
    let tell = |out: &mut Printer, sent: &Sent| {
        describe(out, &sent.row, as_list);
        if sent.replayed {
            say!(out, "  this is the first receipt for that key; nothing new was sent");
        }
        let is_open = sent.row.state != Delivery::Refused && sent.row.stranded().is_none();
        if let Some(request) = sent.request.as_ref().filter(|_| is_open) {
            say!(out, "  due by {}; see `tailpost request wait {}`", local(request.deadline), sent.row.id);
        }
    };
    match sent {
        [only] if !as_list => out.result(only, tell),
        _ => out.result(sent, |out, all| all.iter().for_each(|sent| tell(out, sent))),
    }
    out.flush();
    match sent.iter().find(|sent| sent.needs_daemon).map(|sent| (sent.row.state, &sent.row.to.place)) {
        Some((Delivery::Queued, _)) => {
            note("No daemon runs here. `tailpost serve` will deliver it; `tailpost outbox flush` tries once.")
        }
        Some((_, Place::Local)) => note(
            "No daemon runs here, so the wake waits for `tailpost serve`; `tailpost wake ID` runs it now.",
        ),
        Some((Delivery::Delivered, _)) => {
            note("No daemon runs here, so the files can be fetched only once `tailpost serve` does.")
        }
        _ => {}
    }
    refusal(sent).map_or(Ok(()), Err)
}

/// Says where a message stands, and whether anyone is woken. An error line may repeat a refusal's reason.
pub fn describe(out: &mut Printer, row: &OutboxRow, with_refusal: bool) {
    let OutboxRow { id, to, state, .. } = row;
    let link = match state {
        Delivery::Delivered => "to",
        Delivery::Refused => "by",
        _ => "for",
    };
    say!(out, "{id}  {state} {link} {to}");
    match (state, &row.error) {
        (Delivery::Delivered, _) if matches!(to.place, Place::Source(_)) => {}
        (Delivery::Delivered, _) if let Some(stranded) = row.stranded() => {
            say!(out, "  nobody woken: {stranded}")
        }
        (Delivery::Delivered, _) => say!(out, "  {}", waking(row.wake.as_ref(), row.wake_requested)),
        (Delivery::Queued, error) => {
            say!(out, "  it waits on disk: {}", error.as_deref().unwrap_or("no answer yet"))
        }
        (Delivery::Refused, _) if !with_refusal => {}
        (_, error) => error.iter().for_each(|error| say!(out, "  {error}")),
    }
    if row.maybe_delivered && *state != Delivery::Queued {
        say!(out, "  an earlier attempt may have arrived");
    }
}

pub fn waking(wake: Option<&intake::WakeReport>, requested: WakeLevel) -> String {
    let Some(wake) = wake else { return "this peer does not say whether anyone was woken".into() };
    match wake.effective {
        _ if wake.unknown_agent => "nobody woken: there is no such agent".into(),
        level if wake.worker && (level < WakeLevel::Now || wake.no_adapter) => "a worker takes it".into(),
        WakeLevel::Now if wake.no_adapter => "nobody woken: the agent has no wake adapter".into(),
        WakeLevel::Now => "wake granted: the agent's adapter runs now".into(),
        level if level < requested => {
            format!("nobody woken: {}", wake.reason.trim_end_matches(": nobody woken"))
        }
        WakeLevel::Batch => "nobody woken: it waits in the inbox (--wake now asks for a wake)".into(),
        WakeLevel::None => "nobody woken: it is archived, as requested".into(),
    }
}
