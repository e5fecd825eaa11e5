#!/usr/bin/env bash
# One daemon process lives through whatever happens to its node.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../product.sh"

machine_add laptop
node_add server
home_add server

# both_ways NAME TEXT: a message crosses in each direction, with the server called NAME.
both_ways() {
  send laptop "$1" "$2" >/dev/null
  send server laptop "$2" >/dev/null
  for node in server laptop; do wait_until 30 prints "$2" tp_json "$node" '.[-1].text_preview' inbox; done
  expect "$1.$LAB_SUFFIX" tp_json laptop '.[-1].from' inbox
}

# listens_at NAME: the daemon listens on the node's present addresses only.
listens_at() { wait_until 10 prints "$(node_ip "$1"):$PORT [$(node_ip6 "$1")]:$PORT" listeners "$1"; }

step "the daemon starts before tailscaled, and serves local agents meanwhile"
node_stop server
daemon_start server
agent_add server codex
id=$(send server @codex local --wake now)
wait_until 10 prints "$id" woken server codex
expect "" listeners server
node_start server
listens_at server
both_ways server joined

for signal in TERM KILL; do
  step "tailscaled restarts after SIG$signal, and mail queued on both sides leaves"
  node_stop server "$signal"
  expect queued tp_json server .state send laptop "$signal"
  expect queued tp_json laptop .state send server "$signal"
  node_start server
  for node in server laptop; do wait_until 30 prints "$signal" tp_json "$node" '.[-1].text_preview' inbox; done
done

step "queued mail follows a rename, and not the name"
node_stop server
expect queued tp_json laptop .state send server follows
node_set server --name builder
machine_add successor --name server
node_start server
wait_until 30 prints follows tp_json server '.[-1].text_preview' inbox
says "delivered to server.$LAB_SUFFIX" tp laptop send server fresh
expect fresh texts successor

step "a rename while both daemons are connected"
both_ways builder before
node_set server --name forge
both_ways forge renamed
expect "forge.$LAB_SUFFIX" tp_json server .node whoami
complains "no machine on the tailnet is 'builder'" tp laptop send builder lost

step "an address change while both daemons are connected"
node_set server --ip 100.64.9.9
listens_at server
since=$SECONDS
both_ways forge moved
took=$((SECONDS - since))
step "  mail crossed after $took s"

step "everything arrived once, in order"
expect "local joined TERM KILL follows before renamed moved" texts server
expect "joined TERM KILL before renamed moved" texts laptop
((took <= 5)) || fail "mail waited $took s on a connection to the old address"
