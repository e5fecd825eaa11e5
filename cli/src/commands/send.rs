//! `send` and `reply`.

use std::io::Read;

use tailpost_config::{Place, WakeLevel};
use tailpost_daemon::App;
use tailpost_daemon::ops::outbox::OutboxRow;
use tailpost_daemon::ops::send::{Draft, Sent, refusal};
use tailpost_mailbox::outbox::Delivery;
use tailpost_mailbox::{Code, Result, intake};

use crate::args::mail;
use crate::print::{Printer, note, say};

pub async fn send(app: &App, args: mail::Send, out: &mut Printer) -> Result<()> {
    let mut dest = args.dest;
    match (&dest.agent, &args.message.agent) {
        (Some(one), Some(other)) if one != other => {
            return Err(Code::Usage
                .because(format!("the address names the agent '{one}', but --agent names '{other}'")));
        }
        (_, agent) => dest.agent = dest.agent.or(agent.clone()),
    }
    let draft = Draft { reply_to: args.reply_to, ..draft(app, &args.text, args.message)? };
    let sent = app.send(&dest, draft).await?;
    report(&sent, matches!(dest.place, Place::Tag(_)), out)
}

pub async fn reply(app: &App, args: mail::Reply, out: &mut Printer) -> Result<()> {
    let agent = args.message.agent.clone();
    let sent = app.reply(&args.to.id, agent, args.port, draft(app, &args.text, args.message)?).await?;
    report(&[sent], false, out)
}

fn draft(app: &App, text: &str, args: mail::Message) -> Result<Draft> {
    Ok(Draft {
        text: read_text(app, text)?,
        kind: args.kind,
        wake: args.wake,
        from_agent: args.from_agent,
        reply_to: None,
    })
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
    String::from_utf8(bytes).map_err(|_| Code::Usage.because("standard input is not UTF-8 text"))
}

fn report(sent: &[Sent], as_list: bool, out: &mut Printer) -> Result<()> {
    match sent {
        [only] if !as_list => out.result(only, |out, only| describe(out, &only.row, false)),
        _ => out.result(sent, |out, all| all.iter().for_each(|sent| describe(out, &sent.row, true))),
    }
    out.flush();
    match sent.iter().find(|sent| sent.needs_daemon).map(|sent| sent.row.state) {
        Some(Delivery::Queued) => {
            note("No daemon runs here. `tailpost serve` will deliver it; `tailpost outbox flush` tries once.")
        }
        Some(_) => note(
            "No daemon runs here, so the wake waits for `tailpost serve`; `tailpost wake ID` runs it now.",
        ),
        None => {}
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
        (Delivery::Delivered, _) => say!(out, "  {}", waking(row)),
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

pub fn waking(row: &OutboxRow) -> String {
    let Some(wake) = &row.wake else { return "this peer does not say whether anyone was woken".into() };
    match wake.effective {
        WakeLevel::Now if wake.no_adapter => "nobody woken: the agent has no wake adapter".into(),
        WakeLevel::Now => "wake granted: the agent's adapter runs now".into(),
        level if level < row.wake_requested => format!("nobody woken: {}", wake.reason),
        WakeLevel::Batch => "nobody woken: it waits in the inbox (--wake now asks for a wake)".into(),
        WakeLevel::None => "nobody woken: it is archived, as requested".into(),
    }
}
