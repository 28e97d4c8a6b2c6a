// An Environment's variables, network policy, egress credentials and harness.

import { change, get } from "../../api";
import type { Environment, Variables } from "../../types";
import { Action, DeleteButton } from "../../ui/actions";
import { openDialog, splitList } from "../../ui/dialog";
import { Empty, Facts, Subheading } from "../../ui/layout";
import { type Columns, LiveTable, Table, byId } from "../../ui/table";
import { CodeName, Name } from "../../ui/text";

type Props = { environment: Environment; path: string };

const DOMAINS_HINT = "Such as example.com or *.example.com, with spaces or commas between them.";
const PRESETS = ["claude-code", "codex", "opencode"];

function VariableList({ environment, path }: Props) {
  /** The API replaces all variables at once, so this starts from the present ones. Null removes the variable. */
  async function set(name: string, value: string | null) {
    if (!/^[A-Za-z_]\w*$/.test(name))
      throw new Error("A name can have only letters, digits and underscores, and cannot begin with a digit.");
    const others = Object.entries((await get<Environment>(path)).env).filter(([other]) => other !== name);
    await change("PATCH", path, { env: Object.fromEntries(value === null ? others : [...others, [name, value]]) });
  }
  const askToSet = (name?: string, value?: string) =>
    openDialog({
      title: "Set a variable",
      text: "Anyone who can see the Environment can read it. For a key, add a credential instead.",
      fields: {
        name: { label: "Name", value: name, isReadOnly: Boolean(name) },
        value: { label: "Value", kind: "lines", value, isOptional: true },
      },
      verb: "Save",
      submit: (entered) => set(entered.name.trim(), entered.value),
    });
  const columns: Columns<[string, string]> = {
    Name: ([name]) => <CodeName text={name} />,
    Value: ([, value]) => <CodeName text={value} />,
    Actions: ([name, value]) => (
      <>
        <button onClick={() => askToSet(name, value)}>Edit</button>
        <Action work={() => set(name, null)} tone="danger">
          Remove
        </Action>
      </>
    ),
  };
  return (
    <>
      <Subheading title="Variables">
        <button onClick={() => askToSet()}>Add a variable</button>
      </Subheading>
      <Table rows={Object.entries(environment.env)} columns={columns} idOf={([name]) => name} empty="No variable." />
    </>
  );
}

function NetworkPolicy({ environment: { networkPolicy }, path }: Props) {
  const modes: [string, string][] = [
    ["allow-all", "Allow all public hosts, but block the exceptions"],
    ["block-all", "Block all hosts, but allow the exceptions"],
  ];
  const exceptions = networkPolicy.domainExceptions;
  const askToChange = () =>
    openDialog({
      title: "Change the policy",
      fields: {
        mode: { label: "Outbound traffic", choices: modes, value: networkPolicy.mode },
        domains: {
          label: "Exceptions",
          kind: "lines",
          value: exceptions.join("\n"),
          sentAs: "domainExceptions",
          isOptional: true,
          hint: DOMAINS_HINT,
        },
      },
      verb: "Save",
      submit: ({ mode, domains }) =>
        change("PUT", `${path}/network-policy`, { mode, domainExceptions: splitList(domains) }),
    });
  const facts = {
    "Outbound traffic": new Map(modes).get(networkPolicy.mode),
    Exceptions: exceptions.join(", ") || "None",
  };
  return (
    <>
      <Subheading title="Network policy">
        <button onClick={askToChange}>Change the policy</button>
      </Subheading>
      <Facts of={facts} />
    </>
  );
}

interface Credential {
  id: string;
  name: string;
  domains: string[];
  secretNames: string[];
  enabled: boolean;
}

function Credentials({ path }: { path: string }) {
  const root = `${path}/egress-credentials`;
  const askToAdd = () =>
    openDialog({
      title: "Add a credential",
      text: "berm adds this header to the HTTPS requests to these domains. The sandbox never sees its value.",
      fields: {
        name: { label: "Name" },
        domains: { label: "Domains", hint: DOMAINS_HINT },
        header: { label: "Header", value: "Authorization" },
        value: { label: "Value", kind: "password" },
      },
      verb: "Add",
      submit: ({ name, domains, header, value }) =>
        change("POST", root, { name, domains: splitList(domains), headers: { [header.trim()]: value.trim() } }),
    });
  const columns: Columns<Credential> = {
    Name: ({ name }) => <Name text={name} />,
    Domains: ({ domains }) => <Name text={domains.join(", ")} />,
    Headers: ({ secretNames }) => <Name text={secretNames.join(", ")} />,
    State: ({ enabled }) => (enabled ? "on" : "off"),
    Actions: ({ id, name, enabled }) => (
      <>
        <Action work={() => change("PATCH", `${root}/${id}`, { enabled: !enabled })}>
          {enabled ? "Turn off" : "Turn on"}
        </Action>
        <DeleteButton path={`${root}/${id}`}>
          This deletes the credential <Name text={name} />.
        </DeleteButton>
      </>
    ),
  };
  return (
    <>
      <Subheading title="Egress credentials">
        <button onClick={askToAdd}>Add a credential</button>
      </Subheading>
      <LiveTable path={root} columns={columns} idOf={byId} empty="No credential." />
    </>
  );
}

function Harness({ environment: { harness }, path }: Props) {
  function submit({ preset, command }: Variables) {
    if (preset && command.trim()) throw new Error("Choose a preset or type a command, but not both.");
    return change("PATCH", path, { harness: preset ? { preset } : command.trim() ? { command } : null });
  }
  const askToSet = () =>
    openDialog({
      title: "Set the harness",
      text: "The harness is the coding agent that gets each prompt. Leave both fields empty to remove it.",
      fields: {
        command: { label: "Command", kind: "lines", value: harness?.command, isOptional: true },
        preset: {
          label: "Or a preset",
          choices: [["", "None"], ...PRESETS.map((name): [string, string] => [name, name])],
          value: harness?.preset,
          isOptional: true,
          hint: "A preset needs its agent in the image. `berm env create --preset` sets up both.",
        },
      },
      verb: "Save",
      submit,
    });
  return (
    <>
      <Subheading title="Harness">
        <button onClick={askToSet}>Set the harness</button>
      </Subheading>
      {harness ? (
        <pre class="card" tabIndex={0}>
          {harness.command ?? `The preset ${harness.preset}`}
        </pre>
      ) : (
        <Empty>No harness.</Empty>
      )}
    </>
  );
}

export function Settings({ environment }: { environment: Environment }) {
  const path = `/v1/environments/${environment.id}`;
  return (
    <>
      <VariableList environment={environment} path={path} />
      <NetworkPolicy environment={environment} path={path} />
      <Credentials path={path} />
      <Harness environment={environment} path={path} />
    </>
  );
}
