//! What must hold of a whole exchange, whatever the link does.

use std::collections::BTreeMap;
use std::time::Duration;

use tailpost_protocol::envelope::{Asking, RequestState, Transport};
use tailpost_protocol::outbox::Delivery;
use tailpost_protocol::request::Direction;
use tailpost_protocol::work::{Authority, State};
use tailpost_protocol::{Envelope, MessageId, Result};

use super::link::{LossyLink, Weather};
use super::{A, B, World, for_seeds};
use crate::inbox::Filter;
use crate::outbox::{Entry, Letter};
use crate::request::{Answer, View};

const SEEDS: u64 = 100;

impl World<'_> {
    /// Every fault at once, each to a random degree.
    fn storm(&mut self) {
        let start = self.now + self.dice.up_to(Duration::from_secs(10));
        self.link.weather = Weather {
            calls_lost: self.dice.below(40),
            replies_lost: self.dice.below(40),
            duplicated: self.dice.below(40),
            turned_away: self.dice.below(30),
            delayed: self.dice.below(30),
            partition: Some(start..start + self.dice.up_to(Duration::from_secs(40))),
            blocked: self.link.weather.blocked,
        };
    }

    /// Lets every copy that is still under way arrive.
    fn let_stragglers_in(&mut self) -> Result<()> {
        self.run_for(LossyLink::LONGEST_DELAY * 2)
    }

    fn post(&mut self, from: usize, letter: Letter) -> Result<MessageId> {
        let side = &mut self.sides[from];
        Ok(side.tx.post(side.config, &side.route, letter, self.now)?.envelope.id)
    }

    fn send(&mut self, from: usize, text: &str) -> Result<MessageId> {
        self.post(from, Envelope { text: Some(text.into()), ..Envelope::new(self.now) }.into())
    }

    /// A asks B, and wants to be told how it ends.
    fn ask(&mut self, transport: Transport, timeout_seconds: u32) -> Result<MessageId> {
        let asking = Asking {
            timeout_seconds,
            reply_port: self.sides[A].config.port,
            transport: (transport == Transport::Pull).then_some(transport),
            uploads: None,
        };
        let envelope =
            Envelope { kind: Some("request".into()), request: Some(asking), ..Envelope::new(self.now) };
        self.post(A, Letter { envelope, files: None, notify: true })
    }

    fn respond(&mut self, id: &MessageId, state: RequestState, text: &str) -> Result<MessageId> {
        let side = &mut self.sides[B];
        let message = side.tx.find_message(id.as_str())?;
        let said = side.tx.say(
            side.config,
            &message,
            &Authority::Token(None),
            &Answer::new(state, text),
            self.now,
        )?;
        Ok(said.expect("a request is responded to").response_id)
    }

    fn has(&self, side: usize, id: &MessageId) -> Result<bool> {
        Ok(self.sides[side].tx.message(id)?.is_some())
    }

    fn entry(&self, side: usize, id: &MessageId) -> Result<Entry> {
        self.sides[side].tx.find_entry(id.as_str())
    }

    fn view(&self, side: usize, id: &MessageId) -> Result<View> {
        let direction = if side == A { Direction::Outgoing } else { Direction::Incoming };
        let tx = &self.sides[side].tx;
        tx.view(tx.find_request(id.as_str(), Some(direction))?, self.now)
    }

    fn outboxes_are_empty(&self) -> Result<bool> {
        Ok(self.sides[A].tx.busy_lines()?.is_empty() && self.sides[B].tx.busy_lines()?.is_empty())
    }

    /// The texts in an inbox, in order.
    fn texts(&mut self, side: usize) -> Result<Vec<String>> {
        let tx = &mut self.sides[side].tx;
        tx.flush()?;
        let page = tx.inbox_page(&Filter { agent: None, states: State::LISTED.into() }, 0, 100)?;
        Ok(page.iter().map(|message| message.envelope.text().into()).collect())
    }

    /// The endings that A's agent has been told of, in order.
    fn notices(&mut self, id: &MessageId) -> Result<Vec<String>> {
        let (before, after) = (format!("Request {id} to {}: ", self.entry(A, id)?.line.name), ". See ");
        let ending = |text: &String| Some(text.strip_prefix(&before)?.split_once(after)?.0.to_owned());
        Ok(self.texts(A)?.iter().filter_map(ending).collect())
    }

    fn assert_both_have_the_result(
        &self,
        id: &MessageId,
        result: &MessageId,
        state: RequestState,
    ) -> Result<()> {
        let (asker, answerer) = (self.view(A, id)?, self.view(B, id)?);
        for view in [&asker, &answerer] {
            assert_eq!((view.state, view.final_response_id.as_ref()), (state, Some(result)));
            assert_eq!(view.answer().unwrap().text(), "the result");
        }
        assert_eq!((asker.seq, asker.final_at, asker.late), (answerer.seq, answerer.final_at, answerer.late));
        assert_eq!(self.entry(A, id)?.state, Delivery::Delivered);
        assert!(self.sides[A].tx.polled_lines()?.is_empty());
        assert_eq!(self.sides[A].tx.census()?.open_requests_outgoing, 0);
        Ok(())
    }
}

#[test]
fn mail_arrives_once_and_in_order() {
    let mut repeated = 0;
    for_seeds(SEEDS, "7d", |world| {
        world.storm();
        let mut sent = [Vec::new(), Vec::new()];
        for number in 0..8 {
            let from = if world.dice.chance(70) { A } else { B };
            sent[from].push((world.send(from, &number.to_string())?, number.to_string()));
            world.dawdle(Duration::from_secs(3))?;
        }
        world.run_until(|world| world.outboxes_are_empty())?;
        world.let_stragglers_in()?;
        for (from, to) in [(A, B), (B, A)] {
            let (ids, texts): (Vec<_>, Vec<_>) = std::mem::take(&mut sent[from]).into_iter().unzip();
            assert_eq!(world.texts(to)?, texts);
            for id in ids {
                let entry = world.entry(from, &id)?;
                assert_eq!(entry.state, Delivery::Delivered);
                repeated += u64::from(entry.attempts > 1);
            }
        }
        Ok(())
    });
    assert!(repeated > SEEDS, "only {repeated} took a second attempt, which proves little");
}

fn both_sides_agree_on_the_result(transport: Transport) {
    for_seeds(SEEDS, "7d", |world| {
        world.link.weather.blocked = world.dice.chance(50).then_some(B);
        world.storm();
        let id = world.ask(transport, 86_400)?;
        world.run_until(|world| world.has(B, &id))?;
        world.dawdle(Duration::from_secs(3))?;
        world.respond(&id, RequestState::Running, "on it")?;
        world.dawdle(Duration::from_secs(3))?;
        let state = if world.dice.chance(50) { RequestState::Completed } else { RequestState::Failed };
        let result = world.respond(&id, state, "the result")?;
        world.run_until(|world| world.has(A, &result))?;
        world.let_stragglers_in()?;
        world.assert_both_have_the_result(&id, &result, state)?;
        assert_eq!(world.notices(&id)?, [state.to_string()]);
        assert_eq!(world.texts(B)?.len(), 1);
        Ok(())
    });
}

#[test]
fn a_push_request_ends_with_both_sides_agreeing() {
    both_sides_agree_on_the_result(Transport::Push);
}

#[test]
fn a_pull_request_ends_with_both_sides_agreeing() {
    both_sides_agree_on_the_result(Transport::Pull);
}

#[test]
fn a_timeout_gives_way_to_a_late_result() {
    for_seeds(SEEDS, "7d", |world| {
        let transport = if world.dice.chance(50) { Transport::Push } else { Transport::Pull };
        let id = world.ask(transport, 20)?;
        world.run_until(|world| world.has(B, &id))?;
        // The way back may close after the receipt has come by it.
        world.dawdle(Duration::from_millis(200))?;
        world.link.weather.blocked = world.dice.chance(50).then_some(B);
        world.storm();
        world.run_until(|world| Ok(world.view(A, &id)?.timeout_persisted))?;
        let view = world.view(A, &id)?;
        assert!(world.now >= view.deadline && !view.outcome_known && !view.never_ran);
        world.dawdle(Duration::from_secs(10))?;
        let result = world.respond(&id, RequestState::Completed, "the result")?;
        world.run_until(|world| world.has(A, &result))?;
        world.let_stragglers_in()?;
        world.assert_both_have_the_result(&id, &result, RequestState::Completed)?;
        assert!(world.view(A, &id)?.late);
        assert_eq!(world.notices(&id)?, ["timed out, and its outcome is unknown", "completed"]);
        Ok(())
    });
}

#[test]
fn never_arrived_is_said_only_when_it_is_true() {
    let mut seen = BTreeMap::new();
    for_seeds(SEEDS, "8s", |world| {
        world.storm();
        world.link.weather.replies_lost += 30;
        world.link.weather.turned_away += 20;
        let mut ids = Vec::new();
        for _ in 0..5 {
            ids.push(match world.dice.below(4) {
                0 => world.ask(Transport::Push, 8)?,
                1 => world.ask(Transport::Pull, 8)?,
                _ => world.send(A, "mail")?,
            });
            world.dawdle(Duration::from_secs(5))?;
        }
        world.run_until(|world| world.outboxes_are_empty())?;
        world.let_stragglers_in()?;
        for id in ids {
            let (entry, has_arrived) = (world.entry(A, &id)?, world.has(B, &id)?);
            let claim = match entry.state {
                Delivery::Delivered => "delivered",
                _ if entry.never_arrived() => "never arrived",
                _ => "in doubt",
            };
            if entry.envelope.request.is_some() {
                let was_told = world.notices(&id)?.iter().any(|ending| ending.starts_with("never ran"));
                assert_eq!(
                    (was_told, world.view(A, &id)?.never_ran),
                    (entry.never_arrived(), entry.never_arrived())
                );
            }
            assert!(
                !matches!((claim, has_arrived), ("delivered", false) | ("never arrived", true)),
                "{entry:?}"
            );
            *seen.entry((claim, has_arrived)).or_insert(0) += 1;
        }
        Ok(())
    });
    assert!(seen.len() == 4 && seen.values().all(|count| *count >= 10), "this proves little: {seen:?}");
}
