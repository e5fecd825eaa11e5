//! Waiting for an agent's next piece of work, apart from taking it.

use std::sync::Arc;

use tailpost_config::{Config, Time};
use tailpost_protocol::Result;
use tailpost_store::Mailbox;
use tailpost_store::mailbox::Changes;
use tailpost_store::work::{Claim, Claimant, Search};

use crate::tasks::sleep_until;
use crate::{agents, clock};

/// The pauses of one wait. They end when the store has changed, or something has come due.
#[derive(Default)]
pub(crate) struct Vigil(Option<Changes>);

impl Vigil {
    /// Safe to drop.
    pub async fn pause(&mut self, mailbox: &Mailbox, until: Time) -> Result<()> {
        let Some(changes) = &mut self.0 else {
            // What was committed before the watch began must be looked for first.
            self.0 = Some(mailbox.changes());
            return Ok(());
        };
        let due = clock::next_due(mailbox)?.map_or(until, |at| at.min(until));
        tokio::select! {
            () = changes.next() => {}
            () = sleep_until(Some(due)) => {}
        }
        Ok(())
    }
}

/// How far one claimant has looked for work, and under which config.
#[derive(Default)]
pub struct Lookout {
    config: Arc<Config>,
    search: Search,
}

impl Lookout {
    /// Gives `false` if there is still nothing to claim at `give_up_at`. It takes no write lock, so an idle claimant
    /// holds up nobody. Safe to drop.
    pub async fn await_work(
        &mut self,
        mailbox: &Mailbox,
        claimant: &Claimant,
        give_up_at: Time,
    ) -> Result<bool> {
        if let Some(agent) = &claimant.agent {
            agents::require_inbox(mailbox, agent)?;
        }
        let mut vigil = Vigil::default();
        loop {
            clock::catch_up(mailbox).await?;
            let config = mailbox.config();
            if !Arc::ptr_eq(&config, &self.config) {
                *self = Self { config, search: Search::default() };
            }
            if mailbox
                .read(|db| db.next_claimable(&self.config, claimant, &mut self.search, Time::now()))?
                .is_some()
            {
                return Ok(true);
            }
            if Time::now() >= give_up_at {
                return Ok(false);
            }
            vigil.pause(mailbox, give_up_at).await?;
        }
    }

    /// Claims what was found, unless another claimant has been quicker. If this is dropped, nobody has the token.
    pub async fn claim(&self, mailbox: &Mailbox, claimant: &Claimant) -> Result<Option<Claim>> {
        let (claimant, search) = (claimant.clone(), self.search);
        mailbox
            .change_under(self.config.clone(), move |tx, config, now| {
                tx.claim_next(config, &claimant, search, now)
            })
            .await
    }
}
