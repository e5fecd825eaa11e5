//! Claiming work, and what a claim's holder or a person does with it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tailpost_config::{Config, Time};
use tailpost_mailbox::files::{Attached, local_names, new_token};
use tailpost_mailbox::home::{make_dir, sync_dir};
use tailpost_mailbox::inbox::{Message, State};
use tailpost_mailbox::record::Record;
use tailpost_mailbox::request::{Answer, Responded};
use tailpost_mailbox::work::{
    Act, Attempt, Authority, Claim, Claimant, Handoff, HandoffState, Hold, Outcome, Search, Worker,
};
use tailpost_mailbox::{Code, MessageId, Result};

use super::content::require_content;
use super::requests::Response;
use crate::App;
use crate::files::snapshot_file;
use crate::serve::sleep_until;

/// What `claim` gives.
#[derive(Serialize)]
pub struct Claimed<'a> {
    pub id: &'a MessageId,
    pub token: &'a str,
    pub lease_until: Option<Time>,
    pub attempt: usize,
    pub record: Record<'a>,
    pub earlier_attempts: &'a [Attempt],
}

impl<'a> From<&'a Claim> for Claimed<'a> {
    fn from(Claim { message, token }: &'a Claim) -> Self {
        let attempts = message.work.as_ref().map_or(&[][..], |work| &work.attempts);
        let (own, earlier_attempts) =
            attempts.split_last().map_or((None, attempts), |(own, earlier)| (Some(own), earlier));
        let lease_until = own.and_then(|attempt| attempt.lease_until);
        Self {
            id: message.id(),
            token,
            lease_until,
            attempt: attempts.len(),
            record: message.record(),
            earlier_attempts,
        }
    }
}

/// Where a message stands after something was done to it.
#[derive(Debug, Serialize)]
pub struct Standing {
    pub id: MessageId,
    pub state: State,
    pub lease_until: Option<Time>,
    pub retry_at: Option<Time>,
    pub hold: Option<Hold>,
    pub outcome: Option<Outcome>,
    pub handoff: Option<Handoff>,
    /// It is a pending request whose deadline has passed, so nobody is given it unless a person requeues it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub overdue: bool,
    /// The new owner's token, from a handoff.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    /// The final response, for a tracked request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response: Option<Responded>,
}

impl From<Message> for Standing {
    fn from(message: Message) -> Self {
        let overdue = message.state.is_pending() && message.is_out_of_time(Time::now());
        let mut work = message.work.unwrap_or_default();
        let attempt = work.attempts.pop();
        Self {
            id: message.envelope.id,
            state: message.state,
            lease_until: attempt
                .as_ref()
                .filter(|_| message.state == State::Claimed)
                .and_then(|attempt| attempt.lease_until),
            retry_at: work.retry_at,
            hold: work.hold,
            outcome: work.outcome,
            handoff: attempt.and_then(|attempt| attempt.handoff),
            overdue,
            token: None,
            response: None,
        }
    }
}

/// How far a claimant has looked for work, and under which config.
#[derive(Default)]
pub(crate) struct Lookout(Arc<Config>, Search);

/// Whose word ends the work: a token's holder, or a person.
#[derive(Clone, Debug)]
pub enum By {
    Token(Option<String>),
    Person,
}

impl App {
    /// Stores what the passing of time has done. With no daemon, the commands that look at work do this.
    pub async fn tick(&self) -> Result<()> {
        self.tick_requests().await?;
        self.live_workers().await?;
        if self.read(|db| db.next_work_due())?.is_some_and(|at| at <= Time::now()) {
            self.change(|tx, config, now| tx.tick_work(config, now)).await?;
        }
        Ok(())
    }

    /// Reading must go on working when the store is too full, or too busy, to take a timeout.
    pub async fn tick_if_able(&self) {
        let usual = self.set_patience(Duration::from_secs(1));
        let _ = self.tick().await;
        self.set_patience(usual);
    }

    /// When [`Self::tick`] next has something to do.
    pub(crate) fn next_tick(&self) -> Result<Option<Time>> {
        self.read(|db| Ok([db.next_request_due()?, db.next_work_due()?].into_iter().flatten().min()))
    }

    /// The workers that are alive. The claims of the others lapse.
    pub(crate) async fn live_workers(&self) -> Result<Vec<Worker>> {
        let mut alive = Vec::new();
        for worker in self.read(|db| db.workers())? {
            match self.home.try_lock(&worker.lock_name())? {
                None => alive.push(worker),
                Some(lock) => {
                    self.change(move |tx, config, now| tx.remove_worker(config, &worker.id, now)).await?;
                    lock.remove();
                }
            }
        }
        Ok(alive)
    }

    /// Whether a worker has the message, or one that is running will take it.
    pub(crate) fn has_worker_for(&self, message: &Message) -> Result<bool> {
        if message.state != State::Ready {
            let attempt = message.work.as_ref().and_then(|work| work.attempt());
            return Ok(attempt.is_some_and(|attempt| attempt.run.is_some()));
        }
        let (config, agent) = (self.config(), message.to.agent.as_ref());
        let takes = |worker: &Worker| worker.takes(&config, &message.sender, agent, message.wake.effective);
        Ok(!message.is_out_of_time(Time::now()) && self.read(|db| db.running_workers())?.iter().any(takes))
    }

    /// Claims the message `id`, or the agent's next. With `wait`, it waits that long for one. Safe to drop.
    pub async fn claim(
        &self,
        id: Option<&str>,
        claimant: &Claimant,
        wait: Option<Duration>,
    ) -> Result<Claim> {
        self.claim_with(&mut Lookout::default(), id, claimant, wait).await
    }

    pub(crate) async fn claim_with(
        &self,
        lookout: &mut Lookout,
        id: Option<&str>,
        claimant: &Claimant,
        wait: Option<Duration>,
    ) -> Result<Claim> {
        if let Some(agent) = claimant.agent.as_ref().filter(|_| id.is_none()) {
            self.require_inbox(agent)?;
        }
        let (give_up_at, mut changes) = (Time::now() + wait.unwrap_or_default(), None);
        loop {
            self.tick().await?;
            let nothing = match self.try_claim(lookout, id, claimant).await {
                Err(nothing) if nothing.code == Code::NothingToClaim && Time::now() < give_up_at => nothing,
                ended => return ended,
            };
            if id.is_some_and(|id| {
                self.message(id).is_ok_and(|m| !m.state.is_pending() || m.is_out_of_time(Time::now()))
            }) {
                return Err(nothing);
            }
            match &mut changes {
                None => changes = Some(self.changes()),
                Some(changes) => tokio::select! {
                    () = changes.next() => {}
                    () = sleep_until(Some(self.next_tick()?.map_or(give_up_at, |at| at.min(give_up_at)))) => {}
                },
            }
        }
    }

    async fn try_claim(&self, lookout: &mut Lookout, id: Option<&str>, claimant: &Claimant) -> Result<Claim> {
        let claimant = claimant.clone();
        if let Some(id) = id.map(str::to_owned) {
            return self
                .change(move |tx, config, now| tx.claim(config, &tx.find_message(&id)?, &claimant, now))
                .await;
        }
        let config = self.config();
        if !Arc::ptr_eq(&config, &lookout.0) {
            *lookout = Lookout(config.clone(), Search::default());
        }
        let nothing = || Code::NothingToClaim.because("nothing to claim");
        // Looking needs no write lock, so an idle claimant holds up nobody.
        self.read(|db| db.next_claimable(&config, &claimant, &mut lookout.1, Time::now()))?
            .ok_or_else(nothing)?;
        let search = lookout.1;
        self.write(move |tx| tx.claim_next(&config, &claimant, search, Time::now()))
            .await?
            .ok_or_else(nothing)
    }

    /// A misspelled agent would otherwise wait for ever. One that is not configured may still have mail.
    pub fn require_inbox(&self, agent: &tailpost_config::AgentName) -> Result<()> {
        super::send::require_agent(&self.config(), agent).or_else(|unknown| {
            let has_mail =
                self.read(|db| db.inbox_counts())?.iter().any(|count| count.agent.as_ref() == Some(agent));
            if has_mail { Ok(()) } else { Err(unknown) }
        })
    }

    /// A heartbeat, a release or a retry.
    pub async fn act(&self, id: &str, token: &str, act: Act) -> Result<Standing> {
        if let Act::Retry(why) = &act {
            require_content(why, false)?;
        }
        let (id, token) = (id.to_owned(), token.to_owned());
        self.change(move |tx, config, now| tx.act(config, &tx.find_message(&id)?, &token, act.clone(), now))
            .await
            .map(Into::into)
    }

    pub async fn handoff(&self, id: &str, token: &str, mut handoff: Handoff) -> Result<Standing> {
        let had_marker = self
            .message(id)?
            .work
            .is_some_and(|work| work.attempt().is_some_and(|attempt| attempt.handoff.is_some()));
        if !had_marker {
            handoff.marker.get_or_insert_with(|| format!("tailpost-{}", MessageId::new(handoff.at)));
        }
        let (owner_token, dispatched) = (new_token(), handoff.state == HandoffState::Dispatched);
        let standing = self.act(id, token, Act::Handoff(Box::new(handoff), owner_token.clone())).await?;
        Ok(Standing { token: dispatched.then_some(owner_token), ..standing })
    }

    pub async fn requeue(&self, id: &str) -> Result<Standing> {
        let id = id.to_owned();
        self.change(move |tx, config, now| tx.run_again(config, &tx.find_message(&id)?, now))
            .await
            .map(Into::into)
    }

    /// Gives a message its outcome, which for a tracked request is also its final response.
    pub async fn finish_work(&self, id: &str, by: By, response: Response) -> Result<Standing> {
        let message = self.message(id)?;
        response.check(&message)?;
        if message.envelope.request.is_some() {
            self.require_replies(message.to.agent.as_ref())?;
        }
        let (snapshot, since) =
            (self.snapshot_with(&response.files, response.ttl_hours, response.strays).await?, Time::now());
        let mut answer = Answer {
            links: response.links,
            files: snapshot.attached.clone(),
            ..Answer::new(response.state, response.text)
        };
        let kept = answer.files.as_ref().map(|files| self.keep_results(&message, files)).transpose()?;
        answer.kept = kept.iter().flat_map(|(_, paths)| paths.clone()).collect();
        let seq = message.seq;
        let finished = self.change(move |tx, config, now| {
            let by = match &by {
                By::Token(token) => Authority::Token(token.as_deref()),
                By::Person => Authority::Person,
            };
            let response = tx.finish(config, &tx.message_at(seq)?, by, &answer, now)?;
            Ok(Standing { response, ..tx.message_at(seq)?.into() })
        });
        let standing = finished.await?;
        // A repeat keeps the first result's files.
        if let Some((folder, _)) =
            kept.filter(|(_, paths)| standing.outcome.as_ref().is_some_and(|outcome| outcome.files == *paths))
        {
            let _ = folder.keep();
        }
        if let Some(responded) = &standing.response {
            self.hurry_response(responded, since).await;
        }
        Ok(standing)
    }

    /// Gives a result's files their names in the message's folder. They go again unless the folder is kept.
    fn keep_results(&self, message: &Message, files: &Attached) -> Result<(tempfile::TempDir, Vec<PathBuf>)> {
        let parent = self.home.message_dir(message.id());
        make_dir(&parent)?;
        let folder = tempfile::Builder::new().prefix("result-").tempdir_in(&parent)?;
        tailpost_mailbox::home::make_private(folder.path())?;
        let paths: Vec<_> = local_names(files.files.iter().map(|file| file.name.clone()))
            .iter()
            .map(|name| folder.path().join(name))
            .collect();
        for (index, path) in paths.iter().enumerate() {
            fs_err::hard_link(snapshot_file(&self.home, &files.snapshot, index), path)?;
        }
        sync_dir(folder.path()).and_then(|()| sync_dir(&parent))?;
        Ok((folder, paths))
    }
}
