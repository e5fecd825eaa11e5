//! The duty to run an agent's adapter for one message. Pure; the time is an argument.

use std::time::Duration;

use tailpost_config::wake::PeerCap;
use tailpost_config::{Adapter, AgentName, Config, Time, WakeLevel, access};

use super::model::{Wake, WakeOutcome, WakeState};
use super::rate::RATE_WINDOW;
use crate::Sender;
use crate::deadline::Due;
use crate::work::State;

/// The longest wait for a bridge whose program is away.
const LONGEST_WAIT: Duration = Duration::from_mins(1);
/// How long a handed-over wake is looked for.
const SOUGHT_FOR: Duration = Duration::from_hours(24);

/// A wake and its bookkeeping.
///
/// When it is due, call [`Self::handle_turn`]. If that says to run the adapter, give the result to
/// [`Self::handle_outcome`]. What a bridge has only enqueued then gets [`Self::handle_look`] until it is seen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WakeDuty {
    pub wake: Wake,
    pub tries_left: i64,
    /// A person has asked for it, which outweighs the policy.
    pub by_hand: bool,
    pub due: Due,
    /// It is due when quiet hours end, so not even an open session may have it sooner.
    pub waits_out_quiet: bool,
}

/// How a wake's message stands when its turn comes.
#[derive(Clone, Copy, Debug)]
pub struct WakeFacts<'a> {
    pub state: State,
    pub sender: &'a Sender,
    pub agent: Option<&'a AgentName>,
    pub kind: &'a str,
    /// It is a request whose deadline keeps it from being handed out.
    pub is_out_of_time: bool,
    /// Only a wake that is asked for by hand goes by this.
    pub is_finished_request: bool,
    /// When the rate limit lets its sender wake this agent.
    pub next_grant: Due,
}

/// What a wake's turn has come to.
#[derive(Debug, PartialEq)]
pub enum WakeTurn<'a> {
    Run(&'a Adapter),
    /// It was deferred and now runs, so it takes a grant, and stands for the others that wait for this adapter.
    CatchUp(&'a Adapter),
    StillDeferred,
    /// It does not run, and its state and error say why.
    Withheld,
}

impl WakeDuty {
    pub fn is_owed(&self) -> bool {
        matches!(self.wake.state, WakeState::Due | WakeState::Retry | WakeState::Deferred)
    }

    /// Judges an owed wake by the config as it is now, which may have changed since the arrival.
    pub fn handle_turn<'a>(&mut self, config: &'a Config, facts: &WakeFacts<'_>, now: Time) -> WakeTurn<'a> {
        if let Some(why) = self.reason_to_skip(config, facts) {
            self.handle_skip(&why, now);
            return WakeTurn::Withheld;
        }
        let Some(adapter) = config.adapter_for_kind(facts.agent, facts.kind) else {
            self.settle(WakeState::Failed, Some("the agent no longer has a wake adapter"), now, now);
            return WakeTurn::Withheld;
        };
        let was_deferred = self.wake.state == WakeState::Deferred;
        if was_deferred && self.handle_deferral(config, facts.next_grant, now) > now {
            return WakeTurn::StillDeferred;
        }
        // It was granted before they began, and has waited for a daemon or a retry.
        if let Some(quiet) = config.quiet_hours.as_ref().filter(|quiet| !self.by_hand && quiet.contains(now))
        {
            self.settle(WakeState::Retry, Some("quiet hours"), quiet.over_at(now), now);
            self.waits_out_quiet = true;
            return WakeTurn::Withheld;
        }
        self.wake.state = WakeState::Running;
        self.wake.adapter = adapter.kind().into();
        self.wake.attempts = self.wake.attempts.saturating_add(1);
        self.wake.at = now;
        self.tries_left -= 1;
        if was_deferred { WakeTurn::CatchUp(adapter) } else { WakeTurn::Run(adapter) }
    }

    /// Puts it off until the rate limit and quiet hours allow it, and gives that time.
    pub fn handle_deferral(&mut self, config: &Config, next_grant: Due, now: Time) -> Time {
        let allowed = next_grant.time().map_or(now + RATE_WINDOW, |at| at.max(now));
        let at = config.quiet_hours.as_ref().map_or(allowed, |quiet| quiet.over_at(allowed));
        self.wake.state = WakeState::Deferred;
        self.due = Due::At(at);
        at
    }

    pub fn handle_skip(&mut self, why: &str, now: Time) {
        self.settle(WakeState::Skipped, Some(why), now, now);
    }

    /// The adapter has ended.
    pub fn handle_outcome(&mut self, config: &Config, outcome: &WakeOutcome, now: Time) {
        let backoff = config.wake_backoff(self.wake.attempts);
        match outcome {
            WakeOutcome::Delivered => self.settle(WakeState::Delivered, None, now, now),
            WakeOutcome::Enqueued(receipt) => {
                self.wake.receipt = Some(receipt.clone());
                self.settle(WakeState::Enqueued, None, now, now);
            }
            WakeOutcome::Later(why) => {
                self.tries_left += 1;
                self.settle(WakeState::Retry, Some(why), now + backoff.min(LONGEST_WAIT), now);
            }
            WakeOutcome::Uncertain(why) => self.settle(WakeState::Uncertain, Some(why), now, now),
            WakeOutcome::Failed { error, .. } if self.tries_left <= 0 => {
                self.settle(WakeState::Failed, Some(error), now, now);
            }
            WakeOutcome::Failed { error, wait } => {
                let wait = backoff.max(wait.unwrap_or_default()).min(RATE_WINDOW);
                self.settle(WakeState::Retry, Some(error), now + wait, now);
            }
        }
    }

    /// The daemon has died under the adapter, which may have run.
    pub fn handle_crash(&mut self, now: Time) {
        self.settle(WakeState::Uncertain, Some("the daemon stopped while the adapter ran"), now, now);
    }

    /// Whether a bridge may yet see it arrive.
    pub fn is_sought(&self) -> bool {
        matches!(self.wake.state, WakeState::Enqueued | WakeState::Uncertain)
    }

    /// One look at its target for a wake that is sought. Looks grow rarer, and end after a day.
    pub fn handle_look(&mut self, seen: bool, now: Time) {
        let age = now.since(self.wake.at);
        if seen {
            self.settle(WakeState::Delivered, None, now, now);
        } else if age < SOUGHT_FOR {
            self.due = Due::At(now + (age / 2).clamp(Duration::from_millis(200), Duration::from_mins(5)));
        } else {
            self.due = Due::Never;
        }
    }

    fn reason_to_skip(&self, config: &Config, facts: &WakeFacts<'_>) -> Option<String> {
        if self.by_hand {
            if facts.is_finished_request {
                return Some("the request was finished".into());
            }
        } else if facts.state != State::Ready {
            return Some(format!("it was already {}", facts.state));
        } else if facts.is_out_of_time {
            return Some("the request was overdue".into());
        } else if facts.is_refused(config) {
            return Some("the access policy now refuses its sender".into());
        } else if facts.is_capped(config) {
            return Some("the wake rules no longer allow it".into());
        }
        (self.wake.state == WakeState::Deferred && !config.wake_policy.catch_up)
            .then(|| "catch_up has been switched off".into())
    }

    fn settle(&mut self, state: WakeState, error: Option<&str>, due_at: Time, now: Time) {
        self.wake.state = state;
        self.wake.error = error.map(Into::into);
        self.wake.at = now;
        self.due = Due::At(due_at);
        self.waits_out_quiet = false;
    }
}

impl WakeFacts<'_> {
    fn is_refused(&self, config: &Config) -> bool {
        self.sender.peer().is_some_and(|peer| {
            access::admit(config, peer).is_err() || access::accept(config, peer, self.agent).is_err()
        })
    }

    /// Whether the sender's or the agent's cap is below `now`.
    fn is_capped(&self, config: &Config) -> bool {
        let peer = self.sender.peer().map(|peer| PeerCap::of(config, peer).max);
        let agent = config.agent(self.agent).wake_max;
        peer.into_iter().chain(agent).any(|max| max < WakeLevel::Now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 2027-01-02T15:21:36Z.
    const NOW: Time = Time::from_millis(1_798_903_296_000);
    const READY: WakeFacts<'static> = WakeFacts {
        state: State::Ready,
        sender: &Sender::Local,
        agent: None,
        kind: "text",
        is_out_of_time: false,
        is_finished_request: false,
        next_grant: Due::Now,
    };

    fn config(more: &str) -> Config {
        Config::parse(&format!(r#"{{"wake_adapter": {{"type": "exec", "argv": ["true"]}} {more}}}"#)).unwrap()
    }

    fn duty(state: WakeState) -> WakeDuty {
        let wake = Wake { state, adapter: "exec".into(), attempts: 0, at: NOW, error: None, receipt: None };
        WakeDuty { wake, tries_left: 2, by_hand: false, due: Due::Now, waits_out_quiet: false }
    }

    #[test]
    fn only_a_failure_uses_up_a_try() {
        let (config, mut duty) = (config(""), duty(WakeState::Due));
        for (outcome, state) in [
            (WakeOutcome::failed("no"), WakeState::Retry),
            (WakeOutcome::Later("away".into()), WakeState::Retry),
            (WakeOutcome::failed("no"), WakeState::Failed),
        ] {
            assert!(matches!(duty.handle_turn(&config, &READY, NOW), WakeTurn::Run(_)));
            duty.handle_outcome(&config, &outcome, NOW);
            assert_eq!(duty.wake.state, state);
        }
        assert_eq!(duty.wake.attempts, 3);
    }

    #[test]
    fn a_person_outweighs_all_but_a_finished_request() {
        let (config, done) = (config(""), WakeFacts { state: State::Done, ..READY });
        let after = |by_hand, facts| {
            let mut duty = WakeDuty { by_hand, ..duty(WakeState::Due) };
            duty.handle_turn(&config, &facts, NOW);
            duty.wake.state
        };
        assert_eq!(after(false, done), WakeState::Skipped);
        assert_eq!(after(true, done), WakeState::Running);
        assert_eq!(after(true, WakeFacts { is_finished_request: true, ..done }), WakeState::Skipped);
    }

    #[test]
    fn a_granted_wake_waits_out_quiet_hours() {
        let config = config(r#", "quiet_hours": {"start": "15:00", "end": "16:00", "tz": "UTC"}"#);
        let (mut duty, end) = (duty(WakeState::Due), "2027-01-02T16:00:00Z".parse().unwrap());
        assert_eq!(duty.handle_turn(&config, &READY, NOW), WakeTurn::Withheld);
        assert_eq!((duty.due, duty.waits_out_quiet, duty.tries_left), (Due::At(end), true, 2));
        assert!(matches!(duty.handle_turn(&config, &READY, end), WakeTurn::Run(_)));
        duty.handle_outcome(&config, &WakeOutcome::failed("quiet hours"), end);
        assert!(!duty.waits_out_quiet);
    }

    #[test]
    fn a_deferred_wake_catches_up_when_the_rate_allows() {
        let config = config(r#", "wake_policy": {"catch_up": true}"#);
        let (mut duty, later) = (duty(WakeState::Deferred), NOW + Duration::from_mins(5));
        let facts = WakeFacts { next_grant: Due::At(later), ..READY };
        assert_eq!(duty.handle_turn(&config, &facts, NOW), WakeTurn::StillDeferred);
        assert_eq!(duty.due, Due::At(later));
        assert!(matches!(duty.handle_turn(&config, &facts, later), WakeTurn::CatchUp(_)));
    }

    #[test]
    fn looks_grow_rarer_and_end() {
        let mut duty = duty(WakeState::Enqueued);
        duty.handle_look(false, NOW + Duration::from_secs(10));
        assert_eq!(duty.due, Due::At(NOW + Duration::from_secs(15)));
        duty.handle_look(false, NOW + SOUGHT_FOR);
        assert_eq!((duty.due, duty.wake.state), (Due::Never, WakeState::Enqueued));
    }
}
