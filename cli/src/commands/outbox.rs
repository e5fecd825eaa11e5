//! `outbox` and its actions.

use tailpost_config::text;
use tailpost_daemon::App;
use tailpost_daemon::ops::outbox::{Flushed, OutboxRow};
use tailpost_mailbox::outbox::Delivery;
use tailpost_mailbox::{Code, Result};

use super::send::describe;
use crate::args::mail::{Outbox, OutboxAction};
use crate::print::{COLUMNS, Printer, preview, say};

pub async fn run(app: &App, args: Outbox, out: &mut Printer) -> Result<()> {
    match args.action {
        None => {
            app.list_outbox(args.state, args.limit, |row| out.row(&row, list_row))?;
            out.end_rows("Nothing in the outbox.");
        }
        Some(OutboxAction::Retry { message, to }) => {
            let row = match to {
                Some(host) => app.retry_to(&message.id, &host).await?,
                None => app.retry(&message.id).await?,
            };
            out.result(&row, |out, row| describe(out, row, false));
            if row.state == Delivery::Refused {
                return Err(Code::Refused.because(format!(
                    "{} refused it again: {}",
                    row.to,
                    row.error.unwrap_or_default()
                )));
            }
        }
        Some(OutboxAction::Cancel(message)) => {
            out.result(&app.cancel(&message.id).await?, |out, row| describe(out, row, true))
        }
        Some(OutboxAction::Flush) => {
            for line in app.flush().await? {
                out.row(&line, flushed);
            }
            out.end_rows("Nothing is queued.");
        }
    }
    Ok(())
}

fn list_row(out: &mut Printer, row: &OutboxRow) {
    say!(out, "{}  {:<9}  {}", row.id, row.state, row.to);
    say!(out, "    {}", preview(&row.text_preview, COLUMNS - 4));
    row.stranded().iter().for_each(|stranded| say!(out, "    {stranded}"));
    if row.files_lapsed {
        say!(out, "    the offer of its files has lapsed, with no sign that they were fetched");
    }
    let doubt = if row.maybe_delivered { "; it may have arrived" } else { "" };
    match &row.error {
        Some(error) if row.attempts == 0 => say!(out, "    {error}"),
        Some(error) => say!(out, "    {}{doubt}: {error}", text::count(row.attempts, "attempt")),
        None if row.maybe_delivered => say!(out, "    it may have arrived"),
        None => {}
    }
}

pub fn flushed(out: &mut Printer, line: &Flushed) {
    match &line.error {
        Some(error) => say!(out, "{}: {} still queued: {error}", line.to, line.queued),
        None => say!(out, "{}: {} left the queue", line.to, text::count(line.settled, "message")),
    }
}
