// @ts-check
import { appendFile, readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { extname, join, normalize } from "node:path";

/** @type {Record<string, string>} */
const types = { ".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml" };

// Only the files in $BERM_DATA outlast a deploy. Keep databases and uploads there.
const likesFile = join(process.env.BERM_DATA ?? tmpdir(), "likes");

/** An example of lasting data: `POST /likes` adds a like, and `GET /likes` counts them. */
async function countLikes(/** @type {boolean} */ add) {
  if (add) await appendFile(likesFile, "+");
  return (await readFile(likesFile, "utf8").catch(() => "")).length;
}

createServer(async (request, response) => {
  try {
    if (request.url === "/likes") {
      response.end(`${await countLikes(request.method === "POST")}\n`);
      return;
    }
    const path = normalize(decodeURIComponent(new URL(request.url ?? "/", "http://app").pathname));
    const file = join("public", path.endsWith("/") ? `${path}index.html` : path);
    const content = await readFile(file);
    response.writeHead(200, { "Content-Type": types[extname(file)] ?? "application/octet-stream" }).end(content);
  } catch {
    response.writeHead(404).end("Not found\n");
  }
}).listen(Number(process.env.PORT ?? 3000));
