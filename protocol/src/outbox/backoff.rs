//! How long to wait after a failure.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_mins(1);

/// The wait after `failures` in a row. `jitter`, from 0 to 1, keeps senders from returning in step.
pub fn backoff(failures: u32, asked_for: Option<Duration>, jitter: f64) -> Duration {
    let doubled = (FIRST * 2u32.pow(failures.clamp(1, 16) - 1)).min(LONGEST);
    doubled.mul_f64(0.5 + jitter / 2.0).max(asked_for.unwrap_or_default()).min(LONGEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_doubles_and_never_passes_a_minute() {
        assert_eq!(backoff(1, None, 0.0), Duration::from_millis(125));
        assert_eq!(backoff(3, None, 1.0), Duration::from_secs(1));
        assert_eq!(backoff(1, Some(Duration::from_secs(5)), 1.0), Duration::from_secs(5));
        assert_eq!(backoff(u32::MAX, Some(Duration::MAX), 1.0), LONGEST);
    }
}
