//! What concerns the whole process, and so is left out of the library: signals, and the limit on descriptors.

#[cfg(unix)]
mod unix;

use tailpost_protocol::Result;

#[cfg(unix)]
pub use unix::{end_when_told, pause_safely};

/// Resolves at SIGTERM, Ctrl-C or the closing of its terminal. The handlers are in place when this returns.
pub fn interruption() -> Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let (mut first, mut second, mut third) = {
        use std::io::IsTerminal;
        use tokio::signal::unix::{SignalKind, signal};
        // `nohup` takes the terminal away and ignores SIGHUP, which a handler would undo.
        let has_terminal = std::io::stdout().is_terminal() || std::io::stderr().is_terminal();
        let closed = if has_terminal { SignalKind::hangup() } else { SignalKind::terminate() };
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(closed)?)
    };
    #[cfg(windows)]
    let (mut first, mut second, mut third) = {
        use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close};
        (ctrl_break()?, ctrl_c()?, ctrl_close()?)
    };
    Ok(async move {
        tokio::select! {
            _ = first.recv() => {}
            _ = second.recv() => {}
            _ = third.recv() => {}
        }
    })
}

/// The usual soft limit, 256 or 1,024, would let a few peers use up every descriptor.
pub fn raise_file_limit() {
    #[cfg(unix)]
    {
        use rustix::process::{Resource, getrlimit, setrlimit};
        let mut limit = getrlimit(Resource::Nofile);
        limit.current = limit.current.map(|soft| soft.max(limit.maximum.unwrap_or(u64::MAX).min(10_240)));
        let _ = setrlimit(Resource::Nofile, limit);
    }
}
