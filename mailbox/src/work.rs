//! Consuming a message.

use tailpost_config::{Config, Time};

use crate::inbox::{Message, State};
use crate::request::{Answer, Responded};
use crate::{Code, Result, Tx};

impl Tx<'_> {
    /// Consumes a message. Gives `false` if that had been done before.
    pub fn ack(&mut self, message: &Message, now: Time) -> Result<bool> {
        let id = message.id();
        if message.state == State::Response {
            return Err(Code::WrongState.because(format!("{id} is a response, which needs no ack")));
        }
        if self.incoming(message)?.is_some_and(|request| !request.progress.has_ended()) {
            return Err(Code::WrongState
                .because(format!("{id} is a tracked request, and its asker is waiting for a result"))
                .hint(format!("answer it with `tailpost request respond {id} TEXT`")));
        }
        if message.state == State::Done {
            return Ok(false);
        }
        self.move_to(message, State::Done, now)?;
        Ok(true)
    }

    /// Answers a tracked request. A final answer also consumes it.
    pub fn respond(
        &mut self,
        config: &Config,
        message: &Message,
        answer: &Answer,
        now: Time,
    ) -> Result<Responded> {
        let responded = self.answer(config, message, answer, now)?;
        if answer.state.is_final() {
            self.ack(message, now)?;
        }
        Ok(responded)
    }
}
