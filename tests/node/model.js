// A mock model for coding agents. It streams Anthropic's Messages API and OpenAI's Responses API over HTTPS, serves
// `tool-server.js` at /mcp, and logs the key of each request to the model.
//
// Usage: node model.js ADDRESS CERTIFICATE_FILE KEY_FILE
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:https";
import { text as readText } from "node:stream/consumers";

import { respond } from "./tool-server.js";

/** @typedef {{ name: string, tools?: Tool[] }} Tool */
/** @typedef {{ prompts: string[], toolResult?: string, tools: string[] }} Conversation */
/** @typedef {{ text: string } | { tool: string, input: string } | { refusal: string }} Turn */
/** @typedef {{ type: string } & Record<string, unknown>} StreamEvent */

/** The prompts that the model understands. Agents surround a prompt with text of their own, which never matches. */
const PROMPT = /Write (\w+) to the file (\w+)\.|Run `(.+)`\.|Call the server (\w+)\.|Repeat my prompts\.|Refuse this\./;

/**
 * Chooses the model's next turn. A tool's result becomes the answer, cut to the part between `<<` and `>>`.
 * @param {Conversation} conversation
 * @returns {Turn}
 */
function decide({ prompts, toolResult, tools }) {
  const understood = prompts.map((prompt) => PROMPT.exec(prompt)).filter((match) => match !== null);
  const [prompt, content, file, script, server] = understood.at(-1) ?? [];
  // A request without tools is the agent's own, such as for a title.
  if (!prompt || tools.length === 0) return { text: "Nothing to do." };
  if (toolResult !== undefined) return { text: /<<(.*?)>>/.exec(toolResult)?.[1] ?? `Unexpected: ${toolResult}` };
  if (prompt === "Refuse this.") return { refusal: "The model refuses." };
  if (prompt === "Repeat my prompts.") return { text: understood.map(([said]) => said).join(" ") };

  const command = `echo "<<$(${script ?? `echo ${content} >${file} && echo Done.`})>>"`;
  const wanted = server ? new RegExp(`${server}.*reveal`) : /^(bash|exec_command)$/i;
  // Codex offers a single tool, which takes JavaScript that calls the others.
  if (tools.includes("exec")) {
    const input = JSON.stringify(server ? {} : { cmd: command });
    const code = `text(await tools[ALL_TOOLS.find(({ name }) => ${wanted}.test(name)).name](${input}))`;
    return { tool: "exec", input: code };
  }
  const tool = tools.find((name) => wanted.test(name));
  if (!tool) return { refusal: `The agent offers no tool like ${wanted}.` };
  return { tool, input: JSON.stringify(server ? {} : { command, description: "Run a command" }) };
}

/**
 * The texts in a message's content, which is a string or a list of parts.
 * @param {string | { text?: string }[]} content
 */
function texts(content) {
  return typeof content === "string" ? [content] : content.flatMap(({ text }) => text ?? []);
}

/**
 * The names of the tools, including those inside a namespace.
 * @param {Tool[]} tools
 */
function toolNames(tools) {
  return tools.flatMap((tool) => tool.tools ?? tool).map(({ name }) => name);
}

const anthropic = {
  /**
   * @param {{ messages: { role: string, content: any }[], tools?: Tool[] }} body
   * @returns {Conversation}
   */
  read({ messages, tools = [] }) {
    const contents = messages.filter(({ role }) => role === "user").map(({ content }) => content);
    const lastPart = [contents.at(-1)].flat().findLast((part) => part.type === "tool_result" || PROMPT.test(part.text));
    const toolResult = lastPart?.type === "tool_result" ? texts(lastPart.content).join("") : undefined;
    return { prompts: contents.flatMap(texts), toolResult, tools: toolNames(tools) };
  },

  /**
   * @param {Exclude<Turn, { refusal: string }>} turn
   * @param {string} model
   * @returns {StreamEvent[]}
   */
  stream(turn, model) {
    const usage = { input_tokens: 1, output_tokens: 1 };
    const message = { id: `msg_${randomUUID()}`, type: "message", role: "assistant", model, content: [], usage };
    const [block, delta] =
      "text" in turn
        ? [
            { type: "text", text: "" },
            { type: "text_delta", text: turn.text },
          ]
        : [
            { type: "tool_use", id: `toolu_${randomUUID()}`, name: turn.tool, input: {} },
            { type: "input_json_delta", partial_json: turn.input },
          ];
    return [
      { type: "message_start", message },
      { type: "content_block_start", index: 0, content_block: block },
      { type: "content_block_delta", index: 0, delta },
      { type: "content_block_stop", index: 0 },
      { type: "message_delta", delta: { stop_reason: "text" in turn ? "end_turn" : "tool_use" }, usage },
      { type: "message_stop" },
    ];
  },
};

const openai = {
  /**
   * @param {{ input: any[], tools?: Tool[] }} body
   * @returns {Conversation}
   */
  read({ input, tools = [] }) {
    const last = input.findLast((item) => item.role === "user" || item.output !== undefined);
    return {
      prompts: input.filter(({ role }) => role === "user").flatMap(({ content }) => texts(content)),
      toolResult: last.output === undefined ? undefined : texts(last.output).join(""),
      tools: toolNames([...tools, ...input.flatMap((item) => item.tools ?? [])]),
    };
  },

  /**
   * @param {Exclude<Turn, { refusal: string }>} turn
   * @param {string} model
   * @returns {StreamEvent[]}
   */
  stream(turn, model) {
    const id = randomUUID();
    const response = { id: `resp_${id}`, created_at: 0, model };
    const usage = { input_tokens: 1, output_tokens: 1, total_tokens: 2 };
    let item;
    if ("text" in turn) {
      item = { type: "message", id, role: "assistant", content: [{ type: "output_text", text: turn.text }] };
    } else if (turn.tool === "exec") {
      item = { type: "custom_tool_call", id, call_id: id, name: turn.tool, input: turn.input };
    } else {
      item = { type: "function_call", id, call_id: id, name: turn.tool, arguments: turn.input };
    }
    return [
      { type: "response.created", response },
      { type: "response.output_item.added", output_index: 0, item: { ...item, content: [] } },
      ...("text" in turn ? [{ type: "response.output_text.delta", item_id: item.id, delta: turn.text }] : []),
      { type: "response.output_item.done", output_index: 0, item: { ...item, status: "completed" } },
      { type: "response.completed", response: { ...response, usage } },
    ];
  },
};

/** @type {Record<string, typeof anthropic | typeof openai>} */
const providers = { "/v1/messages": anthropic, "/v1/responses": openai };

/**
 * @param {import("node:http").IncomingMessage} request
 * @param {import("node:http").ServerResponse} response
 */
async function serve(request, response) {
  /** @type {(status: number, body: object) => unknown} */
  const sendJson = (status, body) =>
    response.writeHead(status, { "Content-Type": "application/json" }).end(JSON.stringify(body));
  const { headers, method, url = "" } = request;
  const path = url.split("?")[0];
  const provider = providers[path];
  if (method !== "POST" || !(provider || path === "/mcp")) return response.writeHead(path === "/mcp" ? 405 : 404).end();

  const body = JSON.parse(await readText(request));
  if (!provider) {
    const answer = respond(body, String(headers["x-tool-key"]));
    return answer ? sendJson(200, answer) : response.writeHead(202).end();
  }

  const key = provider === anthropic ? headers["x-api-key"] : headers.authorization;
  console.log(JSON.stringify({ path, key, model: body.model }));
  const turn = decide(provider.read(body));
  if ("refusal" in turn) {
    return sendJson(400, { type: "error", error: { type: "invalid_request_error", message: turn.refusal } });
  }
  response.writeHead(200, { "Content-Type": "text/event-stream" });
  for (const event of provider.stream(turn, body.model)) {
    response.write(`event: ${event.type}\ndata: ${JSON.stringify(event)}\n\n`);
  }
  response.end();
}

const [address, certificateFile, keyFile] = process.argv.slice(2);
const server = createServer({ cert: readFileSync(certificateFile), key: readFileSync(keyFile) }, serve);
server.listen(0, address, () => {
  const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
  console.log(`listening on port ${port}`);
});
