#!/usr/bin/env bash
# A rebuilt Headscale gives its ids out again. Nothing passes to the nodes that get them.
# shellcheck source-path=SCRIPTDIR
LAB_CONTROL=headscale source "$(dirname "$0")/../product.sh"

machine_add server --user alice
machine_add laptop --user alice
machine_add pest --user carol
for node in laptop pest; do wait_until 20 sees server "$node"; done
agent_add server codex
stable=$(tp_json laptop .stable_name whoami)
apply server wake-config --peer-max "$stable=now"
apply server policy set --deny pest

step "a restart of Headscale changes nobody's rights"
headscale_restart
wait_until 60 prints true _node_field laptop online
first=$(send laptop server/codex before --wake now)
wait_until 60 prints "$first" woken server codex
complains "HTTP 403" tp pest send server denied

step "mail and a file wait for the laptop, and then bob's machine becomes node 2"
daemon_stop laptop
echo private >"$LAB/private.txt"
waiting=$(send server laptop private --file "$LAB/private.txt")
headscale_rebuild
node_rejoin server --user alice
machine_add stranger --user bob
node_rejoin laptop --user alice
expect "$stable" tp_json stranger .stable_name whoami
for node in stranger laptop; do
  wait_until 30 sees server "$node"
  wait_until 30 sees "$node" server
done
daemon_up laptop

step "the stranger gets neither the mail nor the right to wake"
held() { tp server outbox flush >/dev/null; outbox_row server "$waiting" '"\(.to) \(.state) \(.error)"'; }
wait_until 30 prints \
  "laptop.$LAB_SUFFIX queued held, because the node's id now belongs to another machine, stranger.$LAB_SUFFIX" held
says "queued*another machine" tp server reply "$first" private
second=$(send stranger server/codex after --wake now)
wait_until 60 prints "delivered batch" outbox_row stranger "$second" '"\(.state) \(.wake.effective)"'
says delivered tp server send stranger welcome
expect welcome texts stranger
expect "$first" woken server codex

step "the denial has not moved to the laptop, which is now node 3, and doctor says what has happened"
third=$(send laptop server innocent)
wait_until 60 prints delivered outbox_row laptop "$third" .state
expect '["node_replaced","rule_matches_nobody"]' tp_json server 'map(.code) | unique' doctor

step "the mail and its file can be moved to the laptop as it now is"
says delivered tp server outbox retry "$waiting" --to laptop
expect private cat "$(tp_json laptop '.[0].path' fetch "$waiting")"
expect welcome texts stranger
