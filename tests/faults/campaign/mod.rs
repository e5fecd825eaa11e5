//! Five machines send each other mail, files and requests while things break. One checker judges what is left.
//!
//! The seed fixes the traffic and the faults, but not how they interleave.

mod checker;
mod evidence;
mod faults;
mod rogue;
mod site;
mod traffic;
mod trials;

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand::rngs::StdRng;

use self::checker::{Promise, check};
use self::evidence::Evidence;
use self::site::Site;
use self::traffic::Sent;

/// Backoff reaches a minute, and a result has two trips to make. Nobody nudges the daemons meanwhile.
const RECOVERY: Duration = Duration::from_mins(3);

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Gives everything that was sent, each sender's in order, once the faults are over.
fn run(site: &Site, seed: u64, faults: u64) -> Vec<Sent> {
    let over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let pairs = site.hosts.iter().flat_map(|from| site.hosts.iter().map(move |to| (from, to)));
        let pairs = pairs.filter(|(from, to)| from.machine.name != to.machine.name);
        let talk = |(n, (from, to))| {
            let (random, over) = (StdRng::seed_from_u64(seed << 8 | n), &over);
            scope.spawn(move || traffic::talk(from, to, random, over))
        };
        let talkers: Vec<_> = (1..).zip(pairs).map(talk).collect();
        let caused = scope.spawn(|| faults::cause(site, StdRng::seed_from_u64(seed << 8), faults)).join();
        over.store(true, Ordering::SeqCst);
        caused.unwrap();
        talkers.into_iter().flat_map(|talker| talker.join().unwrap()).collect()
    })
}

/// Waits for the checker to be content, while a person decides what the workers cannot.
fn settle(site: &Site, sent: &[Sent]) -> Evidence {
    let started = Instant::now();
    loop {
        for host in &site.hosts {
            host.attend(site);
        }
        let evidence = Evidence::gather(site);
        let (broken, unfinished) = (check(sent, &evidence), evidence.unfinished());
        if broken.is_empty() && unfinished.is_empty() {
            return evidence;
        }
        assert!(started.elapsed() < RECOVERY, "{broken:#?}\n{}", unfinished.join("\n"));
        std::thread::sleep(Duration::from_millis(500));
    }
}

#[test]
fn nothing_is_lost_repeated_or_changed() {
    let (seed, faults) = (setting("TAILPOST_SEED", 7766), setting("TAILPOST_FAULTS", 80));
    let site = Site::start();
    let sent = run(&site, seed, faults);
    let evidence = settle(&site, &sent);
    let accepted = sent.iter().filter(|sent| sent.id.is_some()).count();
    let summary = format!("seed {seed}, {faults} faults: {accepted} of {} sends accepted", sent.len());
    writeln!(std::io::stdout(), "{summary}; {}", evidence.summary()).unwrap();
    assert!(accepted > 2 * usize::try_from(faults).unwrap(), "too little got through to prove anything");
}

#[test]
fn the_checker_notices_each_broken_promise() {
    let site = Site::start();
    let sent = run(&site, 1, 8);
    let evidence = settle(&site, &sent);
    let (machine, found) = (&site.hosts[0].machine, &evidence.found["a"]);
    let store = rusqlite::Connection::open(machine.home.join("state/tailpost.db")).unwrap();
    let tamper = |sql| assert!(store.execute(sql, []).unwrap() > 0);
    let breaks = |promise, sabotage: &dyn Fn()| {
        let is_broken = || check(&sent, &Evidence::gather(&site)).iter().any(|(which, _)| *which == promise);
        assert!(!is_broken());
        sabotage();
        assert!(is_broken(), "{promise:?} went unnoticed");
    };

    breaks(Promise::NeverRepeated, &|| drop(machine.ok(&format!("wake {}", found.woken[0]))));
    let unasked = found.inbox.iter().find(|row| row["agent"] == "mail" && row["wake"] == "batch").unwrap();
    breaks(Promise::RightWakes, &|| drop(machine.ok(&format!("wake {}", unasked["id"]))));
    let file = found.files.values().flatten().next().unwrap();
    breaks(Promise::SameFiles, &|| std::fs::write(file, "other").unwrap());
    breaks(Promise::KeepsFlowing, &|| {
        site.hosts[1].machine.kill();
        trials::probe(&site, &site.hosts[0], &site.hosts[1], Duration::from_secs(1));
    });
    breaks(Promise::NoFalseDenial, &|| {
        let arrived =
            found.outbox.values().find(|row| row["state"] == "delivered" && row["kind"] == "text").unwrap();
        site.in_doubt.lock().unwrap().insert(arrived["text_preview"].as_str().unwrap().into());
        let sql = "UPDATE outbox SET state = 'expired', maybe_delivered = 0 WHERE id = ?1";
        store.execute(sql, [evidence::id(arrived)]).unwrap();
    });
    breaks(Promise::ResultsReturn, &|| {
        tamper("UPDATE requests SET progress = '{}', latest = NULL WHERE direction = 'outgoing'");
    });
    breaks(Promise::InOrder, &|| {
        tamper("UPDATE messages SET seq = 1000000 - seq");
    });
    // What a disk that ignored fsync would do at a power cut.
    breaks(Promise::ThereOnce, &|| tamper("DELETE FROM messages WHERE envelope ->> 'agent' = 'mail'"));
}
