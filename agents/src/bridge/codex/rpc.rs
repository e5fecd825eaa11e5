//! Codex's app-server: JSON-RPC over a WebSocket on a Unix socket. It is only ever read from.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tailpost_config::CodexBridge;
use tailpost_protocol::{Code, Error, Result};
use tailpost_tailnet::Stream;
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;

use crate::bridge::{Ran, run_program};

const PATIENCE: Duration = Duration::from_secs(10);

pub struct AppServer {
    socket: WebSocketStream<Box<dyn Stream>>,
    calls: u64,
}

fn trouble(cause: impl std::fmt::Display) -> Error {
    Code::Unreachable.because(format!("Codex's app-server: {cause}"))
}

#[cfg(unix)]
pub(super) async fn connect(path: &Path) -> std::io::Result<Box<dyn Stream>> {
    Ok(Box::new(tokio::net::UnixStream::connect(path).await?))
}

#[cfg(not(unix))]
pub(super) fn connect(_: &Path) -> std::future::Ready<std::io::Result<Box<dyn Stream>>> {
    std::future::ready(Err(std::io::ErrorKind::Unsupported.into()))
}

/// The socket of the daemon that Codex's own sessions share.
async fn shared_socket(bridge: &CodexBridge, home: &Path) -> Option<PathBuf> {
    let mut version = super::command(bridge, home);
    version.args(["app-server", "daemon", "version"]);
    let Ran::Ended(output) = run_program(version, PATIENCE).await else { return None };
    serde_json::from_slice::<Value>(&output.stdout).ok()?["socketPath"].as_str().map(Into::into)
}

impl AppServer {
    pub async fn open(bridge: &CodexBridge, home: &Path) -> Result<Self> {
        let path = match bridge.socket() {
            Some(path) => path.into(),
            None => shared_socket(bridge, home).await.ok_or_else(|| trouble("none is running"))?,
        };
        let handshake =
            tokio_tungstenite::client_async("ws://localhost/", connect(&path).await.map_err(trouble)?);
        let (socket, _) = timeout(PATIENCE, handshake).await.map_err(trouble)?.map_err(trouble)?;
        let mut server = Self { socket, calls: 0 };
        let client = json!({"name": "tailpost", "version": tailpost_protocol::VERSION});
        server
            .call("initialize", json!({"clientInfo": client, "capabilities": {"experimentalApi": true}}))
            .await?;
        server.send(&json!({"method": "initialized"})).await?;
        Ok(server)
    }

    pub async fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        self.calls += 1;
        self.send(&json!({"id": self.calls, "method": method, "params": params})).await?;
        let answer = async {
            while let Some(frame) = self.socket.next().await {
                let mut frame: Value =
                    serde_json::from_slice(&frame.map_err(trouble)?.into_data()).unwrap_or_default();
                // The server's own requests have ids too, and are not ours to answer.
                if frame["id"] == self.calls && frame["method"].is_null() {
                    return frame["error"]["message"]
                        .as_str()
                        .map(trouble)
                        .map_or(Ok(()), Err)
                        .map(|()| frame["result"].take());
                }
            }
            Err(trouble("it closed the connection"))
        };
        timeout(PATIENCE, answer).await.map_err(trouble)?
    }

    async fn send(&mut self, message: &Value) -> Result<()> {
        self.socket.send(Message::text(message.to_string())).await.map_err(trouble)
    }
}
