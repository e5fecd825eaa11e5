//! How often an agent may be woken, and a session launched for it.

use std::time::Duration;

use tailpost_config::Time;

use crate::deadline::Due;
use crate::{Envelope, Sender};

pub const RATE_WINDOW: Duration = Duration::from_hours(1);
/// A session that has just been launched gets this long to start its monitor, before another is.
const STARTING_UP: Duration = Duration::from_secs(30);

/// Whose wakes the rate limit counts together. A peer cannot earn more by changing `from_agent`.
pub fn rate_key(sender: &Sender, envelope: &Envelope) -> String {
    match (sender, &envelope.from_agent) {
        (Sender::Local, Some(agent)) => format!("{}/{agent}", sender.key()),
        _ => sender.key(),
    }
}

/// When the rate limit allows one more. `oldest_counted` is the grant `per_hour` back, if there is one.
pub fn next_grant(per_hour: u32, oldest_counted: Option<Time>) -> Due {
    match oldest_counted {
        _ if per_hour == 0 => Due::Never,
        Some(at) => Due::At(at + RATE_WINDOW),
        None => Due::Now,
    }
}

/// Why a session is not launched yet. The names are shown as the wake's error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum LaunchError {
    /// The last one may be about to take the wake.
    SessionStarting,
    /// `launches_per_hour` is spent.
    LaunchLimit,
}

pub fn check_launch(last_launch: Option<Time>, next_grant: Due, now: Time) -> Result<(), LaunchError> {
    if last_launch.is_some_and(|at| now < at + STARTING_UP) {
        return Err(LaunchError::SessionStarting);
    }
    if next_grant.time().is_none_or(|at| at > now) {
        return Err(LaunchError::LaunchLimit);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launch_waits_for_the_last_to_start_and_then_for_the_limit() {
        let last = Time::from_millis(1_798_903_296_000);
        let check =
            |per_hour, counted, wait| check_launch(Some(last), next_grant(per_hour, counted), last + wait);
        assert_eq!(check(2, None, STARTING_UP / 2), Err(LaunchError::SessionStarting));
        assert_eq!(check(2, None, STARTING_UP), Ok(()));
        assert_eq!(check(1, Some(last), STARTING_UP), Err(LaunchError::LaunchLimit));
        assert_eq!(check(1, Some(last), RATE_WINDOW), Ok(()));
        assert_eq!(check(0, None, RATE_WINDOW), Err(LaunchError::LaunchLimit));
    }
}
