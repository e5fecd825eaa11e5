#!/usr/bin/env bash
# A peer that returns gets its backlog, in order, within 2 s.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../product.sh"

machine_add laptop
for node in dozer sleeper rebooter caller; do machine_add "$node"; done
backlog=$(seq -s ' ' 0 7)
slow=()

now_ms() { echo $((${EPOCHREALTIME//[!0-9]/} / 1000)); }

# queue NAME: prints the id of the first of seven messages, which all wait.
queue() {
  send laptop "$1" 1
  for text in {2..7}; do expect queued tp_json laptop .state send "$1" "$text"; done
}

# has_failed ID TIMES. After seven failures, the next attempt is at least 8 s away.
has_failed() { (($(outbox_row laptop "$1" .attempts) >= $2)); }

# tcp_is_idle NAME: no connection to the node will retransmit within the next 3 s.
tcp_is_idle() {
  local open
  open=$(in_node laptop ss -Htni state established dst "$(node_ip "$1")")
  [[ -z $open || $open == *backoff:[4-9]* ]]
}

# may_shake_hands NAME: WireGuard begins no handshake within 5 s of the last, and until then nothing can cross.
may_shake_hands() {
  local last
  last=$(localapi laptop status | jq -r --arg id "$(node_id "$1")" '.Peer[] | select(.ID == $id).LastHandshake')
  (($(date +%s) - $(date -d "$last" +%s) > 5))
}

# arrives NAME SINCE EVENT: the time includes the polling, so it is an upper bound.
arrives() {
  wait_until 70 prints "$backlog" texts "$1"
  local took=$(($(now_ms) - $2))
  step "  $1 had its backlog $took ms after $3"
  ((took <= 2000)) || slow+=("$1")
}

# comes_online NAME: starts its tailscaled, and measures from the last moment at
# which the laptop's tailscaled was seen to report it offline.
comes_online() {
  local id since asked deadline=$((SECONDS + 30))
  wait_until 10 may_shake_hands "$1"
  id=$(node_id "$1") since=$(now_ms)
  node_start "$1" &
  while asked=$(now_ms) && localapi laptop status |
    jq -e --arg id "$id" '.Peer[] | select(.ID == $id) | .Online | not' >/dev/null; do
    since=$asked
    ((SECONDS <= deadline)) || fail "$1 did not come online"
  done
  arrives "$1" "$since" "Tailscale reported it online"
  wait $!
}

for node in sleeper rebooter caller dozer; do says delivered tp laptop send "$node" 0; done

step "Tailscale went off under an open connection"
node_stop dozer
queue dozer >/dev/null
wait_until 20 tcp_is_idle dozer
comes_online dozer

step "Tailscale was off, and an attempt to connect is under way"
wait_until 20 tcp_is_idle sleeper
node_stop sleeper
head=$(queue sleeper)
wait_until 40 has_failed "$head" 1
comes_online sleeper

step "the whole machine was off, and the next attempt is far away"
daemon_stop rebooter
head=$(queue rebooter)
wait_until 40 has_failed "$head" 7
node_stop rebooter
daemon_start rebooter
comes_online rebooter

step "only the daemon was off, and the next attempt is far away"
daemon_stop caller
head=$(queue caller)
wait_until 40 has_failed "$head" 7
daemon_up caller
expect 0 texts caller
since=$(now_ms)
says delivered tp caller send laptop back
arrives caller "$since" "it called"

wait_until 10 prints '["delivered"]' tp_json laptop 'map(.state) | unique' outbox
((${#slow[@]} == 0)) || fail "more than 2 s: ${slow[*]}"
