// Requests to the API, under the token that this browser has signed in with.

import type { Failure, Variables } from "./types";

const TOKEN_KEY = "berm.token";
const MAX_TRIES = 5;

export const token = {
  get: () => localStorage.getItem(TOKEN_KEY),
  set: (value: string | null) => (value ? localStorage.setItem(TOKEN_KEY, value) : localStorage.removeItem(TOKEN_KEY)),
};

/** The API has answered with an error. */
export class Refusal extends Error {
  constructor(
    readonly status: number,
    readonly failure: Failure,
  ) {
    super(failure.message);
  }
}

export const hasCode = (error: unknown, code: string) => error instanceof Refusal && error.failure.code === code;

export const sleep = (milliseconds: number) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export async function send(path: string, options: RequestInit = {}) {
  const headers = { Authorization: `Bearer ${token.get()}`, ...options.headers };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  if (response.status === 401) dispatchEvent(new Event("unauthenticated"));
  throw new Refusal(response.status, error ?? { code: "", message: `The answer was ${response.status}.` });
}

/** The routes under `/v1` put their result in `data`, and those under `/api` do not. */
export async function unwrap<T>(response: Response): Promise<T> {
  const body = await response.json();
  return body.data ?? body;
}

export const get = <T>(path: string) => send(path).then(unwrap<T>);

export const getText = (path: string) => send(path).then((response) => response.text());

export interface Page<Row> {
  rows: Row[];
  /** The cursor of the next page. */
  next: string | null;
}

export async function getPage<Row>(path: string, query: Variables): Promise<Page<Row>> {
  const given = Object.entries(query).filter(([, value]) => value !== "");
  const body = await (await send(`${path}?${new URLSearchParams(given)}`)).json();
  return { rows: body.data ?? body.results, next: body.nextCursor ?? body.next_cursor ?? null };
}

/** Reads the first `most` rows of a list. */
export async function list<Row>(path: string, most: number, query: Variables = {}): Promise<Page<Row>> {
  const rows: Row[] = [];
  let next: string | null = "";
  while (next !== null && rows.length < most) {
    const limit = String(Math.min(100, most - rows.length));
    const page: Page<Row> = await getPage(path, { ...query, limit, cursor: next });
    rows.push(...page.rows);
    next = page.next;
  }
  return { rows, next };
}

/** A request that gets no answer is sent again with the same key, so it has one effect. */
export async function sendChange(method: string, path: string, body: object, extraHeaders: Variables) {
  const isFile = body instanceof Blob;
  const headers = {
    // `randomUUID` is missing on a page that is served without TLS.
    "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-"),
    "Content-Type": isFile ? "application/octet-stream" : "application/json",
    ...extraHeaders,
  };
  for (let tries = 1; ; tries++) {
    try {
      return await send(path, { method, headers, body: isFile ? body : JSON.stringify(body) });
    } catch (error) {
      if (error instanceof Refusal) throw error;
      if (tries === MAX_TRIES) {
        throw new Error("berm did not answer. Look under Jobs to see whether it took the request.", { cause: error });
      }
      await sleep(500 * tries);
    }
  }
}

export const change = <T>(method: string, path: string, body: object = {}, headers: Variables = {}) =>
  sendChange(method, path, body, headers).then(unwrap<T>);

/** Starts a job without waiting for it, and returns the job's id. */
export async function startJob(path: string, body: object = {}) {
  return (await change<{ id: string }>("POST", path, body, { Prefer: "respond-async" })).id;
}

/** A link cannot carry the token, so the content passes through the browser's memory. */
export async function download(path: string, fileName: string) {
  const response = await send(path, { headers: { Accept: "application/octet-stream" } });
  const href = URL.createObjectURL(new Blob([await response.blob()], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
