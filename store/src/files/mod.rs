//! What the store knows of files: those on offer, and those still to be fetched.

mod downloads;
mod offers;

pub use offers::Offer;
