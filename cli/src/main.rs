//! The `tailpost` binary: arguments in, text or JSON out. The work is done by the crates below it.

mod args;
mod commands;
mod hints;
mod print;
mod signals;

use std::process::ExitCode;

use tailpost_protocol::{Code, Result};

use crate::args::Cli;
use crate::print::Printer;

/// The system allocator is slow to free what another thread made, which the writer does all the time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let cli = match args::parse() {
        Ok(cli) => cli,
        Err(rejected) => return rejected,
    };
    let mut out = Printer::new(cli.format());
    let result = run(cli, &mut out);
    match out.finish(result) {
        None => ExitCode::SUCCESS,
        Some(Code::Usage | Code::UnknownRole) => ExitCode::from(2),
        Some(Code::NothingToClaim) => ExitCode::from(3),
        Some(_) => ExitCode::FAILURE,
    }
}

fn run(cli: Cli, out: &mut Printer) -> Result<()> {
    #[cfg(unix)]
    signals::pause_safely()?;
    tailpost_node::process::declare_own_program()?;
    // One thread does the network and one the store, which is all that the work divides into.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(commands::run(cli, out));
    runtime.shutdown_background();
    result
}
