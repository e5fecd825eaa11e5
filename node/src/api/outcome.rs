//! What is said of a piece of work: a request's progress, and the outcome that ends it.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailpost_config::Time;
use tailpost_protocol::envelope::{Attached, RequestState};
use tailpost_protocol::file_names::local_names;
use tailpost_protocol::work::{Act, Authority, Handoff, Hold, Outcome, State};
use tailpost_protocol::{Code, Hint, MessageId, Result, bug};
use tailpost_store::Mailbox;
use tailpost_store::home::{make_dir, sync_dir};
use tailpost_store::inbox::Message;
use tailpost_store::mailbox::lock;
use tailpost_store::request::{Answer, Responded};

use super::content::{is_blank, require_content};
use crate::courier::{self, PATIENCE};
use crate::files::{self, Strays, snapshot_file};
use crate::{Api, LocalNode};

/// Where a message stands after something was done to it.
#[derive(Debug, Serialize, JsonSchema)]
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

/// The states that an answerer may give. tailpost gives the others.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Deserialize,
    JsonSchema,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum GivenState {
    Running,
    #[default]
    Completed,
    Failed,
    Rejected,
    Blocked,
}

impl From<GivenState> for RequestState {
    fn from(state: GivenState) -> Self {
        match state {
            GivenState::Running => Self::Running,
            GivenState::Completed => Self::Completed,
            GivenState::Failed => Self::Failed,
            GivenState::Rejected => Self::Rejected,
            GivenState::Blocked => Self::Blocked,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct Respond {
    pub id: String,
    pub text: String,
    #[serde(default)]
    pub state: GivenState,
    #[serde(default)]
    pub files: Vec<PathBuf>,
    pub ttl_hours: Option<f64>,
    pub token: Option<String>,
}

/// How a claim ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Finish {
    #[default]
    Completed,
    Failed,
    Retry,
    Release,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct FinishWork {
    pub id: String,
    pub outcome: Finish,
    /// It may be left out, but not be empty.
    pub text: Option<String>,
    #[serde(default)]
    pub links: Vec<String>,
    #[serde(default)]
    pub files: Vec<PathBuf>,
    pub ttl_hours: Option<f64>,
    pub token: Option<String>,
}

/// A person's decision, which overrules any claim.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Resolution {
    Requeue,
    Completed(Option<String>),
    Failed(Option<String>),
}

/// What is said, before its files are copied.
#[derive(Clone, Debug)]
pub struct Response {
    pub state: RequestState,
    pub text: String,
    pub links: Vec<String>,
    pub files: Vec<PathBuf>,
    pub ttl_hours: Option<f64>,
    pub strays: Strays,
    /// Its state is all that it was meant to say. Otherwise an empty one is a slip.
    pub may_be_empty: bool,
}

impl Response {
    pub fn new(state: RequestState, text: Option<String>) -> Self {
        Self {
            state,
            may_be_empty: text.is_none(),
            text: text.unwrap_or_default(),
            links: Vec::new(),
            files: Vec::new(),
            ttl_hours: None,
            strays: Strays::Refuse,
        }
    }

    fn check(&self, message: &Message) -> Result<()> {
        let has_more = !self.files.is_empty() || !self.links.iter().all(|link| is_blank(link));
        require_content(&self.text, has_more || self.may_be_empty)?;
        if message.envelope.is_pull() && self.ttl_hours.is_some() {
            return Err(Code::Usage.because(
                "--ttl-hours does not apply: a pull request's result files stay until they are pruned",
            ));
        }
        Ok(())
    }
}

impl Api {
    /// Answers a request along the route that it came by.
    pub async fn respond(
        &self,
        Respond { id, text, state, files, ttl_hours, token }: Respond,
    ) -> Result<Responded> {
        let (message, token) = self.held(&id, token).await?;
        let response = Response { files, ttl_hours, ..Response::new(state.into(), Some(text)) };
        message.require_whole()?;
        if message.envelope.request.is_none() {
            response.check(&message)?;
            self.require_replies(message.to.agent.as_ref())?;
            let error = Code::WrongState.because(format!("{} is not a tracked request", message.id()));
            return Err(error.hint(Hint::Reply(message.envelope.id)));
        }
        let standing = self.say(&message, Authority::Token(token), response).await?;
        standing.response.ok_or_else(|| bug("a request was answered with no response"))
    }

    /// Ends a claim. For a tracked request, an outcome is also the final response.
    pub async fn finish(&self, finish: FinishWork) -> Result<Standing> {
        let FinishWork { id, outcome, text, links, files, ttl_hours, token } = finish;
        let state = match outcome {
            Finish::Release => return self.act(&id, token, Act::Release).await,
            Finish::Retry => {
                let why = text.unwrap_or_else(|| "no reason was given".into());
                require_content(&why, false)?;
                return self.act(&id, token, Act::Retry(why)).await;
            }
            Finish::Completed => RequestState::Completed,
            Finish::Failed => RequestState::Failed,
        };
        self.finish_with(&id, token, Response { links, files, ttl_hours, ..Response::new(state, text) }).await
    }

    /// The same with a response that is ready made, as a worker has it.
    pub async fn finish_with(&self, id: &str, token: Option<String>, response: Response) -> Result<Standing> {
        let (message, token) = self.held(id, token).await?;
        self.say(&message, Authority::Token(token), response).await
    }

    pub async fn resolve(&self, id: &str, resolution: Resolution) -> Result<Standing> {
        self.require_operator()?;
        let message = self.message(id)?;
        let response = match resolution {
            Resolution::Completed(text) => Response::new(RequestState::Completed, text),
            Resolution::Failed(text) => Response::new(RequestState::Failed, text),
            Resolution::Requeue => {
                let requeued = self
                    .here
                    .change(move |tx, config, now| tx.run_again(config, &tx.message_at(message.seq)?, now));
                return requeued.await.map(Into::into);
            }
        };
        self.say(&message, Authority::Person, response).await
    }

    /// Stores progress or an outcome, and sends it on its way if the message is a request.
    async fn say(&self, message: &Message, by: Authority, mut response: Response) -> Result<Standing> {
        response.files = self.files(response.files)?;
        response.check(message)?;
        if message.envelope.request.is_some() {
            self.require_replies(message.to.agent.as_ref())?;
        }
        let snapshot =
            files::snapshot_with(&self.here, &response.files, response.ttl_hours, response.strays).await?;
        let kept = match snapshot.attached.as_ref().filter(|_| response.state.is_final()) {
            Some(files) => Some(keep_results(&self.here, message, files)?),
            None => None,
        };
        let answer = Answer {
            links: response.links,
            files: snapshot.attached.clone(),
            kept: kept.as_ref().map_or_default(|(_, paths)| paths.clone()),
            ..Answer::new(response.state, response.text)
        };
        let (seq, since) = (message.seq, Time::now());
        let stored = self.here.change(move |tx, config, now| {
            let response = tx.say(config, &tx.message_at(seq)?, &by, &answer, now)?;
            Ok(Standing { response, ..tx.message_at(seq)?.into() })
        });
        // From here on the outcome may be stored whatever becomes of this future, so its files must stay.
        let kept = kept.map(|(folder, paths)| (folder.keep(), paths));
        let stored = snapshot.kept_for(stored).await;
        // A repeat keeps the first result's files.
        let outcome = stored.as_ref().ok().and_then(|standing| standing.outcome.as_ref());
        if let Some((folder, _)) =
            kept.filter(|(_, paths)| outcome.is_none_or(|outcome| outcome.files != *paths))
        {
            let _ = fs_err::remove_dir_all(folder);
        }
        let standing = stored?;
        if standing.state == State::Done {
            lock(&self.tokens).remove(&standing.id);
        }
        if let Some(responded) = &standing.response {
            hurry_response(&self.here, responded, since).await;
        }
        Ok(standing)
    }
}

/// Gives a result's files their names in the message's folder. They go again unless the folder is kept.
fn keep_results(
    mailbox: &Mailbox,
    message: &Message,
    files: &Attached,
) -> Result<(tempfile::TempDir, Vec<PathBuf>)> {
    let parent = mailbox.home.message_dir(message.id());
    make_dir(&parent)?;
    let folder = tempfile::Builder::new().prefix("result-").tempdir_in(&parent)?;
    tailpost_store::home::make_private(folder.path())?;
    let paths: Vec<_> = local_names(files.files.iter().map(|file| file.name.clone()))
        .iter()
        .map(|name| folder.path().join(name))
        .collect();
    for (index, path) in paths.iter().enumerate() {
        fs_err::hard_link(snapshot_file(&mailbox.home, &files.snapshot, index), path)?;
    }
    sync_dir(folder.path()).and_then(|()| sync_dir(&parent))?;
    Ok((folder, paths))
}

/// With no daemon, nothing else would push a response, or fetch a local one's files.
async fn hurry_response(here: &LocalNode, responded: &Responded, since: Time) {
    let id = &responded.response_id;
    if let Ok(Some(local)) = here.read(|db| db.message(id)) {
        let _ = files::fetch(here, &local, &|_| {}).await;
    } else if let (Ok(Some(entry)), Ok(false)) = (here.read(|db| db.entry(id)), here.home.daemon_runs()) {
        let _ = courier::await_attempt(here, &entry.line, Some(entry.id()), since, PATIENCE).await;
    }
}
