//! Whether an adapter could run, found out without running it.

use std::path::Path;

use tailpost_config::Adapter;
use tailpost_node::outside::secret::secret_fault;
use tailpost_store::Mailbox;

use crate::handover::program;

/// What would stop this adapter. Variables are left out: they are the daemon's, not this process's.
pub fn adapter_faults(mailbox: &Mailbox, adapter: &Adapter) -> Vec<String> {
    let home = mailbox.home.path();
    match adapter {
        Adapter::Exec { argv } => {
            argv.first().and_then(|name| program_fault(name, home)).into_iter().collect()
        }
        Adapter::Codex(bridge) => {
            program_fault(bridge.codex_path.as_ref().map_or("codex", |path| &path.0), home)
                .into_iter()
                .collect()
        }
        Adapter::Claude(bridge) => {
            let no_folder = (!bridge.workdir.resolve(home).is_dir())
                .then(|| format!("the folder {} does not exist", bridge.workdir.0));
            program_fault(&bridge.claude_path.0, home).into_iter().chain(no_folder).collect()
        }
        Adapter::Webhook(hook) => [hook.url(), hook.secret()]
            .into_iter()
            .flatten()
            .filter_map(|secret| secret_fault(secret, home))
            .collect(),
    }
}

pub(crate) fn program_fault(name: &str, home: &Path) -> Option<String> {
    which::which(program(name, home))
        .err()
        .map(|_| format!("the program {name} is missing, or not executable"))
}
