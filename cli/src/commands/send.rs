//! `send` and `reply`.

use std::io::Read;

use tailpost_config::{Place, WakeLevel};
use tailpost_daemon::App;
use tailpost_daemon::ops::outbox::OutboxRow;
use tailpost_daemon::ops::send::{Draft, Replied, Sent, Tracking, refusal};
use tailpost_mailbox::outbox::Delivery;
use tailpost_mailbox::{Code, Result, intake};

use crate::args::mail;
use crate::print::{Printer, local, note, say};

pub async fn send(app: &App, args: mail::Send, out: &mut Printer) -> Result<()> {
    let mut dest = args.dest;
    match (&dest.agent, &args.message.agent) {
        (Some(one), Some(other)) if one != other => {
            return Err(Code::Usage
                .because(format!("the address names the agent '{one}', but --agent names '{other}'")));
        }
        (_, agent) => dest.agent = dest.agent.or(agent.clone()),
    }
    let tracking = tracking(&args.tracking, args.message.kind.as_deref())?;
    if tracking.is_some() && args.reply_to.is_some() {
        return Err(Code::Usage.because("a tracked request cannot have --reply-to"));
    }
    let draft = Draft { reply_to: args.reply_to, tracking, ..draft(app, &args.text, args.message)? };
    let sent = app.send(&dest, draft).await?;
    report(&sent, matches!(dest.place, Place::Tag(_)), out)
}

pub async fn reply(app: &App, args: mail::Reply, out: &mut Printer) -> Result<()> {
    let agent = args.message.agent.clone();
    match app.reply(&args.to.id, agent, args.port, draft(app, &args.text, args.message)?).await? {
        Replied::Sent(sent) => report(&[*sent], false, out),
        Replied::Responded(responded) => super::request::responded(app, &responded, out),
    }
}

fn draft(app: &App, text: &str, args: mail::Message) -> Result<Draft> {
    let mail::Message { wake, kind, from_agent, files: mail::Files { files, ttl_hours }, .. } = args;
    Ok(Draft { text: read_text(app, text)?, kind, wake, from_agent, files, ttl_hours, ..Draft::default() })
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

/// The text itself, or standard input for `-`. Endless input is refused at the limit.
pub fn read_text(app: &App, text: &str) -> Result<String> {
    if text != "-" {
        return Ok(text.into());
    }
    let (config, mut bytes) = (app.config(), Vec::new());
    if std::io::stdin().take(config.max_msg_bytes as u64 + 1).read_to_end(&mut bytes)? > config.max_msg_bytes
    {
        return Err(intake::too_large(&config));
    }
    String::from_utf8(bytes).map_err(|_| {
        Code::Usage.because("standard input is not UTF-8 text").hint("send other data with --file")
    })
}

pub fn report(sent: &[Sent], as_list: bool, out: &mut Printer) -> Result<()> {
    let tell = |out: &mut Printer, sent: &Sent| {
        describe(out, &sent.row, as_list);
        if let Some(request) = sent.request.as_ref().filter(|_| sent.row.state != Delivery::Refused) {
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
        WakeLevel::Now if wake.no_adapter => "nobody woken: the agent has no wake adapter".into(),
        WakeLevel::Now => "wake granted: the agent's adapter runs now".into(),
        level if level < requested => format!("nobody woken: {}", wake.reason),
        WakeLevel::Batch => "nobody woken: it waits in the inbox (--wake now asks for a wake)".into(),
        WakeLevel::None => "nobody woken: it is archived, as requested".into(),
    }
}
