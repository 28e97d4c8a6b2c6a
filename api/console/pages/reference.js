// The API's reference, drawn from its OpenAPI document.

import { get } from "../api.js";
import { fill, html } from "../dom.js";
import { badge, code, empty, heading, problem } from "../widgets.js";

/** @typedef {import("../dom.js").Child} Child */

/** @type {any} */
let spec;

/**
 * The document's text marks code with backticks.
 * @param {string} text
 */
const prose = (text = "") => text.split("`").map((part, at) => (at % 2 ? code(part) : part));

/**
 * A schema with its reference followed, and an alternative of null taken out.
 * @param {any} schema
 * @returns {any}
 */
function resolved({ $ref, oneOf, ...own } = {}) {
  if ($ref) return { ...resolved(spec.components.schemas[$ref.split("/").pop()]), ...own };
  if (oneOf) return { ...resolved(oneOf.find((/** @type {any} */ choice) => choice.type !== "null")), ...own };
  return own;
}

/**
 * @param {any} schema
 * @returns {string}
 */
function typeOf(schema) {
  const type = [schema.type ?? "any"].flat().find((name) => name !== "null");
  return type === "array"
    ? `list of ${typeOf(resolved(schema.items))}`
    : (schema.format === "binary" && "bytes") || (schema.format === "date-time" && "time") || type;
}

/** @param {any} schema */
function limits(schema) {
  const [least, most] = [schema.minimum ?? schema.minLength, schema.maximum ?? schema.maxLength ?? schema.maxItems];
  const range = most != null && `${least == null ? "up" : least} to ${most}${schema.maxLength ? " characters" : ""}`;
  return [schema.enum?.join(", "), range, schema.default != null && `default ${schema.default}`]
    .filter(Boolean)
    .join("; ");
}

/**
 * @param {string} label
 * @param {any} given
 * @param {boolean} isRequired
 * @param {string} [description]
 * @returns {HTMLElement}
 */
function field(label, given, isRequired, description) {
  const schema = resolved(given);
  const kind = html("span", { class: "faint" }, [typeOf(schema), limits(schema)].filter(Boolean).join(": "));
  return html(
    "li",
    {},
    html("b", {}, code(label)),
    isRequired && badge("required"),
    kind,
    html("div", {}, prose(description ?? schema.description)),
    fields(schema, false),
  );
}

/**
 * @param {any} given
 * @param {boolean} isInput
 */
function fields(given, isInput) {
  const schema = resolved(resolved(given).items ?? given);
  const all = Object.entries(schema.properties ?? {});
  return (
    all.length > 0 &&
    html(
      "ul",
      { class: "fields" },
      all.map(([label, part]) => field(label, part, isInput && schema.required?.includes(label))),
    )
  );
}

/**
 * @param {any} body
 * @param {boolean} isInput
 * @returns {Child[]}
 */
function content(body, isInput) {
  return Object.entries(body.content ?? {}).flatMap(([type, { schema }]) => [
    html("p", { class: "faint" }, type),
    fields(schema, isInput),
  ]);
}

/** @param {{method: string, path: string, operation: any}} route */
function entry({ method, path, operation }) {
  const summary = html(
    "summary",
    {},
    html("span", { class: `method ${method}` }, method.toUpperCase()),
    code(path),
    html("span", { class: "faint" }, prose(operation.summary)),
  );
  const details = html("details", {}, summary);
  /** @type {any[]} */
  const parameters = operation.parameters ?? [];
  const parts = () => [
    parameters.length > 0 && html("h3", {}, "Parameters"),
    html(
      "ul",
      { class: "fields" },
      parameters.map((each) => field(`${each.name} (${each.in})`, each.schema, each.required, each.description)),
    ),
    ...(operation.requestBody ? [html("h3", {}, "Body"), ...content(operation.requestBody, true)] : []),
    ...Object.entries(operation.responses).map(([status, answer], at) =>
      html(
        "details",
        { open: at === 0 },
        html(
          "summary",
          {},
          html("b", {}, status === "default" ? "Any other status" : status),
          html("span", {}, prose(answer.description)),
        ),
        content(answer, false),
      ),
    ),
  ];
  details.addEventListener("toggle", () => details.append(html("div", {}, parts())), { once: true });
  return details;
}

export function reference() {
  const view = html("div", { class: "reference" });
  function show() {
    const words = filter.value.toLowerCase().split(/\s+/);
    const routes = Object.entries(spec?.paths ?? {})
      .flatMap(([path, item]) => Object.entries(item).map(([method, operation]) => ({ method, path, operation })))
      .filter(({ method, path, operation }) =>
        words.every((word) => `${method} ${path} ${operation.summary}`.toLowerCase().includes(word)),
      );
    const tags = [...new Set(routes.map((route) => route.operation.tags[0]))];
    const groups = tags.flatMap((tag) => [
      html("h2", {}, tag),
      html("div", { class: "card" }, routes.filter((route) => route.operation.tags[0] === tag).map(entry)),
    ]);
    fill(view, groups.length ? groups : empty("No route has that."));
  }
  const filter = html("input", {
    type: "search",
    placeholder: "Find a route",
    "aria-label": "Find a route",
    input: show,
  });
  get("/openapi.json")
    .then((loaded) => (spec = loaded))
    .then(show, (error) => fill(view, problem(error.message)));
  const intro = html(
    "p",
    {},
    "Send ",
    code("Authorization: Bearer TOKEN"),
    ". Clients can be generated from ",
    html("a", { href: "/openapi.json" }, "/openapi.json"),
    ", and agents can use MCP at ",
    code("/mcp"),
    ".",
  );
  return [heading("API", filter), intro, view];
}
