# shellcheck shell=bash
# shellcheck disable=SC2016,SC2154 # the dollars in single quotes are for jq; tailnet.sh sets the variables
# Real Headscale as the lab's control server. tailnet.sh sources this when LAB_CONTROL is "headscale".
# Of its functions, node_add (with --user and --userspace), node_start and node_stop then work, and
# those for processes and checks. A change may take a moment more to reach the other nodes.

_control_url=https://$_subnet.1:8443
_open_grant='{"src": ["*"], "dst": ["*"], "ip": ["*"]}'

# headscale ARGUMENT...: its command line.
headscale() { in_node _hub "$_bin/headscale" --config "$LAB/headscale/config.yaml" "$@" </dev/null; }

# policy_set GRANT...: replaces the policy.
policy_set() {
  _write_policy "$@"
  headscale policy check --file "$LAB/headscale/policy.json" >/dev/null
  kill -HUP "$(pid_of control)"
}

headscale_restart() {
  stop control
  _run_headscale
}

# headscale_rebuild: starts again with an empty database and an open policy. Each node must node_rejoin.
headscale_rebuild() {
  stop control
  rm "$LAB"/headscale/db.sqlite*
  _write_policy "$_open_grant"
  _run_headscale
}

# node_rejoin NAME [--user LOGIN]: as `tailscale up --force-reauth --auth-key`, so the machine key stays.
node_rejoin() {
  local key
  key=$(_register "$1" "$1" "$(_settings "$@")")
  jq -n --arg AuthKey "$key" '{$AuthKey}' | localapi "$1" start --data-binary @-
  localapi "$1" login-interactive -X POST
  wait_until "$_patience" prints true _node_field "$1" online
}

node_expire() { headscale nodes expire --identifier "$(node_id "$1")" --force >/dev/null; }

# sees NAME OTHER: whether the node's tailscaled has the other online, under its present id.
sees() {
  localapi "$1" status | jq -e --arg id "$(node_id "$2")" --arg name "$2.$LAB_SUFFIX." \
    '[.Peer[]? | select(.ID == $id and .DNSName == $name and .Online)] | length == 1'
}

_write_policy() { jq -n '{grants: $ARGS.positional}' --jsonargs "$@" >"$LAB/headscale/policy.json"; }

_register() {
  local login name user email=()
  login=$(jq -r '.user // "alice"' <<<"$3")
  name=${login%@*}
  [[ $login != *@* ]] || email=(--email "$login")
  user=$(headscale users list --output json | jq -r --arg name "$name" '.[]? | select(.name == $name).id')
  [[ -n $user ]] || user=$(headscale users create "$name" "${email[@]}" --output json | jq -r .id)
  headscale preauthkeys create --user "$user" --reusable --output json | jq -r .key
}

_node_field() {
  headscale nodes list --output json | jq -r --arg name "$1" --arg field "$2" '
    .[]? | select(.given_name == $name) | {id, online: (.online // false), ip: .ip_addresses[0]} | .[$field]'
}

# Returns once every running node is connected. One that a rebuild has forgotten logs itself out.
_settle() {
  local dir name
  for dir in "$LAB"/nodes/*/; do
    name=$(basename "$dir")
    _has_ended "tailscaled-$name" || [[ -z $(_node_field "$name" id) ]] || wait_until "$_patience" _is_up "$name"
  done
}

_is_up() { localapi "$1" 'status?peers=false' | jq -e '.BackendState == "Running" and .Self.Relay != ""'; }

_run_headscale() {
  spawn _hub control env -i "$_bin/headscale" --config "$LAB/headscale/config.yaml" serve
  wait_until "$_patience" test -S "$LAB/headscale/api.sock"
  wait_until "$_patience" headscale health
}

_start_control() {
  local dir=$LAB/headscale ip=$_subnet.1
  [[ -x $_bin/headscale ]] || fail "run tests/lab/build headscale first"
  mkdir "$dir"
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=lab \
    -addext "subjectAltName=IP:$ip" -keyout "$dir/key.pem" -out "$LAB/cert.pem" 2>/dev/null
  # JSON is YAML. Nothing here names a server outside the lab.
  jq -n --arg dir "$dir" --arg ip "$ip" --arg url "$_control_url" --arg cert "$LAB/cert.pem" --arg suffix "$LAB_SUFFIX" '{
    server_url: $url, listen_addr: "\($ip):8443", grpc_listen_addr: "127.0.0.1:50443", unix_socket: "\($dir)/api.sock",
    tls_cert_path: $cert, tls_key_path: "\($dir)/key.pem", noise: {private_key_path: "\($dir)/noise.key"},
    prefixes: {v4: "100.64.0.0/10", v6: "fd7a:115c:a1e0::/48"},
    database: {type: "sqlite", sqlite: {path: "\($dir)/db.sqlite"}},
    derp: {urls: [], auto_update_enabled: false, server: {
      enabled: true, region_id: 999, region_code: "lab", region_name: "lab", ipv4: $ip,
      stun_listen_addr: "\($ip):3478", private_key_path: "\($dir)/derp.key"}},
    dns: {base_domain: $suffix, override_local_dns: false},
    policy: {path: "\($dir)/policy.json"}, disable_check_updates: true}' >"$dir/config.yaml"
  _write_policy "$_open_grant"
  _run_headscale
}
