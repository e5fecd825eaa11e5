//! Queued mail that will not leave by itself, because of what has become of its addressee.

use tailpost_config::text;
use tailpost_node::link::Failure;
use tailpost_protocol::Result;
use tailpost_protocol::outbox::Target;
use tailpost_store::Mailbox;
use tailpost_store::outbox::Line;
use tailpost_tailnet::Node;

use super::Findings;

/// A store that cannot be read is another check's finding.
pub(super) fn check_addressees(mailbox: &Mailbox, found: &mut Findings) {
    for line in mailbox.read(|db| db.busy_lines()).unwrap_or_default() {
        let _ = check_addressee(mailbox, &line, found);
    }
}

fn check_addressee(mailbox: &Mailbox, line: &Line, found: &mut Findings) -> Result<()> {
    let Target::Node(id) = &line.route.target else { return Ok(()) };
    let (queued, node, successor) =
        mailbox.read(|db| Ok((db.queued_in(line.id)?, db.peer::<Node>(id)?, db.successor(id)?)))?;
    let (code, failure) = match (successor, node) {
        (Some(successor), _) => ("node_replaced", Failure::Replaced(successor.name())),
        (None, None) => ("peer_gone", Failure::Gone),
        (None, Some(node)) if node.expired => ("peer_expired", Failure::Expired),
        (None, Some(_)) => return Ok(()),
    };
    let (what, fix) = match (&failure, line.is_for_responses) {
        (Failure::Expired, true) => ("response", "log in to Tailscale there"),
        (Failure::Expired, false) => ("message", "log in to Tailscale there"),
        (_, true) => ("response", "nothing needs doing; they expire by themselves"),
        (_, false) => {
            ("message", "if it has joined anew, move each with `tailpost outbox retry ID --to MACHINE`")
        }
    };
    found.warn(code, format!("{} for {}: {failure}", text::count(queued, what), line.name), fix);
    Ok(())
}
