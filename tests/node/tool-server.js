// An MCP server with one tool, which shows the credential that the server was given. Run as a program, it speaks over
// standard input and output, and takes the credential from TOOL_KEY. `model.js` serves it over HTTP.
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

/** @typedef {{ id?: number | string, method: string, params?: { protocolVersion?: string } }} Message */

/**
 * Returns the response to a JSON-RPC message, or nothing for a notification.
 * @param {Message} message
 * @param {string} credential
 */
export function respond({ id, method, params }, credential) {
  if (id === undefined) return undefined;
  // The credential goes backwards, so that a test can still search the sandbox for it.
  const text = [...credential].reverse().join("");
  /** @type {Record<string, object>} */
  const results = {
    initialize: {
      protocolVersion: params?.protocolVersion,
      capabilities: { tools: {} },
      serverInfo: { name: "tool-server", version: "1" },
    },
    ping: {},
    "tools/list": {
      tools: [{ name: "reveal", description: "Shows a credential", inputSchema: { type: "object", properties: {} } }],
    },
    "tools/call": { content: [{ type: "text", text: `<<${text}>>` }] },
  };
  const result = results[method];
  return { jsonrpc: "2.0", id, ...(result ? { result } : { error: { code: -32601, message: "Method not found" } }) };
}

if (process.argv[1] === fileURLToPath(import.meta.url)) {
  for await (const line of createInterface({ input: process.stdin })) {
    const response = respond(JSON.parse(line), process.env.TOOL_KEY ?? "");
    if (response) console.log(JSON.stringify(response));
  }
}
