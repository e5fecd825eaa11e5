#!/usr/bin/env bash
# A script behind `work` answers requests from another machine, with files both ways.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../product.sh"

machine_add server
machine_add laptop
machine_add stranger
apply server agents add sorter --accept-from laptop

cat >"$LAB/sorter" <<'SCRIPT'
#!/bin/sh -e
sort -n -o "$TAILPOST_RESULT_FILES/sorted" "$TAILPOST_FILES/numbers"
echo "sorted $(wc -l <"$TAILPOST_RESULT_FILES/sorted") lines"
SCRIPT
chmod +x "$LAB/sorter"
seq 200000 -1 1 >"$LAB/numbers"
spawn server worker "$TAILPOST" --home "$(home_of server)" work --agent sorter --complete-on-exit -- "$LAB/sorter"

# sorts TRANSPORT: asks for the numbers to be sorted, and checks the result and its file.
sorts() {
  local id result
  id=$(tp_json laptop .id request send server/sorter sort --file "$LAB/numbers" --transport "$1")
  expect "sorted 200000 lines" tp laptop request wait "$id" --timeout 30s
  result=$(tp_json laptop .final_response_id request status "$id")
  seq 200000 | cmp - "$(tp laptop fetch "$result")" || fail "the result's file is wrong"
}

step "a request gets the script's output and its file"
sorts push

step "a script that fails is a failed request"
id=$(tp_json laptop .id request send server/sorter "no file")
complains "exit status: 2" tp laptop request wait "$id" --timeout 30s

step "a machine that the agent does not accept is refused"
complains "does not accept" tp stranger request send server/sorter sort

step "the asker needs no daemon, and no connection towards it"
daemon_stop laptop
block server laptop
sorts pull

expect "completed failed completed" tp_json server 'map(.outcome.state) | join(" ")' inbox
stop worker TERM
