#!/usr/bin/env bash
# The one plugin is valid, and installs in both programs.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../agents.sh"

step "the programs are the pinned ones"
pinned() { jq -r ".devDependencies[\"$1\"]" "$AGENTS/package.json"; }
says "$(pinned @openai/codex)" user codex --version
says "$(pinned @anthropic-ai/claude-code)" user claude --version

step "the marketplace and the plugin are valid"
says "passed" user claude plugin validate --strict "$PLUGIN"
says "passed" user claude plugin validate --strict "$PLUGIN/tailpost"

# shows_plugin CMD...: the turn that CMD runs offers the model the skills and the tools.
shows_plugin() {
  local name
  : >"$MODEL_LOG"
  says "Done." user "$@"
  for name in tailpost:{inbox,send,wake,setup} request_status; do
    model_saw "$name" || fail "$1 did not offer $name"
  done
}

step "it installs in Codex"
codex_configure
says "" user codex plugin marketplace add "$PLUGIN"
says "" user codex plugin add tailpost@tailpost
shows_plugin codex exec --skip-git-repo-check hello

step "it installs in Claude Code"
claude_configure
claude_plugin_install
shows_plugin claude -p hello
