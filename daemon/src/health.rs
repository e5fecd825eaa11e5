//! What is wrong with the running daemon.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::lock;

/// Present problems, by the part that has them.
#[derive(Default)]
pub(crate) struct Health(Mutex<BTreeMap<&'static str, String>>);

impl Health {
    /// Records a part's problem, or that it has none. Only a change is logged.
    pub fn set(&self, part: &'static str, problem: Option<String>) {
        let mut problems = lock(&self.0);
        if problems.get(part) == problem.as_ref() {
            return;
        }
        if let Some(problem) = problem {
            tracing::warn!(part, problem, "degraded");
            problems.insert(part, problem);
        } else {
            tracing::info!(part, "recovered");
            problems.remove(part);
        }
    }

    pub fn problems(&self) -> BTreeMap<&'static str, String> {
        lock(&self.0).clone()
    }
}
