//! A simulated tailnet, for the demo and the tests.
//!
//! Each node gets a LocalAPI socket that behaves like tailscaled's in userspace mode, so tailpost runs
//! against it unchanged, on nothing but 127.0.0.1. As the nodes share that one address, each has a port
//! of its own there, which receives whatever is dialled to the node.

mod replies;
mod server;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::net::{TcpSocket, TcpStream, UnixListener};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

/// A node of the simulated tailnet. Change it with [`Tailnet::update`].
#[derive(Clone, Debug)]
pub struct SimNode {
    pub id: String,
    /// Without the final dot. Empty for a guest.
    pub dns_name: String,
    pub ips: Vec<IpAddr>,
    pub user: String,
    pub tags: Vec<String>,
    /// What grants give it towards every other node.
    pub caps: Vec<String>,
    pub online: bool,
    pub expired: bool,
    /// When it was registered, if the control server says.
    pub created: Option<String>,
    /// Its tailscaled is from before 1.100, whose status has no users unless it has peers.
    pub is_old: bool,
    pub shields_up: bool,
    /// Its own tailscaled's `BackendState`.
    pub state: &'static str,
    /// The loopback port that its connections arrive on.
    pub port: u16,
    /// Served in place of the WhoIs answer made from the fields above.
    pub whois: Option<serde_json::Value>,
}

/// What becomes of connections from one node to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Link {
    #[default]
    Open,
    /// Nothing answers, as under an ACL that does not allow them.
    Blocked,
    /// A POST arrives, and the connection breaks in place of its reply.
    LosesReplies,
    /// Each connection breaks once it has carried this many bytes, in both directions together.
    BreaksAfter(usize),
}

#[derive(Default)]
struct State {
    nodes: BTreeMap<String, SimNode>,
    links: HashMap<(String, String), Link>,
    /// Who is behind each loopback source port, as seen by each node.
    sources: HashMap<(String, u16), String>,
    aliases: Vec<(String, IpAddr)>,
    running: HashMap<String, DropGuard>,
    added: u16,
}

impl State {
    fn link(&self, from: &str, to: &str) -> Link {
        let up = |key| self.nodes.get(key).is_some_and(|node| node.online);
        let link = self.links.get(&(from.into(), to.into())).copied().unwrap_or_default();
        if up(from) && up(to) && !self.nodes[to].shields_up { link } else { Link::Blocked }
    }
}

/// The simulated tailnet. A node is always known here by the name that it was added under.
#[derive(Clone)]
pub struct Tailnet {
    folder: PathBuf,
    suffix: String,
    state: Arc<Mutex<State>>,
    changed: watch::Sender<()>,
}

impl Tailnet {
    /// `folder` holds the sockets.
    pub fn new(folder: &Path, suffix: &str) -> Self {
        Self {
            folder: folder.into(),
            suffix: suffix.into(),
            state: Arc::default(),
            changed: watch::Sender::new(()),
        }
    }

    /// Adds an online node of `me@example.com`, after `shape` has had its say.
    pub fn add(&self, key: &str, shape: impl FnOnce(&mut SimNode)) -> io::Result<SimNode> {
        let port = free_port()?;
        Ok(self.change(|state| {
            state.added += 1;
            let [high, low] = state.added.to_be_bytes();
            let v6 = Ipv6Addr::new(0xfd7a, 0x115c, 0xa1e0, 0, 0, 0, 0, state.added);
            let mut node = SimNode {
                id: format!("nSim{}CNTRL", state.added),
                dns_name: format!("{key}.{}", self.suffix),
                ips: vec![Ipv4Addr::new(100, 64, high, low).into(), v6.into()],
                user: "me@example.com".into(),
                tags: Vec::new(),
                caps: Vec::new(),
                online: true,
                expired: false,
                created: None,
                is_old: false,
                shields_up: false,
                state: "Running",
                port,
                whois: None,
            };
            shape(&mut node);
            state.nodes.insert(key.into(), node.clone());
            node
        }))
    }

    pub fn node(&self, key: &str) -> SimNode {
        self.state().nodes[key].clone()
    }

    pub fn update(&self, key: &str, edit: impl FnOnce(&mut SimNode)) {
        self.change(|state| state.nodes.get_mut(key).map(edit));
    }

    pub fn remove(&self, key: &str) {
        self.stop(key);
        self.change(|state| state.nodes.remove(key));
    }

    pub fn set_link(&self, from: &str, to: &str, link: Link) {
        self.change(|state| state.links.insert((from.into(), to.into()), link));
    }

    /// Adds an admin's DNS record.
    pub fn add_alias(&self, name: &str, ip: IpAddr) {
        self.change(|state| state.aliases.push((name.into(), ip)));
    }

    pub fn socket(&self, key: &str) -> PathBuf {
        self.folder.join(format!("{key}.sock"))
    }

    /// Starts a node's tailscaled on the current runtime.
    pub fn start(&self, key: &str) -> io::Result<()> {
        self.stop(key);
        let listener = UnixListener::bind(self.socket(key))?;
        let stopped = CancellationToken::new();
        self.state().running.insert(key.into(), stopped.clone().drop_guard());
        tokio::spawn(server::Tailscaled { net: self.clone(), key: key.into(), stopped }.serve(listener));
        Ok(())
    }

    /// Stops a node's tailscaled, and breaks every connection to its socket.
    pub fn stop(&self, key: &str) {
        if self.state().running.remove(key).is_some() {
            let _ = fs_err::remove_file(self.socket(key));
        }
    }

    /// Opens a connection that `to` sees as coming from `from`.
    pub async fn connect(&self, from: &str, to: &str) -> io::Result<TcpStream> {
        let port = self.state().nodes.get(to).ok_or(io::ErrorKind::HostUnreachable)?.port;
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        self.state().sources.insert((to.into(), socket.local_addr()?.port()), from.into());
        let stream = socket.connect((Ipv4Addr::LOCALHOST, port).into()).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change<T>(&self, edit: impl FnOnce(&mut State) -> T) -> T {
        let result = edit(&mut self.state());
        self.changed.send_replace(());
        result
    }
}

/// A loopback port that nothing listens on. It is below the range that the system gives to outgoing
/// connections, so it stays free while its daemon is down.
pub fn free_port() -> io::Result<u16> {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let candidate =
        || (std::process::id().wrapping_mul(7919)).wrapping_add(NEXT.fetch_add(1, Ordering::Relaxed));
    // It must not listen: a process that another thread is starting holds a copy for a moment.
    let bind = |port| {
        let socket = tokio::net::TcpSocket::new_v4()?;
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind((Ipv4Addr::LOCALHOST, port).into())
    };
    (0..1000)
        .map(|_| 12_000 + (candidate() % 20_000) as u16)
        .find(|port| bind(*port).is_ok())
        .ok_or_else(|| io::Error::other("no free port on 127.0.0.1"))
}
