//! Waking an agent.

mod machine;
mod model;
mod rate;
mod report;

pub use machine::{WakeDuty, WakeFacts, WakeTurn};
pub use model::{Wake, WakeOutcome, WakeState};
pub use rate::{LaunchError, RATE_WINDOW, check_launch, next_grant, rate_key};
pub use report::{WakeReport, nearest_agent};
