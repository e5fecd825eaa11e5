#!/usr/bin/env bash
# With no Claude Code session open, a peer's request launches one.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../agents.sh"

claude_configure

step "installing starts nothing"
claude_bridge_install
expect "" claude_sessions

step "a capped sender launches nothing, and a request launches one background session"
capped=$(ask desk claude)
is_answered "$(ask laptop claude)"
never_woke "$capped"
expect background claude_sessions

step "the next request goes to that session's monitor"
wait_until 30 monitor_listens
is_answered "$(ask laptop claude)"
expect background claude_sessions
