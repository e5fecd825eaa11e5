//! Writing to a source's chat, through the outbox.

use std::time::Duration;

use serde_json::{Value, json};
use tailpost_config::{AgentName, Config, Source};
use tailpost_mailbox::outbox::{Addressing, Line, LineId, Pick, Verdict, backoff};
use tailpost_mailbox::{Code, Envelope, Result, Sender};
use tokio::sync::Notify;
use tokio::time::sleep;

use super::telegram::call;
use crate::App;
use crate::ops::send::Draft;

/// In UTF-16 units, which is never fewer than Telegram counts.
const LONGEST: usize = 4096;

/// Checks that a draft may go to a source's chat, and gives its text in parts that Telegram takes.
pub(crate) fn parts(config: &Config, name: &str, draft: &Draft) -> Result<Vec<String>> {
    let source = config.sources.get(name).filter(|source| source.chat_id.is_some());
    let source = source.ok_or_else(|| {
        Code::NotFound.because(format!(
            "source:{name} is not a Telegram source with a chat_id, so nothing can be sent to it"
        ))
    })?;
    let sender =
        draft.from_agent.clone().or_else(|| config.self_agent.clone()).unwrap_or_else(AgentName::operator);
    if source.agent.as_ref() != Some(&sender) {
        return Err(Code::Forbidden
            .because(format!("@{sender} may not write to source:{name}"))
            .hint(format!("only sources.{name}.agent may")));
    }
    if !draft.files.is_empty()
        || !draft.ext.is_empty()
        || draft.tracking.is_some()
        || draft.text.trim().is_empty()
    {
        return Err(Code::Usage.because("a chat takes plain text, and nothing else"));
    }
    let (mut parts, mut rest) = (Vec::new(), draft.text.as_str());
    while !rest.is_empty() {
        let mut units = 0;
        let over = rest.char_indices().find(|(_, c)| {
            units += c.len_utf16();
            units > LONGEST
        });
        let end = over.map_or(rest.len(), |(end, _)| {
            rest[..end].rfind('\n').filter(|at| *at > end / 2).map_or(end, |at| at + 1)
        });
        parts.extend(Some(rest[..end].to_owned()).filter(|part| !part.trim().is_empty()));
        rest = &rest[end..];
    }
    Ok(parts)
}

/// Sends a line until it is empty. If it must stop, gives the least time to wait. The caller holds its lock.
pub(crate) async fn drain(app: &App, line: LineId, name: &str) -> Result<Option<Duration>> {
    loop {
        let parcels = app
            .change(move |tx, _, now| tx.take_parcels(line, &Addressing::of_chat(), &Pick::default(), now))
            .await?;
        let Some(parcel) = parcels.first() else { return Ok(None) };
        let envelope: Envelope = serde_json::from_str(&parcel.json)?;
        let (verdict, wait) = match app.source(name) {
            Ok(source) => send(app, name, &source, &envelope).await?,
            Err(gone) => (Verdict::Refused(gone.to_string()), None),
        };
        let stops = verdict.setback().is_some();
        app.record(move |tx, _, now| {
            tx.settle(line, &parcels, std::slice::from_ref(&verdict), now)?;
            tx.set_line_error(line, verdict.setback(), now)
        })
        .await?;
        if stops {
            return Ok(Some(wait.unwrap_or_default()));
        }
    }
}

/// One attempt, and the wait that Telegram has asked for.
async fn send(
    app: &App,
    name: &str,
    source: &Source,
    envelope: &Envelope,
) -> Result<(Verdict, Option<Duration>)> {
    let stranger =
        envelope.agent.as_ref().filter(|_| envelope.kind() == "greeting").and_then(|chat| chat.parse().ok());
    let chat = stranger.or(app.read(|db| db.chat_of(name, source))?);
    // No parse_mode, so the text stays text.
    let mut params = json!({"chat_id": chat, "text": envelope.text()});
    if let Some(topic) = topic_that_asked(app, name, envelope) {
        params["message_thread_id"] = topic;
    }
    let mut sent = call(app, source, "sendMessage", &params).await;
    if let Some((from, to)) = chat.zip(sent.as_ref().err().and_then(|setback| setback.moved_to))
        && stranger.is_none()
    {
        let name = name.to_owned();
        app.change(move |tx, config, now| tx.move_chat(config, &name, (from, to), now)).await?;
        params["chat_id"] = to.into();
        sent = call(app, source, "sendMessage", &params).await;
    }
    Ok(match sent {
        Ok(_) => (Verdict::Delivered(None), None),
        Err(setback) if setback.unsent || matches!(setback.status, Some(401 | 404)) => {
            (Verdict::Later(setback.error), None)
        }
        Err(setback) => (Verdict::of_failure(setback.status.unwrap_or(500), setback.error), setback.wait),
    })
}

fn topic_that_asked(app: &App, name: &str, reply: &Envelope) -> Option<Value> {
    let asked = app.read(|db| reply.reply_to.as_ref().map_or(Ok(None), |id| db.message(id))).ok()??;
    let is_from_this_chat = matches!(&asked.sender, Sender::Source(source) if source == name);
    asked.envelope.ext.filter(|_| is_from_this_chat)?.origin?.get("topic").cloned()
}

/// The daemon's courier for a chat's line.
pub(crate) async fn carry(app: &App, line: &Line, name: &str, kick: &Notify) -> Result<()> {
    let _only_one = crate::courier::take_over(app, line.id).await;
    let mut failures = 0;
    while let Some(wait) = drain(app, line.id, name).await? {
        failures += 1;
        // Not even a flush may cut short what Telegram has asked for.
        sleep(wait).await;
        let _ = tokio::time::timeout(backoff(failures, None, rand::random()), kick.notified()).await;
    }
    Ok(())
}
