# shellcheck shell=bash
# shellcheck disable=SC2016 # the dollars in single quotes are for jq
# Sourcing this file starts the tailnet of tailnet.sh, and adds what a scenario
# needs to run tailpost on its nodes. Each node has one home.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/tailnet.sh"

PORT=7766

[[ -x $TAILPOST ]] || fail "no binary at $TAILPOST"

# Machines

home_of() { echo "$LAB/nodes/$1/home"; }

# home_add NAME [JSON]: makes the node's home. JSON is the rest of its config.
home_add() {
  (
    umask 077
    mkdir -p "$(home_of "$1")"
    jq --arg tailscale_socket "$(node_socket "$1")" '. + {$tailscale_socket}' \
      <<<"${2:-"{}"}" >"$(home_of "$1")/config.json"
  )
}

# daemon_start NAME: returns at once. The process's label is tailpost-NAME.
daemon_start() { spawn "$1" "tailpost-$1" "$TAILPOST" --home "$(home_of "$1")" serve; }

# daemon_up NAME: like daemon_start, but returns once the daemon listens.
daemon_up() {
  daemon_start "$1"
  wait_until 20 listening "$1" "$PORT"
}

daemon_stop() { stop "tailpost-$1" "${2:-TERM}"; }

# machine_add NAME [options of node_add]: a node with a home and a running daemon.
machine_add() {
  node_add "$@"
  home_add "$1"
  daemon_up "$1"
}

# Commands

# tp NAME ARGUMENT...: runs tailpost on the node.
tp() { in_node "$1" "$TAILPOST" --home "$(home_of "$1")" "${@:2}"; }

# tp_json NAME FILTER ARGUMENT...: the same with --json, through jq.
tp_json() { tp "$1" --json "${@:3}" | jq -cr "$2"; }

# apply NAME ARGUMENT...: changes the node's config.
apply() { tp "$@" --apply >/dev/null; }

# send NAME ARGUMENT...: sends, and prints the id.
send() { tp_json "$1" .id send "${@:2}"; }

# outbox_row NAME ID FILTER
outbox_row() { tp_json "$1" ".[] | select(.id == \"$2\") | $3" outbox; }

# texts NAME: the texts in the inbox, oldest first, with spaces between them.
texts() { tp_json "$1" 'map(.text_preview) | join(" ")' inbox; }

# listeners NAME: every address on which the daemon has a listening socket.
listeners() {
  in_node "$1" ss -Hltunp | awk -v owner="pid=$(pid_of "tailpost-$1")," 'index($0, owner) {print $5}' |
    LC_ALL=C sort | paste -sd ' '
}

# envelope FROM TO TEXT: a new message, as it goes over the wire.
envelope() {
  jq -cn --arg id "lab-$SRANDOM-$SRANDOM" --arg from "$1" --arg to "$2" --arg text "$3" \
    '{v: 1, $id, $from, $to, ts: (now | todate), $text}'
}

# post NAME ADDRESS JSON [CURL_OPTION...]: posts to /msg from the node, and prints
# the answer's status and its error, if any.
post() {
  in_node "$1" curl -q --silent --show-error --globoff --noproxy '*' --max-time 20 \
    --json "$3" --write-out '%{http_code}' "${@:4}" "http://$2:$PORT/msg" |
    jq -rs '[.[1], .[0].error // empty] | join(" ")'
}

# Waking

# agent_add NAME AGENT: an agent whose exec adapter notes the id of each wake.
agent_add() {
  printf '#!/bin/sh\necho "$TAILMSG_MSG_ID" >>"%s/woken-$TAILMSG_AGENT"\n' \
    "$LAB/nodes/$1" >"$LAB/nodes/$1/adapter"
  chmod +x "$LAB/nodes/$1/adapter"
  : >"$LAB/nodes/$1/woken-$2"
  apply "$1" agents add "$2"
  apply "$1" wake-config --agent "$2" --rate 1000 --exec "$LAB/nodes/$1/adapter"
}

# woken NAME AGENT: the ids for which the adapter ran, with spaces between them.
woken() { paste -sd ' ' "$LAB/nodes/$1/woken-$2"; }

# Checks

# says PATTERN CMD...: CMD must succeed, and its output must match the glob *PATTERN*.
says() {
  local output
  output=$("${@:2}" 2>&1) || fail "failed: ${*:2}"$'\n'"$output"
  [[ $output == *$1* ]] || fail "no '$1' from: ${*:2}"$'\n'"$output"
}

# complains PATTERN CMD...: like says, but CMD must exit with 1.
complains() {
  local output status=0
  output=$("${@:2}" 2>&1) || status=$?
  ((status == 1)) || fail "exit status $status from: ${*:2}"$'\n'"$output"
  [[ $output == *$1* ]] || fail "no '$1' from: ${*:2}"$'\n'"$output"
}
