# shellcheck shell=bash
# shellcheck disable=SC2016 # the dollars in single quotes are for jq
# Sourcing this file starts an empty tailnet, turns on `set -euo pipefail`, and
# sets a trap that takes everything down when the script ends.
#
# A hub namespace holds a bridge and the control server. Each node is a namespace
# on that bridge with a real tailscaled. None has a route out. A function that
# changes the tailnet returns once every running node's LocalAPI shows the change.
#
#   TAILPOST    the binary under test
#   LAB         a temporary directory, with every process's output in logs/
#   LAB_SUFFIX  the tailnet's MagicDNS suffix
#   LAB_CONTROL set it to "headscale" first, for the control server of headscale.sh
set -Eeuo pipefail

_repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
_bin=$_repo/target/lab
_subnet=10.77.0
_control_addr=$_subnet.1:9911
_control_url=http://$_control_addr
_patience=30
export TAILPOST=${TAILPOST:-$_repo/target/release/tailpost}
LAB_SUFFIX=lab.example

# Checks

# fail TEXT: ends the script, naming its line.
fail() {
  echo "FAILED at ${0##*/}:${BASH_LINENO[-2]}: $*" >&2
  exit 1
}

# step TEXT: announces what is checked next.
step() { echo "   $*"; }

# expect WANTED CMD...: CMD must succeed and print WANTED.
expect() { prints "$@" || fail "expect $*"; }

# refute CMD...: CMD must fail. `! CMD` would not stop the script.
refute() { if "$@"; then fail "succeeded: $*"; fi; }

# prints WANTED CMD...: like expect, but as a condition.
prints() {
  local got
  got=$("${@:2}") || return
  [[ $got == "$1" ]] && return
  echo "got '$got', wanted '$1'" >&2
  return 1
}

# wait_until SECONDS CMD...: retries CMD, in a subshell, until it succeeds. Its
# output is shown only if time runs out.
wait_until() {
  local deadline=$((SECONDS + $1)) output
  until output=$("${@:2}" 2>&1); do
    ((SECONDS <= deadline)) || fail "waited $1 s for: ${*:2}"$'\n'"$output"
    sleep 0.05
  done
}

# Nodes

# node_add NAME [--userspace] [--hostname H] [--round-trip 50ms] [options of node_set]
# --hostname is only what the machine says of itself; its MagicDNS name is NAME.
node_add() {
  local name=$1 hostname=$1 tun=tailscale0 round_trip='' settings=() key
  shift
  [[ $name =~ ^[a-z0-9-]+$ ]] || fail "bad node name '$name'"
  while (($#)); do
    case $1 in
      --userspace) tun=userspace-networking && shift ;;
      --hostname) hostname=$2 && shift 2 ;;
      --round-trip) round_trip=$2 && shift 2 ;;
      *) settings+=("$1" "${2?$1 needs a value}") && shift 2 ;;
    esac
  done
  key=$(_register "$name" "$hostname" "$(_settings "$name" "${settings[@]}")")

  local dir=$LAB/nodes/$name
  # The name of a removed node may be used again, on the same machine.
  [[ -d $dir ]] || _plug_in "$name" "$round_trip"
  mkdir -p "$dir/state" "$dir/etc"
  : >"$dir/etc/resolv.conf"
  echo "$tun" >"$dir/tun"
  jq -n --arg url "$_control_url" --arg key "$key" --arg hostname "$hostname" '{
    Version: "alpha0", Locked: false, ServerURL: $url, AuthKey: $key,
    Hostname: $hostname, acceptDNS: false, NetfilterMode: "off"}' >"$dir/config.json"
  node_start "$name"
}

# node_set NAME [--user LOGIN] [--tags A,B] [--name N] [--ip ADDRESS]
#   --user  alice@example.com at first
#   --tags  with or without "tag:", or '' for none; the login becomes
#           tagged-devices unless --user is given too
#   --name  one label under LAB_SUFFIX, a dotted name for a shared-in node, or ''
#           for a guest
node_set() {
  local json
  json=$(_settings "$@")
  _command set "$json"
  _settle
}

# node_start NAME: starts a stopped node's tailscaled, with the same identity.
node_start() {
  local dir=$LAB/nodes/$1
  # tailscaled rewrites resolv.conf and talks to services under /run, so it gets
  # its own /etc and /run, and no PATH on which to find resolvconf.
  spawn "$1" "tailscaled-$1" unshare --mount --propagation private sh -ec \
    'mount --bind "$0" /etc; mount -t tmpfs tmpfs /run; exec env -i "$@"' "$dir/etc" \
    PATH=/nonexistent TS_LOGS_DIR="$dir/state" TS_DISABLE_PORTMAPPER=1 SSL_CERT_FILE="$LAB/cert.pem" \
    "$_bin/tailscaled" --tun="$(<"$dir/tun")" --port=41641 --no-logs-no-support \
    --statedir="$dir/state" --socket="$(node_socket "$1")" --config="$dir/config.json"
  wait_until "$_patience" prints true _node_field "$1" online
  _settle
}

# node_stop NAME [SIGNAL]: ends tailscaled. The node's other processes live on.
node_stop() {
  stop "tailscaled-$1" "${2:-TERM}"
  wait_until "$_patience" prints false _node_field "$1" online
  _settle
}

# node_expire NAME: expires the node's key, for good.
node_expire() {
  _command expire --arg node "$1" '{$node}'
  wait_until "$_patience" _is_down "$1"
  _settle
}

# node_remove NAME: deletes the node from the tailnet and ends its tailscaled.
node_remove() {
  _command remove --arg node "$1" '{$node}'
  stop "tailscaled-$1"
  rm -r "$LAB/nodes/$1/state"
  _settle
}

node_ip() { _node_field "$1" ip; }
node_ip6() { _node_field "$1" ip6; }
node_id() { _node_field "$1" id; }
node_socket() { echo "$LAB/nodes/$1/api.sock"; }

# node_lan_ip NAME: the node's address on the bridge, outside the tailnet.
node_lan_ip() { cat "$LAB/nodes/$1/lan_ip"; }

# localapi NAME PATH [CURL_OPTION...]: PATH is under /localapi/v0/. Fails on an
# HTTP error.
localapi() {
  _http "$(node_socket "$1")" "local-tailscaled.sock/localapi/v0/$2" --fail "${@:3}"
}

# Policy

# grant FROM[,FROM...] TO APP: APP is the "app" object of a grant in a policy file.
# It replaces the earlier grant between the same nodes, so '{}' revokes.
grant() {
  _command grant --arg from "$1" --arg to "$2" --argjson app "$3" \
    '{from: ($from | split(",")), $to, $app}'
  _settle
}

# block FROM TO: FROM's new connections to TO get no answer. TO still reaches FROM.
block() { _set_blocked "$1" "$2" true; }
unblock() { _set_blocked "$1" "$2" false; }

# dns_alias ALIAS NAME: an admin's extra DNS record, for the node's present address.
dns_alias() {
  _command alias --arg name "$1" --arg node "$2" '{$name, $node}'
  _settle
}

# Processes

# in_node NAME CMD...: runs a program in the node's network namespace.
in_node() { ip netns exec "$(_namespace "$1")" "${@:2}"; }

# spawn NAME LABEL CMD...: like in_node, but in the background, with its output
# appended to $LAB/logs/LABEL.log. LABEL may be used again after stop.
spawn() {
  _has_ended "$2" || fail "$2 is already running"
  ip netns exec "$(_namespace "$1")" "${@:3}" </dev/null >>"$LAB/logs/$2.log" 2>&1 &
  echo $! >"$LAB/pids/$2"
}

pid_of() { cat "$LAB/pids/$1"; }

# stop LABEL [SIGNAL]: signals a spawned process and waits for it to end.
stop() {
  if ! _has_ended "$1"; then
    # The shell would report a process that died of the signal.
    disown "$(pid_of "$1")" 2>/dev/null || true
    kill -s "${2:-TERM}" "$(pid_of "$1")"
    wait_until "$_patience" _has_ended "$1"
  fi
  rm -f "$LAB/pids/$1"
}

# listening NAME PORT: whether anything in the node listens on that TCP port.
listening() { [[ -n $(in_node "$1" ss -Hltn "sport = :$2") ]]; }

# Internals

_namespace() { echo "${LAB##*/}-$1"; }

_http() {
  curl -q --silent --show-error --globoff --noproxy '*' --max-time 10 \
    --unix-socket "$1" "http://$2" "${@:3}"
}

# _control PATH [CURL_OPTION...]
_control() {
  local reply
  if ! reply=$(_http "$LAB/control.sock" "control/$1" --fail-with-body "${@:2}" 2>&1); then
    echo "control/$1: $reply" >&2
    return 1
  fi
  printf %s "$reply"
}

# _command NAME JQ_ARGUMENT...: sends the JSON that jq makes of the arguments.
_command() { jq -n "${@:2}" | _control "$1" --data-binary @-; }

# _register NAME HOSTNAME SETTINGS: makes way for a node, and prints its auth key.
_register() {
  _command add --arg hostname "$2" --arg socket "$(node_socket "$1")" "$3"' + {$hostname, $socket}' >/dev/null
  echo any
}

_start_control() {
  spawn _hub control env -i "$_bin/control" \
    -listen "$_control_addr" -socket "$LAB/control.sock" -suffix "$LAB_SUFFIX"
  _settle
}

_node_field() { _control "nodes/$1" | jq -r ".$2"; }
_settle() { wait_until "$_patience" _control settled; }

_set_blocked() {
  _command block --arg from "$1" --arg to "$2" --argjson blocked "$3" '{$from, $to, $blocked}'
  _settle
}

# _settings NAME [OPTION VALUE]...: the options of node_set, as JSON.
_settings() {
  local fields=(--arg node "$1")
  shift
  while (($#)); do
    [[ $1 =~ ^--(user|tags|name|ip)$ ]] || fail "unknown option $1"
    fields+=(--arg "${1#--}" "${2?$1 needs a value}")
    shift 2
  done
  jq -cn "${fields[@]}" '$ARGS.named
    | if .tags then .tags |= (split(",") | map("tag:" + ltrimstr("tag:"))) else . end'
}

_is_down() {
  _has_ended "tailscaled-$1" ||
    localapi "$1" 'status?peers=false' | jq -e '.BackendState != "Running"'
}

_has_ended() {
  local stat
  [[ -f $LAB/pids/$1 ]] || return 0
  stat=$(cat "/proc/$(pid_of "$1")/stat" 2>/dev/null) || return 0
  [[ ${stat##*) } == Z* ]]
}

_add_namespace() {
  _namespace "$1" >>"$LAB/namespaces"
  ip netns add "$(_namespace "$1")"
  in_node "$1" ip link set lo up
}

# _plug_in NAME ROUND_TRIP: with no delay if that is empty.
_plug_in() {
  local host
  _add_namespace "$1"
  host=$(wc -l <"$LAB/namespaces")
  mkdir "$LAB/nodes/$1"
  echo "$_subnet.$host" >"$LAB/nodes/$1/lan_ip"
  if [[ -z $2 ]]; then
    in_node _hub ip link add "port$host" type veth peer name eth0
  else
    spawn _hub "cable-$1" "$_bin/cable" -round-trip "$2" "port$host" eth0
    wait_until "$_patience" in_node _hub ip link show eth0
  fi
  in_node _hub ip link set "port$host" up master br0
  in_node _hub ip link set eth0 netns "$(_namespace "$1")"
  in_node "$1" ip addr add "$_subnet.$host/24" dev eth0
  in_node "$1" ip link set eth0 up
  # tailscaled takes the network for down without a default route. This one ends
  # at the hub, which has none.
  in_node "$1" ip route add default via "$_subnet.1"
}

_show_logs() {
  local log lines
  for log in "$LAB"/logs/*.log; do
    [[ -s $log ]] || continue
    lines=30
    [[ ${log##*/} != @(tailscaled-*|control.log) ]] || lines=5
    echo "--- ${log##*/}"
    tail -n "$lines" "$log"
  done >&2
}

_take_down() {
  local status=$? namespace pids
  trap '' INT TERM HUP PIPE
  trap - ERR
  set +e
  ((status == 0)) || _show_logs
  mapfile -t pids < <(jobs -pr)
  disown -a
  kill -KILL "${pids[@]}" 2>/dev/null
  while read -r namespace; do
    # Whatever runs in a namespace of ours descends from a process we started.
    for _ in {1..100}; do
      mapfile -t pids < <(ip netns pids "$namespace")
      ((${#pids[@]})) || break
      kill -KILL "${pids[@]}" 2>/dev/null
      sleep 0.02
    done
    ip netns delete "$namespace"
  done <"$LAB/namespaces"
  if [[ -n ${LAB_KEEP:-} ]]; then echo "kept $LAB"; else rm -rf "$LAB"; fi
  exit "$status"
}

_bring_up() {
  ((EUID == 0)) || fail "network namespaces need root"
  [[ -x $_bin/control && -x $_bin/tailscaled ]] || fail "run tests/lab/build first"
  # Not under TMPDIR: a socket's path must be short, and outside /run.
  LAB=$(mktemp -d /tmp/tailpost-lab-XXXXXX)
  : >"$LAB/namespaces"
  trap _take_down EXIT
  trap 'exit 143' INT TERM HUP
  trap '((BASH_SUBSHELL)) || fail "$BASH_COMMAND"' ERR
  # Open to all, so that a scenario can reach LocalAPI without being root.
  chmod 755 "$LAB"
  mkdir "$LAB"/{logs,nodes,pids}

  _add_namespace _hub
  in_node _hub ip link add br0 up type bridge
  in_node _hub ip addr add "$_subnet.1/24" dev br0
  _start_control
}

# shellcheck source-path=SCRIPTDIR
[[ ${LAB_CONTROL:-} != headscale ]] || source "$_repo/tests/lab/headscale.sh"
_bring_up
