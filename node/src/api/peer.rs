//! What an admitted peer may do. It sees only its own requests, and the files that were sent to it.
//!
//! Nothing here waits for the disk on its caller's thread.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tailpost_config::wake::PeerCap;
use tailpost_config::{Config, Time};
use tailpost_protocol::envelope::Upload;
use tailpost_protocol::outbox::Target;
use tailpost_protocol::request::{Direction, Request};
use tailpost_protocol::{Code, Error, MessageId, Origin, Result};
use tailpost_store::files::Offer;
use tailpost_store::intake::{Accepted, Arrival};
use tailpost_store::request::{Prepared, View};
use tailpost_store::{Db, Mailbox};

use crate::LocalNode;
use crate::tasks::blocking;

/// The operations of one peer, under the config that has admitted it.
pub struct PeerApi {
    mailbox: Mailbox,
    origin: Arc<Origin>,
    config: Arc<Config>,
}

/// What a tailpost sender says beside its envelopes.
#[derive(Clone, Copy)]
pub struct Said {
    /// Where its own daemon listens.
    pub port: Option<NonZeroU16>,
    /// How many of the first envelopes may have been sent before.
    pub repeats: Option<usize>,
}

pub enum Intake {
    /// One result for each envelope.
    Judged(Vec<Result<Accepted>>),
    /// Nothing was stored, and the peer must be admitted anew.
    ConfigChanged,
}

/// One file of a pull request that the peer has prepared.
pub struct Reservation {
    pub index: usize,
    pub upload: Upload,
    pub expires_at: Time,
}

impl LocalNode {
    pub fn as_peer(&self, origin: Arc<Origin>, config: Arc<Config>) -> PeerApi {
        PeerApi { mailbox: Mailbox::clone(self), origin, config }
    }
}

pub fn no_such_request() -> Error {
    Code::NotFound.because("request not found")
}

impl PeerApi {
    /// Stores envelopes, unless the config has changed since before they `arrived`.
    pub async fn deliver(
        &self,
        envelopes: &[&[u8]],
        cap: PeerCap<'_>,
        said: Said,
        arrived: Instant,
    ) -> Result<Intake> {
        let now = Time::now();
        // They are checked here, so that the writer's thread has only the storing left to do.
        let check = |(place, bytes): (usize, &&[u8])| {
            let mut arrival = Arrival::new(&self.config, &self.origin, cap, bytes, now)?;
            arrival.reply_port = said.port.map(NonZeroU16::get);
            arrival.is_first_try = said.repeats.is_some_and(|repeats| place >= repeats);
            Ok(arrival)
        };
        let arrivals: Vec<Result<_>> = envelopes.iter().enumerate().map(check).collect();
        let (mailbox, config) = (self.mailbox.clone(), self.config.clone());
        if arrivals.iter().all(Result::is_err) {
            if !blocking(move || Ok(mailbox.is_in_force(&config, arrived))).await? {
                return Ok(Intake::ConfigChanged);
            }
            return Ok(Intake::Judged(arrivals.into_iter().filter_map(Result::err).map(Err).collect()));
        }
        // One handle stays here, because memory is freed far more cheaply by the thread that made it.
        let kept = Arc::new(arrivals);
        let arrivals = kept.clone();
        let stored = self.mailbox.write(move |tx| {
            if !mailbox.is_in_force(&config, arrived) {
                return Ok(Intake::ConfigChanged);
            }
            tx.accept_all(&config, &arrivals, now).map(Intake::Judged)
        });
        stored.await
    }

    /// Reserves a pull request's id, and room for its files.
    pub async fn prepare(
        &self,
        envelope: &[u8],
        cap: PeerCap<'_>,
        said: Said,
    ) -> Result<(MessageId, Prepared)> {
        let mut arrival = Arrival::new(&self.config, &self.origin, cap, envelope, Time::now())?;
        arrival.reply_port = said.port.map(NonZeroU16::get);
        let prepare = self.mailbox.change_under(self.config.clone(), move |tx, config, now| {
            Ok((arrival.id().clone(), tx.prepare(config, &arrival, now)?))
        });
        prepare.await
    }

    pub async fn reservation(&self, id: &MessageId, token: &str) -> Result<Reservation> {
        let (sender, id, token) = (self.origin.sender.clone(), id.clone(), token.to_owned());
        self.read(move |db| {
            let (index, upload) = db.reserved(&sender, &id, &token, Time::now())?;
            let expires_at = db.staged_until(Some(&id))?.ok_or_else(no_such_request)?;
            Ok(Reservation { index, upload, expires_at })
        })
        .await
    }

    /// Records that a verified file is on disk. Gives `false` if it was there before.
    pub async fn note_upload(&self, id: MessageId, upload: Upload) -> Result<bool> {
        let sender = self.origin.sender.clone();
        self.mailbox.write(move |tx| tx.note_upload(&sender, &id, &upload, Time::now())).await
    }

    /// One of the peer's own requests.
    pub async fn request(&self, id: &MessageId) -> Result<Request> {
        let (asker, id) = (self.origin.sender.key(), id.clone());
        self.read(move |db| {
            let is_theirs = db.message(&id)?.is_some_and(|message| message.sender.key() == asker);
            db.request(&id, Direction::Incoming)?.filter(|_| is_theirs).ok_or_else(no_such_request)
        })
        .await
    }

    /// Takes the peer's word that it could not take a result. The first word is enough, so that it cannot keep the
    /// disk busy with new ones.
    pub async fn refuse_result(&self, request: &Request, reason: String) -> Result<()> {
        if !request.progress.state.is_final() || request.has_been_refused() {
            return Ok(());
        }
        let id = request.id.clone();
        self.mailbox.write(move |tx| tx.result_was_refused(&id, &reason, Time::now())).await
    }

    /// Waits up to `longest` for a response after `seq`. Asking so confirms the responses up to that one.
    pub async fn await_news(&self, mut request: Request, seq: i64, longest: Duration) -> Result<Request> {
        let mut news = self.mailbox.signals.requests.subscribe();
        // What was committed since the request was read must not go unheard.
        news.mark_changed();
        if request.is_confirmed_by(seq) {
            let id = request.id.clone();
            self.mailbox.write(move |tx| tx.confirm_polled(&id, seq, Time::now())).await?;
        }
        let hold = async {
            while request.progress.seq <= seq
                && !request.progress.state.is_final()
                && news.changed().await.is_ok()
            {
                request = self.request(&request.id).await?;
            }
            Ok::<_, Error>(())
        };
        let held = tokio::time::timeout(longest, hold);
        if let Some(Ok(ended)) = self.mailbox.signals.stop.run_until_cancelled(held).await {
            ended?;
        }
        Ok(request)
    }

    pub async fn view(&self, request: Request) -> Result<View> {
        self.read(move |db| {
            let mut view = db.view(request, Time::now())?;
            // A response that was cancelled leaves by no path.
            if let Some(latest) = view.answer()
                && db.is_cancelled(&latest.id)?
            {
                view.response = None;
            }
            Ok(view)
        })
        .await
    }

    /// Files that were sent to this peer.
    pub async fn offer(&self, token: String) -> Result<Offer> {
        let addressee = self.origin.sender.peer().map(|peer| Target::Node(peer.id.clone()));
        self.read(move |db| match db.offer_by_token(&token)? {
            Some(offer) if Some(&offer.target) == addressee.as_ref() && !db.is_cancelled(&offer.id)? => {
                Ok(offer)
            }
            _ => Err(Code::NotFound.because("not found")),
        })
        .await
    }

    /// Records that the peer has one of an offer's files, or with `None` all of them. Safe to drop.
    pub fn files_taken(
        &self,
        offer: Offer,
        index: Option<usize>,
    ) -> impl Future<Output = Result<()>> + use<> {
        self.mailbox.write(move |tx| tx.files_taken(&offer, index, Time::now()))
    }

    async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Db<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mailbox = self.mailbox.clone();
        blocking(move || mailbox.read(query)).await
    }
}
