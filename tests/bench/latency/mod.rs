//! How long single things take.

mod ack;
mod mcp;
mod send;
mod wake;
mod watch;

pub fn run() {
    send::run();
    watch::run();
    wake::run();
    ack::run();
    mcp::run();
}
