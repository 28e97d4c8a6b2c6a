// An MCP client on the TypeScript SDK. For each line of input, `[method, parameters]`, it prints a line of JSON.
import { createInterface } from "node:readline";

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const client = new Client({ name: "test", version: "1" });
const requestInit = { headers: { Authorization: `Bearer ${process.env.BERM_TOKEN}` } };
await client.connect(new StreamableHTTPClientTransport(new URL(`${process.env.BERM_URL}/mcp`), { requestInit }));

for await (const line of createInterface({ input: process.stdin })) {
  /** @type {["listTools" | "callTool", any]} */
  const [method, parameters] = JSON.parse(line);
  console.log(JSON.stringify(await client[method](parameters).catch((error) => ({ thrown: error.message }))));
}
await client.close();
