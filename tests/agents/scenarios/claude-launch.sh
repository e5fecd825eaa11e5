#!/usr/bin/env bash
# With no Claude Code session open, a peer's request launches one.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../agents.sh"

claude_configure
claude_plugin_install
home_move "$USER_HOME/elsewhere"

step "installing starts nothing"
claude_bridge_install
expect "" claude_sessions

step "the user has had a background session before, so Claude Code's service is running"
says backgrounded user claude --bg hello-there
wait_until 30 model_saw hello-there
says stopped user claude stop "$(user claude agents --json | jq -r '.[0].id')"

step "a capped sender launches nothing, and a request launches one background session"
capped=$(ask desk claude)
is_answered "$(ask laptop claude)"
never_woke "$capped"
expect "background background" claude_sessions

step "the next request goes to that session's monitor, which has found the home"
wait_until 30 monitor_listens
is_answered "$(ask laptop claude)"
expect "background background" claude_sessions
