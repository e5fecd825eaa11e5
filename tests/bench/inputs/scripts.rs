//! The steps for each kind of input. ID and TOKEN are the last that a step printed.

pub const TEXT: &str = r#"
    alone: send there/a TEXT
    there: ack ID
    here: send there/a TEXT
    there: inbox --pending
    there: show ID
    there: why ID
    there: wake ID
    there: reply ID TEXT
    here: outbox --limit 1
    here: claim ID
    here: heartbeat ID --token TOKEN
    here: release ID --token TOKEN
    here: claim ID
    here: handoff ID --token TOKEN --state dispatched --owner b
    here: fail ID TEXT --token TOKEN --retry
    here: resolve ID --completed TEXT
    here: send @a TEXT
    here: work --agent a --drain --complete-on-exit -- cat text
    here: request send there/a TEXT
    there: request respond ID TEXT --state running
    there: claim ID
    there: complete ID TEXT --token TOKEN
    here: request wait ID
    here: request status ID
    here: request list --limit 1
    here: request maintain
    here: mcp send {"to": "there/a", "text": TEXT}
    there: mcp inbox {"limit": 1}
    there: mcp read {"id": "ID"}
    there: mcp ack {"id": "ID"}
    there: mcp reply {"id": "ID", "text": TEXT}
    here: mcp claim {"id": "ID"}
    here: mcp handoff {"id": "ID", "state": "dispatching"}
    here: mcp finish {"id": "ID", "outcome": "completed", "text": TEXT}
    here: mcp request {"to": "there/a", "text": TEXT}
    there: mcp respond {"id": "ID", "text": TEXT}
    here: mcp request_status {"id": "ID", "wait_seconds": 10}
    here: backup backup.tar
    here: prune --older-than 0s --apply
"#;

pub const FILES: &str = r#"
    here: send @a x FILES
    here: ack ID
    here: send there/a x FILES
    there: show ID
    there: fetch ID
    there: fetch ID
    alone: request send there/a x FILES --transport pull
    there: fetch ID
    there: request respond ID x FILES
    alone: request wait ID
    here: mcp send {"to": "there/a", "text": "x", "files": FILES}
    there: mcp fetch {"id": "ID"}
    here: backup backup.tar
    there: prune --older-than 0s --apply
"#;

pub const RULES: &str = r#"
    here: send there/a x --wake now
    there: show ID
    there: ack ID
    here: status
    here: doctor there
    here: config check
    here: policy show
    here: policy explain there
    here: policy set --allow tag:new --apply
    here: policy set --remove tag:new --apply
    here: wake-config --peer-max tag:new=now --apply
    here: config rollback --apply
    here: agents add b
    here: source list
    here: route list
    here: route test event
    here: events
    here: mcp send {"to": "there/a", "text": "x"}
    there: mcp ack {"id": "ID"}
"#;

pub const PEERS: &str = r#"
    here: send there/a x
    alone: send there/a x
    there: inbox --limit 2
    here: send tag:ci/a x
    here: status
    here: whoami
    here: peers
    here: agents there
    here: doctor there
    here: policy explain there
    here: policy set --allow there
    here: wake-config --peer-max there=now
    here: session bind --agent a --runtime codex --id one
    here: mcp send {"to": "there/a", "text": "x"}
    here: mcp agents {"peer": "there"}
"#;
