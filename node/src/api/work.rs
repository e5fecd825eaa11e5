//! Claiming work, and keeping or passing on the claim.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailpost_config::{AgentName, Period, Time};
use tailpost_protocol::work::{Act, Attempt, Handoff, HandoffState, State};
use tailpost_protocol::{Code, Error, Hint, MessageId, Result, new_token};
use tailpost_store::Mailbox;
use tailpost_store::inbox::Message;
use tailpost_store::mailbox::lock;
use tailpost_store::work::{Claim, Claimant};

use super::inbox::ById;
use super::outcome::Standing;
use crate::lookout::{Lookout, Vigil};
use crate::{Api, clock};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ClaimWork {
    /// One message. Otherwise it is the agent's next.
    pub id: Option<String>,
    pub agent: Option<AgentName>,
    pub lease: Option<Period>,
    pub resource_key: Option<String>,
    /// Wait for something to claim, for at most `timeout`.
    pub wait: bool,
    pub timeout: Option<Period>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Claimed {
    pub id: MessageId,
    pub token: String,
    pub lease_until: Option<Time>,
    pub attempt: usize,
    pub record: Message,
    pub earlier_attempts: Vec<Attempt>,
}

impl From<Claim> for Claimed {
    fn from(Claim { message, token }: Claim) -> Self {
        let mut attempts = message.work.as_ref().map_or_default(|work| work.attempts.clone());
        Self {
            id: message.id().clone(),
            token,
            attempt: attempts.len(),
            lease_until: attempts.pop().and_then(|own| own.lease_until),
            record: message,
            earlier_attempts: attempts,
        }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct HandOff {
    pub id: String,
    pub state: HandoffState,
    pub owner: Option<String>,
    pub thread: Option<String>,
    pub host: Option<String>,
    pub project_path: Option<String>,
    pub project_id: Option<String>,
    pub marker: Option<String>,
    #[schemars(with = "Option<serde_json::Map<String, Value>>")]
    pub notes: Option<Value>,
    pub token: Option<String>,
}

fn nothing_to_claim() -> Error {
    Code::NothingToClaim.because("nothing to claim")
}

impl Api {
    /// If this is dropped just as it claims, that claim lapses with its lease.
    pub async fn claim(&self, claim: ClaimWork) -> Result<Claimed> {
        let config = self.here.config();
        let usual =
            config.self_agent.as_ref().or(config.default_agent.as_ref()).filter(|_| claim.id.is_none());
        let claimant = Claimant {
            agent: self.agent_for(claim.agent)?.or(usual.cloned()),
            lease: claim.lease.unwrap_or(DEFAULT_LEASE),
            resource_key: claim.resource_key,
            wake_only: false,
            run: None,
        };
        let longest =
            if claim.wait { claim.timeout.map_or(Duration::MAX, |limit| limit.0) } else { Duration::ZERO };
        let give_up_at = Time::now() + longest;
        let claim = match claim.id {
            Some(id) => claim_one(&self.here, self.message(&id)?.seq, &claimant, give_up_at).await?,
            None => claim_next(&self.here, &claimant, give_up_at).await?,
        };
        lock(&self.tokens).insert(claim.message.id().clone(), claim.token.clone());
        Ok(claim.into())
    }

    /// Renews a lease, for a new length if one is given.
    pub async fn heartbeat(&self, ById { id, token }: ById, lease: Option<Period>) -> Result<Standing> {
        self.act(&id, token, Act::Heartbeat(lease.map(|lease| lease.0))).await
    }

    /// Renews each claim that this session has made, and forgets those that it no longer holds.
    pub async fn renew_claims(&self) {
        let held = lock(&self.tokens).clone();
        for (id, token) in held {
            let renewed = self.act(id.as_str(), Some(token.clone()), Act::Heartbeat(None)).await;
            if renewed.is_err_and(|error| !error.is_own_fault() && error.code != Code::DiskFull) {
                lock(&self.tokens).retain(|_, other| *other != token);
            }
        }
    }

    pub async fn handoff(&self, handoff: HandOff) -> Result<Standing> {
        let HandOff { id, state, owner, thread, host, project_path, project_id, mut marker, notes, token } =
            handoff;
        let (work, at) = (self.message(&id)?.work.unwrap_or_default(), Time::now());
        if work.attempt().is_none_or(|attempt| attempt.handoff.is_none()) {
            marker.get_or_insert_with(|| format!("tailpost-{}", MessageId::new(at)));
        }
        let handoff = Handoff { state, owner, thread, host, project_path, project_id, marker, notes, at };
        let owner_token = new_token();
        let standing = self.act(&id, token, Act::Handoff(Box::new(handoff), owner_token.clone())).await?;
        Ok(Standing { token: (state == HandoffState::Dispatched).then_some(owner_token), ..standing })
    }

    pub(super) async fn act(&self, id: &str, token: Option<String>, act: Act) -> Result<Standing> {
        let (message, token) = self.held(id, token).await?;
        let seq = message.seq;
        let Some(token) = token else {
            if message.state == State::Done {
                return Err(Code::WrongState.because(format!("{}: it is already done", message.id())));
            }
            return Err(Code::TokenRequired
                .because("this session does not hold that claim")
                .hint(Hint::ClaimFirst));
        };
        let acted = self
            .here
            .change(move |tx, config, now| tx.act(config, &tx.message_at(seq)?, &token, act.clone(), now));
        acted.await.map(Into::into)
    }
}

async fn claim_one(mailbox: &Mailbox, seq: i64, claimant: &Claimant, give_up_at: Time) -> Result<Claim> {
    let mut vigil = Vigil::default();
    loop {
        clock::catch_up(mailbox).await?;
        let asking = claimant.clone();
        let nothing = match mailbox
            .change(move |tx, config, now| tx.claim(config, &tx.message_at(seq)?, &asking, now))
            .await
        {
            Err(nothing) if nothing.code == Code::NothingToClaim && Time::now() < give_up_at => nothing,
            ended => return ended,
        };
        let message = mailbox.read(|db| db.message_at(seq))?;
        if !message.state.is_pending() || message.is_out_of_time(Time::now()) {
            return Err(nothing);
        }
        vigil.pause(mailbox, give_up_at).await?;
    }
}

async fn claim_next(mailbox: &Mailbox, claimant: &Claimant, give_up_at: Time) -> Result<Claim> {
    let (mut lookout, mut vigil) = (Lookout::default(), Vigil::default());
    loop {
        if !lookout.await_work(mailbox, claimant, give_up_at).await? {
            return Err(nothing_to_claim());
        }
        match lookout.claim(mailbox, claimant).await {
            Ok(Some(claim)) => return Ok(claim),
            Ok(None) => {}
            // Its resource is taken.
            Err(error) if error.code == Code::NothingToClaim && Time::now() < give_up_at => {
                vigil.pause(mailbox, give_up_at).await?
            }
            Err(error) => return Err(error),
        }
    }
}

pub const DEFAULT_LEASE: Period = Period::seconds(300);
