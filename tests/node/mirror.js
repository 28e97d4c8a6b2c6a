// An App's server for tests. It tells what it is asked, and what it has.
import { createHash } from "node:crypto";
import {
  appendFileSync,
  chmodSync,
  copyFileSync,
  existsSync,
  mkdirSync,
  readFileSync,
  truncateSync,
  writeFileSync,
} from "node:fs";
import { createServer } from "node:http";

const version = existsSync("version") ? readFileSync("version", "utf8") : "";
const instance = Math.random();

/** @typedef {import("node:http").RequestListener} Handler */

/** @type {Record<string, Handler>} */
const handlers = {
  "/count": (_, response) => {
    const file = `${process.env.BERM_DATA}/count`;
    appendFileSync(file, "+");
    // Only the owner may do this.
    chmodSync(file, 0o600);
    response.end(JSON.stringify({ version, count: readFileSync(file).length }));
  },
  "/count-at-exit": (_, response) => {
    process.once("SIGTERM", () => {
      appendFileSync(`${process.env.BERM_DATA}/count`, "+");
      process.exit(0);
    });
    response.end();
  },
  "/overfill": (_, response) => {
    writeFileSync(`${process.env.BERM_DATA}/sparse`, "");
    truncateSync(`${process.env.BERM_DATA}/sparse`, 2 ** 31);
    response.end();
  },
  "/echo": (request, response) => request.pipe(response),
  "/exit": () => process.exit(1),
  "/hold": (_, response) => {
    response.write("begun\n");
    const timer = setInterval(() => existsSync("go") && response.end("ended\n"), 50);
    response.on("close", () => clearInterval(timer));
  },
  "/refuse": (request, response) => {
    response.writeHead(413, { "Content-Length": 0 }).end(() => request.socket.destroy());
  },
  "/slow": (_, response) => setTimeout(() => response.end(version), 300),
  "/touch": (_, response) => {
    appendFileSync("touched", "+");
    response.end();
  },
  "/write": (_, response) => {
    appendFileSync("version", "+");
    copyFileSync("berm.toml", "copy");
    mkdirSync("made");
    writeFileSync("made/open", "");
    writeFileSync("private", "", { mode: 0o600 });
    try {
      writeFileSync("/etc/forbidden", "");
    } catch {
      response.end("confined");
    }
  },
};

/** @type {Handler} */
const describe = ({ method, url, headers }, response) => {
  response.statusCode = version === "unwell" ? 500 : 200;
  response.setHeader("Set-Cookie", ["own=1; Domain=localhost; Path=/", "berm_preview=forged"]);
  response.end(JSON.stringify({ method, url, headers, version, instance, env: process.env, user: process.getuid?.() }));
};

// This version damages the data, and never serves.
if (version === "vandal") {
  writeFileSync(`${process.env.BERM_DATA}/count`, "");
  process.exit(1);
}

createServer((request, response) => (handlers[request.url ?? ""] ?? describe)(request, response))
  .on("upgrade", ({ headers }, socket) => {
    const accept = createHash("sha1").update(`${headers["sec-websocket-key"]}258EAFA5-E914-47DA-95CA-C5AB0DC85B11`);
    const lines = [
      "HTTP/1.1 101 Switching Protocols",
      "Connection: Upgrade",
      "Upgrade: websocket",
      `Sec-WebSocket-Accept: ${accept.digest("base64")}`,
      `Sec-WebSocket-Protocol: ${headers["sec-websocket-protocol"]}`,
    ];
    socket.write(`${lines.join("\r\n")}\r\n\r\n`);
    // Whatever comes is answered by a text frame with the Host.
    const host = Buffer.from(headers.host ?? "");
    socket.on("data", () => socket.write(Buffer.concat([Buffer.from([0x81, host.length]), host])));
    socket.on("error", () => {});
  })
  .listen(Number(process.env.PORT), "localhost", () => console.log(`serving ${version} with ${process.env.KEY}`));
