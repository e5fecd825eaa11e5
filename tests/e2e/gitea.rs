//! A real Gitea on loopback.

use std::net::TcpStream;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tailpost_testkit::http::Wire;
use tailpost_testkit::{Running, World, merged, until};

use crate::crew::{Hub, SECRET, await_port, fields, mail, studio};

#[test]
#[ignore = "needs TAILPOST_GITEA, the path of a Gitea"]
fn a_real_gitea_delivers_its_events_as_json_and_as_forms() {
    let program = std::env::var_os("TAILPOST_GITEA").expect("TAILPOST_GITEA is not set");
    let world = World::new();
    let (studio, hub) = (studio(&world), Hub::start(&world, |_| {}));
    let (folder, port) = (world.path("gitea"), tailpost_tailnet::sim::free_port().unwrap());
    let settings = format!(
        "I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
OFFLINE_MODE = true
DISABLE_SSH = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
[security]
INSTALL_LOCK = true
[webhook]
ALLOWED_HOST_LIST = loopback
DELIVER_TIMEOUT = 30
[cron.update_checker]
ENABLED = false
"
    );
    std::fs::create_dir(&folder).unwrap();
    std::fs::write(folder.join("app.ini"), settings).unwrap();
    let gitea = |line: &str| {
        let mut command = Command::new(&program);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", &folder);
        command.arg("--work-path").arg(&folder).arg("--config").arg(folder.join("app.ini"));
        command.args(line.split(' ')).current_dir(&folder).stdin(Stdio::null());
        command
    };
    for line in
        ["migrate", "admin user create --username octocat --password only-a-test --email o@example.com"]
    {
        let output = gitea(line).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    let _server = Running::start(gitea("web").stdout(Stdio::null()));
    await_port(port);

    let login = format!("Basic {}", data_encoding::BASE64.encode(b"octocat:only-a-test"));
    let post = |path: &str, body: Value| {
        let headers = [("Authorization", login.as_str()), ("Content-Type", "application/json")];
        let mut wire = Wire::new(TcpStream::connect(("127.0.0.1", port)).unwrap());
        let reply =
            wire.request(&format!("POST /api/v1/{path}"), &headers, Some(body.to_string().as_bytes()));
        assert_eq!(reply.status, 201, "{path}: {}", reply.json());
    };
    post("user/repos", json!({"name": "r", "auto_init": true, "default_branch": "master"}));
    let hook = json!({"url": format!("http://127.0.0.1:{}/hooks/forge", hub.hooks), "content_type": "json", "secret": SECRET});
    let events = ["issues", "pull_request", "pull_request_comment"];
    post("repos/octocat/r/hooks", json!({"type": "gitea", "active": true, "events": events, "config": hook}));
    post("repos/octocat/r/issues", json!({"title": "bug", "body": "it breaks"}));
    assert_eq!(mail(&hub, 1, "from agent title text_preview"), ["source:forge lead bug it breaks"]);

    post("repos/octocat/r/contents/fix.txt", json!({"content": "Zml4", "new_branch": "fix"}));
    post(
        "repos/octocat/r/pulls",
        json!({"title": "fix", "body": "mends it", "head": "fix", "base": "master"}),
    );
    mail(&studio, 1, "id");
    post("repos/octocat/r/issues/2/comments", json!({"body": "ready"}));
    assert_eq!(
        mail(&studio, 2, "agent kind title text_preview"),
        ["reviewer pull_request fix mends it", "reviewer pr_comment fix ready"]
    );

    let form = merged(hook, &json!({"content_type": "form"}));
    let events = ["release", "wiki", "push"];
    post("repos/octocat/r/hooks", json!({"type": "gitea", "active": true, "events": events, "config": form}));
    let arrives = |kind: &str, expected: &str| {
        let is_it = |it: &Value| it["kind"] == kind && it["title"] == expected.split(':').next().unwrap();
        let event = until(kind, || hub.rows("events").into_iter().find(is_it));
        assert_eq!(format!("{}: {}", fields(&event, "title"), fields(&event, "text writer")), expected);
        assert!(fields(&event, "url").starts_with("http://127.0.0.1"), "{event}");
    };
    post("repos/octocat/r/contents/a.txt", json!({"content": "YQ==", "message": "Add a"}));
    arrives("push", "Add a: Add a octocat");
    post("repos/octocat/r/releases", json!({"tag_name": "v1", "name": "One", "body": "a+b & é"}));
    arrives("release", "One: a+b & é octocat");
    post("repos/octocat/r/wiki/new", json!({"title": "Home", "content_base64": "YQ==", "message": "start"}));
    arrives("wiki", "Home: start octocat");
}
