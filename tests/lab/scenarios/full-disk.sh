#!/usr/bin/env bash
# A home on a file system with no space left loses nothing, and recovers by itself.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../product.sh"

machine_add laptop
node_add server
home=$(home_of server)

# _take_down reads the script's exit status from $?.
unmount() {
  local status=$?
  umount --lazy "$home" || true
  (exit "$status") || _take_down
  _take_down
}

mkdir "$home"
trap unmount EXIT
mount -t tmpfs -o size=8m,mode=700 tmpfs "$home"
home_add server '{"min_free_bytes": 0}'
daemon_up server
ids=()

fill() {
  refute dd if=/dev/zero of="$home/filler" bs=64k count=256 2>/dev/null
  expect 0 stat --file-system --format %a "$home"
}

# send_large FROM TO: a message too large for any slack in the store's files.
send_large() { printf '%0200000d' 0 | tp "$1" send "$2" -; }

# overflow: sends until a message has to wait, then one more behind it.
overflow() {
  local report
  for _ in {1..40}; do
    report=$(send_large laptop server)
    ids+=("${report%% *}")
    [[ $report == *delivered* ]] || break
  done
  says "queued*disk is full*507" echo "$report"
  ids+=("$(send laptop server behind)")
  expect queued outbox_row laptop "${ids[-1]}" .state
}

inbox_ids() { tp_json server 'map(.id) | join(" ")' inbox; }

recovers() {
  rm "$home/filler"
  wait_until 70 prints "${ids[*]}" inbox_ids
  wait_until 10 prints '["delivered"]' tp_json laptop 'map(.state) | unique' outbox
  expect 200000 tp_json server '.envelope.text | length' show "${ids[-2]}"
}

step "the sender is told, and keeps the message"
ids+=("$(send laptop server before)")
fill
overflow

step "what was accepted can still be read"
expect "${ids[*]:0:${#ids[@]}-2}" inbox_ids

step "a send from the full machine fails, and says why"
complains "disk is full" send_large server laptop

step "delivery resumes when space returns"
recovers
expect "" texts laptop

step "the same, when the daemon is killed and started while the disk is full"
fill
overflow
daemon_stop server KILL
daemon_up server
expect "${ids[*]:0:${#ids[@]}-2}" inbox_ids
recovers

step "a store that was closed before the disk filled either opens or says why not"
daemon_stop server
fill
report=$(tp server inbox --limit 1 2>&1) || says "disk is full" echo "$report"
rm "$home/filler"
expect "${ids[*]}" inbox_ids
