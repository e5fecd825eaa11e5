#!/usr/bin/env bash
# Proves the lab itself, without tailpost.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../tailnet.sh"

port=7000

# serve NAME: answers each connection with the node's name and the caller's address.
serve() {
  spawn "$1" "server-$1" socat "TCP4-LISTEN:$port,fork,reuseaddr" SYSTEM:"echo $1 \$SOCAT_PEERADDR"
  wait_until 10 listening "$1" "$port"
}

# call FROM ADDRESS [SECONDS]
call() { in_node "$1" socat -u -T 10 "TCP4:$2:$port,connect-timeout=${3:-20}" - 2>/dev/null; }

# dial FROM ADDRESS: the same through LocalAPI, the only way out in userspace mode.
dial() {
  localapi "$1" dial -X POST -H 'Connection: upgrade' -H 'Upgrade: ts-dial' \
    -H "Dial-Host: $2" -H "Dial-Port: $port"
}

# whois OBSERVER NAME FILTER
whois() { localapi "$1" "whois?addr=$(node_ip "$2")" | jq -cr "$3"; }

# online OBSERVER NAME
online() { localapi "$1" status | jq --arg id "$(node_id "$2")" '.Peer[] | select(.ID == $id).Online'; }

resolve() { in_node "$1" dig +short +tries=1 +time=2 @100.100.100.100 "$2"; }

node_add laptop --user bob@example.com
node_add server --tags server,prod
node_add box --userspace --hostname server
for node in laptop server box; do serve "$node"; done
laptop=$(node_ip laptop) server=$(node_ip server) box=$(node_ip box)

step "the hub has no route out"
expect "" in_node _hub ip route show default

step "TCP between kernel-mode nodes goes through the tunnel"
expect "server $laptop" call laptop "$server"
expect "laptop $server" call server "$laptop"

step "TCP into and out of a userspace-mode node"
expect "box 127.0.0.1" call laptop "$box"
expect "server $box" dial box "$server"

step "whois shows users, tags and names"
expect bob@example.com whois server laptop .UserProfile.LoginName
expect '["tagged-devices","tag:server","tag:prod"]' whois laptop server '[.UserProfile.LoginName] + .Node.Tags'
expect "box.$LAB_SUFFIX. server" whois laptop box '.Node.Name + " " + .Node.Hostinfo.Hostname'

step "a grant reaches only its sources and its destination"
app='{"example.com/cap/tailpost":[{"send":["builds"]}]}'
grant laptop server "$app"
expect "$app" whois server laptop .CapMap
expect null whois server box .CapMap
expect null whois box laptop .CapMap
grant laptop server '{}'
expect null whois server laptop .CapMap

step "a block works one way"
block laptop server
refute call laptop "$server" 1
expect "laptop $server" call server "$laptop"
expect "server $box" dial box "$server"
unblock laptop server
expect "server $laptop" call laptop "$server"

step "Online follows tailscaled, and a restart keeps the identity"
id=$(node_id server)
for signal in TERM KILL; do
  node_stop server "$signal"
  expect false online laptop server
  node_start server
  expect true online laptop server
  expect "$id" whois laptop server .Node.StableID
  expect "server $laptop" call laptop "$server"
done

step "MagicDNS answers for names and aliases"
expect "$server" resolve laptop "server.$LAB_SUFFIX"
dns_alias builds server
expect "$server" resolve laptop "builds.$LAB_SUFFIX"

step "an admin changes owners and names"
node_set box --user carol --name crate
expect "carol crate.$LAB_SUFFIX." whois laptop box '.UserProfile.LoginName + " " + .Node.Name'
node_set box --tags ci --user carol
expect '["carol","tag:ci"]' whois laptop box '[.UserProfile.LoginName] + .Node.Tags'
node_set box --tags '' --name server.other.example
expect '["server.other.example.",null]' whois laptop box '[.Node.Name, .Node.Tags]'
node_set box --name ''
expect '["",true]' whois laptop box '[.Node.Name, .Node.Hostinfo.ShareeNode]'

step "a node moves to another address"
node_set server --ip 100.64.9.9
expect "server $laptop" call laptop 100.64.9.9
refute localapi laptop "whois?addr=$server" --no-show-error

step "a removed node's address goes to a new node"
node_remove server
refute localapi laptop whois?addr=100.64.9.9 --no-show-error
node_add heir --ip 100.64.9.9
serve heir
expect "heir $laptop" call laptop 100.64.9.9
refute test "$(whois laptop heir .Node.StableID)" = "$id"

step "an expired node is cut off"
node_expire heir
expect true whois laptop heir .Node.Expired
refute call laptop 100.64.9.9 1
