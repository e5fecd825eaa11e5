//! `send` and `reply`.

use serde::Serialize;
use tailpost_config::{Dest, Place};
use tailpost_node::LocalNode;
use tailpost_node::api::await_work::Waited;
use tailpost_node::api::draft::{Draft, Tracking};
use tailpost_node::api::send::{Replied, Reply, SendError, SendMessage, Sent, Until, Wait};
use tailpost_protocol::outbox::Delivery;
use tailpost_protocol::{Code, Result};
use tailpost_store::Mailbox;

use super::environment::{self, token_for};
use super::input::{read_content, read_json};
use super::words;
use crate::args::mail;
use crate::print::{Printer, local, note, say};

/// What `send --wait` prints.
#[derive(Serialize)]
struct Followed {
    #[serde(flatten)]
    sent: Sent,
    wait: Waited,
}

pub async fn send(here: &LocalNode, args: mail::Send, as_request: bool, out: &mut Printer) -> Result<()> {
    let api = environment::api(here);
    let (to, text) = address(here, &args).await?;
    let as_list = matches!(to.place, Place::Tag(_));
    let until = args.until.iter().copied().min().unwrap_or(Until::InvokeExit);
    let wait = args.wait.then_some(Wait { until, timeout: args.timeout });
    let mail::Tracking { timeout_seconds, transport, notify, legacy_request } = args.tracking;
    let tracking = Tracking { timeout_seconds, transport, notify, legacy_request };
    let message =
        SendMessage { to, draft: draft(here, &text, args.message)?, reply_to: args.reply_to, tracking, wait };
    // A program is given the id only after the wait, so a signal must not end the command without it.
    let interrupted = (args.wait && !out.is_text()).then(crate::signals::interruption).transpose()?;
    let sent = if as_request { api.request(message).await } else { api.send(message).await };
    let (mut sent, wait) = match (sent, wait) {
        (Ok(mut sent), Some(wait)) => (sent.remove(0), wait),
        (sent, _) => return report(sent, as_list, out),
    };

    if out.is_text() {
        words::delivery(out, &sent.row, false);
        out.flush();
    }
    let waited = tokio::select! {
        waited = api.await_sent(&sent, wait) => waited,
        Some(()) = async { interrupted?.await; Some(()) } => {
            Err(Code::Timeout.because("the wait was interrupted"))
        }
    };
    let failure = match &waited {
        Ok(waited) => waited.failure.clone(),
        Err(error) => Some(error.clone().reworded(format!("{error}; {} stays sent", sent.row.id))),
    };
    let was_told = sent.row.stranded().is_some();
    sent.row = api.sent_row(&sent.row.id)?;
    out.result(&Followed { sent, wait: waited.unwrap_or_default() }, |out, it| {
        if let Some(stranded) = it.sent.row.stranded().filter(|_| !was_told) {
            say!(out, "  {stranded}");
        }
        describe_wait(out, &it.wait);
    });
    failure.map_or(Ok(()), Err)
}

/// Sorts out `[DEST] [TEXT]`, and finds the agent.
async fn address(here: &LocalNode, args: &mail::Send) -> Result<(Dest, String)> {
    let names_agent = args.message.agent.is_some() || args.role.is_some();
    let has_title = args.message.title.is_some();
    let (mut dest, text): (Dest, _) = match (&args.dest, &args.text) {
        (Some(dest), Some(text)) => (dest.parse()?, text.clone()),
        (Some(only), None) if names_agent => match only.parse::<Dest>() {
            // With a title either may have been left out, so it is the address only if it names a machine.
            Ok(dest)
                if has_title
                    && (!matches!(dest.place, Place::Host(_)) || here.is_local(&dest).await.is_ok()) =>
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
        Some(role) => Some(here.as_operator().agent_in_role(&dest, role).await?),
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
    if let Some(until) = &waited.satisfied {
        say!(out, "  reached {until}");
    }
    if let Some(work) = &waited.work {
        say!(out, "  {}", words::summary(work));
        if let Some(outcome) = &work.outcome {
            out.quote(&outcome.text);
        }
    }
    if let Some(view) = &waited.request {
        say!(out, "  {}", view.state);
        if let Some(answer) = &view.answer() {
            out.quote(answer.text());
        }
    }
}

pub async fn reply(here: &LocalNode, args: mail::Reply, out: &mut Printer) -> Result<()> {
    let (agent, token) = (args.message.agent.clone(), token_for(&args.to.id, args.token));
    let reply = Reply {
        id: args.to.id,
        draft: draft(here, &args.text, args.message)?,
        agent,
        port: args.port,
        token,
    };
    match environment::api(here).reply(reply).await {
        Ok(Replied::Responded(responded)) => words::responded(here, &responded, out),
        Ok(Replied::Sent(sent)) => report(Ok(vec![*sent]), false, out),
        Err(error) => report(Err(error), false, out),
    }
}

fn draft(mailbox: &Mailbox, text: &str, args: mail::Message) -> Result<Draft> {
    let mail::Message {
        wake, kind, from_agent, title, tags, files: mail::Files { files, ttl_hours }, ..
    } = args;
    super::warn_of_unknown(mailbox, from_agent.as_ref());

    let payload = args.payload.map(|payload| read_json(mailbox, "--payload", &payload)).transpose()?;
    let keep_first = args.on_conflict.as_deref() == Some("keep");
    Ok(Draft {
        text: read_content(mailbox, text)?,
        kind,
        wake,
        from_agent,
        title,
        payload,
        tags,
        files,
        ttl_hours,
        key: args.request_key,
        keep_first,
    })
}

pub fn report(sent: Result<Vec<Sent>, SendError>, as_list: bool, out: &mut Printer) -> Result<()> {
    let (sent, failure) = match sent {
        Ok(sent) => (sent, None),
        Err(SendError::NotDelivered { error, sent }) => (sent, Some(error)),
        Err(SendError::NotStored(error)) => return Err(error),
    };
    let sent = sent.as_slice();
    let tell = |out: &mut Printer, sent: &Sent| {
        words::delivery(out, &sent.row, as_list);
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
        _ => out.result(sent, |out, all| {
            for sent in all {
                tell(out, sent);
            }
        }),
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
    failure.map_or(Ok(()), Err)
}
