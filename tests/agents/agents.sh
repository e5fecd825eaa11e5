# shellcheck shell=bash
# shellcheck disable=SC2016 # the dollars in single quotes are for jq
# Sourcing this file starts a tailnet with three machines. On dev, a user with a
# temporary HOME runs tailpost, the pinned programs and the scripted model. Mail
# from laptop may wake dev's agents, and mail from desk may not.
#
#   AGENTS     this folder
#   PLUGIN     the marketplace that holds the plugin
#   USER_HOME  the user's HOME
#   PROJECT    a folder that both programs trust
#   MODEL_LOG  the model's requests, as model.js describes
#   AS_USER    the words that run a program as that user, with nothing inherited
# shellcheck source-path=SCRIPTDIR
AGENTS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
source "$AGENTS/../lab/product.sh"

PLUGIN=$(realpath "$AGENTS/../../packaging/plugin")
USER_HOME=$LAB/user
PROJECT=$USER_HOME/project
_model_port=8099
MODEL_LOG=$LAB/model.jsonl

# Codex installs no sandbox helper in a home under TMPDIR, so that is set apart.
AS_USER=(env -i -C "$PROJECT" "HOME=$USER_HOME" "PATH=$USER_HOME/bin:/usr/bin:/bin" "TMPDIR=$LAB/tmp"
  "ANTHROPIC_BASE_URL=http://127.0.0.1:$_model_port" ANTHROPIC_API_KEY=dummy)

# user CMD...: runs a program on dev as the user.
user() { in_node dev "${AS_USER[@]}" "$@" </dev/null; }

# user_tp ARGUMENT...: runs tailpost that way, on dev's home wherever it is.
user_tp() { user tailpost --home "$(realpath "$(home_of dev)")" "$@"; }

# home_move DIR: moves dev's home there, and starts its daemon as the user.
home_move() {
  daemon_stop dev
  mv "$(realpath "$(home_of dev)")" "$1"
  ln -sfn "$1" "$(home_of dev)"
  spawn dev tailpost-dev "${AS_USER[@]}" tailpost --home "$1" serve
  wait_until 20 listening dev "$PORT"
}

# terminal CMD: opens an interactive program as the user.
terminal() { user tmux -u -S "$LAB/tmux.sock" new-session -d -x 150 -y 40 "$1"; }

# on_screen TEXT: whether the newest terminal shows it.
on_screen() {
  local screen
  screen=$(user tmux -S "$LAB/tmux.sock" capture-pane -p)
  echo "$screen"
  [[ $screen == *"$1"* ]]
}

# model_saw TEXT: whether any request to the model had it.
model_saw() { grep -qF -- "$1" "$MODEL_LOG"; }

# Mail

# ask FROM AGENT: sends a request that asks for a wake, and prints its id. Its text
# has a word that nothing else has.
ask() {
  local secret=secret-$SRANDOM id
  id=$(tp_json "$1" .id request send "dev/$2" "Please repeat $secret." --wake now)
  echo "$secret" >"$LAB/secret-$id"
  echo "$id"
}

# is_answered ID: laptop gets the model's answer, and the model had the marker from
# the start but the text only once it had called `read`.
is_answered() {
  local secret
  secret=$(<"$LAB/secret-$1")
  says "saw $secret" tp laptop request wait "$1" --timeout 45s
  expect completed tp_json laptop .state request status "$1"
  expect "request_status:false read:false respond:true respond:true" jq -rs --arg id "$1" --arg secret "$secret" '
    map(select(.wake == $id and .call and .call != "ToolSearch")
      | "\(.call):\(.body | tostring | contains($secret))") | join(" ")' "$MODEL_LOG"
  expect false jq -s --arg id "$1" --arg secret "$secret" '
    .[:map(.wake == $id and .call == "read") | index(true)] | tostring | contains($secret)' "$MODEL_LOG"
}

# never_woke ID: the request is stored, and the model has seen nothing of it. Call
# this after a later request was answered.
never_woke() {
  expect batch tp_json dev .received.wake.effective show "$1"
  refute model_saw "$1"
  refute model_saw "$(<"$LAB/secret-$1")"
}

# dispatch PROGRAM ID FILTER: what the bridge's status says of one message.
dispatch() { user_tp --json "$1-bridge" status | jq -r ".wakes[] | select(.id == \"$2\") | $3"; }

# hints PROGRAM TEXT: whether a hint in the bridge's status has the text.
hints() { user_tp --json "$1-bridge" status | jq -e --arg text "$2" 'debug | any(.hints[]; contains($text))'; }

# Codex

codex_configure() {
  mkdir -p "$USER_HOME/.codex"
  cat >"$USER_HOME/.codex/config.toml" <<EOF
model = "mock"
model_provider = "mock"
sandbox_mode = "workspace-write"

# Otherwise the whole lab, with tailpost's home, would be writable.
[sandbox_workspace_write]
exclude_slash_tmp = true

[model_providers.mock]
name = "mock"
base_url = "http://127.0.0.1:$_model_port/v1"
wire_api = "responses"

[projects."$PROJECT"]
trust_level = "trusted"
EOF
}

# codex_thread: makes a thread, which is unloaded afterwards, and prints its id.
codex_thread() {
  user codex exec --json --skip-git-repo-check hello 2>>"$LAB/logs/codex-exec.log" | jq -r '.thread_id // empty'
}

# Claude Code

# claude_configure: answers the first run's questions.
claude_configure() {
  jq -n --arg project "$PROJECT" '{
    hasCompletedOnboarding: true,
    customApiKeyResponses: {approved: ["dummy"]},
    projects: {($project): {hasTrustDialogAccepted: true}}}' >"$USER_HOME/.claude.json"
}

claude_plugin_install() {
  says "" user claude plugin marketplace add "$PLUGIN"
  says "" user claude plugin install tailpost@tailpost
}

claude_bridge_install() {
  says "" user_tp claude-bridge install --claude-path "$USER_HOME/bin/claude" --workdir "$PROJECT" \
    --allow-replies --apply
}

# claude_sessions: the kind of each session there has been, with spaces between them.
claude_sessions() { user claude agents --json --all | jq -r 'map(.kind) | join(" ")'; }

monitor_listens() { user_tp --json claude-bridge status | jq -e .session.monitor_listening; }

_set_up() {
  local program
  mkdir -p "$PROJECT" "$USER_HOME/bin" "$LAB/tmp"
  for program in codex claude; do
    [[ -x $AGENTS/node_modules/.bin/$program ]] || fail "no $program: use tests/agents/run"
    ln -s "$AGENTS/node_modules/.bin/$program" "$USER_HOME/bin/"
  done
  ln -s "$(node -p process.execPath)" "$USER_HOME/bin/node"
  ln -s "$(realpath "$TAILPOST")" "$USER_HOME/bin/tailpost"

  machine_add laptop --user me@example.com
  machine_add desk --user bob@example.com
  node_add dev --user me@example.com
  # The hub drops what is not for the lab in silence, and Claude Code would wait for it.
  in_node dev ip route add unreachable 0.0.0.0/1
  in_node dev ip route add unreachable 128.0.0.0/1
  home_add dev
  # The plugin names no home, so dev's is the user's default one.
  home_move "$USER_HOME/.tailpost"
  : >"$MODEL_LOG"
  spawn dev model "${AS_USER[@]}" node "$AGENTS/model.js" "$_model_port" "$MODEL_LOG"
  wait_until 20 listening dev "$_model_port"
  apply dev wake-config --peer-max laptop=now --rate 1000
}

_set_up
