//! Tracked requests.

mod ending;
mod model;
mod outgoing;
mod progress;

pub use ending::RequestEnding;
pub use model::{Direction, Notes, Request, ResultRefusal};
pub use outgoing::{Heard, Outbound, ResponseError};
pub use progress::Progress;
