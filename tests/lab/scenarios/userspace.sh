#!/usr/bin/env bash
# A node whose tailscaled has no network interface sends and receives.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../product.sh"

machine_add laptop --user me@example.com
machine_add box --userspace --tags ci
machine_add crate --userspace
for node in laptop box; do agent_add "$node" codex; done
apply box wake-config --peer-max user:me@example.com=now
apply laptop wake-config --peer-max tag:ci=now
caller='.received.peer | "\(.node) \(.ip)"'

step "the daemon listens on loopback only"
expect true tp_json box .userspace whoami
expect "127.0.0.1:$PORT" listeners box

step "it receives, and knows the caller behind the relay"
first=$(send laptop box/codex in --wake now)
expect "laptop.$LAB_SUFFIX $(node_ip laptop)" tp_json box "$caller" show "$first"
wait_until 10 prints "$first" woken box codex

step "it sends and replies"
id=$(send box laptop/codex out --wake now)
expect "box.$LAB_SUFFIX $(node_ip box)" tp_json laptop "$caller" show "$id"
wait_until 10 prints "$id" woken laptop codex
says delivered tp box reply "$first" back
expect "out back" texts laptop

step "a second relayed caller does not get the first one's rights"
id=$(send crate box/codex across --wake now)
expect "crate.$LAB_SUFFIX $(node_ip crate)" tp_json box "$caller" show "$id"
expect batch tp_json box .received.wake.effective show "$id"

step "it receives over IPv6"
expect 202 post laptop "[$(node_ip6 box)]" "$(envelope "laptop.$LAB_SUFFIX" box six)"

step "a local process on its loopback is nobody"
for from in laptop box; do
  expect "403 unknown tailnet peer" post box 127.0.0.1 "$(envelope "$from.$LAB_SUFFIX" box local)"
done
expect "in across six" texts box
expect "$first" woken box codex

step "its mail waits for a daemon that is down"
daemon_stop laptop
says "queued*nothing listens" tp box send laptop later
daemon_up laptop
wait_until 20 prints "out back later" texts laptop
