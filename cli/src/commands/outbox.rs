//! `outbox` and its actions.

use tailpost_config::text;
use tailpost_node::LocalNode;
use tailpost_node::api::outbox::{ListOutbox, OutboxRow};
use tailpost_node::api::page::visit_all;
use tailpost_protocol::outbox::Delivery;
use tailpost_protocol::{Code, Result};

use super::words::{self, flushed};
use crate::args::mail::{Outbox, OutboxAction};
use crate::print::{COLUMNS, Printer, preview, say};

pub async fn run(here: &LocalNode, args: Outbox, out: &mut Printer) -> Result<()> {
    match args.action {
        None => {
            let (state, limit) = (args.state, args.limit);
            let page_at = async |cursor| here.as_operator().outbox(ListOutbox { state, limit, cursor }).await;
            visit_all(page_at, |row| out.row(&row, list_row)).await?;
            out.end_rows("Nothing in the outbox.");
        }
        Some(OutboxAction::Retry { message, to }) => {
            let row = here.as_operator().retry(&message.id, to.as_ref()).await?;
            out.result(&row, |out, row| words::delivery(out, row, false));
            if row.state == Delivery::Refused {
                return Err(Code::Refused.because(format!(
                    "{} refused it again: {}",
                    row.to,
                    row.error.unwrap_or_default()
                )));
            }
        }
        Some(OutboxAction::Cancel(message)) => out
            .result(&here.as_operator().cancel(&message.id).await?, |out, row| {
                words::delivery(out, row, true)
            }),
        Some(OutboxAction::Flush) => {
            for line in here.as_operator().flush().await? {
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
    if let Some(stranded) = &row.stranded() {
        say!(out, "    {stranded}");
    }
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
