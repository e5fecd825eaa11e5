//! What a process costs, from Linux's `/proc`.

use std::collections::HashMap;
use std::ffi::OsString;
use std::time::{Duration, Instant};

use tailpost_testkit::Machine;

pub fn daemon_id(machine: &Machine) -> u32 {
    machine.with_daemon(|daemon| daemon.child.id())
}

/// A field such as `VmRSS`, in millions of bytes. A process that has ended has none.
pub fn megabytes(process: u32, field: &str) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(value.split_whitespace().next()?.parse::<f64>().ok()? * 1024.0 / 1e6)
}

/// The percentage of one core that a process uses over the next `period`.
///
/// The process's own total counts in ticks of 10 ms, which is too coarse, so this adds up its threads.
pub fn cpu_percent(process: u32, period: Duration) -> f64 {
    let (started, before) = (Instant::now(), thread_times(process));
    std::thread::sleep(period);
    let since = |(thread, time): (OsString, Duration)| {
        time.saturating_sub(before.get(&thread).copied().unwrap_or_default())
    };
    let used: Duration = thread_times(process).into_iter().map(since).sum();
    100.0 * used.div_duration_f64(started.elapsed())
}

fn thread_times(process: u32) -> HashMap<OsString, Duration> {
    let time = |thread: std::fs::DirEntry| {
        let counts = std::fs::read_to_string(thread.path().join("schedstat")).ok()?;
        Some((thread.file_name(), Duration::from_nanos(counts.split(' ').next()?.parse().ok()?)))
    };
    let times: HashMap<_, _> =
        std::fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten().filter_map(time).collect();
    assert!(times.values().any(|time| !time.is_zero()), "this kernel does not time threads");
    times
}
