//! A result that the asker would not take, as each side learns of it.

use tailpost_config::{Config, Time};
use tailpost_protocol::outbox::{Delivery, Target};
use tailpost_protocol::request::{Direction, Request, ResultRefusal};
use tailpost_protocol::{MessageId, Result};

use crate::outbox::Entry;
use crate::{Db, Tx};

/// Our open requests to the target ?1 whose responses are expected to come by themselves.
const UNPOLLED: &str = "due_at IS NOT NULL AND direction = 'outgoing' AND poll IS NULL AND EXISTS (
    SELECT 1 FROM outbox o JOIN lines l ON l.id = o.line
    WHERE o.id = requests.id AND o.state = 'delivered' AND l.target = ?1)";

/// The refusal of a pushed result, if that is how it left the outbox.
fn refusal_of_push(entry: &Entry) -> Option<ResultRefusal> {
    let at = entry.ended_at.filter(|_| entry.state == Delivery::Refused)?;
    Some(ResultRefusal { at, reason: entry.error.clone().unwrap_or_default(), overcome: false })
}

impl Db<'_> {
    /// The outbox entry that pushes the result of a request that we have answered.
    pub fn result_entry(&self, request: &Request) -> Result<Option<Entry>> {
        match &request.progress.final_response_id {
            Some(id) if request.direction == Direction::Incoming => self.entry(id),
            _ => Ok(None),
        }
    }

    pub fn refusal(&self, request: &Request) -> Result<Option<ResultRefusal>> {
        let (noted, entry) = (request.notes.refusal.clone(), self.result_entry(request)?);
        Ok(match entry {
            Some(entry) if entry.state == Delivery::Delivered => {
                noted.map(|refusal| ResultRefusal { overcome: true, ..refusal })
            }
            entry => noted.or_else(|| refusal_of_push(&entry?)),
        })
    }

    /// Whether [`Tx::poll_again`] has anything to do.
    pub fn awaits_pushes_from(&self, target: &Target) -> Result<bool> {
        let sql = format!("SELECT 1 FROM requests INDEXED BY requests_due WHERE {UNPOLLED}");
        Ok(self.one(&sql, [target.to_string()], |_| Ok(()))?.is_some())
    }
}

impl Tx<'_> {
    /// Something from a peer was too large to take. It may have been a result, which only asking can show.
    pub fn poll_again(&mut self, target: &Target) -> Result<()> {
        self.effects.requests = true;
        let sql = format!(
            "UPDATE requests INDEXED BY requests_due SET poll = (SELECT line FROM outbox WHERE id = requests.id)
             WHERE {UNPOLLED}"
        );
        self.run(&sql, [target.to_string()]).map(drop)
    }

    /// Records that this machine could not take the result of one of its requests.
    pub fn refuse_result(&mut self, config: &Config, id: &MessageId, reason: &str, now: Time) -> Result<()> {
        let mut request = self.find_request(id.as_str(), Some(Direction::Outgoing))?;
        if request.progress.state.is_final() || !request.handle_refusal(reason, now) {
            return Ok(());
        }
        self.notify(config, &mut request, &self.find_entry(id.as_str())?, now)?;
        self.save_request(&request)
    }

    /// Records an asker's word that it could not take our result.
    pub fn result_was_refused(&mut self, id: &MessageId, reason: &str, now: Time) -> Result<()> {
        let mut request = self.find_request(id.as_str(), Some(Direction::Incoming))?;
        if request.progress.state.is_final() && request.handle_refusal(reason, now) {
            self.save_request(&request)?;
        }
        Ok(())
    }
}
