//! One large file: the speed of `fetch`, and the memory that it takes.
//!
//! The simulator relays tailpost's bytes and not curl's, and only tailpost syncs what it has written.

use std::fs::File;
use std::io::Write;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tailpost_testkit::Machine;
use tailpost_testkit::http::Wire;

use crate::curl::curl;
use crate::process::{daemon_id, megabytes};
use crate::report::Goal::{AtLeast, AtMost};
use crate::report::{compare, line, median, timed_with};
use crate::size::{runs, sized};

const MEMORY_LIMIT: (&str, f64) = ("limit", 64.0);

/// Writes a file in which no two mebibytes are the same, and gives its SHA-256.
fn write_file(path: &Path, mebibytes: u32) -> String {
    let (mut file, mut hash, mut block) = (File::create(path).unwrap(), Sha256::new(), vec![0; 1 << 20]);
    rand::fill(&mut block[..]);
    for n in 0..mebibytes {
        block[..4].copy_from_slice(&n.to_le_bytes());
        hash.update(&block);
        file.write_all(&block).unwrap();
    }
    // Otherwise it would be written back while something is being timed.
    file.sync_all().unwrap();
    data_encoding::HEXLOWER.encode(&hash.finalize())
}

/// Gives the file's path, and the command's own peak memory.
fn fetch(machine: &Machine, id: &str) -> (PathBuf, f64) {
    let (mut command, mut peak) = (machine.spawn(&format!("--json fetch {id}")), 0.0);
    while let Some(so_far) = megabytes(command.child.id(), "VmHWM") {
        peak = so_far;
        std::thread::sleep(Duration::from_millis(5));
    }
    let output: String = std::iter::repeat_with(|| command.line()).take_while(|l| !l.is_empty()).collect();
    assert!(command.child.wait().unwrap().success());
    (serde_json::from_str::<Value>(&output).unwrap()[0]["path"].as_str().unwrap().into(), peak)
}

fn curl_millis(source: &Path) -> f64 {
    let listener = TcpListener::bind(("127.0.0.1", 0)).unwrap();
    let (port, copy) = (listener.local_addr().unwrap().port(), source.with_extension("copy"));
    let mut file = File::open(source).unwrap();
    let size = file.metadata().unwrap().len();
    std::thread::spawn(move || {
        let mut wire = Wire::new(listener.accept().unwrap().0);
        wire.receive().unwrap();
        wire.send(format!("HTTP/1.0 200 OK\r\nContent-Length: {size}\r\n\r\n").as_bytes());
        std::io::copy(&mut file, wire.0.get_mut()).unwrap();
    });
    let (time, status) = timed_with(|| curl(port, "/").arg("--output").arg(&copy).status().unwrap());
    assert!(status.success() && copy.metadata().unwrap().len() == size);
    std::fs::remove_file(copy).unwrap();
    time
}

fn sha256sum_millis(path: &Path, digest: &str) -> f64 {
    let (time, output) = timed_with(|| Command::new("sha256sum").arg(path).output().unwrap());
    assert!(output.stdout.starts_with(digest.as_bytes()), "the fetched file differs");
    time
}

pub fn run() {
    let (world, mebibytes) = (crate::world(), sized(1024, 16));
    let sender = world.daemon("sender", &json!({}));
    let receiver = world.daemon("receiver", &json!({"prefetch_bytes": 0}));
    let source = world.path("large.bin");
    let digest = write_file(&source, mebibytes);
    let id = sender.id("send receiver large --file large.bin");

    let mut command_peak = 0f64;
    let round = |_| {
        let (fetching, (path, peak)) = timed_with(|| fetch(&receiver, &id));
        command_peak = command_peak.max(peak);
        let hashing = sha256sum_millis(&path, &digest);
        std::fs::remove_file(path).unwrap();
        [fetching, hashing, curl_millis(&source)]
    };
    let rounds: Vec<[f64; 3]> = (0..runs()).map(round).collect();
    let [ours, hashing, copying] = std::array::from_fn(|rival| {
        f64::from(mebibytes) * 1000.0 / median(rounds.iter().map(|round| round[rival]).collect())
    });
    let slower = if copying < hashing { ("curl", copying) } else { ("sha256sum", hashing) };
    compare(&format!("fetch of {mebibytes} MiB, MiB a second"), ours, slower, AtLeast(0.7));
    line(&format!("    curl {copying:.0}, sha256sum {hashing:.0}; only tailpost passes through the relay"));
    for machine in [&sender, &receiver] {
        let peak = megabytes(daemon_id(machine), "VmHWM").unwrap();
        compare(&format!("the {}'s daemon, peak MB", machine.name), peak, MEMORY_LIMIT, AtMost(1.0));
    }
    compare("the fetch command, peak MB", command_peak, MEMORY_LIMIT, AtMost(1.0));
}
