#!/usr/bin/env bash
# The harness of the preset `opencode`. The prompt is on standard input.
set -euo pipefail

fail() {
  echo "$*" >&2
  exit 1
}

command -v opencode >/dev/null ||
  fail "This Environment's image has no opencode. Run 'berm image build opencode', and create an Environment" \
    "with '--image opencode'."
[[ ${ANTHROPIC_API_KEY:-}${OPENAI_API_KEY:-}${OPENCODE_MODEL:-} ]] ||
  fail "opencode has no key. Add an egress credential for Anthropic or OpenAI, and run" \
    "'berm env set NAME --env ANTHROPIC_API_KEY=added-by-berm', or the same with OPENAI_API_KEY."

export OPENCODE_DISABLE_AUTOUPDATE=1 OPENCODE_DISABLE_MODELS_FETCH=1 OPENCODE_DISABLE_LSP_DOWNLOAD=1
# Search with ripgrep. The built-in search would unpack a library of 13 MB into /tmp, and so into the checkpoints.
export OPENCODE_DISABLE_FFF=1
export OPENCODE_DB=$BERM_SESSION_DIR/opencode.db

# opencode's log and the long outputs of its tools belong to the conversation too. Setting XDG_DATA_HOME would move
# them, but also the data of every program that the agent runs.
data=${XDG_DATA_HOME:-$HOME/.local/share}/opencode
for folder in log tool-output; do
  mkdir -p "$data" "$BERM_SESSION_DIR/$folder"
  rm -rf "${data:?}/$folder"
  ln -s "$BERM_SESSION_DIR/$folder" "$data/"
done
# opencode also notes a project id in the repository, and derives the same id again when the note is gone.
trap 'rm -f "$data/log" "$data/tool-output" "$(git rev-parse --git-common-dir 2>/dev/null || echo .git)/opencode"' EXIT

# The settings hold the credentials of MCP servers, so they go in a variable and not in a file.
OPENCODE_CONFIG_CONTENT=$(
  node - <<'END'
const { ANTHROPIC_BASE_URL, BERM_MCP_CONFIG, OPENAI_BASE_URL, OPENCODE_MODEL } = process.env;
const { mcpServers } = JSON.parse(require("node:fs").readFileSync(BERM_MCP_CONFIG));
const settings = {
  model: OPENCODE_MODEL || undefined,
  // Otherwise opencode may fall back to a free model of its own service.
  disabled_providers: OPENCODE_MODEL?.startsWith("opencode/") ? undefined : ["opencode"],
  share: "disabled",
  // A snapshot copies the workspace, which berm's checkpoints already hold.
  snapshot: false,
  provider: {},
  mcp: {},
};
if (ANTHROPIC_BASE_URL) {
  // Claude Code takes this URL without /v1, and opencode needs it with /v1.
  settings.provider.anthropic = { options: { baseURL: ANTHROPIC_BASE_URL.replace(/(\/v1)?\/?$/, "/v1") } };
}
if (OPENAI_BASE_URL) {
  settings.provider.openai = { options: { baseURL: OPENAI_BASE_URL } };
}
for (const [name, { url, headers, command, args, env }] of Object.entries(mcpServers)) {
  settings.mcp[name] = url
    ? { type: "remote", url, headers, oauth: false }
    : { type: "local", command: [command, ...args], environment: env };
}
console.log(JSON.stringify(settings));
END
)
export OPENCODE_CONFIG_CONTENT

# A given title saves the request in which a model would write one.
options=(--auto --title berm)
# opencode continues a conversation only in the folder where the conversation began.
if [[ -e $BERM_SESSION_DIR/folder ]]; then
  cd "$(<"$BERM_SESSION_DIR/folder")"
  options+=(--continue)
else
  pwd >"$BERM_SESSION_DIR/folder"
fi
opencode run "${options[@]}"
