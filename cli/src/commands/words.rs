//! How things stand, in the words that several commands share.

use tailpost_config::{Place, WakeLevel, text};
use tailpost_node::api::outbox::{Flushed, OutboxRow};
use tailpost_node::api::outcome::Standing;
use tailpost_protocol::Result;
use tailpost_protocol::envelope::Transport;
use tailpost_protocol::outbox::Delivery;
use tailpost_protocol::wake::WakeReport;
use tailpost_protocol::work::State;
use tailpost_store::Mailbox;
use tailpost_store::request::Responded;

use crate::print::{Printer, local, note, say};

/// Says where a message stands, and whether anyone is woken. An error line may repeat a refusal's reason.
pub fn delivery(out: &mut Printer, row: &OutboxRow, with_refusal: bool) {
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
        (_, error) => {
            if let Some(error) = error {
                say!(out, "  {error}");
            }
        }
    }
    if row.maybe_delivered && *state != Delivery::Queued {
        say!(out, "  an earlier attempt may have arrived");
    }
}

pub fn waking(wake: Option<&WakeReport>, requested: WakeLevel) -> String {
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

pub fn flushed(out: &mut Printer, line: &Flushed) {
    match &line.error {
        Some(error) => say!(out, "{}: {} still queued: {error}", line.to, line.queued),
        None => say!(out, "{}: {} left the queue", line.to, text::count(line.settled, "message")),
    }
}

pub fn responded(mailbox: &Mailbox, responded: &Responded, out: &mut Printer) -> Result<()> {
    out.result(responded, |out, it| {
        let route = match (it.replayed, it.transport) {
            (true, _) => "the same result was already stored",
            (false, Transport::Pull) => "stored for the asker to collect",
            (false, Transport::Push) if it.queued => "stored, and on its way",
            (false, Transport::Push) => "delivered",
        };
        say!(out, "{}  {}{}: {route}", it.id, it.state, if it.late { " (late)" } else { "" });
    });
    if responded.transport == Transport::Pull && !mailbox.home.daemon_runs()? {
        note("No daemon runs here, so it can be collected only once `tailpost serve` does.");
    }
    Ok(())
}

/// It may come from a peer, so it can have any shape.
pub fn describe_session(session: &serde_json::Value) -> String {
    let word = |key: &str| session[key].as_str().map(|word| text::prefix(word, 60));
    format!(
        "{} session {}",
        word("runtime").unwrap_or("unknown"),
        word("display_name").or_else(|| word("id")).unwrap_or_default()
    )
}
