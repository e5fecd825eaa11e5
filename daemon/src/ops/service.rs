//! `service`: the daemon as a systemd user unit or a launchd agent.

use std::path::PathBuf;
use std::process::Command;

use serde::Serialize;
use tailpost_mailbox::home::{Keep, replace_file};
use tailpost_mailbox::{Code, Result};

use super::plan::{Consent, Plan};
use crate::{App, Report};

const UNIT: &str = include_str!("../../../packaging/tailpost.service");
const LABEL: &str = "tailpost";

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
    pub daemon: Option<Report>,
}

impl Manager {
    pub const USUAL: Self = if cfg!(target_os = "macos") { Self::Launchd } else { Self::Systemd };

    fn path(self) -> Result<PathBuf> {
        let home = std::env::home_dir()
            .ok_or_else(|| Code::HomeMissing.because("this user has no home directory"))?;
        let config = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        Ok(match self {
            Self::Systemd => config.unwrap_or(home.join(".config")).join("systemd/user/tailpost.service"),
            Self::Launchd => home.join(format!("Library/LaunchAgents/{LABEL}.plist")),
        })
    }

    /// The commands that start it, or stop it for good.
    fn commands(self, start: bool) -> Result<Vec<Vec<String>>> {
        let path = self.path()?.display().to_string();
        let lines: &[&[&str]] = match (self, start) {
            (Self::Systemd, true) => &[
                &["systemctl", "--user", "daemon-reload"],
                &["systemctl", "--user", "enable", LABEL],
                &["systemctl", "--user", "restart", LABEL],
            ],
            (Self::Systemd, false) => &[&["systemctl", "--user", "disable", "--now", LABEL]],
            (Self::Launchd, true) => &[&["launchctl", "load", "-w", &path]],
            (Self::Launchd, false) => &[&["launchctl", "unload", "-w", &path]],
        };
        Ok(lines.iter().map(|line| line.iter().map(ToString::to_string).collect()).collect())
    }
}

fn run(argv: &[String]) -> Result<()> {
    let failed =
        |why: String| Code::ServiceFailed.because(format!("`{}` failed: {}", argv.join(" "), why.trim()));
    let output =
        Command::new(&argv[0]).args(&argv[1..]).output().map_err(|error| failed(error.to_string()))?;
    if output.status.success() { Ok(()) } else { Err(failed(String::from_utf8_lossy(&output.stderr).into())) }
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

impl App {
    pub fn install_service(&self, manager: Manager, consent: Consent) -> Result<Plan> {
        let argv = [
            self.program.clone()?.display().to_string(),
            "--home".into(),
            self.home.path().display().to_string(),
            "serve".into(),
        ];
        // A service manager's own PATH is too short to find the adapters' programs.
        let (search, path) = (std::env::var("PATH").unwrap_or_default(), manager.path()?);
        let (text, note) = match manager {
            Manager::Systemd => (
                systemd_unit(&argv, &search),
                "it stops when you log out, unless you run `loginctl enable-linger`",
            ),
            Manager::Launchd => (
                launchd_plist(&argv, &search, &self.home.state().join("daemon.log").display().to_string()),
                "it runs while you are logged in",
            ),
        };
        let old = fs_err::read_to_string(&path).ok().filter(|old| *old != text);
        if old.is_some() && !consent.replace {
            return Err(Code::AlreadySet
                .because(format!("{} exists, and differs", path.display()))
                .hint("add --replace to overwrite it"));
        }
        if self.home.daemon_runs()? && !self.service_status(manager)?.active {
            return Err(Code::DaemonRunning
                .because("a daemon already serves this home, so the service could not start")
                .hint("stop that `tailpost serve` first; `tailpost status` gives its pid"));
        }
        let commands = manager.commands(true)?;
        let mut plan = Plan {
            applied: consent.apply,
            notes: vec![note.into(), "it gets this shell's PATH, and no other variable".into()],
            ..Plan::default()
        };
        plan.changes = [format!("write {}", path.display())]
            .into_iter()
            .chain(commands.iter().map(|argv| format!("run {}", argv.join(" "))))
            .collect();
        if consent.apply {
            if let Some(old) = old {
                replace_file(plan.backup.insert(path.with_extension("bak")), old.as_bytes(), Keep::Durably)?;
                // It may not be loaded, which is as good.
                let _ = manager.commands(false)?.iter().try_for_each(|argv| run(argv));
            }
            replace_file(&path, text.as_bytes(), Keep::Durably)?;
            commands.iter().try_for_each(|argv| run(argv))?;
        }
        Ok(plan)
    }

    pub fn uninstall_service(&self, manager: Manager, consent: Consent) -> Result<Plan> {
        let (path, commands) = (manager.path()?, manager.commands(false)?);
        let mut plan = Plan {
            applied: consent.apply,
            notes: vec![format!("the mail in {} stays", self.home.path().display())],
            ..Plan::default()
        };
        if path.exists() {
            plan.changes = commands
                .iter()
                .map(|argv| format!("run {}", argv.join(" ")))
                .chain([format!("remove {}", path.display())])
                .collect();
            if consent.apply {
                plan.notes.extend(commands.iter().filter_map(|argv| Some(run(argv).err()?.to_string())));
                fs_err::remove_file(path)?;
            }
        }
        Ok(plan)
    }

    pub fn service_status(&self, manager: Manager) -> Result<ServiceStatus> {
        let ask: &[&str] = if manager == Manager::Systemd {
            &["systemctl", "--user", "is-active", LABEL]
        } else {
            &["launchctl", "list", LABEL]
        };
        let (path, active) =
            (manager.path()?, run(&ask.iter().map(ToString::to_string).collect::<Vec<_>>()).is_ok());
        Ok(ServiceStatus { manager, installed: path.exists(), path, active, daemon: Report::of(&self.home)? })
    }
}
