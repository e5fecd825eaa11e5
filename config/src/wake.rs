//! How far a message may disturb its agent.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{AgentName, Config, Principal, Rule, Time, WakeLevel};

/// How a message's agent was found.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::EnumString,
    strum::IntoStaticStr,
    JsonSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum AgentStatus {
    /// The sender named none.
    Default,
    Known,
    Unknown,
}

/// The agent that a message is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recipient {
    /// `None` when the sender named none and there is no default agent.
    pub agent: Option<AgentName>,
    pub status: AgentStatus,
}

impl Recipient {
    pub fn find(config: &Config, named: Option<AgentName>) -> Self {
        match named {
            None => Self { agent: config.default_agent.clone(), status: AgentStatus::Default },
            Some(name) if config.knows(&name) => Self { agent: Some(name), status: AgentStatus::Known },
            unknown => Self { agent: unknown, status: AgentStatus::Unknown },
        }
    }
}

/// The most that one sender may ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerCap<'a> {
    pub max: WakeLevel,
    /// The rule that set it, unless it is `default_max`.
    pub rule: Option<&'a Rule>,
}

impl<'a> PeerCap<'a> {
    /// For senders that `wake_policy` does not judge: this machine's own.
    pub const UNCAPPED: Self = Self { max: WakeLevel::Now, rule: None };

    pub fn of(config: &'a Config, peer: &Principal) -> Self {
        Self::at(config, Self::place(config, peer))
    }

    /// Where the first rule that matches stands, in file order.
    pub fn place(config: &Config, peer: &Principal) -> Option<usize> {
        config.wake_policy.peers.keys().position(|rule| rule.grants(peer).is_ok())
    }

    pub fn at(config: &'a Config, place: Option<usize>) -> Self {
        match place.and_then(|place| config.wake_policy.peers.get_index(place)) {
            Some((rule, max)) => Self { max: *max, rule: Some(rule) },
            None => Self { max: config.wake_policy.default_max, rule: None },
        }
    }
}

/// The level that a message was given, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Decision {
    pub requested: WakeLevel,
    pub effective: WakeLevel,
    pub reason: Cow<'static, str>,
    /// Set if the sender was entitled to the wake, and only its timing was wrong.
    #[serde(skip)]
    pub held_back: Option<HeldBack>,
}

/// What has kept a message from waking its agent for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum HeldBack {
    QuietHours,
    RateLimit,
}

impl Decision {
    pub const AS_REQUESTED: &str = "as requested";

    pub fn as_requested(level: WakeLevel) -> Self {
        Self { requested: level, effective: level, reason: Self::AS_REQUESTED.into(), held_back: None }
    }

    /// Takes every step but the rate limit, whose count is in the store: see [`Self::rate_limit`].
    pub fn new(config: &Config, cap: PeerCap<'_>, to: &Recipient, requested: WakeLevel, now: Time) -> Self {
        let mut wake = Self::as_requested(requested);
        wake.lower(cap.max, || format!("capped by wake_policy (max {})", cap.max));
        if let Some(name) = &to.agent {
            if let Some(max) = config.agents.get(name).and_then(|agent| agent.wake_max) {
                wake.lower(max, || format!("capped by agents[{name}].wake_max ({max})"));
            }
            if to.status == AgentStatus::Unknown {
                wake.lower(WakeLevel::Batch, || format!("unknown agent '{name}': nobody woken"));
            }
        }
        if wake.effective == WakeLevel::Now && config.quiet_hours.as_ref().is_some_and(|q| q.contains(now)) {
            wake.hold_back(HeldBack::QuietHours, || "quiet hours".into());
        }
        wake
    }

    /// The last step, for a sender that has spent its `per_hour` wakes of this agent.
    pub fn rate_limit(&mut self, per_hour: u32) {
        self.hold_back(HeldBack::RateLimit, || format!("rate limit ({per_hour} now/hour)"));
    }

    fn hold_back(&mut self, by: HeldBack, step: impl FnOnce() -> String) {
        if self.effective == WakeLevel::Now {
            self.lower(WakeLevel::Batch, step);
            self.held_back = Some(by);
        }
    }

    /// Whether the sender was entitled to this wake, and only its timing was wrong.
    pub fn was_held_back(&self) -> bool {
        self.held_back.is_some()
    }

    /// Lowers the level to `max`, and records the step if that changed it.
    pub fn lower(&mut self, max: WakeLevel, step: impl FnOnce() -> String) {
        if self.effective > max {
            let first = self.effective == self.requested;
            self.reason = if first { step() } else { format!("{}; {}", self.reason, step()) }.into();
            self.effective = max;
            self.held_back = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Membership;

    fn decide(config: &str, agent: &str) -> (WakeLevel, String) {
        let config = Config::parse(config).unwrap();
        let peer = Principal::sample("ci.x.ts.net", Membership::Member, "tagged-devices", &["tag:ci"]);
        let to = Recipient::find(&config, agent.parse().ok());
        let noon = "2027-01-02T12:00:00Z".parse().unwrap();
        let wake = Decision::new(&config, PeerCap::of(&config, &peer), &to, WakeLevel::Now, noon);
        (wake.effective, wake.reason.into())
    }

    #[test]
    fn nobody_gets_now_by_default() {
        assert_eq!(decide("{}", ""), (WakeLevel::Batch, "capped by wake_policy (max batch)".into()));
    }

    #[test]
    fn only_a_wake_that_was_allowed_is_held_back() {
        let limited = |max| {
            let mut wake = Decision::as_requested(WakeLevel::Now);
            wake.lower(max, || "rate limit, says a step that is not one".into());
            wake.rate_limit(6);
            wake.held_back
        };
        assert_eq!(limited(WakeLevel::Now), Some(HeldBack::RateLimit));
        assert_eq!(limited(WakeLevel::Batch), None);
    }

    #[test]
    fn the_first_matching_rule_wins() {
        assert_eq!(
            decide(r#"{"wake_policy": {"peers": {"tag:ci": "now", "ci": "none"}}}"#, "").0,
            WakeLevel::Now
        );
        assert_eq!(
            decide(r#"{"wake_policy": {"peers": {"ci": "none", "tag:ci": "now"}}}"#, "").0,
            WakeLevel::None
        );
    }

    #[test]
    fn each_step_that_lowered_the_level_is_named() {
        assert_eq!(
            decide(r#"{"agents": {"a": {"wake_max": "none"}}}"#, "a").1,
            "capped by wake_policy (max batch); capped by agents[a].wake_max (none)"
        );
        let quiet = r#"{"wake_policy": {"default_max": "now"},
                        "quiet_hours": {"start": "11:00", "end": "13:00", "tz": "UTC"}}"#;
        assert_eq!(decide(quiet, "x").1, "unknown agent 'x': nobody woken");
        assert_eq!(decide(quiet, "").1, "quiet hours");
    }
}
