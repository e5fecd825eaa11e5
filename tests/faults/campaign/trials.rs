//! Faults that come alone, with all others repaired, so that what must go on working can be watched.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::Value;
use tailpost_tailnet::sim::Link;
use tailpost_testkit::{eventually, until};

use super::evidence::id;
use super::rogue;
use super::site::{Host, Site};

const PATIENCE: Duration = Duration::from_secs(30);
/// Long enough for anything to happen that would happen by itself, and for the second to change.
const A_WHILE: Duration = Duration::from_secs(2);

fn two<'a>(site: &'a Site, random: &mut StdRng) -> [&'a Host; 2] {
    site.hosts.each_ref().sample_array(random).unwrap()
}

/// While the rogue does its worst and the worker is stopped by Ctrl-Z, another peer's mail must get in and out.
pub fn besiege(site: &Site, random: &mut StdRng) {
    let [victim, witness] = two(site, random);
    let _crowd = until("the rogue to get through", || rogue::attack(&site.rogue, &victim.machine, random));
    victim.signal_worker("TSTP");
    probe(site, witness, victim, PATIENCE);
    probe(site, victim, witness, PATIENCE);
    victim.signal_worker("CONT");
}

/// Sends one message, and notes for the checker whether it arrived in time.
pub fn probe(site: &Site, from: &Host, to: &Host, patience: Duration) {
    let line = format!(
        "send {}/probe probe --wait --until delivered --timeout {}s",
        to.machine.dns_name(),
        patience.as_secs()
    );
    let output = from.machine.run(&line);
    site.probes
        .lock()
        .unwrap()
        .push((format!("{} to {}: {output:?}", from.machine.name, to.machine.name), output.code == Some(0)));
}

/// Makes a backup, lets the machine go on for a while, and then puts the backup in its place.
pub fn restore(site: &Site, random: &mut StdRng) {
    let [host, unlucky] = two(site, random);
    let (machine, archive) = (&host.machine, host.beside("tar"));
    // What was sent under a wrong clock cannot be told from new mail.
    for other in &site.hosts {
        let queued = |row: &Value| row["to"].as_str().unwrap().starts_with(&machine.dns_name());
        let old: Vec<_> = other.machine.rows("outbox --state queued").into_iter().filter(queued).collect();
        for row in old {
            eventually("older mail to arrive", || {
                other.machine.run("outbox flush");
                other.machine.json(&format!("why {}", row["id"]))["state"] != "queued"
            });
        }
    }
    let settled: HashSet<String> =
        rows(host).iter().filter(|row| is_settled(row)).map(Value::to_string).collect();
    machine.ok(&format!("backup {}", archive.display()));
    // This one will send again what the machine has already had.
    machine.world.net.set_link(&unlucky.machine.name, &machine.name, Link::LosesReplies);
    std::thread::sleep(A_WHILE);

    let no_commands = host.commands.write().unwrap();
    machine.kill();
    host.kill_worker();
    let since = Instant::now();
    let in_doubt = rows(host).into_iter().filter(|row| !settled.contains(&row.to_string()));
    let in_doubt =
        in_doubt.flat_map(|row| [&row["id"], &row["text_preview"]].map(|key| key.as_str().map(String::from)));
    site.in_doubt.lock().unwrap().extend(in_doubt.flatten());
    machine.restore(&archive);
    std::fs::remove_file(archive).unwrap();
    std::thread::sleep(A_WHILE.saturating_sub(since.elapsed()));
    machine.serve();
    host.keep_worker();
    drop(no_commands);
    std::thread::sleep(A_WHILE);

    // Its owner knows what was done, from the logs beside the home.
    let done: HashSet<String> = ["woken", "runs"].into_iter().flat_map(|log| host.log(log)).collect();
    for row in machine.rows("inbox --unresolved").iter().filter(|row| done.contains(id(row))) {
        machine.run(&format!("resolve {} --failed 'given up'", row["id"]));
    }
    machine.ok("resolve --restored --apply");
    machine.world.net.set_link(&unlucky.machine.name, &machine.name, Link::Open);
}

fn rows(host: &Host) -> Vec<Value> {
    ["inbox", "outbox", "request list"].into_iter().flat_map(|line| host.machine.rows(line)).collect()
}

/// Whether nothing more is expected of a row.
fn is_settled(row: &Value) -> bool {
    row["state"] != "queued" && row["outcome_known"] != false
}
