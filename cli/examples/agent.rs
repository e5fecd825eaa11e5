//! A daemon and an agent in one program. It says hello to an address, then answers each request in capitals.
//!
//! `cargo run --example agent -- HOME ADDRESS`

use std::error::Error;
use std::path::Path;

use tailpost::{Actor, Api, ClaimWork, Dest, Draft, Finish, FinishWork, SendMessage};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [home, address] = arguments.as_slice() else { return Err("usage: agent HOME ADDRESS".into()) };
    // Signals are the program's own business.
    let interrupted = async { drop(tokio::signal::ctrl_c().await) };
    run(Path::new(home), address.parse()?, interrupted).await
}

pub async fn run(home: &Path, greeted: Dest, stop: impl Future<Output = ()>) -> Result<(), Box<dyn Error>> {
    let here = tailpost::open(Some(home))?;
    let agent = here.api(Actor::Agent { name: "shout".parse()?, workdir: std::env::current_dir()? });
    tokio::select! {
        served = tailpost::serve(here.home.clone(), stop) => Ok(served?),
        worked = work(&agent, greeted) => Ok(worked?),
    }
}

async fn work(agent: &Api, greeted: Dest) -> tailpost::Result<()> {
    agent.send(SendMessage::new(greeted, Draft::text("hello"))).await?;
    loop {
        let claimed = agent.claim(ClaimWork { wait: true, ..ClaimWork::default() }).await?;
        let finish = FinishWork {
            id: claimed.id.to_string(),
            outcome: Finish::Completed,
            text: Some(format!("{}!", claimed.record.envelope.text().to_uppercase())),
            ..FinishWork::default()
        };
        agent.finish(finish).await?;
    }
}
