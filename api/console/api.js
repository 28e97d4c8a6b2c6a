// Requests to the API, under the token that this browser has signed in with.

const STORED = "berm.token";

export const token = {
  get: () => localStorage.getItem(STORED),
  /** @param {string | null} value */
  set: (value) => (value ? localStorage.setItem(STORED, value) : localStorage.removeItem(STORED)),
};

export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {number} milliseconds */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * @param {string} path
 * @param {RequestInit} options
 */
export async function send(path, options = {}) {
  const headers = { Authorization: `Bearer ${token.get()}`, ...options.headers };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  if (response.status === 401) dispatchEvent(new Event("unauthenticated"));
  throw new Refusal(
    response.status,
    [error?.message ?? `The answer was ${response.status}.`, error?.detail].join("\n").trim(),
  );
}

/**
 * @param {Response} response
 * @returns {Promise<any>}
 */
const unwrapped = (response) => response.json().then((body) => body.data ?? body);

/** @param {string} path */
export const get = (path) => send(path).then(unwrapped);

/**
 * The first `most` of a list, on either surface.
 * @param {string} path
 * @param {Record<string, string>} query
 * @returns {Promise<{rows: any[], more: boolean}>}
 */
export async function list(path, query = {}, most = 50) {
  /** @type {any[]} */
  const rows = [];
  let cursor = "";
  do {
    const limit = String(Math.min(100, most - rows.length));
    const page = await (await send(`${path}?${new URLSearchParams({ ...query, limit, cursor })}`)).json();
    rows.push(...(page.data ?? page.results));
    cursor = page.nextCursor ?? page.next_cursor;
  } while (cursor && rows.length < most);
  return { rows, more: Boolean(cursor) };
}

/**
 * A request that gets no answer is sent again with the same key, so it has one effect.
 * @param {string} method
 * @param {string} path
 * @param {object} body
 */
export async function change(method, path, body = {}) {
  // `randomUUID` is missing on a page that is served without TLS.
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const headers = { "Idempotency-Key": key, "Content-Type": "application/json" };
  for (let tries = 1; ; tries++) {
    try {
      return await send(path, { method, headers, body: JSON.stringify(body) }).then(unwrapped);
    } catch (error) {
      if (error instanceof Refusal) throw error;
      if (tries === 5)
        throw new Error("berm did not answer. Jobs shows whether it took the request.", { cause: error });
      await sleep(500 * tries);
    }
  }
}
