#!/usr/bin/env bash
# The harness of the preset `codex`. The prompt is on standard input.
set -euo pipefail

fail() {
  echo "$*" >&2
  exit 1
}

command -v codex >/dev/null ||
  fail "This Environment's image has no Codex. Run 'berm image build codex', and create an Environment" \
    "with '--image codex'."
[[ ${OPENAI_API_KEY:-} ]] ||
  fail "Codex has no key. Add an egress credential that sends the header 'Authorization: Bearer KEY', and run" \
    "'berm env set NAME --env OPENAI_API_KEY=added-by-berm'."

export CODEX_HOME=$BERM_SESSION_DIR/codex
mkdir -p "$CODEX_HOME"

# Writes Codex's settings. The file is checkpointed, so it only names a variable for each credential of an MCP server.
# The script prints the commands that export those variables.
exports=$(
  node - <<'END'
const fs = require("node:fs");
const { BERM_MCP_CONFIG, CODEX_HOME, OPENAI_BASE_URL } = process.env;
const toml = JSON.stringify;
const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

let count = 0;
function exportCredential(value) {
  const variable = `BERM_MCP_SECRET_${count++}`;
  console.log(`export ${variable}=${shellWord(value)}`);
  return variable;
}

let settings = `
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
# Apps and plugins fetch catalogs, and a shell snapshot would write every variable to a file.
features = { apps = false, plugins = false, shell_snapshot = false }
# By default, Codex starts without the MCP servers that are not ready almost at once.
mcp_optional_startup_grace_ms = 30000
model_provider = "berm"

[model_providers.berm]
name = "OpenAI"
base_url = ${toml(OPENAI_BASE_URL || "https://api.openai.com/v1")}
env_key = "OPENAI_API_KEY"
`;
for (const [name, server] of Object.entries(JSON.parse(fs.readFileSync(BERM_MCP_CONFIG)).mcpServers)) {
  settings += `\n[mcp_servers.${toml(name)}]\n`;
  const secrets = Object.entries(server.headers ?? server.env);
  const credentials = secrets.map(([key, value]) => [key, exportCredential(value)]);
  if (server.url) {
    const headers = credentials.map(([header, variable]) => `${toml(header)} = ${toml(variable)}`);
    settings += `url = ${toml(server.url)}\nenv_http_headers = { ${headers.join(", ")} }\n`;
  } else {
    // Codex passes a server only the listed variables, and cannot rename them, so a shell does that.
    const renames = credentials.map(([key, variable]) => `export ${shellWord(key)}="$${variable}"; `);
    const args = ["-c", `${renames.join("")}exec "$0" "$@"`, server.command, ...server.args];
    const inherited = Object.keys(process.env).concat(credentials.map(([, variable]) => variable));
    settings += `command = "bash"\nargs = ${toml(args)}\nenv_vars = ${toml(inherited)}\n`;
  }
}
fs.writeFileSync(`${CODEX_HOME}/config.toml`, settings);
END
)
eval "$exports"

options=(--dangerously-bypass-approvals-and-sandbox --skip-git-repo-check)
if [[ ${CODEX_MODEL:-} ]]; then
  options+=(--model "$CODEX_MODEL")
fi
if [[ -d $CODEX_HOME/sessions ]]; then
  options+=(resume --last --all)
fi
exec codex exec "${options[@]}" -
