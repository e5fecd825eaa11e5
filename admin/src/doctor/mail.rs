//! What `doctor` finds of mail that nobody will be given.

use std::collections::BTreeMap;

use tailpost_config::{Config, text};
use tailpost_protocol::Result;
use tailpost_protocol::wake::nearest_agent;
use tailpost_protocol::work::State;
use tailpost_store::Mailbox;

use super::{Findings, MOST_NAMED};

pub(super) fn check_mail(mailbox: &Mailbox, found: &mut Findings) -> Result<()> {
    let config = mailbox.config();
    check_stranded(mailbox, &config, found)?;
    for agent in mailbox.read(|db| db.worked_agents(&config))? {
        for mail in mailbox.read(|db| db.passed_over(&config, &agent, 0))?.iter().take(MOST_NAMED) {
            let message = format!("@{agent}'s worker passes over {mail}");
            found.warn("mail_passed_over", message, mail.bar.remedy(&agent));
        }
    }
    Ok(())
}

fn check_stranded(mailbox: &Mailbox, config: &Config, found: &mut Findings) -> Result<()> {
    let mut stranded = BTreeMap::new();
    for count in mailbox.read(|db| db.inbox_counts())? {
        let is_untouched = matches!(count.state, State::Ready | State::Archived);
        if let Some(agent) = count.agent.filter(|agent| is_untouched && !config.knows(agent)) {
            *stranded.entry(agent).or_insert(0) += count.count;
        }
    }
    // A sender chose each name, so none goes into a command that someone may paste.
    let fix = "`tailpost inbox` lists it; add the agent, or tell the sender and ack it";
    for (agent, count) in stranded.iter().take(MOST_NAMED) {
        let near =
            nearest_agent(agent, config.agent_names()).map(|near| format!("; the nearest is '{near}'"));
        let mail = text::count(count, "message");
        let message = format!("'{agent}' has {mail}, but is no agent here{}", near.unwrap_or_default());
        found.warn("mail_stranded", message, fix);
    }
    if stranded.len() > MOST_NAMED {
        let more = stranded.len() - MOST_NAMED;
        found.warn("mail_stranded", format!("{more} more names have mail, and are no agents here"), fix);
    }
    Ok(())
}
