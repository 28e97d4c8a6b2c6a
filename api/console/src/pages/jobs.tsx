import { useState } from "preact/hooks";

import { change, get } from "../api";
import type { PageProps } from "../routing";
import type { Command, Job, Run, Variables } from "../types";
import { Action } from "../ui/actions";
import { Facts, Heading, Subheading } from "../ui/layout";
import { Live } from "../ui/live";
import { Problem } from "../ui/problem";
import { ResourceName } from "../ui/resource-name";
import { type Columns, Filter, LiveTable, byId } from "../ui/table";
import { Badge, Link, Name, Outcome, Time, duration, inWords } from "../ui/text";
import { RunLink, RunOutcome } from "./runs";

const STATUSES = ["queued", "running", "succeeded", "failed", "cancelled", "interrupted"];
/** A job's status says whether berm could carry it out, whatever the exit code of its command. */
const STATUS_LABELS = { succeeded: "carried out, with any exit code", failed: "could not be carried out" };

const runOf = (job: Job) => (job.kind === "run" ? (job.result as Run | null) : null);

export const commandOf = (job: Job) => (job.kind === "command" ? (job.result as Command | null) : null);

/** The job of a Run or a command succeeds whatever the exit code, so this shows how the command has ended. */
export function JobOutcome({ job }: { job: Job }) {
  const run = runOf(job);
  const command = commandOf(job);
  if (run) return <RunOutcome run={run} />;
  if (command) return <Outcome status={command.status} exitCode={command.exit_code} cause={command.error?.code} />;
  return (
    <>
      <Badge word={job.status} /> {job.waitingFor && <span class="faint">waits for: {inWords(job.waitingFor)}</span>}
    </>
  );
}

export const CancelButton = ({ job }: { job: Job }) =>
  job.finishedAt ? null : (
    <Action work={() => change("POST", `/v1/jobs/${job.id}/cancel`)} tone="danger">
      Cancel
    </Action>
  );

function owner({ appId, environmentId }: Job) {
  const id = appId ?? environmentId;
  return (
    id && (
      <Link to={[appId ? "apps" : "environments", id]}>
        <ResourceName kind={appId ? "app" : "environment"} id={id} />
      </Link>
    )
  );
}

/** A job carries its Run only once it has ended. */
function runLink(job: Job) {
  const ended = runOf(job);
  if (ended) return <RunLink run={ended} />;
  if (!job.runId || job.finishedAt) return null;
  return (
    <Live source={job.runId} load={() => get<Run>(`/v1/runs/${job.runId}`)} seconds={0}>
      {(run) => <RunLink run={run} />}
    </Live>
  );
}

const detail = (job: Job) => runLink(job) ?? (job.error && <Name text={job.error.message} />);

const COLUMNS: Columns<Job> = {
  Job: (job) => <Link to={["jobs", job.id]}>{inWords(job.kind)}</Link>,
  Outcome: (job) => <JobOutcome job={job} />,
  "Command or error": detail,
  Of: owner,
  Created: (job) => <Time at={job.createdAt} />,
  Took: duration,
};

export function Jobs({ query }: { query?: Variables }) {
  const [status, setStatus] = useState("");
  return (
    <>
      <p>
        <Filter label="status" choices={STATUSES} labels={STATUS_LABELS} onChoose={setStatus} />
      </p>
      <LiveTable path="/v1/jobs" query={{ ...query, status }} columns={COLUMNS} idOf={byId} empty="No such job." />
    </>
  );
}

export const JobsPage = () => (
  <>
    <Heading title="Jobs" />
    <Jobs />
  </>
);

function JobDetails({ job }: { job: Job }) {
  const title = (
    <>
      Job: {inWords(job.kind)} <JobOutcome job={job} />
    </>
  );
  const facts = {
    Id: <code>{job.id}</code>,
    Of: owner(job),
    Run: runLink(job),
    Worker: job.workerId && <code>{job.workerId}</code>,
    Attempts: job.attempts,
    Created: <Time at={job.createdAt} />,
    Took: duration(job),
  };
  return (
    <>
      <Heading title={title}>
        <CancelButton job={job} />
      </Heading>
      <Problem failure={job.error} />
      <Facts of={facts} />
      {job.result != null && (
        <>
          <Subheading title="Result" />
          <pre class="card" tabIndex={0}>
            {JSON.stringify(job.result, null, 2)}
          </pre>
        </>
      )}
    </>
  );
}

export const JobPage = ({ id }: PageProps) => (
  <Live source={id} load={() => get<Job>(`/v1/jobs/${id}`)}>
    {(job) => <JobDetails job={job} />}
  </Live>
);
