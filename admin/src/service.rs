//! `service`: the daemon as a systemd user unit or a launchd agent.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use serde::Serialize;
use tailpost_node::LocalNode;
use tailpost_node::process::tailpost_program;
use tailpost_protocol::{Code, Error, Result};
use tailpost_store::Mailbox;
use tailpost_store::home::{Keep, replace_file};
use tailpost_store::mailbox::health::DaemonReport;

use super::plan::{Consent, Plan};

const UNIT: &str = include_str!("../../packaging/tailpost.service");
const LABEL: &str = "tailpost";
const BY_HAND: &str = "have your own supervisor run `tailpost serve`";
/// launchd refuses a job until its last process has gone, which it allows 20 s by default.
const UNLOADING: Duration = Duration::from_secs(22);
/// How long a daemon that launchd has started is watched for an early end.
const STARTING: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Manager {
    Systemd,
    Launchd,
}

#[derive(Debug, Serialize)]
pub struct ServiceStatus {
    pub manager: Manager,
    pub path: PathBuf,
    pub installed: bool,
    /// By the manager's own account.
    pub active: bool,
    pub daemon: Option<DaemonReport>,
}

impl Manager {
    /// The one that was asked for, or else the platform's. `os` is as in [`std::env::consts::OS`].
    fn on(os: &str, asked: Option<Self>) -> Result<Self> {
        match (os, asked) {
            ("windows", _) => Err(Code::ServiceFailed
                .because("Windows has neither systemd nor launchd")
                .hint("have Task Scheduler run `tailpost serve` when you log on")),
            (_, Some(asked)) => Ok(asked),
            ("macos", None) => Ok(Self::Launchd),
            ("linux", None) => Ok(Self::Systemd),
            (_, None) => Err(Code::ServiceFailed
                .because(format!("{os} has neither systemd nor launchd"))
                .hint(BY_HAND)),
        }
    }

    fn here(asked: Option<Self>) -> Result<Self> {
        Self::on(std::env::consts::OS, asked)
    }

    fn program(self) -> &'static str {
        match self {
            Self::Systemd => "systemctl",
            Self::Launchd => "launchctl",
        }
    }

    fn step(self, arguments: &[&str]) -> Step {
        let arguments = arguments.iter().map(ToString::to_string).collect();
        Step { program: self.program(), arguments, on_failure: OnFailure::Stop }
    }

    fn path(self) -> Result<PathBuf> {
        let home = std::env::home_dir()
            .ok_or_else(|| Code::HomeMissing.because("this user has no home directory"))?;
        let config = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        Ok(match self {
            Self::Systemd => config.unwrap_or(home.join(".config")).join("systemd/user/tailpost.service"),
            Self::Launchd => home.join(format!("Library/LaunchAgents/{LABEL}.plist")),
        })
    }

    /// The commands that start it, or start it anew.
    fn starting(self) -> Result<Vec<Step>> {
        Ok(match self {
            Self::Systemd => vec![
                self.step(&["--user", "daemon-reload"]),
                self.step(&["--user", "enable", LABEL]),
                self.step(&["--user", "restart", LABEL]),
            ],
            Self::Launchd => vec![
                // launchd reads the file only in `bootstrap`. The job may not be loaded, which is as good.
                Step { on_failure: OnFailure::GoOn, ..self.stopping() },
                // A job that was once disabled stays so, even after its file has gone.
                self.step(&["enable", &launchd_job()]),
                Step {
                    on_failure: OnFailure::AwaitUnloading,
                    ..self.step(&["bootstrap", &launchd_domain(), &self.path()?.display().to_string()])
                },
                self.step(&["kickstart", &launchd_job()]),
            ],
        })
    }

    fn stopping(self) -> Step {
        match self {
            Self::Systemd => self.step(&["--user", "disable", "--now", LABEL]),
            Self::Launchd => self.step(&["bootout", &launchd_job()]),
        }
    }

    fn is_active(self) -> bool {
        match self {
            Self::Systemd => self.step(&["--user", "is-active", LABEL]).run().is_ok(),
            // A job stays loaded while its program fails. Apple does not promise the line that says so.
            Self::Launchd => self.step(&["print", &launchd_job()]).run().is_ok_and(|job| {
                job.lines()
                    .find_map(|line| line.trim().strip_prefix("state = "))
                    .is_none_or(|it| it == "running")
            }),
        }
    }
}

/// The user's session at the desktop, which is where the Tailscale app runs.
fn launchd_domain() -> String {
    #[cfg(unix)]
    let user = rustix::process::getuid().as_raw();
    #[cfg(not(unix))]
    let user = 0;
    format!("gui/{user}")
}

fn launchd_job() -> String {
    format!("{}/{LABEL}", launchd_domain())
}

/// One command of a manager's.
struct Step {
    program: &'static str,
    arguments: Vec<String>,
    on_failure: OnFailure,
}

#[derive(Clone, Copy)]
enum OnFailure {
    Stop,
    GoOn,
    AwaitUnloading,
}

impl std::fmt::Display for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.program, self.arguments.join(" "))
    }
}

impl Step {
    /// Gives what it printed.
    fn run(&self) -> Result<String> {
        const STILL_LOADED: [Option<i32>; 2] = [Some(5), Some(37)];
        const NO_DOMAIN: [Option<i32>; 2] = [Some(112), Some(125)];
        let started = Instant::now();
        loop {
            let output = Command::new(self.program).args(&self.arguments).output();
            let output = output.map_err(|error| self.failed(&error.to_string()))?;
            let code = output.status.code();
            match self.on_failure {
                _ if output.status.success() => return Ok(String::from_utf8_lossy(&output.stdout).into()),
                OnFailure::GoOn => return Ok(String::new()),
                OnFailure::AwaitUnloading
                    if STILL_LOADED.contains(&code) && started.elapsed() < UNLOADING =>
                {
                    std::thread::sleep(PAUSE)
                }
                _ => {
                    let error = self.failed(&String::from_utf8_lossy(&output.stderr));
                    let hint = "log in at this Mac's desktop, and run this without sudo";
                    return Err(if NO_DOMAIN.contains(&code) { error.hint(hint) } else { error });
                }
            }
        }
    }

    fn failed(&self, why: &str) -> Error {
        Code::ServiceFailed.because(format!("`{self}` failed: {}", why.trim()))
    }
}

fn systemd_unit(argv: &[String], path: &str) -> String {
    let quoted = |word: &str| {
        format!(
            "\"{}\"",
            word.replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%").replace('\n', "\\n")
        )
    };
    let line = |line: &str| match line.split_once('=') {
        Some(("ExecStart", _)) => format!(
            "ExecStart={}\n",
            argv.iter().map(|word| quoted(word).replace('$', "$$")).collect::<Vec<_>>().join(" ")
        ),
        Some(("Environment", _)) => format!("Environment={}\n", quoted(&format!("PATH={path}"))),
        _ => format!("{line}\n"),
    };
    UNIT.lines().map(line).collect()
}

fn launchd_plist(argv: &[String], path: &str, log: &str) -> String {
    let string = |text: &str| {
        format!("<string>{}</string>", text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"))
    };
    format!(
        r#"<?xml version="1.0" encoding="UTF-8"?>
<plist version="1.0"><dict>
  <key>Label</key>{}
  <key>ProgramArguments</key><array>{}</array>
  <key>EnvironmentVariables</key><dict><key>PATH</key>{}</dict>
  <key>StandardErrorPath</key>{}
  <key>RunAtLoad</key><true/>
  <key>KeepAlive</key><true/>
</dict></plist>
"#,
        string(LABEL),
        argv.iter().map(|word| string(word)).collect::<String>(),
        string(path),
        string(log),
    )
}

/// `None` is the platform's manager.
pub fn install_service(here: &LocalNode, manager: Option<Manager>, consent: Consent) -> Result<Plan> {
    let manager = Manager::here(manager)?;
    let argv = [
        tailpost_program().display().to_string(),
        "--home".into(),
        here.home.path().display().to_string(),
        "serve".into(),
    ];
    // A service manager's own PATH is too short to find the adapters' programs.
    let (search, path) = (std::env::var("PATH").unwrap_or_default(), manager.path()?);
    let (text, note) = match manager {
        Manager::Systemd => (
            systemd_unit(&argv, &search),
            "it stops when you log out, unless you run `loginctl enable-linger`",
        ),
        Manager::Launchd => {
            (launchd_plist(&argv, &search, &launchd_log(here)), "it runs while you are logged in")
        }
    };
    let old = fs_err::read_to_string(&path).ok().filter(|old| *old != text);
    if old.is_some() && !consent.replace {
        return Err(Code::AlreadySet
            .because(format!("{} exists, and differs", path.display()))
            .hint("add --replace to overwrite it"));
    }
    if here.home.daemon_runs()? && !manager.is_active() {
        return Err(Code::DaemonRunning
            .because("a daemon already serves this home, so the service could not start")
            .hint("stop that `tailpost serve` first; `tailpost status` gives its pid"));
    }
    let steps = manager.starting()?;
    let mut plan = Plan {
        applied: consent.apply,
        notes: vec![note.into(), "it gets this shell's PATH, and no other variable".into()],
        ..Plan::default()
    };
    plan.changes = [format!("write {}", path.display())]
        .into_iter()
        .chain(steps.iter().map(|step| format!("run {step}")))
        .collect();
    if consent.apply {
        which::which(manager.program()).map_err(|_| {
            Code::ServiceFailed.because(format!("this machine has no {}", manager.program())).hint(BY_HAND)
        })?;
        if let Some(old) = old {
            replace_file(plan.backup.insert(path.with_extension("bak")), old.as_bytes(), Keep::Durably)?;
        }
        replace_file(&path, text.as_bytes(), Keep::Durably)?;
        steps.iter().try_for_each(|step| step.run().map(drop))?;
        if manager == Manager::Launchd {
            await_launch(here)?;
        }
    }
    Ok(plan)
}

fn launchd_log(mailbox: &Mailbox) -> String {
    mailbox.home.state().join("daemon.log").display().to_string()
}

/// Unlike systemd, launchd reports success as soon as it has started the program.
fn await_launch(mailbox: &Mailbox) -> Result<()> {
    let started = Instant::now();
    while started.elapsed() < STARTING {
        if DaemonReport::of(&mailbox.home)?.is_some_and(|daemon| !daemon.listening.is_empty()) {
            return Ok(());
        }
        std::thread::sleep(PAUSE);
    }
    if Manager::Launchd.is_active() {
        return Ok(());
    }
    Err(Code::ServiceFailed
        .because("the service is installed, but its daemon has ended")
        .hint(format!("{} says why; launchd keeps starting it", launchd_log(mailbox))))
}

pub fn uninstall_service(here: &LocalNode, manager: Option<Manager>, consent: Consent) -> Result<Plan> {
    let manager = Manager::here(manager)?;
    let (path, stop) = (manager.path()?, manager.stopping());
    let mut plan = Plan {
        applied: consent.apply,
        notes: vec![format!("the mail in {} stays", here.home.path().display())],
        ..Plan::default()
    };
    if path.exists() {
        plan.changes = vec![format!("run {stop}"), format!("remove {}", path.display())];
        if consent.apply {
            match stop.run() {
                Err(error) if manager.is_active() => return Err(error),
                stopped => plan.notes.extend(stopped.err().map(|error| error.to_string())),
            }
            fs_err::remove_file(path)?;
        }
    }
    Ok(plan)
}

pub fn service_status(here: &LocalNode, manager: Option<Manager>) -> Result<ServiceStatus> {
    let manager = Manager::here(manager)?;
    let (path, active) = (manager.path()?, manager.is_active());
    Ok(ServiceStatus {
        manager,
        installed: path.exists(),
        path,
        active,
        daemon: DaemonReport::of(&here.home)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_platform_gets_its_own_manager_and_windows_none() {
        assert_eq!(Manager::on("linux", None).ok(), Some(Manager::Systemd));
        assert_eq!(Manager::on("macos", None).ok(), Some(Manager::Launchd));
        for (os, asked) in [("windows", None), ("windows", Some(Manager::Systemd)), ("freebsd", None)] {
            assert_eq!(Manager::on(os, asked).unwrap_err().code, Code::ServiceFailed);
        }
    }
}
