//! The two ends of a delivery, and what its answer proves.

use tailpost_config::{AgentName, Time, WakeLevel};

use crate::Envelope;
use crate::clock::Skew;
use crate::wake::{WakeReport, nearest_agent};

/// The two ends of a line as they are named right now, and what the far one understands.
#[derive(Clone, Debug, Default)]
pub struct Addressing {
    pub from_name: String,
    pub from_stable: String,
    /// Where this machine serves its files.
    pub from_port: u16,
    pub to_name: String,
    pub to_stable: String,
    pub capabilities: Vec<String>,
    /// Who gets the mail that names no agent there.
    pub default_agent: Option<String>,
    /// All its agents, if it lists them all and its receipts would not tell of an unknown one.
    pub agents: Option<Vec<AgentName>>,
    pub skew: Skew,
    /// The peer would not even say what it understands, for this reason.
    pub refusal: Option<String>,
}

impl Addressing {
    pub const TAILPOST: &str = "tailpost-v1";
    pub const REQUESTS: &str = "request-lifecycle-v1";
    pub const PULL: &str = "request-pull-v1";
    /// Its receipts say whether the agent exists.
    pub const AGENT_REPORT: &str = "agent-report-v1";
    pub const BATCH_ENVELOPES: usize = 1000;
    pub const BATCH_BYTES: usize = 4 << 20;

    /// A chat takes one plain text at a time.
    pub fn of_chat() -> Self {
        Self { from_name: crate::origin::LOCALHOST.into(), to_name: "chat".into(), ..Self::default() }
    }

    pub fn has(&self, capability: &str) -> bool {
        self.capabilities.iter().any(|listed| listed == capability)
    }

    /// Why the peer cannot take this envelope as it is. Nothing is ever stripped to make it fit.
    pub fn obstacle(&self, envelope: &Envelope) -> Option<&str> {
        let needs = [
            (
                envelope.ext.is_some(),
                Self::TAILPOST,
                "the peer does not run tailpost, so it cannot take a title, payload, tags or links",
            ),
            (
                envelope.request.is_some(),
                Self::REQUESTS,
                "the peer does not take tracked requests; --legacy-request sends one untracked",
            ),
            (envelope.is_pull(), Self::PULL, "the peer does not have the pull transport"),
        ];
        let (.., missing) =
            needs.into_iter().find(|(needed, capability, _)| *needed && !self.has(capability))?;
        Some(self.refusal.as_deref().unwrap_or(missing))
    }

    /// Stable names survive a rename between two attempts, but only tailpost accepts them throughout.
    pub fn address(&self, envelope: &mut Envelope, files_expire: Option<Time>) {
        let stable = self.has(Self::TAILPOST);
        let from = if stable || envelope.is_pull() { &self.from_stable } else { &self.from_name };
        envelope.from.clone_from(from);
        envelope.to.clone_from(if stable { &self.to_stable } else { &self.to_name });
        envelope.locate_files(
            &self.from_name,
            self.from_port,
            files_expire.map(|at| self.skew.their_time(at)),
        );
    }

    /// What the peer would report, if it could, of a message for an agent that it does not list.
    pub fn stranding(&self, envelope: &Envelope) -> Option<WakeReport> {
        let listed = self.agents.as_ref().filter(|_| envelope.response.is_none())?;
        let agent = envelope.agent_name().filter(|agent| !listed.contains(agent))?;
        let effective = envelope.wake.unwrap_or_default().min(WakeLevel::Batch);
        let nearest = nearest_agent(&agent, listed).filter(|near| listed.contains(near));
        Some(WakeReport { effective, ..WakeReport::default() }.for_unknown(&agent, nearest))
    }
}

/// What an attempt showed about one parcel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Delivered(Option<WakeReport>),
    Refused(String),
    /// The receiver said that it stored nothing, for now.
    Later(String),
    /// There is no telling whether it arrived.
    Unknown(String),
}

impl Verdict {
    /// Reads a status other than an acceptance.
    pub fn of_failure(status: u16, error: String) -> Self {
        match status {
            408 | 429 | 503 | 507 => Self::Later(error),
            300..=499 => Self::Refused(error),
            _ => Self::Unknown(error),
        }
    }

    /// Why the line must wait, if it must.
    pub fn setback(&self) -> Option<&str> {
        match self {
            Self::Later(error) | Self::Unknown(error) => Some(error),
            Self::Delivered(_) | Self::Refused(_) => None,
        }
    }
}
