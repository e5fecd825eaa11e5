//! `tests/bench/run [NAME...]`: tailpost beside other programs, on one disk, in one run.
//!
//! Only ratios carry over from one machine to another. docs/performance.md gives the method.
//! With `TAILPOST_BENCH_QUICK=1` it checks that the measures work, and its figures mean nothing.

mod accepts;
mod backlog;
mod crowd;
mod curl;
mod events;
mod fanout;
mod files;
mod idle;
mod inputs;
mod latency;
mod load;
mod mcp;
mod process;
mod report;
mod requests;
mod rivals;
mod scale;
mod size;
mod soak;
mod store;

use tailpost_testkit::World;

/// Every message's text is this long.
const TEXT_BYTES: usize = 256;

const MEASURES: &[(&str, fn())] = &[
    ("accepts", accepts::one_by_one),
    ("batches", accepts::in_batches),
    ("brokers", accepts::beside_brokers),
    ("backlog", backlog::run),
    ("requests", requests::run),
    ("files", files::run),
    ("scale", scale::run),
    ("latency", latency::run),
    ("idle", idle::run),
    ("fanout", fanout::run),
    ("events", events::run),
    ("crowd", crowd::run),
    ("inputs", inputs::run),
    (SOAK, soak::run),
];

/// It takes ten minutes, so it runs only when it is named.
const SOAK: &str = "soak";

/// A world on the project's own disk, since the system's temporary folder may be in memory.
fn world() -> World {
    World::within(
        std::env::var_os("TAILPOST_BENCH_DIR").unwrap_or(env!("CARGO_TARGET_TMPDIR").into()).as_ref(),
    )
}

fn main() {
    let chosen: Vec<String> = std::env::args().skip(1).filter(|name| !name.starts_with('-')).collect();
    let names: Vec<&str> = MEASURES.iter().map(|(name, _)| *name).collect();
    assert!(chosen.iter().all(|name| names.contains(&name.as_str())), "the measures are {names:?}");
    let is_chosen =
        |name: &str| if chosen.is_empty() { name != SOAK } else { chosen.iter().any(|it| it == name) };
    for (name, run) in MEASURES.iter().filter(|(name, _)| is_chosen(name)) {
        report::heading(name);
        report::line(&format!("  ({:.0} s)", report::timed(run) / 1000.0));
    }
}
