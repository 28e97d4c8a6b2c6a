import { change, download, get, getText } from "../api";
import type { PageProps } from "../routing";
import { StreamedOutput } from "../terminal/output";
import type { Environment, Run } from "../types";
import { Action, CommandBox } from "../ui/actions";
import { Empty, Facts, Heading, Subheading } from "../ui/layout";
import { Live, useLive } from "../ui/live";
import { Patch } from "../ui/patch";
import { Problem } from "../ui/problem";
import { type Columns, LiveTable, Table, byId } from "../ui/table";
import { Badge, CodeName, Link, Name, Outcome, Time, duration, go } from "../ui/text";

const MAX_LISTED_FILES = 500;

export const RunOutcome = ({ run }: { run: Run }) => (
  <Outcome status={run.status} exitCode={run.exitCode} cause={run.error?.code} />
);

export const RunLink = ({ run }: { run: Run }) => (
  <Link to={["runs", run.id]}>
    <CodeName text={run.command ?? run.prompt} />
  </Link>
);

const COLUMNS: Columns<Run> = {
  Command: (run) => <RunLink run={run} />,
  Status: (run) => <RunOutcome run={run} />,
  "Files changed": (run) => run.diff?.files.length,
  Took: duration,
  Created: (run) => <Time at={run.createdAt} />,
};

/** Starts a Run, and goes to its page. */
export async function startRun(environmentId: string, request: object) {
  go("runs", (await change<Run>("POST", `/v1/environments/${environmentId}/runs`, request)).id);
}

export const Runs = ({ environmentId }: { environmentId: string }) => (
  <>
    <CommandBox label="A command for Bash" verb="Run" send={(command) => startRun(environmentId, { command })} />
    <LiveTable path={`/v1/environments/${environmentId}/runs`} columns={COLUMNS} idOf={byId} empty="No Run yet." />
  </>
);

export const RunOutput = ({ id, title }: { id: string; title: string }) => (
  <>
    <Subheading title={title}>
      <Action work={() => download(`/v1/runs/${id}/output`, `${id}.txt`)}>Download</Action>
    </Subheading>
    <StreamedOutput url={`/v1/runs/${id}/output?follow=true`} label={title} />
  </>
);

export function RunChanges({ run: { id, diff, finishedAt } }: { run: Run }) {
  const path = `/v1/runs/${id}/diff`;
  const hasChanges = diff && (diff.files.length > 0 || diff.truncated);
  return (
    <>
      <Subheading title="Changes">
        {hasChanges && <Action work={() => download(path, `${id}.patch`)}>Download the patch</Action>}
      </Subheading>
      {!diff && <Empty>{finishedAt ? "The Run has no diff." : "They are known once the Run has ended."}</Empty>}
      {diff && (
        <div class="changes" tabIndex={0}>
          <Table
            rows={diff.files.slice(0, MAX_LISTED_FILES)}
            columns={{ File: (file) => <CodeName text={file.path} />, Change: (file) => <Badge word={file.change} /> }}
            idOf={(file) => file.path}
            empty="No file in /workspace changed."
          />
        </div>
      )}
      {diff && (diff.truncated || diff.files.length > MAX_LISTED_FILES) && (
        <p class="faint">More files changed than are listed.</p>
      )}
      {hasChanges && (
        <Live source={path} load={() => getText(path)} seconds={0}>
          {(text) => <Patch text={text} />}
        </Live>
      )}
    </>
  );
}

/** The Run of a batch's task outlives its Environment. */
function EnvironmentLink({ id }: { id: string }) {
  const { data } = useLive(id, () => get<Environment>(`/v1/environments/${id}`), 0);
  if (!data) return null;
  return (
    <>
      <Link to={["environments", id]}>
        <Name text={data.name} />
      </Link>
      <span class="faint">/</span>
    </>
  );
}

function RunDetails({ run }: { run: Run }) {
  const { id, environmentId, sessionId, checkpoint } = run;
  const title = (
    <>
      <EnvironmentLink id={environmentId} /> Run <RunOutcome run={run} />
    </>
  );
  const facts = {
    Id: <code>{id}</code>,
    Created: <Time at={run.createdAt} />,
    Took: duration(run),
    Checkpoint: checkpoint.snapshotId ? (
      <Link to={["environments", environmentId, "history"]}>
        <code>{checkpoint.snapshotId}</code>
      </Link>
    ) : (
      <Badge word={checkpoint.status} />
    ),
    Session: sessionId && <code>{sessionId}</code>,
    Job: (
      <Link to={["jobs", run.jobId]}>
        <code>{run.jobId}</code>
      </Link>
    ),
  };
  return (
    <>
      <Heading title={title}>
        {!run.finishedAt && (
          <Action work={() => change("POST", `/v1/runs/${id}/cancel`)} tone="danger">
            Cancel
          </Action>
        )}
      </Heading>
      <Problem failure={run.error} />
      <Facts of={facts} />
      <Subheading title={run.command ? "Command" : "Prompt"} />
      <pre class="card" tabIndex={0}>
        {run.command ?? run.prompt}
      </pre>
      <RunOutput id={id} title="Output" />
      {sessionId && (
        <CommandBox label="A reply" verb="Send" send={(prompt) => startRun(environmentId, { prompt, sessionId })} />
      )}
      <RunChanges run={run} />
    </>
  );
}

export const RunPage = ({ id }: PageProps) => (
  <Live source={id} load={() => get<Run>(`/v1/runs/${id}`)} seconds={1}>
    {(run) => <RunDetails run={run} />}
  </Live>
);
