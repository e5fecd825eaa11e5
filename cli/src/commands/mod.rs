//! One function for each command: it makes one call, and prints the result.

mod bridges;
mod config;
#[cfg(unix)]
mod demo;
mod environment;
mod generate;
mod import;
mod inbox;
mod ingest;
mod input;
mod machine;
mod outbox;
mod policy;
mod request;
mod send;
mod upkeep;
mod words;
mod work;

use tailpost_node::{LocalNode, agents};
use tailpost_protocol::Result;
use tailpost_store::{Home, Mailbox};

use crate::args::{Cli, Command};
use crate::print::{Printer, complain};

pub async fn run(cli: Cli, out: &mut Printer) -> Result<()> {
    let home = |create| Home::open(cli.home.as_deref(), create);
    let here = || {
        let here = LocalNode::open(home(false)?)?;
        if let Some(problem) = here.config_problem() {
            complain("warning: the last good config is in force", &problem);
        }
        Result::<LocalNode>::Ok(here)
    };
    match cli.command {
        Command::Send(args) => send::send(&here()?, *args, false, out).await,
        Command::Reply(args) => send::reply(&here()?, args, out).await,
        Command::Inbox(args) => inbox::list(&here()?, args, out).await,
        Command::Show(args) => inbox::show(&here()?, &args.id, out).await,
        Command::Fetch(args) => inbox::fetch(&here()?, &args.id, out).await,
        Command::Request(args) => request::run(&here()?, args, out).await,
        Command::Ack(args) => inbox::ack(&here()?, args, out).await,
        Command::Wake(args) => inbox::wake(&here()?, &args.id, out).await,
        Command::Outbox(args) => outbox::run(&here()?, args, out).await,
        Command::Watch(args) => inbox::watch(&here()?, args, out).await,
        Command::Claim(args) => work::claim(&here()?, args, out).await,
        Command::Heartbeat(args) => work::heartbeat(&here()?, args, out).await,
        Command::Release(claim) => work::release(&here()?, claim, out).await,
        Command::Handoff(args) => work::handoff(&here()?, args, out).await,
        Command::Complete(args) => work::complete(&here()?, args, out).await,
        Command::Fail(args) => work::fail(&here()?, args, out).await,
        Command::Resolve(args) => work::resolve(&here()?, args, out).await,
        Command::Work(args) => work::work(&here()?, args, out).await,
        Command::Why(args) => work::why(&here()?, &args.id, out).await,
        Command::Import { dir } => import::run(cli.home.as_deref(), &dir, out).await,
        Command::Policy(args) => policy::run(&here()?, args, out).await,
        Command::WakeConfig(args) => config::wake_config(&here()?, *args, out).await,
        Command::Config(args) => config::run(|| LocalNode::open_for_repair(home(false)?), &args, out).await,
        Command::Agents(args) => config::agents(&here()?, args, out).await,
        Command::Session(args) => bridges::session(&here()?, args, out).await,
        Command::Mcp { agent, lease } => Box::pin(tailpost_mcp::serve(here()?, agent, lease)).await,
        Command::CodexBridge(args) => bridges::codex(&here()?, args, out).await,
        Command::ClaudeBridge(args) => bridges::claude(&here()?, args, out).await,
        Command::Source(args) => ingest::source(&here()?, args, out).await,
        Command::Route(args) => ingest::route(&here()?, args, out).await,
        Command::Events(args) => ingest::events(&here()?, args, out).await,
        Command::Init(args) => upkeep::init(home(true)?, args, out).await,
        Command::Service(args) => upkeep::service(&here()?, &args, out),
        Command::Status => upkeep::status(&LocalNode::open_for_repair(home(false)?)?, out).await,
        Command::Doctor { peer } => upkeep::doctor(home(false), peer.as_ref(), out).await,
        Command::Prune(args) => upkeep::prune(&here()?, &args, out).await,
        Command::Backup { file, salvage } => upkeep::backup(home(false)?, &file, salvage, out).await,
        Command::Completions { shell } => {
            generate::completions(shell, out);
            Ok(())
        }
        Command::Generate(args) => generate::run(&args, out),
        Command::RouteEngine => tailpost_ingest::engine::run_route_engine(),
        Command::Serve => machine::serve(home(true)?, out).await,
        #[cfg(unix)]
        Command::Demo => demo::run(out).await,
        Command::Whoami => machine::whoami(&here()?, out).await,
        Command::Peers => machine::peers(&here()?, out).await,
    }
}

/// A name that is not configured can send and get mail. But beside configured ones it is likely a slip.
fn warn_of_unknown(mailbox: &Mailbox, agent: Option<&tailpost_config::AgentName>) {
    if let Some(Err(unknown)) =
        agent.filter(|_| !mailbox.config().agents.is_empty()).map(|it| agents::require_inbox(mailbox, it))
    {
        complain("warning", &unknown);
    }
}
