//! What one machine sends to another, through the command line.

use std::io::Read;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::Value;

use super::site::Host;

#[derive(Debug)]
pub struct Sent {
    pub from: String,
    pub to: String,
    /// No other message has it.
    pub text: String,
    pub agent: &'static str,
    pub asks_to_wake: bool,
    /// A request whose deadline may well pass before it leaves.
    pub is_hasty: bool,
    pub file: Option<PathBuf>,
    /// What the command printed. Without it, the message may or may not have been stored.
    pub id: Option<String>,
}

/// Sends one thing after another until it is `over`. Now and then it kills the command.
pub fn talk(from: &Host, to: &Host, mut random: StdRng, over: &AtomicBool) -> Vec<Sent> {
    let (commands, from, to, mut all) = (&from.commands, &from.machine, &to.machine, Vec::new());
    // Even a short run on a slow machine must send some of each kind.
    while !over.load(Ordering::SeqCst) || all.len() < 10 {
        let text = format!("{}-{}-{}", from.name, to.name, all.len());
        let (agent, options) = match random.random_range(0..10) {
            0..3 => ("mail", ""),
            3..6 => ("mail", "--wake now"),
            6..8 => ("service", "--kind request --timeout-seconds 86400"),
            8 => ("service", "--kind request --timeout-seconds 86400 --transport pull"),
            _ => ("service", "--kind request --timeout-seconds 1"),
        };
        let file = random.random_ratio(1, 4).then(|| from.world.path(&format!("{text}.bin")));
        let mut command = from.command(&format!("--json send {}/{agent} {text} {options}", to.dns_name()));
        if let Some(path) = &file {
            let mut content = vec![0; random.random_range(0..100_000)];
            random.fill(&mut content[..]);
            std::fs::write(path, content).unwrap();
            command.arg("--file").arg(path);
        }
        let in_use = commands.read().unwrap();
        let (mut child, mut output) = (command.stderr(Stdio::null()).spawn().unwrap(), String::new());
        if random.random_ratio(1, 12) {
            std::thread::sleep(Duration::from_millis(random.random_range(0..80)));
            child.kill().unwrap();
        }
        child.stdout.take().unwrap().read_to_string(&mut output).unwrap();
        assert_ne!(child.wait().unwrap().code(), Some(101), "`send` panicked");
        drop(in_use);
        all.push(Sent {
            from: from.name.clone(),
            to: to.name.clone(),
            text,
            agent,
            asks_to_wake: options.ends_with("now"),
            is_hasty: options.ends_with(" 1"),
            file,
            id: serde_json::from_str::<Value>(&output)
                .ok()
                .and_then(|sent| Some(sent["id"].as_str()?.into())),
        });
        std::thread::sleep(Duration::from_millis(random.random_range(0..500)));
    }
    all
}
