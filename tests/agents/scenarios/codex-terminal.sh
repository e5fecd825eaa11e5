#!/usr/bin/env bash
# With no server named, a request reaches the thread that is open in Codex's terminal.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../agents.sh"

codex_configure
thread=$(codex_thread)
says "" user codex plugin marketplace add "$PLUGIN"
says "" user codex plugin add tailpost@tailpost
says "" user tailpost codex-bridge install --thread-id "$thread" --allow-replies --apply
terminal "codex resume $thread"
wait_until 30 on_screen "Done."

step "a request wakes the open thread, with the plugin installed as well as the bridge"
id=$(ask laptop codex)
is_answered "$id"
wait_until 20 on_screen "[tailpost wake $id]"
wait_until 20 prints delivered dispatch codex "$id" .state
