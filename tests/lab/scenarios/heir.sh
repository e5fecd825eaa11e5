#!/usr/bin/env bash
# A new node with a removed node's address and name gets neither its mail nor its rights.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../product.sh"

address=100.64.9.9
machine_add server
machine_add desk
machine_add old --ip "$address" --name laptop --user me@example.com
agent_add server codex
stable=$(tp_json old .stable_name whoami)
apply server policy set --mode allowlist --allow laptop
apply server wake-config --peer-max laptop=now --peer-max "$stable=now"

step "the old node has its rights, and then mail waits for it"
first=$(send old server/codex old --wake now)
wait_until 10 prints "$first" woken server codex
daemon_stop old
declare -A waiting
for node in server desk; do waiting[$node]=$(send "$node" laptop private); done
# The desk misses the change, so what it has stored about the address is stale.
daemon_stop desk

node_remove old
machine_add heir --ip "$address" --name laptop --user bob@example.com

step "the heir is not admitted, nor woken for once it is"
complains "refused*HTTP 403" tp heir send server/codex refused --wake now
apply server policy set --allow user:bob@example.com
expect batch tp_json heir .wake.effective send server/codex heir --wake now
says "403 'from' does not match" post heir "$(node_ip server)" "$(envelope "$stable" server refused)"
expect "old heir" texts server

step "the old node's mail, and a reply to it, stay where they are"
for node in server desk; do
  tp "$node" outbox flush >/dev/null || true
  wait_until 20 prints "queued false the node is no longer on the tailnet, or the tailnet's policy hides it" \
    outbox_row "$node" "${waiting[$node]}" '"\(.state) \(.maybe_delivered) \(.error)"'
done
says "queued*no longer on the tailnet" tp server reply "$first" private

step "new mail to the name or the address reaches the heir"
says delivered tp server send laptop name
says delivered tp desk send "$address" address
expect "name address" texts heir
expect "$first" woken server codex
