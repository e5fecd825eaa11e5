//! Addresses: `HOST[:PORT][/AGENT]`, `@AGENT`, `localhost` and `tag:NAME[/AGENT]`.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::str::FromStr;

use crate::{AgentName, Invalid, NodeId, json_string};

/// A node as someone typed it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    /// Short or full, in lower case and without the final dot.
    Name(String),
    Ip(IpAddr),
    Node(NodeId),
}

impl FromStr for Host {
    type Err = Invalid;

    fn from_str(typed: &str) -> Result<Self, Invalid> {
        let text = typed.trim_end_matches('.').to_ascii_lowercase();
        if let Some(hex) = text.strip_prefix("node:") {
            NodeId::from_hex(hex).map(Self::Node)
        } else if let Ok(ip) = text.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
            Ok(Self::Ip(ip.to_canonical()))
        } else if !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b)) {
            Ok(Self::Name(text))
        } else {
            Err(Invalid(format!("'{typed}' is not a machine's name or address")))
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Ip(IpAddr::V6(ip)) => write!(f, "[{ip}]"),
            Self::Ip(ip) => ip.fmt(f),
            Self::Node(id) => f.write_str(&id.stable_name()),
        }
    }
}

/// The machine or machines of an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Local,
    Host(Host),
    /// Each node of our tailnet with this tag, which is kept with its `tag:` prefix.
    Tag(String),
    /// The chat of an ingest source.
    Source(String),
}

/// HOST[:PORT][/AGENT], @AGENT or localhost for this machine, or tag:NAME[/AGENT].
#[derive(Clone, Debug, PartialEq, Eq, schemars::JsonSchema)]
#[schemars(with = "String")]
pub struct Dest {
    pub place: Place,
    pub port: Option<u16>,
    pub agent: Option<AgentName>,
}

impl Dest {
    pub fn local(agent: Option<AgentName>) -> Self {
        Self { place: Place::Local, port: None, agent }
    }
}

impl FromStr for Place {
    type Err = Invalid;

    fn from_str(typed: &str) -> Result<Self, Invalid> {
        let text = typed.to_ascii_lowercase();
        match text.split_once(':') {
            _ if text == "localhost" => Ok(Self::Local),
            Some(("tag", name)) if !name.is_empty() && !name.contains([':', ' ']) => Ok(Self::Tag(text)),
            Some(("source", name)) if crate::names::is_source_name(name) => Ok(Self::Source(name.into())),
            _ => typed.parse().map(Self::Host),
        }
    }
}

impl FromStr for Dest {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if let Some(agent) = text.strip_prefix('@') {
            return Ok(Self::local(Some(agent.parse()?)));
        }
        let (machine, agent) = match text.split_once('/') {
            Some((machine, agent)) => (machine, Some(agent.parse()?)),
            None => (text, None),
        };
        // IPv6 addresses, tags and stable names have colons of their own, so a port is the second guess.
        let (place, port) = match (machine.parse(), machine.rsplit_once(':')) {
            (Ok(place), _) => (place, None),
            (Err(_), Some((place, port))) if port.bytes().all(|b| b.is_ascii_digit()) => {
                let port: NonZeroU16 =
                    port.parse().map_err(|_| Invalid(format!("'{port}' is not a port")))?;
                (place.parse()?, Some(port.get()))
            }
            (Err(why), _) => {
                return Err(Invalid(format!("{why}; write HOST[:PORT][/AGENT], @AGENT or tag:NAME")));
            }
        };
        if place == Place::Local && port.is_some() {
            return Err(Invalid::new(
                "localhost takes no port; choose another inbox on this machine with --home",
            ));
        }
        Ok(Self { place, port, agent })
    }
}

impl fmt::Display for Dest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.place, &self.agent) {
            (Place::Local, Some(agent)) => return write!(f, "@{agent}"),
            (Place::Local, None) => f.write_str("localhost")?,
            // Without its final dot, such a name would read as another kind of address.
            (Place::Host(Host::Name(name)), _)
                if ["localhost", "node", "source", "tag"].contains(&&**name) =>
            {
                write!(f, "{name}.")?
            }
            (Place::Host(host), _) => host.fmt(f)?,
            (Place::Source(name), _) => write!(f, "source:{name}")?,
            (Place::Tag(tag), _) => f.write_str(tag)?,
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))?;
        self.agent.as_ref().map_or(Ok(()), |agent| write!(f, "/{agent}"))
    }
}

json_string!(Dest);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_printed_address_is_valid_input() {
        for (typed, printed) in [
            ("Dev-Server./秘書", "dev-server/秘書"),
            ("dev.x.ts.net:8000/a:b", "dev.x.ts.net:8000/a:b"),
            ("localhost/codex", "@codex"),
            ("fd7a:115c:a1e0::1", "[fd7a:115c:a1e0::1]"),
            ("[fd7a:115c:a1e0::1]:80/a", "[fd7a:115c:a1e0::1]:80/a"),
            ("node:34", "node:34"),
            ("node:34:34", "node:34:34"),
            ("node.:50", "node.:50"),
            ("Tag:CI/codex", "tag:ci/codex"),
        ] {
            let dest: Dest = typed.parse().unwrap();
            assert_eq!(dest.to_string(), printed);
            assert_eq!(printed.parse(), Ok(dest));
        }
    }

    #[test]
    fn broken_addresses_are_refused() {
        for bad in ["", "@", "dev/", "dev:0", "dev:99999", "dev/a/b", "user:me", "a b", "tag:", "http://dev"]
        {
            assert!(bad.parse::<Dest>().is_err(), "{bad}");
        }
    }
}
