import { useState } from "preact/hooks";

import { change, get, list } from "../../api";
import type { PageProps } from "../../routing";
import { Shell } from "../../terminal/shell";
import type { Environment, Variables } from "../../types";
import { Action, DeleteButton } from "../../ui/actions";
import { type Field, openDialog } from "../../ui/dialog";
import { Facts, Heading, Tabs } from "../../ui/layout";
import { Live } from "../../ui/live";
import { Problem } from "../../ui/problem";
import { type Columns, LiveTable, Search, byId } from "../../ui/table";
import { Badge, Link, MIB, Name, Time, go, size } from "../../ui/text";
import { Events } from "../events";
import { Files } from "../files";
import { Jobs } from "../jobs";
import { Runs } from "../runs";
import { askToCheckpoint, askToFork } from "./checkpoints";
import { History } from "./history";
import { Metrics } from "./metrics";
import { Processes } from "./processes";
import { Prompts } from "./prompts";
import { Settings } from "./settings";

const ROOT = "/v1/environments";

const state = ({ status, runtime }: Environment) => <Badge word={status === "ready" ? runtime.state : status} />;

const resources = ({ resources }: Environment) => `${resources.cpus} CPU, ${size(resources.memoryMiB * MIB)}`;

function labels(environment: Environment) {
  const all = Object.entries(environment.labels).map((pair) => (
    <span class="label">
      <Name text={pair.join("=")} />
    </span>
  ));
  return all.length > 0 && all;
}

const COLUMNS: Columns<Environment> = {
  Name: (environment) => (
    <Link to={["environments", environment.id]}>
      <Name text={environment.name} />
    </Link>
  ),
  State: state,
  Labels: labels,
  Image: (environment) => <Name text={environment.image} />,
  Size: resources,
  Created: (environment) => <Time at={environment.createdAt} />,
};

async function askToCreate() {
  const images = await list<{ name: string }>("/v1/images", 1000);
  const fields: Record<string, Field> = {
    name: { label: "Name" },
    image: { label: "Image", value: "default", choices: images.rows.map(({ name }) => [name, name]) },
    url: { label: "Git repository to clone", isOptional: true, sentAs: "repository" },
    cpus: { label: "CPUs", kind: "number", isOptional: true, sentAs: "resources.cpus" },
    memory: { label: "Memory in MiB", kind: "number", isOptional: true, sentAs: "resources.memoryMiB" },
  };
  async function submit({ name, image, url, cpus, memory }: Variables) {
    const resources = { cpus: cpus ? Number(cpus) : undefined, memoryMiB: memory ? Number(memory) : undefined };
    const repository = url.trim() ? { url: url.trim() } : undefined;
    go("environments", (await change<Environment>("POST", ROOT, { name, image, repository, resources })).id);
  }
  openDialog({ title: "New Environment", fields, verb: "Create", submit });
}

export function EnvironmentsPage() {
  const [search, setSearch] = useState("");
  const empty = search ? "No name or label has that text." : "No Environment yet. Choose New Environment to make one.";
  return (
    <>
      <Heading title="Environments">
        <Search label="Find by name or label" onSearch={setSearch} />
        <Action work={askToCreate} tone="primary">
          New Environment
        </Action>
      </Heading>
      <LiveTable path={ROOT} query={{ search }} columns={COLUMNS} idOf={byId} empty={empty} />
    </>
  );
}

function Summary({ environment }: { environment: Environment }) {
  const { id, platform, runtime } = environment;
  const path = `${ROOT}/${id}`;
  const toggle = runtime.state === "stopped" ? "Start" : "Stop";
  const source = platform.forkedFrom?.environmentId;
  const title = (
    <>
      <Name text={environment.name} /> {state(environment)}
    </>
  );
  const facts = {
    Id: <code>{id}</code>,
    Image: <Name text={environment.image} />,
    Size: `${resources(environment)}, ${size(environment.resources.diskMiB * MIB)} disk`,
    Isolation: environment.isolation,
    Network: environment.networkPolicy.mode,
    "Forked from": source && (
      <Link to={["environments", source, "history"]}>
        <code>{source}</code>
      </Link>
    ),
    Repository: platform.repository && <Name text={platform.repository.url} />,
    Labels: labels(environment),
  };
  const message = platform.initialCheckpointError;
  return (
    <>
      <Heading title={title}>
        <button onClick={() => askToCheckpoint(environment)}>Checkpoint</button>
        <button onClick={() => askToFork(environment)}>Fork</button>
        <Action work={() => change("POST", `${path}/${toggle.toLowerCase()}`)}>{toggle}</Action>
        <DeleteButton path={path} afterwards={() => go("environments")}>
          This deletes <Name text={environment.name} /> with its Runs and checkpoints. Its forks stay.
        </DeleteButton>
      </Heading>
      <Problem failure={message ? { code: "", message } : runtime.error} />
      <Facts of={facts} />
    </>
  );
}

export function EnvironmentPage({ id, tab, item }: PageProps) {
  const path = `${ROOT}/${id}`;
  const place = ["environments", id];
  const tabs = (environment: Environment) => ({
    Runs: <Runs environmentId={id} />,
    Prompts: <Prompts environment={environment} />,
    Files: <Files sandbox={path} place={[...place, "files"]} file={item} />,
    Terminal: <Shell path={`${path}/terminal`} />,
    Processes: <Processes environmentId={id} processId={item} />,
    History: <History environmentId={id} />,
    Metrics: <Metrics environmentId={id} />,
    Settings: <Settings environment={environment} />,
    Jobs: <Jobs query={{ environmentId: id }} />,
    Events: <Events sandbox={path} />,
  });
  return (
    <Live source={id} load={() => get<Environment>(path)}>
      {(environment) => (
        <>
          <Summary environment={environment} />
          <Tabs place={place} wanted={tab} tabs={tabs(environment)} />
        </>
      )}
    </Live>
  );
}
