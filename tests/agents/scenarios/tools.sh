#!/usr/bin/env bash
# The official MCP TypeScript client lists and calls every tool.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../agents.sh"

apply dev agents add asker
apply dev agents add worker
says delivered tp laptop send dev/worker "hello from afar"

step "every tool does its work"
says "called all" user node "$AGENTS/tools.js"

step "the reply reaches the other machine"
wait_until 10 prints "hello yourself" texts laptop
