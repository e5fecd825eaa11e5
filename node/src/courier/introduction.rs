//! What a peer's `/info` tells a courier, and for how long that can be relied on.

use std::time::Duration;

use tailpost_config::{AgentName, Time};
use tailpost_protocol::clock::Skew;
use tailpost_protocol::outbox::Addressing;
use tailpost_protocol::wire::Info;

/// Either clock may be set meanwhile, and either machine may have slept.
const SHELF_LIFE: Duration = Duration::from_secs(5);

pub(super) struct Introduction {
    info: Info,
    skew: Skew,
    read_at: Time,
}

impl Introduction {
    pub fn new(info: Info, asked_at: Time, now: Time) -> Self {
        let skew = info.generated_at.map_or_default(|theirs| Skew::measure(theirs, asked_at, now));
        Self { info, skew, read_at: now }
    }

    pub fn is_stale(&self, now: Time) -> bool {
        now < self.read_at || now.since(self.read_at) > SHELF_LIFE
    }

    /// If not, only its list tells which agents exist, and the next mail needs a fresh one.
    pub fn reports_agents(&self) -> bool {
        self.has(Addressing::AGENT_REPORT)
    }

    pub fn add_to(&self, ends: &mut Addressing) {
        ends.capabilities.clone_from(&self.info.capabilities);
        ends.default_agent = self.info.agents.iter().find(|it| it.default).map(|it| it.agent.to_string());
        ends.agents = self.all_agents().filter(|_| !self.reports_agents());
        ends.skew = self.skew;
    }

    fn has(&self, capability: &str) -> bool {
        self.info.capabilities.iter().any(|listed| listed == capability)
    }

    fn all_agents(&self) -> Option<Vec<AgentName>> {
        let Info { agents, agents_truncated, generated_at, .. } = &self.info;
        // An answer that is no whole `/info` lists nobody, and proves nothing by that.
        if *agents_truncated || (agents.is_empty() && generated_at.is_none()) {
            return None;
        }
        let operator = self.has(Addressing::TAILPOST).then(AgentName::operator);
        Some(agents.iter().map(|it| it.agent.clone()).chain(operator).collect())
    }
}
