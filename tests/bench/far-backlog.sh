#!/usr/bin/env bash
# A backlog of 10,000 over WireGuard, on a link with a 50 ms round trip.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../lab/product.sh"

count=10000
node_add far --round-trip 50ms
home_add far
node_add near
# A source is the quickest way to queue so many.
home_add near '{"sources": {"s": {"type": "generic", "secret_env": "KEY"}},
  "routes": [{"id": "all", "expr": "true", "action": {"to": ["far"]}}]}'
KEY=key daemon_up near
wait_until 20 listening near 7767

jq -rn --argjson count "$count" '[range($count) | {key: tostring, text: (tostring + " " + "x" * 256)[:256]}
  | "url = http://127.0.0.1:7767/hooks/s\noauth2-bearer = key\nfail\njson = \(tojson | tojson)"] | join("\nnext\n")' |
  in_node near env -u http_proxy -u ALL_PROXY curl -q --silent --show-error --config - >/dev/null
wait_until 60 prints "[$count]" tp_json near '[.outbox[].queued]' status

# The lowest of several, since the first may wait for a handshake.
round_trip=$(for _ in {1..5}; do
  in_node near curl -q --silent --noproxy '*' --write-out '%{time_total}\n' "http://$(node_ip far):$PORT" || true
done | sort -n | head -1)

# Stopped, the sender has no connection and no attempt under way. Its start is part of the time.
daemon_stop near
daemon_up far
started=$EPOCHREALTIME
KEY=key daemon_start near
wait_until 60 prints '[]' tp_json near .outbox status
ended=$EPOCHREALTIME

expect true tp_json far "map(.text_preview | split(\" \")[0] | tonumber) == [range($count)]" inbox
awk -v took="$started $ended" -v trip="$round_trip" -v count="$count" 'BEGIN {
  split(took, at); trips = (at[2] - at[1]) / trip
  printf "  %d messages, in order, in %.2f s: %.0f round trips of %.0f ms (goal < 100)%s\n",
    count, at[2] - at[1], trips, trip * 1000, trips < 100 ? "" : "  MISSED"
}'
