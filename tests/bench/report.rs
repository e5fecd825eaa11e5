//! Medians, and the lines of the report.

use std::io::Write;
use std::time::{Duration, Instant};

pub fn median(mut values: Vec<f64>) -> f64 {
    percentile(&mut values, 50)
}

pub fn percentile(values: &mut [f64], percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() * percent / 100]
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

/// The milliseconds that `work` takes.
pub fn timed<T>(work: impl FnOnce() -> T) -> f64 {
    timed_with(work).0
}

/// The milliseconds that `work` takes, and what it gives.
pub fn timed_with<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let started = Instant::now();
    let result = work();
    (millis(started.elapsed()), result)
}

/// Runs the rivals in turn, so that a slow spell of the disk falls on all, and gives each one's median.
pub fn in_turn<const N: usize>(rounds: usize, mut rivals: [&mut dyn FnMut() -> f64; N]) -> [f64; N] {
    let rounds: Vec<[f64; N]> = (0..rounds).map(|_| rivals.each_mut().map(|rival| rival())).collect();
    std::array::from_fn(|rival| median(rounds.iter().map(|round| round[rival]).collect()))
}

#[derive(Clone, Copy)]
pub enum Goal {
    AtLeast(f64),
    AtMost(f64),
}

pub fn heading(name: &str) {
    line(&format!("\n{name}"));
}

pub fn line(text: &str) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

/// Reports our figure against another, in the same unit.
pub fn compare(what: &str, ours: f64, other: (&str, f64), goal: Goal) {
    let (name, theirs) = other;
    let ratio = ours / theirs;
    let (sign, bound, met) = match goal {
        Goal::AtLeast(bound) => (">=", bound, ratio >= bound),
        Goal::AtMost(bound) => ("<=", bound, ratio <= bound),
    };
    let figure = |value: f64| if value < 100.0 { format!("{value:.3}") } else { format!("{value:.0}") };
    let verdict = if met { "" } else { "  MISSED" };
    line(&format!(
        "  {what:<44}{:>9}  {name:<18}{:>9}  {ratio:>6.2}x (goal {sign} {bound}){verdict}",
        figure(ours),
        figure(theirs)
    ));
}
