#!/usr/bin/env bash
# Requests and their files get through when only the asker can open connections.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../product.sh"

node_add laptop
home_add laptop
machine_add server
block server laptop
head -c 3000000 /dev/urandom >"$LAB/input.bin"
head -c 2000000 /dev/urandom >"$LAB/result.bin"

# fetched NAME ID: fetches a message's one file, and prints its path.
fetched() { tp_json "$1" '.[0].path' fetch "$2"; }

step "a pull request carries a file each way, with no daemon on the asker"
id=$(tp_json laptop .id request send server "add it up" --transport pull --file "$LAB/input.bin")
wait_until 20 prints accepted tp_json laptop .submission request status "$id"
cmp "$LAB/input.bin" "$(fetched server "$id")" || fail "the input differs"
expect '[true,"pull"]' tp_json server '[.stored, .transport]' \
  request respond "$id" "added" --file "$LAB/result.bin"
expect added tp laptop request wait "$id" --timeout 20s
result=$(tp_json laptop .final_response_id request status "$id")
cmp "$LAB/result.bin" "$(fetched laptop "$result")" || fail "the result differs"

step "a push request gets its result, though the server cannot send it"
daemon_up laptop
refute in_node server curl -q --silent --noproxy '*' --max-time 1 "http://$(node_ip laptop):$PORT/health"
id=$(tp_json laptop .id request send server "build it")
wait_until 20 prints received tp_json laptop .state request status "$id"
tp server reply "$id" built >/dev/null
wait_until 10 prints '["completed","built"]' tp_json laptop '[.state, .response.text]' request status "$id"
wait_until 10 prints 0 tp_json server length outbox --state queued

step "unblocked, a file is fetched on arrival, so the sender can close"
unblock server laptop
id=$(send laptop server "for later" --file "$LAB/input.bin")
wait_until 20 test -f "$(home_of server)/inbox/$id/files/input.bin"
daemon_stop laptop
node_stop laptop
cmp "$LAB/input.bin" "$(fetched server "$id")" || fail "the prefetched file differs"
