#!/usr/bin/env bash
# On real Headscale: the grant that `init` prints, a policy that hides users, a capability, and an expired key.
# shellcheck source-path=SCRIPTDIR
LAB_CONTROL=headscale source "$(dirname "$0")/../product.sh"

node_add server --user alice
machine_add laptop --user alice
machine_add desk --user bob
init() { tp server --json init --tailscale-socket "$(node_socket server)" "$@"; }
peer_count() { localapi server status | jq '.Peer | length'; }
wait_until 20 sees server desk

step "where the policy hides bob, init admits alice alone, and prints a grant that Headscale takes"
policy_set '{"src": ["alice@"], "dst": ["alice@"], "ip": ["tcp:22"]}'
wait_until 20 prints 1 peer_count
wait_until 20 sees server laptop
own=$(init --apply | jq -c .grant)
daemon_up server
expect 'allowlist ["user:alice"]' tp_json server '"\(.access_policy) \(.allow)"' policy show
complains "policy hides" tp server send desk hidden
first=$(send laptop server "by the grant")
expect queued outbox_row laptop "$first" .state
policy_set "$own"
flushed() { tp "$1" outbox flush >/dev/null; outbox_row "$1" "$2" .state; }
wait_until 60 prints delivered flushed laptop "$first"

step "bob is refused once the policy lets him through, until a rule has his login as the policy spells it"
policy_set "$own" '{"src": ["bob@"], "dst": ["alice@"], "ip": ["tcp:7766"], "app": {"example.com/cap/wake": [{}]}}'
wait_until 20 sees desk server
wait_until 20 sees server desk
second=$(tp desk --json send server stranger 2>/dev/null | jq -r .id) || true
wait_until 60 prints refused flushed desk "$second"
apply server policy set --allow user:bob@
says delivered tp desk outbox retry "$second"

step "the grant's capability wakes an agent"
agent_add server codex
apply server wake-config --peer-max cap:example.com/cap/wake=now
expect batch tp_json laptop .wake.effective send server/codex "no capability" --wake now
third=$(send desk server/codex capability --wake now)
wait_until 10 prints "$third" woken server codex

step "mail for a node whose key has expired waits, and arrives when it has logged in again"
node_expire laptop
wait_until 20 prints true tp_json server '.[] | select(.node | startswith("laptop")).expired' peers
says "queued*key has expired" tp server send laptop waited
node_rejoin laptop --user alice
wait_until 60 prints waited texts laptop
