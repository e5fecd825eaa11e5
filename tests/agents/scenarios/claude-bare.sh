#!/usr/bin/env bash
# A launched Claude Code session needs no plugin, only a folder that it trusts.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../agents.sh"

claude_configure
claude_bridge_install

step "a request launches a session, which has the tools from the bridge"
id=$(ask laptop claude)
is_answered "$id"
wait_until 20 prints delivered dispatch claude "$id" .state

step "in a folder that is not trusted, the wake waits"
mkdir "$LAB/unknown"
says "" user_tp claude-bridge install --agent other --claude-path claude --workdir "$LAB/unknown" \
  --allow-replies --apply
id=$(ask laptop other)
wait_until 20 prints "retry workdir_not_trusted" tp_json dev '.wake_delivery | "\(.state) \(.error)"' show "$id"
expect background claude_sessions
