// An Environment's processes, and links to its ports.

import { change, get } from "../../api";
import { StreamedOutput } from "../../terminal/output";
import type { Process, Variables } from "../../types";
import { Action } from "../../ui/actions";
import { openDialog } from "../../ui/dialog";
import { Subheading } from "../../ui/layout";
import { Live } from "../../ui/live";
import { Problem } from "../../ui/problem";
import { type Columns, LiveTable, byId } from "../../ui/table";
import { Badge, CodeName, Link, Name, Outcome, OutsideLink, Time } from "../../ui/text";

function askToStart(environment: string) {
  openDialog({
    title: "Start a process",
    fields: {
      command: { label: "Command", kind: "lines" },
      name: { label: "Name", isOptional: true },
      restart: { label: "Start it again after a stop, and in forks", kind: "checkbox" },
      keepAwake: { label: "Keep the Environment from pausing", kind: "checkbox" },
    },
    verb: "Start",
    submit({ command, name, restart, keepAwake }) {
      const request = { command, name: name.trim() || undefined, restart: !!restart, keepAwake: !!keepAwake };
      return change("POST", `${environment}/processes`, request);
    },
  });
}

function askForPort(environment: string) {
  async function submit({ port }: Variables) {
    const link = await change<{ url: string; expiresAt: string }>("POST", `${environment}/ports/${Number(port)}/links`);
    const text = (
      <>
        <OutsideLink href={link.url}>Open port {port}</OutsideLink>. Anyone who has this link can use it until{" "}
        <Time at={link.expiresAt} />.
      </>
    );
    openDialog({ title: "The link is ready", text });
  }
  openDialog({
    title: "Open a port",
    fields: { port: { label: "Port", kind: "number", min: 1, max: 65535 } },
    verb: "Make a link",
    submit,
  });
}

/** By exit code: what the signals of the buttons End and Kill have done. */
const SIGNAL_OUTCOMES: Record<number, string | undefined> = { 143: "ended", 137: "killed" };

function outcome({ status, exitCode, error }: Process) {
  const bySignal = exitCode !== null && !error && SIGNAL_OUTCOMES[exitCode];
  if (bySignal) return <Badge word={`${bySignal} (exit ${exitCode})`} />;
  return <Outcome status={status} exitCode={exitCode} cause={error?.code} />;
}

function signalButtons(environment: string, process: Process) {
  const signal = (signal: string) => change("POST", `${environment}/processes/${process.id}/signal`, { signal });
  return (
    (process.status === "running" || process.restart) && (
      <>
        <Action work={() => signal("TERM")}>End</Action>
        <Action work={() => signal("KILL")} tone="danger">
          Kill
        </Action>
      </>
    )
  );
}

function ProcessDetails({ environment, id }: { environment: string; id: string }) {
  const path = `${environment}/processes/${id}`;
  const title = (process: Process) => (
    <>
      <CodeName text={process.command} /> {outcome(process)}
    </>
  );
  return (
    <Live source={path} load={() => get<Process>(path)}>
      {(process) => (
        <>
          <Subheading title={title(process)}>{signalButtons(environment, process)}</Subheading>
          <Problem failure={process.error} />
          <h3>Output</h3>
          <StreamedOutput url={`${path}/output?follow=true`} label="Output" />
          <h3>Error output</h3>
          <StreamedOutput url={`${path}/output?follow=true&stream=stderr`} label="Error output" />
        </>
      )}
    </Live>
  );
}

export function Processes({ environmentId, processId }: { environmentId: string; processId?: string }) {
  const environment = `/v1/environments/${environmentId}`;
  if (processId && /^\w+$/.test(processId)) return <ProcessDetails environment={environment} id={processId} />;
  const columns: Columns<Process> = {
    Command: (process) => (
      <Link to={["environments", environmentId, "processes", process.id]}>
        <CodeName text={process.command} />
      </Link>
    ),
    Name: (process) => process.name && <Name text={process.name} />,
    Status: outcome,
    Kind: (process) => (process.restart ? "service" : "process"),
    Started: (process) => <Time at={process.startedAt} />,
    Actions: (process) => signalButtons(environment, process),
  };
  return (
    <>
      <Subheading title="Processes and ports">
        <button onClick={() => askForPort(environment)}>Open a port</button>
        <button class="primary" onClick={() => askToStart(environment)}>
          Start a process
        </button>
      </Subheading>
      <LiveTable path={`${environment}/processes`} columns={columns} idOf={byId} empty="No process yet." />
    </>
  );
}
