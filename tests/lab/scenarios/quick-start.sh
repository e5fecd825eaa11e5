#!/usr/bin/env bash
# The README's quick start works as written, for a user who is not root and has no checkout.
# shellcheck disable=SC2016 # the dollars and backticks in single quotes are for awk and sh
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../product.sh"

repo=$(cd "$(dirname "$0")/../../.." && pwd)

# desk_add NAME [options of node_add]: a node with an empty HOME and a syslog.
desk_add() {
  local dir=$LAB/nodes/$1
  node_add "$@" --user me@example.com
  install -d -m 700 -o nobody "$dir/user"
  spawn "$1" "syslog-$1" socat -u "UNIX-RECV:$dir/syslog.sock,mode=666" -
  wait_until 10 test -S "$dir/syslog.sock"
}

# as_user NAME CMD...: runs CMD as nobody, in mounts of its own. There the checkout is
# empty, and the usual sockets of tailscaled and syslog are the node's.
as_user() {
  local dir=$LAB/nodes/$1
  in_node "$1" unshare --mount --propagation private sh -ec '
    mount -t tmpfs -o mode=755 tmpfs /run
    mkdir -m 755 /run/bin /run/dev /run/tailscale
    touch /run/bin/tailpost /run/tailscale/tailscaled.sock
    mount --bind "$TAILPOST" /run/bin/tailpost
    mount --bind "$1" /var/run/tailscale/tailscaled.sock
    cp -a /dev/null /dev/urandom /dev/fd /dev/stdin /dev/stdout /dev/stderr /run/dev
    ln -s "$0/syslog.sock" /run/dev/log
    mount --bind /run/dev /dev
    cd "$0/user"
    mount -t tmpfs tmpfs "$2"
    shift 2
    exec setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups \
      env -i HOME="$PWD" USER=nobody PATH=/run/bin:/usr/bin:/bin "$@"
  ' "$dir" "$(node_socket "$1")" "$repo" "${@:2}" </dev/null
}

# paste_in NAME COMMANDS: a daemon that they start lives on, so their output goes to a log.
paste_in() {
  as_user "$1" bash -exo pipefail -c "$2" >>"$LAB/logs/terminal-$1.log" 2>&1 || fail "on $1:"$'\n'"$2"
  wait_until 20 listening "$1" "$PORT"
}

# inbox NAME FILTER
inbox() { as_user "$1" tailpost inbox --json | jq -cr "$2"; }

# Each block is typed on the machine that the text last named, as in "On `laptop`".
mkdir "$LAB/blocks"
awk -v blocks="$LAB/blocks" '
  /^```/ { file = (inside && $0 == "```sh") ? sprintf("%s/%02d.%s", blocks, ++count, node) : ""; next }
  file { print >file; next }
  /^## / { inside = ($0 == "## Quick start") }
  match($0, /[Oo]n `(laptop|dev-server)`/) { node = substr($0, RSTART + 4, RLENGTH - 5) }
' "$repo/README.md"
compgen -G "$LAB/blocks/*.laptop" >/dev/null || fail "the README has no quick start for the laptop"

desk_add laptop
desk_add dev-server

for block in "$LAB"/blocks/*; do
  node=${block##*.}
  step "block $(basename "${block%.*}") runs on $node"
  if grep -qw ID "$block"; then
    # A reader is slower than the wake, which an ack would otherwise call off.
    wait_until 20 prints 1 inbox "$node" length
    id=$(inbox "$node" '.[0].id')
    wait_until 20 grep -q "codex.*$id" "$LAB/logs/syslog-$node.log"
    says "$id" as_user "$node" tailpost inbox
    sed -i "s/\bID\b/$id/g" "$block"
  fi
  paste_in "$node" "$(<"$block")"
done

step "the agent was woken once, and its mail is dealt with"
expect "build is red" inbox dev-server '.[].text_preview'
expect 1 awk '{ wakes += gsub(/ codex: /, "") } END { print wakes }' "$LAB/logs/syslog-dev-server.log"
expect "[]" as_user dev-server tailpost inbox --pending --json

step "the reply arrives"
wait_until 20 prints "on it" inbox laptop '.[].text_preview'

step "a user who is not root also sends and receives through a userspace tailscaled, as in a container"
desk_add box --userspace
paste_in box 'tailpost serve &'
says delivered as_user box tailpost send laptop out
says delivered as_user laptop tailpost send box in
expect in inbox box '.[].text_preview'
