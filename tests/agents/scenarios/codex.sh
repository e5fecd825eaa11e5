#!/usr/bin/env bash
# A peer's request starts a turn in a Codex thread, which answers through the MCP tools.
# shellcheck disable=SC2016 # the dollars in single quotes are for jq
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../agents.sh"

socket=$LAB/codex.sock
accepts() { in_node dev socat -u /dev/null "UNIX-CONNECT:$socket"; }
refuses() { ! accepts; }

server_up() {
  spawn dev app-server "${AS_USER[@]}" setsid codex app-server --listen "unix://$socket"
  wait_until 20 accepts
}

# The npm wrapper and the server are one process group.
server_kill() {
  disown "$(pid_of app-server)"
  kill -KILL -- "-$(pid_of app-server)"
  wait_until 20 refuses
}

codex_configure
thread=$(codex_thread)
server_up
says "" user tailpost codex-bridge install --thread-id "$thread" --codex-remote "unix://$socket" \
  --allow-replies --apply

step "a request wakes a thread that is not loaded"
id=$(ask laptop codex)
is_answered "$id"
wait_until 20 prints delivered dispatch codex "$id" .state

step "the turn ran under workspace-write"
expect '["workspace-write"]' jq -cs --arg id "$id" '
  map(select(.wake == $id and .call).body | tostring | scan("sandbox_mode\\\\\":\\\\\"([a-z-]+)")[0]) | unique' "$MODEL_LOG"

step "a capped sender does not wake it, and the next request wakes the loaded thread"
capped=$(ask desk codex)
is_answered "$(ask laptop codex)"
never_woke "$capped"

step "a request waits while the socket is stale, and is answered once the server is back"
server_kill
id=$(ask laptop codex)
wait_until 20 prints retry dispatch codex "$id" .state
says socket_stale user tailpost --json codex-bridge status
server_up
is_answered "$id"

step "without the approval that install gave, status names the pending one"
server_kill
sed -i /default_tools_approval_mode/d "$USER_HOME/.codex/config.toml"
server_up
id=$(ask laptop codex)
wait_until 30 hints codex "approval is pending"
expect "true false" dispatch codex "$id" '"\(.marker_seen) \(.running)"'

step "rollback takes the MCP server out of Codex's config"
says tailpost user codex mcp list
says "" user tailpost codex-bridge rollback --apply
expect 0 jq length <(user codex mcp list --json)
