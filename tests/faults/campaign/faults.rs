//! The faults, and their schedule. Several are in force at once.

use std::collections::VecDeque;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tailpost_tailnet::sim::Link;

use super::site::{Host, Site};
use super::{rogue, trials};

const AT_ONCE: usize = 4;
/// After so many faults, all are repaired for the trials that come alone.
const BETWEEN_TRIALS: u64 = 40;

/// Undoes a fault. It gives `false` if another fault is in the way.
type Repair<'a> = Box<dyn Fn() -> bool + 'a>;
type Fault = for<'a> fn(&'a Site, &'a Host, &mut StdRng) -> Repair<'a>;

const FAULTS: [Fault; 14] = [
    kill_daemon,
    kill_daemon,
    kill_worker,
    |site, host, random| spoil_links(site, host, random, Link::Blocked),
    |site, host, random| spoil_links(site, host, random, Link::LosesReplies),
    |site, host, random| {
        let link = Link::BreaksAfter(random.random_range(1..4000));
        spoil_links(site, host, random, link)
    },
    stop_tailscaled,
    rename,
    jump_clock,
    fill_disk,
    half_save_config,
    stop_daemon,
    stop_worker,
    misbehave,
];

/// Causes `count` faults, each kind in turn, and returns with all of them repaired.
pub fn cause(site: &Site, mut random: StdRng, count: u64) {
    let mut repairs: VecDeque<Repair<'_>> = VecDeque::new();
    let repair_down_to = |repairs: &mut VecDeque<Repair<'_>>, most| {
        while repairs.len() > most {
            let oldest = repairs.pop_front().unwrap();
            repairs.extend((!oldest()).then_some(oldest));
        }
    };
    let mut deck = Vec::new();
    for caused in 0..count {
        if caused % BETWEEN_TRIALS == BETWEEN_TRIALS / 2 {
            repair_down_to(&mut repairs, 0);
            trials::besiege(site, &mut random);
            trials::restore(site, &mut random);
        }
        std::thread::sleep(Duration::from_millis(random.random_range(50..650)));
        if deck.is_empty() {
            deck.extend(FAULTS);
        }
        let fault = deck.swap_remove(random.random_range(0..deck.len()));
        repairs.push_back(fault(site, site.hosts.choose(&mut random).unwrap(), &mut random));
        repair_down_to(&mut repairs, random.random_range(1..=AT_ONCE));
        site.hosts.iter().for_each(Host::keep_worker);
    }
    repair_down_to(&mut repairs, 0);
}

fn always<'a>(repair: impl Fn() + 'a) -> Repair<'a> {
    Box::new(move || {
        repair();
        true
    })
}

fn kill_daemon<'a>(_: &'a Site, host: &'a Host, _: &mut StdRng) -> Repair<'a> {
    host.machine.kill();
    always(|| host.machine.launch(&mut host.machine.command("serve")))
}

fn kill_worker<'a>(_: &'a Site, host: &'a Host, _: &mut StdRng) -> Repair<'a> {
    host.kill_worker();
    always(|| host.keep_worker())
}

/// SIGSTOP cannot be put off, so it may catch the process with any lock in hand.
fn stop_daemon<'a>(_: &'a Site, host: &'a Host, _: &mut StdRng) -> Repair<'a> {
    host.machine.signal("STOP");
    always(|| host.machine.signal("CONT"))
}

fn stop_worker<'a>(_: &'a Site, host: &'a Host, _: &mut StdRng) -> Repair<'a> {
    host.signal_worker("STOP");
    always(|| host.signal_worker("CONT"))
}

/// It runs beside the schedule, which must go on to repair a daemon that the rogue is waiting for.
fn misbehave<'a>(site: &'a Site, host: &'a Host, random: &mut StdRng) -> Repair<'a> {
    let (rogue, victim) = (site.rogue.stand_in(), host.machine.stand_in());
    let mut random = StdRng::seed_from_u64(random.random());
    let attack = std::thread::spawn(move || rogue::attack(&rogue, &victim, &mut random));
    // Its connections are held for as long as the thread's result is.
    always(move || _ = &attack)
}

/// Spoils some of a machine's links, each in one direction or both.
fn spoil_links<'a>(site: &'a Site, host: &'a Host, random: &mut StdRng, link: Link) -> Repair<'a> {
    let (net, own) = (&host.machine.world.net, &host.machine.name);
    let both_ways = |other: &'a Host| [(own, &other.machine.name), (&other.machine.name, own)];
    let pairs: Vec<_> = site.hosts.iter().flat_map(both_ways).filter(|_| random.random_ratio(2, 3)).collect();
    let set = move |link| {
        for (from, to) in &pairs {
            net.set_link(from, to, link);
        }
    };
    set(link);
    always(move || set(Link::Open))
}

fn stop_tailscaled<'a>(_: &'a Site, host: &'a Host, _: &mut StdRng) -> Repair<'a> {
    host.machine.world.net.stop(&host.machine.name);
    always(|| host.machine.start_tailscale())
}

fn rename<'a>(_: &'a Site, host: &'a Host, random: &mut StdRng) -> Repair<'a> {
    let name = format!("{}-{}.{}", host.machine.name, random.random::<u32>(), tailpost_testkit::SUFFIX);
    host.machine.world.net.update(&host.machine.name, |node| node.dns_name = name);
    always(|| {})
}

fn jump_clock<'a>(_: &'a Site, host: &'a Host, random: &mut StdRng) -> Repair<'a> {
    host.set_clock(random.random_range(-7200..7200));
    always(|| host.set_clock(0))
}

fn fill_disk<'a>(_: &'a Site, host: &'a Host, _: &mut StdRng) -> Repair<'a> {
    let home = &host.machine.home;
    let used = || fs2::total_space(home).unwrap() - fs2::free_space(home).unwrap();
    tailpost_testkit::eventually("the disk to shrink", || host.resize_disk(&used().to_string()));
    Box::new(|| host.resize_disk("50%"))
}

/// An editor that writes in place has got part of the way, or has only emptied the file.
fn half_save_config<'a>(_: &'a Site, host: &'a Host, random: &mut StdRng) -> Repair<'a> {
    let path = host.machine.home.join("config.json");
    let length = if random.random() { random.random_range(0..host.config.len()) } else { 0 };
    let _ = std::fs::write(&path, &host.config[..length]);
    Box::new(move || std::fs::write(&path, &host.config).is_ok())
}
