//! One function for each command: it makes one call, and prints the result.

mod bridges;
mod config;
#[cfg(unix)]
mod demo;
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
mod work;

use tailpost_daemon::App;
use tailpost_mailbox::work::Act;
use tailpost_mailbox::{Home, Result};

use crate::args::{Cli, Command};
use crate::print::{Printer, complain};

pub async fn run(cli: Cli, out: &mut Printer) -> Result<()> {
    let home = |create| Home::open(cli.home.as_deref(), create);
    let app = || {
        let app = App::open(home(false)?)?;
        if let Some(problem) = app.config_problem() {
            complain("warning: the last good config is in force", &problem);
        }
        Result::<App>::Ok(app)
    };
    match cli.command {
        Command::Send(args) => send::send(&app()?, *args, out).await,
        Command::Reply(args) => send::reply(&app()?, args, out).await,
        Command::Inbox(args) => inbox::list(&app()?, args, out).await,
        Command::Show(args) => inbox::show(&app()?, &args.id, out).await,
        Command::Fetch(args) => inbox::fetch(&app()?, &args.id, out).await,
        Command::Request(args) => request::run(&app()?, args, out).await,
        Command::Ack(args) => inbox::ack(&app()?, args, out).await,
        Command::Wake(args) => inbox::wake(&app()?, &args.id, out).await,
        Command::Outbox(args) => outbox::run(&app()?, args, out).await,
        Command::Watch(args) => inbox::watch(&app()?, args, out).await,
        Command::Claim(args) => work::claim(&app()?, args, out).await,
        Command::Heartbeat(args) => {
            work::act(&app()?, args.claim, Act::Heartbeat(args.lease.map(|lease| lease.0)), out).await
        }
        Command::Release(claim) => work::act(&app()?, claim, Act::Release, out).await,
        Command::Handoff(args) => work::handoff(&app()?, args, out).await,
        Command::Complete(args) => work::complete(&app()?, args, out).await,
        Command::Fail(args) => work::fail(&app()?, args, out).await,
        Command::Resolve(args) => work::resolve(&app()?, args, out).await,
        Command::Work(args) => work::work(&app()?, args, out).await,
        Command::Why(args) => work::why(&app()?, &args.id, out).await,
        Command::Import { dir } => import::run(cli.home.as_deref(), &dir, out).await,
        Command::Policy(args) => policy::run(&app()?, args, out).await,
        Command::WakeConfig(args) => config::wake_config(&app()?, *args, out).await,
        Command::Config(args) => config::run(|| App::open_for_repair(home(false)?), &args, out).await,
        Command::Agents(args) => config::agents(&app()?, args, out).await,
        Command::Session(args) => bridges::session(&app()?, args, out).await,
        Command::Mcp { agent } => Box::pin(crate::mcp::run(app()?, agent)).await,
        Command::CodexBridge(args) => bridges::codex(&app()?, args, out).await,
        Command::ClaudeBridge(args) => bridges::claude(&app()?, args, out).await,
        Command::Source(args) => ingest::source(&app()?, args, out).await,
        Command::Route(args) => ingest::route(&app()?, args, out).await,
        Command::Events(args) => ingest::events(&app()?, args, out).await,
        Command::Init(args) => upkeep::init(home(true)?, args, out).await,
        Command::Service(args) => upkeep::service(&app()?, &args, out),
        Command::Status => upkeep::status(&App::open_for_repair(home(false)?)?, out).await,
        Command::Doctor { peer } => upkeep::doctor(home(false), peer.as_ref(), out).await,
        Command::Prune(args) => upkeep::prune(&app()?, &args, out).await,
        Command::Backup { file, salvage } => upkeep::backup(home(false)?, &file, salvage, out).await,
        Command::Completions { shell } => {
            generate::completions(shell, out);
            Ok(())
        }
        Command::Generate(args) => generate::run(&args, out),
        Command::RouteEngine => tailpost_daemon::run_route_engine(),
        Command::Serve => machine::serve(home(true)?, out).await,
        #[cfg(unix)]
        Command::Demo => demo::run(out).await,
        Command::Whoami => machine::whoami(&app()?, out).await,
        Command::Peers => machine::peers(&app()?, out).await,
    }
}

/// A name that is not configured can send and get mail. But beside configured ones it is likely a slip.
fn warn_of_unknown(app: &App, agent: Option<&tailpost_config::AgentName>) {
    if let Some(Err(unknown)) =
        agent.filter(|_| !app.config().agents.is_empty()).map(|it| app.require_inbox(it))
    {
        complain("warning", &unknown);
    }
}
