#!/usr/bin/env bash
# The harness of the preset `claude-code`. The prompt is on standard input.
set -euo pipefail

fail() {
  echo "$*" >&2
  exit 1
}

command -v claude >/dev/null ||
  fail "This Environment's image has no Claude Code. Run 'berm image build claude-code', and create an Environment" \
    "with '--image claude-code'."
[[ ${ANTHROPIC_API_KEY:-} ]] ||
  fail "Claude Code has no key. Add an egress credential that sends the key as the header x-api-key, and run" \
    "'berm env set NAME --env ANTHROPIC_API_KEY=added-by-berm'."

export CLAUDE_CONFIG_DIR=$BERM_SESSION_DIR/claude
export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 DISABLE_TELEMETRY=1 DISABLE_ERROR_REPORTING=1 DISABLE_AUTOUPDATER=1

# Claude Code logs what MCP servers print, outside the Session's folder.
trap 'rm -rf "${XDG_CACHE_HOME:-$HOME/.cache}/claude-cli-nodejs"' EXIT

options=(--print --dangerously-skip-permissions --mcp-config "$BERM_MCP_CONFIG")
# Unlike --continue, --resume also finds a conversation that began in another working folder.
conversations=("$CLAUDE_CONFIG_DIR"/projects/*/*.jsonl)
if [[ -e ${conversations[0]} ]]; then
  options+=(--resume "$(basename "${conversations[0]}" .jsonl)")
fi
claude "${options[@]}"
