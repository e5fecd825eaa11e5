#!/usr/bin/env bash
# A peer's request wakes an open Claude Code session through the plugin's monitor.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../agents.sh"

claude_configure
claude_plugin_install
claude_bridge_install
terminal "claude --permission-mode manual --allowedTools mcp__plugin_tailpost_tailpost"
wait_until 30 monitor_listens

step "a request wakes the idle session"
id=$(ask laptop claude)
is_answered "$id"
wait_until 20 on_screen "[tailpost wake $id]"

step "a capped sender does not, and the next request does"
capped=$(ask desk claude)
is_answered "$(ask laptop claude)"
never_woke "$capped"

step "no other session was launched"
expect interactive claude_sessions

step "of two open sessions, only one is woken"
terminal "claude --permission-mode manual"
wait_until 30 on_screen "1 monitor"
id=$(ask laptop claude)
is_answered "$id"
refute on_screen "$id" >/dev/null

step "the other takes over when the first closes, and status names its permission prompt"
user tmux -S "$LAB/tmux.sock" kill-session -t 0
wait_until 30 prints interactive claude_sessions
wait_until 30 monitor_listens
id=$(ask laptop claude)
wait_until 30 hints claude "waiting for you"
on_screen "$id" >/dev/null
