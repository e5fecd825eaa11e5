//! Finding tailscaled as on a Mac, with stand-ins for its apps and for `lsof`.

use std::os::unix::fs::{PermissionsExt, symlink};

use axum::http::HeaderMap;
use axum::response::IntoResponse;
use serde_json::json;
use tempfile::TempDir;
use tokio::net::{TcpListener, UnixSocket};

use super::*;
use crate::locate::Lsof;
use crate::sim::{Tailnet, free_port};

/// No user, and the passwords `old` and `new`.
const OLD: &str = "Basic Om9sZA==";
const NEW: &str = "Basic Om5ldw==";

type Password = Arc<std::sync::Mutex<&'static str>>;

/// An app that is logged out. Its `state` shows in the error, and so tells which one was reached.
async fn app(state: &'static str, password: &Password) -> u16 {
    let password = password.clone();
    serve(axum::Router::new().fallback(move |headers: HeaderMap| async move {
        if headers["authorization"] == *password.lock().unwrap() {
            axum::Json(json!({"BackendState": state})).into_response()
        } else {
            (StatusCode::FORBIDDEN, "bad password").into_response()
        }
    }))
    .await
}

async fn serve(router: axum::Router) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(axum::serve(listener, router).into_future());
    port
}

struct Mac(TempDir);

impl Mac {
    /// `lsof` is the stand-in's script.
    fn new(lsof: &str) -> Self {
        let mac = Self(tempfile::tempdir().unwrap());
        // Written by a child, since a file that any thread has open for writing cannot be run.
        let mut write = std::process::Command::new("sh");
        write.args(["-c", r#"printf '#!/bin/sh\necho "$@" >>"$0.calls"\n%s\n' "$1" >"$0""#]);
        assert!(write.arg(mac.path("lsof")).arg(lsof).status().unwrap().success());
        fs_err::set_permissions(mac.path("lsof"), PermissionsExt::from_mode(0o700)).unwrap();
        mac
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn leave_standalone(&self, port: u16, token: &str) {
        let _ = fs_err::remove_file(self.path("ipnport"));
        symlink(port.to_string(), self.path("ipnport")).unwrap();
        fs_err::write(self.path(&format!("sameuserproof-{port}")), format!("{token}\n")).unwrap();
    }

    fn start_tailscaled(&self) -> Tailnet {
        let net = Tailnet::new(self.0.path(), "example.ts.net");
        net.add("plain", |_| {}).unwrap();
        net.start("plain").unwrap();
        net
    }

    /// The places of macOS, moved into the folder.
    fn api(&self) -> LocalApi {
        let moved = |place| match place {
            Place::Path(_) => Place::Path(self.path("plain.sock")),
            Place::Standalone(_) => Place::Standalone(self.0.path().into()),
            Place::AppStore(_) => Place::AppStore(Lsof::at(self.path("lsof"))),
        };
        let places = Place::usual("macos").into_iter().map(moved).collect();
        LocalApi { socket: None, search: Mutex::new(Search { places, found: None }) }
    }

    fn lsof_calls(&self) -> Vec<String> {
        fs_err::read_to_string(self.path("lsof.calls")).unwrap_or_default().lines().map(Into::into).collect()
    }
}

fn password(first: &'static str) -> Password {
    Arc::new(first.into())
}

fn logged_out(state: &str) -> Error {
    Error::NotRunning(state.into())
}

#[tokio::test]
async fn what_a_stopped_app_left_does_not_hide_a_working_tailscaled() {
    let mac = Mac::new("exit 1");
    let _net = mac.start_tailscaled();
    let other_program = serve(axum::Router::new().fallback(async || "{}")).await;
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let new_token = app("NeedsLogin", &password(NEW)).await;
    for port in [free_port().unwrap(), other_program, silent.local_addr().unwrap().port(), new_token] {
        mac.leave_standalone(port, "old");
        assert_eq!(mac.api().me().await.unwrap().node.label(), "plain");
    }
}

#[tokio::test]
async fn an_app_comes_first_and_is_found_again_when_its_token_changes() {
    let (mac, password) = (Mac::new("exit 1"), password(OLD));
    let (_net, api, port) = (mac.start_tailscaled(), mac.api(), app("NeedsLogin", &password).await);
    mac.leave_standalone(port, "old");
    assert_eq!(api.me().await.unwrap_err(), logged_out("NeedsLogin"));

    *password.lock().unwrap() = NEW;
    mac.leave_standalone(port, "new");
    api.shields_up().await.unwrap_err();
    assert_eq!(api.me().await.unwrap_err(), logged_out("NeedsLogin"));
    assert_eq!(mac.lsof_calls(), [""; 0]);
}

#[tokio::test]
async fn the_app_store_app_is_found_among_the_users_open_files() {
    let port = app("Stopped", &password(NEW)).await;
    let proof =
        format!("n/Users/me/Library/Group Containers/W5.group.io.tailscale.ipn.macos/sameuserproof-{port}");
    let mac = Mac::new(&format!("echo 'p1\nn/dev/null\n{proof}-old\n{proof}-new'"));
    mac.leave_standalone(free_port().unwrap(), "old");
    assert_eq!(mac.api().me().await.unwrap_err(), logged_out("Stopped"));
    assert_eq!(
        mac.lsof_calls(),
        [format!("-u{} -n -a -c IPNExtension -F n", rustix::process::getuid().as_raw())]
    );
}

#[tokio::test]
async fn lsof_is_given_up_on_and_is_not_run_for_every_call() {
    let mac = Mac::new("exec sleep 60");
    let (api, started) = (mac.api(), Instant::now());
    for _ in 0..20 {
        assert!(api.me().await.unwrap_err().to_string().contains("plain.sock"));
    }
    let _net = mac.start_tailscaled();
    api.me().await.unwrap();
    assert!(started.elapsed() < Duration::from_secs(30));
    assert_eq!(mac.lsof_calls().len(), 1);
}

#[tokio::test]
async fn a_tailscaled_with_no_room_for_a_connection_is_waited_for() {
    let folder = tempfile::tempdir().unwrap();
    let (path, socket) = (folder.path().join("busy.sock"), UnixSocket::new_stream().unwrap());
    socket.bind(&path).unwrap();
    let (listener, mut queued) = (socket.listen(1).unwrap(), Vec::new());
    while let Ok(stream) = tokio::net::UnixStream::connect(&path).await {
        queued.push(stream);
    }
    let api = LocalApi::new(Some(path));
    let mut asking = std::pin::pin!(api.me());
    assert!(tokio::time::timeout(Duration::from_millis(100), &mut asking).await.is_err());
    let router = axum::Router::new().fallback(async || axum::Json(json!({"BackendState": "Stopped"})));
    tokio::spawn(axum::serve(listener, router).into_future());
    assert_eq!(asking.await.unwrap_err(), logged_out("Stopped"));
}

#[tokio::test]
async fn the_pipe_of_windows_is_taken_untried_since_looking_at_it_uses_it_up() {
    let link = Search { places: Place::usual("windows"), found: None }.look().await.unwrap();
    assert!(
        matches!(link.endpoint, Endpoint::Path(path) if path.to_str().unwrap().starts_with(r"\\.\pipe\"))
    );
}
