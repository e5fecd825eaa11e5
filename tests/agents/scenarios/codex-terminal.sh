#!/usr/bin/env bash
# With no server named, a request reaches the thread that is open in Codex's terminal.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../agents.sh"

codex_configure
thread=$(codex_thread)
says "" user codex plugin marketplace add "$PLUGIN"
says "" user codex plugin add tailpost@tailpost
says "" user tailpost codex-bridge install --thread-id "$thread" --allow-replies --apply

step "while Codex is closed, the marker waits in its queue"
id=$(ask laptop codex)
wait_until 20 prints enqueued dispatch codex "$id" .state

step "it still waits while another thread is open, and status says why"
terminal "codex 'another topic'"
wait_until 30 on_screen "Done."
wait_until 20 hints codex "not loaded"
refute model_saw "$id"

step "without an id, install lists the threads"
listing=$(user tailpost codex-bridge install 2>&1) || true
[[ $listing == *"another topic"* ]] || fail "not listed: $listing"

step "opening the thread runs it"
terminal "codex resume $thread"
is_answered "$id"

step "a request wakes the open thread, with the plugin installed as well as the bridge"
id=$(ask laptop codex)
is_answered "$id"
wait_until 20 on_screen "[tailpost wake $id]"
wait_until 20 prints delivered dispatch codex "$id" .state
