//! From a POST to the start of the adapter that it wakes.

use std::io::Read;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use serde_json::json;
use tailpost_testkit::{eventually, script};

use crate::accepts::Tailpost;
use crate::report::Goal::AtMost;
use crate::report::{compare, in_turn, millis};
use crate::size::samples;
use crate::store::count;

const ADAPTER: &str = "echo > started";

/// Makes a named pipe, and reports the moment at which each of its first `count` bytes arrives.
fn signals(pipe: &Path, count: usize) -> Receiver<Instant> {
    assert!(Command::new("mkfifo").arg(pipe).status().unwrap().success());
    // Being open for writing too, it does not end when an adapter closes it.
    let mut pipe = std::fs::File::options().read(true).write(true).open(pipe).unwrap();
    let (report, signals) = channel();
    std::thread::spawn(move || {
        for _ in 0..count {
            pipe.read_exact(&mut [0]).unwrap();
            report.send(Instant::now()).unwrap();
        }
    });
    signals
}

pub fn run() {
    let config =
        json!({"wake_policy": {"default_max": "now"}, "wake_rate": 10_000, "wake_adapter": script(ADAPTER)});
    let pair = Tailpost::start(&config, &json!({"wake": "now"}));
    let signals = signals(&pair.receiver.home.join("started"), 2 * samples());
    let start_after = |moment| millis(signals.recv_timeout(Duration::from_secs(30)).unwrap() - moment);
    let (mut wire, mut posts) = (pair.sender.connect(&pair.receiver), 0);

    let mut posted = || {
        let began = Instant::now();
        pair.post(&mut wire, 1);
        let time = start_after(began);
        posts += 1;
        eventually("the wake to end", || count(&pair.receiver, "wakes WHERE state = 'delivered'") == posts);
        time
    };
    let mut spawned = || {
        let began = Instant::now();
        let status = Command::new("/bin/sh").args(["-c", ADAPTER]).current_dir(&pair.receiver.home).status();
        assert!(status.unwrap().success());
        start_after(began)
    };
    let [ours, bare] = in_turn(samples(), [&mut posted, &mut spawned]);
    compare("POST to the adapter's start, p50 ms", ours, ("a bare spawn", bare), AtMost(3.0));
}
