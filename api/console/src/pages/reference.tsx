// The API's reference, drawn from its OpenAPI document.

import { createContext } from "preact";
import { useContext, useState } from "preact/hooks";

import { get } from "../api";
import { Empty, Heading } from "../ui/layout";
import { Live } from "../ui/live";
import { Search } from "../ui/table";
import { Badge, prose } from "../ui/text";

interface Schema {
  $ref?: string;
  oneOf?: Schema[];
  type?: string | string[];
  format?: string;
  description?: string;
  items?: Schema;
  properties?: Record<string, Schema>;
  required?: string[];
  enum?: string[];
  default?: unknown;
  minimum?: number;
  maximum?: number;
  minLength?: number;
  maxLength?: number;
  maxItems?: number;
}

interface Body {
  description?: string;
  content?: Record<string, { schema?: Schema }>;
}

interface Operation {
  summary: string;
  tags: string[];
  parameters?: { name: string; in: string; schema: Schema; required?: boolean; description?: string }[];
  requestBody?: Body;
  responses: Record<string, Body>;
}

type Schemas = Record<string, Schema>;

interface Document {
  paths: Record<string, Record<string, Operation>>;
  components: { schemas: Schemas };
}

const NamedSchemas = createContext<Schemas>({});

/** A schema with its reference followed, and an alternative of null taken out. */
function resolve(named: Schemas, { $ref, oneOf, ...own }: Schema = {}): Schema {
  const inner = $ref ? named[$ref.split("/").at(-1) ?? ""] : oneOf?.find((choice) => choice.type !== "null");
  return inner ? { ...resolve(named, inner), ...own } : own;
}

function typeOf(named: Schemas, schema: Schema): string {
  const type = [schema.type ?? "any"].flat().find((name) => name !== "null") ?? "null";
  if (type === "array") return `list of ${typeOf(named, resolve(named, schema.items))}`;
  return { binary: "bytes", "date-time": "time" }[schema.format ?? ""] ?? type;
}

function limitsOf(schema: Schema) {
  const least = schema.minimum ?? schema.minLength;
  const most = schema.maximum ?? schema.maxLength ?? schema.maxItems;
  const range = most != null && `${least ?? "up"} to ${most}${schema.maxLength ? " characters" : ""}`;
  const parts = [schema.enum?.join(", "), range, schema.default != null && `default ${schema.default}`];
  return parts.filter(Boolean).join("; ");
}

function Field(props: { label: string; schema: Schema; isRequired?: boolean; description?: string }) {
  const named = useContext(NamedSchemas);
  const schema = resolve(named, props.schema);
  return (
    <li>
      <b>
        <code>{props.label}</code>
      </b>
      {props.isRequired && <Badge word="required" />}
      <span class="faint">{[typeOf(named, schema), limitsOf(schema)].filter(Boolean).join(": ")}</span>
      <div>{prose(props.description ?? schema.description)}</div>
      <Fields of={schema} />
    </li>
  );
}

function Fields({ of, isInput }: { of?: Schema; isInput?: boolean }) {
  const named = useContext(NamedSchemas);
  const { properties, required } = resolve(named, resolve(named, of).items ?? of);
  if (!properties) return null;
  return (
    <ul class="fields">
      {Object.entries(properties).map(([label, schema]) => (
        <Field label={label} schema={schema} isRequired={isInput && required?.includes(label)} />
      ))}
    </ul>
  );
}

const contentOf = (body: Body, isInput: boolean) =>
  Object.entries(body.content ?? {}).map(([mediaType, { schema }]) => (
    <>
      <p class="faint">{mediaType}</p>
      <Fields of={schema} isInput={isInput} />
    </>
  ));

const OperationDetails = ({ parameters = [], requestBody, responses }: Operation) => (
  <div>
    {parameters.length > 0 && <h3>Parameters</h3>}
    <ul class="fields">
      {parameters.map(({ name, in: place, schema, required, description }) => (
        <Field label={`${name} (${place})`} schema={schema} isRequired={required} description={description} />
      ))}
    </ul>
    {requestBody && [<h3>Body</h3>, contentOf(requestBody, true)]}
    {Object.entries(responses).map(([status, response], index) => (
      <details open={index === 0}>
        <summary>
          <b>{status === "default" ? "Any other status" : status}</b>
          <span>{prose(response.description)}</span>
        </summary>
        {contentOf(response, false)}
      </details>
    ))}
  </div>
);

function Route({ method, path, operation }: { method: string; path: string; operation: Operation }) {
  const [wasOpened, setOpened] = useState(false);
  return (
    <details onToggle={() => setOpened(true)}>
      <summary>
        <span class={`method ${method}`}>{method.toUpperCase()}</span>
        <code>{path}</code>
        <span class="faint">{prose(operation.summary)}</span>
      </summary>
      {wasOpened && <OperationDetails {...operation} />}
    </details>
  );
}

function Routes({ paths, search }: Pick<Document, "paths"> & { search: string }) {
  const words = search.toLowerCase().split(/\s+/);
  const routes = Object.entries(paths)
    .flatMap(([path, methods]) => Object.entries(methods).map(([method, operation]) => ({ method, path, operation })))
    .filter(({ method, path, operation }) =>
      words.every((word) => `${method} ${path} ${operation.summary}`.toLowerCase().includes(word)),
    );
  const tags = [...new Set(routes.map((route) => route.operation.tags[0]))];
  return (
    <div class="reference">
      {routes.length === 0 && <Empty>No route has that text.</Empty>}
      {tags.map((tag) => (
        <div key={tag}>
          <h2>{tag}</h2>
          <div class="card">
            {routes
              .filter((route) => route.operation.tags[0] === tag)
              .map((route) => (
                <Route key={route.method + route.path} {...route} />
              ))}
          </div>
        </div>
      ))}
    </div>
  );
}

export function ReferencePage() {
  const [search, setSearch] = useState("");
  return (
    <>
      <Heading title="API">
        <Search label="Find a route" onSearch={setSearch} />
      </Heading>
      <p>
        Send <code>Authorization: Bearer TOKEN</code>. Clients can be generated from{" "}
        <a href="/openapi.json">/openapi.json</a>, and agents can use MCP at <code>/mcp</code>.
      </p>
      <Live source="document" load={() => get<Document>("/openapi.json")} seconds={0}>
        {({ paths, components }) => (
          <NamedSchemas.Provider value={components.schemas}>
            <Routes paths={paths} search={search} />
          </NamedSchemas.Provider>
        )}
      </Live>
    </>
  );
}
