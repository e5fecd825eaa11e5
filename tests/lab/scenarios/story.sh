#!/usr/bin/env bash
# Two machines exchange messages, and the receiver's rules decide who is woken.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../product.sh"

machine_add laptop --user me@example.com
machine_add dev-server --tags server
machine_add ci --tags ci
machine_add ci-2 --tags ci --user carol@example.com
machine_add desk --user bob@example.com
agent_add dev-server codex
wakes=()

# wakes_codex FROM RULE: the node's message runs the adapter, because of that rule.
wakes_codex() {
  wakes+=("$(send "$1" dev-server/codex "build is red" --wake now)")
  expect "$2" tp_json dev-server .received.wake_rule show "${wakes[-1]}"
  wait_until 10 prints "${wakes[*]}" woken dev-server codex
}

# is_capped FROM: the next wakes_codex also proves that the adapter did not run.
is_capped() {
  says "delivered*nobody woken: capped by wake_policy (max batch)" \
    tp "$1" send dev-server/codex "build is red" --wake now
}

step "the daemon listens on its tailnet addresses and nowhere else"
expect "$(node_ip dev-server):$PORT [$(node_ip6 dev-server)]:$PORT" listeners dev-server

step "whoami and peers"
expect "laptop.$LAB_SUFFIX me@example.com $(node_ip laptop) true" \
  tp_json laptop '"\(.node) \(.user) \(.ips[0]) \(.daemon)"' whoami
says "dev-server.$LAB_SUFFIX  tag:server*tailpost*codex" tp laptop peers
expect '["tailpost","tailpost","tailpost","tailpost"]' tp_json laptop 'map(.product)' peers

step "with no rule, nobody is woken"
is_capped laptop

step "a rule by name"
apply dev-server wake-config --peer-max laptop=now
is_capped desk
wakes_codex laptop "laptop user:me@example.com"

step "the reply comes back"
says "delivered to laptop" tp dev-server reply "${wakes[0]}" "on it"
expect "dev-server.$LAB_SUFFIX codex ${wakes[0]} on it" \
  tp_json laptop '.[] | "\(.from) \(.from_agent) \(.reply_to) \(.text_preview)"' inbox

step "a rule by tag"
is_capped ci
apply dev-server wake-config --peer-max tag:ci=now
wakes_codex ci tag:ci

step "a rule by user"
apply dev-server wake-config --remove-peer "laptop user:me@example.com"
is_capped laptop
apply dev-server wake-config --peer-max user:me@example.com=now
wakes_codex laptop user:me@example.com

step "a rule by grant, until the grant is revoked"
cap=example.com/cap/wake
apply dev-server wake-config --peer-max "cap:$cap=now"
is_capped desk
grant desk dev-server "{\"$cap\":[{}]}"
# The daemon may trust a WhoIs answer for 2 s, on the connection that it was asked for.
daemon_stop desk
wakes_codex desk "cap:$cap"
grant desk dev-server '{}'
is_capped desk
wakes_codex ci tag:ci

step "policy explain agrees"
verdict='"\(.access.admitted) \(.wake.effective) \(.wake_rule)"'
expect "true now tag:ci" tp_json dev-server "$verdict" policy explain ci --agent codex
expect "true batch null" tp_json dev-server "$verdict" policy explain desk --agent codex
says "no grant gives it" tp dev-server policy explain desk --agent codex

step "tag: sends to each node with the tag"
expect "[\"ci-2.$LAB_SUFFIX delivered\",\"ci.$LAB_SUFFIX delivered\"]" \
  tp_json laptop 'map("\(.to) \(.state)") | sort' send tag:ci rebuild
expect rebuild texts ci
expect rebuild texts ci-2
expect "" texts desk

step "an admin's DNS alias is a destination, and a name that is no node is not"
dns_alias builds ci
says "delivered to ci.$LAB_SUFFIX" tp laptop send builds short
says "delivered to ci.$LAB_SUFFIX" tp laptop send "builds.$LAB_SUFFIX" full
expect "rebuild short full" texts ci
complains "no machine on the tailnet is 'dev-sever'*did you mean 'dev-server'" tp laptop send dev-sever lost
complains "no machine on the tailnet" tp laptop send "$(node_lan_ip ci)" lost
expect 0 tp_json laptop 'map(select(.text_preview == "lost")) | length' outbox

step "a request over IPv6 has the same identity"
message=$(envelope "laptop.$LAB_SUFFIX" dev-server six | jq -c '. + {agent: "codex", wake: "now"}')
expect 202 post laptop "[$(node_ip6 dev-server)]" "$message"
wakes+=("$(jq -r .id <<<"$message")")
expect "laptop.$LAB_SUFFIX $(node_ip6 laptop)" tp_json dev-server '.received.peer | "\(.node) \(.ip)"' show "${wakes[-1]}"
wait_until 10 prints "${wakes[*]}" woken dev-server codex
says "delivered to ci.$LAB_SUFFIX" tp laptop send "[$(node_ip6 ci)]" six

step "peers names an owner who has only just joined, whom status leaves out"
node_add newcomer --user dana@example.com
expect dana@example.com tp_json laptop ".[] | select(.node == \"newcomer.$LAB_SUFFIX\").user" peers
