#!/usr/bin/env bash
# tailscaled restarts in a new network namespace, as its container does, and leaves the daemon in the old one.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../product.sh"

machine_add laptop
machine_add box --userspace
machine_add kernel

# renew NAME: restarts tailscaled in a new namespace, which takes over the node's name and its cable.
renew() {
  local namespace
  namespace=$(_namespace "$1")
  node_stop "$1"
  ip netns delete "$namespace"
  ip netns add "$namespace"
  in_old "$1" ip link set eth0 netns "$namespace"
  in_node "$1" ip link set lo up
  in_node "$1" ip addr add "$(node_lan_ip "$1")/24" dev eth0
  in_node "$1" ip link set eth0 up
  in_node "$1" ip route add default via "$_subnet.1"
  node_start "$1"
}

# in_old NAME CMD...: runs a program where the daemon is.
in_old() { nsenter --net="/proc/$(pid_of "tailpost-$1")/ns/net" "${@:2}"; }

for node in box kernel; do
  step "$node: doctor reaches the daemon, and a plain restart of tailscaled changes nothing"
  node_stop "$node"
  node_start "$node"
  wait_until 20 tp "$node" doctor

  step "$node: doctor finds the daemon cut off, from either namespace"
  renew "$node"
  complains "cannot be reached" tp "$node" doctor
  complains "another network namespace" in_old "$node" "$TAILPOST" --home "$(home_of "$node")" doctor
  says queued tp laptop send "$node" waited

  step "$node: the daemon ends, and its next start gets the mail"
  wait_until 30 _has_ended "tailpost-$node"
  says "another network namespace" cat "$LAB/logs/tailpost-$node.log"
  daemon_up "$node"
  wait_until 40 prints waited texts "$node"
  wait_until 20 tp "$node" doctor
done
