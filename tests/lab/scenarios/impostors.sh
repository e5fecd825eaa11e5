#!/usr/bin/env bash
# Nobody is admitted or woken by a rule meant for another.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../product.sh"

machine_add server
agent_add server codex

# caller_add NAME [options of node_add]: with no daemon, each send is a new connection.
caller_add() {
  node_add "$@"
  home_add "$1"
}

# wake_level FROM: the level at which the server takes a message that asks for now.
wake_level() { tp_json "$1" .wake.effective send "$server/codex" "$1" --wake now; }

is_refused() { complains "refused*HTTP 403" tp "$1" send "$server/codex" refused --wake now; }

stable_name() { tp_json "$1" .stable_name whoami; }

server=$(node_ip server)
caller_add laptop --user me@example.com
machine_add ci --tags ci
caller_add shared --name laptop.other.example --user me@other.example
caller_add shared-ci --name ci.other.example --tags ci
caller_add liar --hostname laptop --user bob@example.com
caller_add tagged --tags build --user me@example.com
caller_add guest --name '' --hostname laptop --user eve@other.example
impostors=(shared shared-ci liar tagged guest)

# Written into the file, because a command would add its owner to the bare name.
rules='["laptop", "tag:ci", "user:me@example.com"]'
jq --argjson rules "$rules" '.access_policy = "tailnet" | .allow = $rules
  | .wake_policy.peers = ($rules | map({(.): "now"}) | add)' "$(home_of server)/config.json" >"$LAB/config.json"
daemon_stop server
cp "$LAB/config.json" "$(home_of server)/config.json"
daemon_up server

step "the rules work for those they are meant for"
for node in laptop ci; do expect now wake_level "$node"; done

step "tailnet mode refuses shared-in nodes and guests, whatever their names and tags"
for node in shared shared-ci guest; do is_refused "$node"; done

step "an allowlist refuses every look-alike"
apply server policy set --mode allowlist --replace
for node in "${impostors[@]}"; do is_refused "$node"; done
expect 5 tp_json server '[.refusals[].peer.id] | unique | length' policy show
says "user:me@example.com*no: *tagged" tp server policy explain tagged

step "once admitted by its stable name, a look-alike still wakes nobody"
for node in "${impostors[@]}"; do
  apply server policy set --allow "$(stable_name "$node")"
  expect batch wake_level "$node"
done

step "tag: leaves out a shared-in node with the same tag"
expect "[\"ci.$LAB_SUFFIX\"]" tp_json laptop 'map(.to)' send tag:ci rebuild

step "a from that is not the caller"
for from in "laptop.$LAB_SUFFIX" laptop "$(stable_name laptop)"; do
  for node in liar shared guest; do
    says "403 'from' does not match" post "$node" "$server" "$(envelope "$from" server refused)"
  done
done

step "a request with an Origin or a foreign Host"
message=$(envelope "laptop.$LAB_SUFFIX" server curl)
says "403 *Origin" post laptop "$server" "$message" -H 'Origin: http://page.example'
for host in page.example server.other.example "laptop.$LAB_SUFFIX"; do
  says "403 *Host" post laptop "$server" "$message" -H "Host: $host:$PORT"
done
expect 202 post laptop "$server" "$message" -H "Host: server.$LAB_SUFFIX:$PORT"

step "the node's own address, even in tailnet mode"
apply server policy set --mode tailnet --replace
for address in "$server" "[$(node_ip6 server)]"; do
  says "403 peer not in allow list" post server "$address" "$(envelope "server.$LAB_SUFFIX" server refused)"
done

step "nothing refused was stored, and only the rightful senders ran the adapter"
expect now wake_level laptop
expect "laptop ci ${impostors[*]} curl laptop" texts server
rightful=$(tp_json server 'map(select(.text_preview | IN("laptop", "ci")).id) | join(" ")' inbox)
wait_until 10 prints "$rightful" woken server codex
