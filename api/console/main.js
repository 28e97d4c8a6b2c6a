// Signs in, and shows the page that the address names.

import { Refusal, get, token } from "./api.js";
import { fill, html } from "./dom.js";
import { app, apps } from "./pages/apps.js";
import { environment, environments } from "./pages/environments.js";
import { job, jobs } from "./pages/jobs.js";
import { reference } from "./pages/reference.js";
import { run } from "./pages/runs.js";
import { workers } from "./pages/workers.js";
import { code, empty, link, name, problem } from "./widgets.js";

/** @typedef {(id: string, tab?: string) => import("./dom.js").Child[]} Page */

/** @type {Map<string, {label: string, all: Page, one?: Page}>} */
const SECTIONS = new Map([
  ["environments", { label: "Environments", all: environments, one: environment }],
  ["runs", { label: "Environments", all: environments, one: run }],
  ["apps", { label: "Apps", all: apps, one: app }],
  ["jobs", { label: "Jobs", all: jobs, one: job }],
  ["workers", { label: "Workers", all: workers }],
  ["api", { label: "API", all: reference }],
]);

/** @type {{account_name: string, operator: boolean} | undefined} */
let me;

const brand = () => [html("img", { src: "/console/icon.svg", alt: "", width: 22, height: 22 }), "berm"];

/** @param {string} [cause] */
function signOut(cause) {
  me = undefined;
  const input = html("input", { type: "password", name: "token", required: true, pattern: "\\s*[!-~]+\\s*" });
  /** @param {Event} event */
  const submit = (event) => {
    event.preventDefault();
    token.set(input.value.trim());
    show();
  };
  const hint = html("p", {}, "Open the link that ", code("berm dev"), " printed, or paste a token.");
  const controls = [html("label", {}, "Token", input), html("button", { class: "primary" }, "Sign in")];
  fill(
    document.body,
    html(
      "form",
      { class: "card sign-in", submit },
      html("h1", { class: "brand" }, brand()),
      hint,
      problem(cause),
      controls,
    ),
  );
  input.focus();
}

/** @param {string} [cause] */
function forget(cause) {
  token.set(null);
  signOut(cause);
}

async function show() {
  const given = /^#token=([!-~]+)$/.exec(location.hash);
  if (given) {
    token.set(given[1]);
    me = undefined;
    history.replaceState(null, "", "#/environments");
  }
  if (!token.get()) return signOut();
  try {
    me ??= await get("/api/me");
  } catch (error) {
    return signOut(error instanceof Refusal ? error.message : "berm does not answer.");
  }
  // An id becomes part of a request's path, so a link can give it nothing but an id's characters.
  const [, section, id, tab] = /^(?:#\/?(\w+)?(?:\/(\w+))?(?:\/(\w+))?)?$/.exec(location.hash) ?? ["", "unknown"];
  const chosen = SECTIONS.get(section ?? "environments");
  const places = ["environments", "apps", "jobs", ...(me?.operator ? ["workers"] : []), "api"];
  const links = places.map((place) => link([place], SECTIONS.get(place)?.label));
  links.find((each) => each.textContent === chosen?.label)?.setAttribute("aria-current", "page");
  const account = html(
    "span",
    { class: "account" },
    name(me?.account_name ?? ""),
    html("button", { click: () => forget() }, "Sign out"),
  );
  const page = (id ? chosen?.one : chosen?.all)?.(id, tab) ?? [empty("No such page.")];
  fill(
    document.body,
    html("nav", { class: "top" }, html("span", { class: "brand" }, brand()), links, account),
    html("main", {}, page),
  );
  document.title = `${chosen?.label ?? "Not found"} · berm`;
}

addEventListener("unauthenticated", () => forget("The token is unknown, revoked or expired."));
addEventListener("hashchange", show);
show();
