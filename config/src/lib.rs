//! `config.json`, the rules in it, and the decisions that follow from them. No I/O.

pub mod access;
mod adapter;
mod agent;
mod dest;
pub mod edit;
mod holder;
pub mod lint;
mod names;
mod parse;
mod principal;
mod quiet;
pub mod reach;
pub mod routing;
mod rule;
mod settings;
mod source;
pub mod text;
mod time;
pub mod wake;
pub mod yobiru;

pub use adapter::{Adapter, ClaudeBridge, CodexBridge, Secret, UserPath, Webhook};
pub use agent::{Agent, OnLeaseExpiry};
pub use dest::{Dest, Host, Place};
pub use holder::Holder;
pub use names::{AgentName, Invalid, NodeId, WakeLevel};
pub use parse::ConfigError;
pub use principal::{Membership, Principal, owner_terms};
pub use quiet::{ClockTime, QuietHours, Zone};
pub use rule::{Miss, Rule, Term};
pub use settings::{AccessMode, Config, DEFAULT_PORT, WakePolicy};
pub use source::{Source, SourceKind};
pub use time::{Period, Time};

/// Makes a type with `Display` and `FromStr` a JSON string.
#[macro_export]
macro_rules! json_string {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::text::deserialize_parsed(deserializer)
            }
        }
    };
}
