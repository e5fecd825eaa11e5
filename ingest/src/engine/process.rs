//! `tailpost route-engine`: one thread tries the rules, and another ends the process if it takes too much.

use std::io::{self, BufRead, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tailpost_config::routing::RouteRule;
use tailpost_protocol::{Code, Result, bug, unreadable_json};
use tailpost_routes::{Router, Tried};
use tailpost_store::mailbox::lock;

use super::Traced;

const MIB: usize = 1 << 20;
const TICK: Duration = Duration::from_millis(10);
/// For one event, with a second more for each MiB of it. Ticks do not pass while a laptop sleeps.
const SECONDS: usize = 3;
/// The stack included, and 40 times the event on top.
const MEMORY: usize = 256 * MIB;
/// More than that, so that endless recursion passes the limit on memory before it crashes.
const STACK: usize = 2 * MEMORY;

#[derive(Default)]
struct Progress {
    /// Of the event that is being tried, if one is.
    event: Mutex<Option<Usage>>,
    rule: AtomicUsize,
}

struct Usage {
    bytes: usize,
    ticks: u32,
}

/// Serves standard input until it ends, or a limit is passed.
pub fn run_route_engine() -> Result<()> {
    let mut first = String::new();
    io::stdin().read_line(&mut first)?;
    let rules: Arc<[RouteRule]> = serde_json::from_str(&first).map_err(unreadable_json)?;
    let progress = Arc::new(Progress::default());
    let shared = (rules.clone(), progress.clone());
    let trying =
        std::thread::Builder::new().stack_size(STACK).spawn(move || try_all(&shared.0, &shared.1))?;
    let mut largest = 0;
    while !trying.is_finished() {
        std::thread::sleep(TICK);
        let mut event = lock(&progress.event);
        let Some(usage) = event.as_mut() else { continue };
        // The allocator may still hold what an earlier event needed.
        (usage.ticks, largest) = (usage.ticks + 1, usage.bytes.max(largest));
        let (seconds, memory) = (SECONDS + usage.bytes / MIB, MEMORY + 40 * largest);
        let error = if TICK * usage.ticks > Duration::from_secs(seconds as u64) {
            format!("it took more than {seconds} s; does it loop?")
        } else if memory_stats::memory_stats().is_some_and(|used| used.physical_mem > memory) {
            format!("it needed more than {} MiB of memory; does it recurse without end?", memory / MIB)
        } else {
            continue;
        };
        let tried = |rule: &RouteRule| Tried { id: rule.id.clone(), matched: false, error: None };
        let mut trace: Vec<_> =
            rules.iter().take(progress.rule.load(Ordering::Relaxed) + 1).map(tried).collect();
        if let Some(last) = trace.last_mut() {
            last.error = Some(error);
        }
        return answer(&Traced { trace, is_last: true });
    }
    Ok(())
}

fn try_all(rules: &[RouteRule], progress: &Progress) -> Result<()> {
    let router = Router::new(rules).map_err(|(_, why)| Code::BadConfig.because(why))?;
    answer(&Traced::default())?;
    for event in io::stdin().lock().lines() {
        let event = event?;
        progress.rule.store(0, Ordering::Relaxed);
        *lock(&progress.event) = Some(Usage { bytes: event.len(), ticks: 0 });
        let trace = router.trace(&event, |place| progress.rule.store(place, Ordering::Relaxed));
        *lock(&progress.event) = None;
        answer(&Traced { trace, is_last: false })?;
    }
    Ok(())
}

fn answer(answer: &Traced) -> Result<()> {
    Ok(io::stdout().write_all(format!("{}\n", serde_json::to_string(answer).map_err(bug)?).as_bytes())?)
}
