//! Many connections from one peer, none of which finishes a request.

use std::net::TcpStream;

use crate::Machine;
use crate::http::{Wire, request_bytes};

pub struct Crowd(pub Vec<Wire<TcpStream>>);

impl Crowd {
    /// A third are silent, a third stop within their headers, and a third within their body.
    pub fn gather(from: &Machine, to: &Machine, count: usize) -> Self {
        Self::try_gather(from, to, count).expect("nothing listens")
    }

    pub fn try_gather(from: &Machine, to: &Machine, count: usize) -> Option<Self> {
        let request = request_bytes("POST /msg", &[("Content-Type", "application/json")], Some(&[b' '; 100]));
        let open = |length: usize| {
            let mut wire = from.try_connect(to)?;
            wire.send(&request[..length]);
            Some(wire)
        };
        [0, 30, request.len() - 1].into_iter().cycle().take(count).map(open).collect::<Option<_>>().map(Self)
    }
}
