//! Naming the mail that a worker leaves alone, so that it does not wait unnoticed.

use std::cell::RefCell;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tailpost_config::{AgentName, Config};
use tailpost_node::LocalNode;

use super::WorkerNews;

/// However fast such mail comes, it costs one look and a line for each sender in this time.
const PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Passed<'a> {
    here: &'a LocalNode,
    agent: &'a AgentName,
    /// The config under which all mail up to a cursor has been looked at.
    seen: RefCell<(Arc<Config>, i64)>,
}

impl<'a> Passed<'a> {
    pub fn new(here: &'a LocalNode, agent: &'a AgentName) -> Self {
        Self { here, agent, seen: RefCell::default() }
    }

    /// Names what has not been named yet. If the store cannot be read, that is left to the next call.
    pub fn name_new(&self, report: &impl Fn(WorkerNews<'_>)) {
        let (config, mut seen) = (self.here.config(), self.seen.borrow_mut());
        let after = if Arc::ptr_eq(&config, &seen.0) { seen.1 } else { 0 };
        let found = self.here.read(|db| Ok((db.passed_over(&config, self.agent, after)?, db.last_seq()?)));
        let Ok((passed, newest)) = found else { return };
        *seen = (config, newest);
        for mail in passed {
            report(WorkerNews::Note(format!("Passing over {mail}; {}.", mail.bar.remedy(self.agent))));
        }
    }

    pub async fn keep_naming(&self, report: &impl Fn(WorkerNews<'_>)) -> Infallible {
        let mut changes = self.here.changes();
        loop {
            tokio::time::sleep(PAUSE).await;
            self.name_new(report);
            changes.next().await;
        }
    }
}
