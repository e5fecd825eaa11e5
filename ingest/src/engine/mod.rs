//! Tries the routes in a process of their own. jq can be neither bounded nor stopped from inside.

mod process;

pub use process::run_route_engine;

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tailpost_config::Config;
use tailpost_node::process::{Group, tailpost_command};
use tailpost_protocol::{Cause, Result, bug};
use tailpost_routes::Tried;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::Mutex;
use tokio::time::timeout;

/// The process keeps its own, far shorter, limit. This is for one that has been stopped.
const LONGEST_SILENCE: Duration = Duration::from_mins(1);

/// The process reads the rules from its first line, and then an event from each. It answers each line with one.
#[derive(Default, Serialize, Deserialize)]
struct Traced {
    trace: Vec<Tried>,
    /// A limit was passed, and the process is ending.
    is_last: bool,
}

pub(crate) struct Engine {
    config: Arc<Config>,
    idle: Mutex<Option<Running>>,
}

struct Running {
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
    _killed_when_dropped: Group,
}

impl Engine {
    /// The process starts when it is first needed, and ends with this.
    pub fn new(config: &Arc<Config>) -> Self {
        Self { config: config.clone(), idle: Mutex::default() }
    }

    /// A trace for each event, up to and including the first that passes a limit.
    pub async fn trace(&self, events: &[String]) -> Result<Vec<Vec<Tried>>> {
        if self.config.routes.is_empty() {
            return Ok(vec![Vec::new(); events.len()]);
        }
        let mut idle = self.idle.lock().await;
        loop {
            // One that has been waiting may have been killed since, which is no fault of any event.
            let (mut running, is_fresh) = match idle.take() {
                Some(running) => (running, false),
                None => (self.start().await?, true),
            };
            let answers = running.ask(events).await;
            if answers.len() == events.len() && answers.iter().all(|answer| !answer.is_last) {
                *idle = Some(running);
            } else if answers.is_empty() && is_fresh {
                let error = Some("the process that tries the routes has crashed".into());
                return Ok(vec![vec![Tried { id: "(any route)".into(), matched: false, error }]]);
            } else if answers.is_empty() {
                continue;
            }
            return Ok(answers.into_iter().map(|answer| answer.trace).collect());
        }
    }

    async fn start(&self) -> Result<Running> {
        let mut command = tailpost_command();
        #[cfg(unix)]
        command.arg0("tailpost");
        command.arg("route-engine").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let failed = || Cause::System.because("the process that tries the routes did not start");
        let mut group = Group::spawn(&mut command)?;
        let (input, output) = group.child.stdin.take().zip(group.child.stdout.take()).ok_or_else(failed)?;
        let mut running =
            Running { input, output: BufReader::new(output).lines(), _killed_when_dropped: group };
        running
            .ask(&[serde_json::to_string(&self.config.routes).map_err(bug)?])
            .await
            .pop()
            .ok_or_else(failed)?;
        Ok(running)
    }
}

impl Running {
    /// Gives fewer answers than lines if the process ends on the way.
    async fn ask(&mut self, lines: &[String]) -> Vec<Traced> {
        let (Self { input, output, .. }, mut answers) = (self, Vec::new());
        let write = async {
            let all: String = lines.iter().flat_map(|line| [line.as_str(), "\n"]).collect();
            let _ = input.write_all(all.as_bytes()).await.and(input.flush().await);
            std::future::pending().await
        };
        let read = async {
            while answers.len() < lines.len()
                && let Ok(Ok(Some(line))) = timeout(LONGEST_SILENCE, output.next_line()).await
                && let Ok(answer) = serde_json::from_str::<Traced>(&line)
                && !answers.push_mut(answer).is_last
            {}
        };
        tokio::select! {
            () = write => {}
            () = read => {}
        }
        answers
    }
}
