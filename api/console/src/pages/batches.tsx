import { useState } from "preact/hooks";

import { change, download, get } from "../api";
import type { PageProps } from "../routing";
import type { Batch, Run, Task } from "../types";
import { Action, DeleteButton } from "../ui/actions";
import { openDialog } from "../ui/dialog";
import { Facts, Heading } from "../ui/layout";
import { Live } from "../ui/live";
import { Problem } from "../ui/problem";
import { type Columns, Filter, LiveTable, Search, byId } from "../ui/table";
import { Badge, CodeName, Link, Name, Time, duration, go } from "../ui/text";
import { RunChanges, RunOutput } from "./runs";

const ROOT = "/v1/batches";
const TASK_STATUSES = ["passed", "failed", "error", "interrupted", "cancelled", "running", "queued"];

function progress({ tasks }: Batch) {
  const total = Object.values(tasks).reduce((sum, count) => sum + count, 0);
  const counts = TASK_STATUSES.filter((status) => tasks[status]).map((status) => `${tasks[status]} ${status}`);
  return (
    <div>
      <progress aria-label="Tasks that have ended" max={total || 1} value={total - tasks.queued - tasks.running} />
      {counts.join(", ") || "No task"}
    </div>
  );
}

const environmentLink = (id: string) => (
  <Link to={["environments", id]}>
    <code>{id}</code>
  </Link>
);

const COLUMNS: Columns<Batch> = {
  Batch: ({ id, name }) => (
    <Link to={["batches", id]}>
      <Name text={name ?? id} />
    </Link>
  ),
  Status: (batch) => <Badge word={batch.status} />,
  Tasks: progress,
  Base: (batch) => environmentLink(batch.base),
  Created: (batch) => <Time at={batch.createdAt} />,
};

export function BatchesPage() {
  const [search, setSearch] = useState("");
  const empty = search ? "No name or id has that text." : "No batch yet. Start one with: berm batch";
  return (
    <>
      <Heading title="Batches">
        <Search label="Find by name or id" onSearch={setSearch} />
      </Heading>
      <LiveTable path={ROOT} query={{ search }} columns={COLUMNS} idOf={byId} empty={empty} />
    </>
  );
}

/** Without `tasks`, these apply to the whole batch. */
function askToCancel(path: string, tasks?: number[]) {
  const text = tasks ? `Task ${tasks[0]} ends now.` : "The running tasks end now, and the queued ones never start.";
  const submit = () => change("POST", `${path}/cancel`, { tasks });
  openDialog({ title: tasks ? "Cancel the task" : "Cancel the batch", text, isDangerous: true, submit });
}

function askToRetry(path: string, tasks?: number[]) {
  const subject = tasks ? `Task ${tasks[0]}` : "Each task that did not pass";
  const text = `${subject} runs again in a new fork. Its present results are dropped.`;
  openDialog({ title: "Retry", text, submit: () => change("POST", `${path}/retry`, { tasks }) });
}

function BatchSummary({ batch }: { batch: Batch }) {
  const path = `${ROOT}/${batch.id}`;
  const { status, recipe, tasks } = batch;
  const title = (
    <>
      <Name text={batch.name ?? "Batch"} /> <Badge word={status} />
    </>
  );
  const facts = {
    Tasks: progress(batch),
    Id: <code>{batch.id}</code>,
    Base: environmentLink(batch.base),
    "At once": batch.options.parallel,
    Command: recipe.command && <CodeName text={recipe.command} />,
    Check: recipe.check && <CodeName text={recipe.check} />,
  };
  const isRunning = status === "running";
  return (
    <>
      <Heading title={title}>
        {status !== "finished" && (
          <>
            <Action work={() => change("PATCH", path, { paused: isRunning })}>{isRunning ? "Pause" : "Resume"}</Action>
            <button onClick={() => askToCancel(path)}>Cancel the batch</button>
          </>
        )}
        {tasks.failed + tasks.error + tasks.interrupted + tasks.cancelled > 0 && (
          <button onClick={() => askToRetry(path)}>Retry what did not pass</button>
        )}
        <DeleteButton path={path} afterwards={() => go("batches")}>
          This ends the batch's running tasks, and deletes its results and its checkpoint. Kept forks stay.
        </DeleteButton>
      </Heading>
      <Problem failure={batch.error} />
      <Facts of={facts} />
    </>
  );
}

function Tasks({ batchId }: { batchId: string }) {
  const [status, setStatus] = useState("");
  const [search, setSearch] = useState("");
  const columns: Columns<Task> = {
    Task: (task) => (
      <Link to={["batches", batchId, task.number]}>
        {task.number}. <CodeName text={task.id ?? task.title} />
      </Link>
    ),
    Outcome: (task) => <Badge word={task.status} />,
    Exit: (task) => task.exitCode,
    Check: (task) => task.checkExitCode,
    "Files changed": (task) => task.changedFiles,
    Took: duration,
    Error: ({ error }) => error && <Name text={error.message} />,
  };
  return (
    <>
      <p class="actions">
        <Filter label="outcome" choices={TASK_STATUSES} onChoose={setStatus} />
        <Search label="Find a task" onSearch={setSearch} />
      </p>
      <LiveTable
        path={`${ROOT}/${batchId}/tasks`}
        query={{ status, search }}
        columns={columns}
        idOf={(task) => task.number}
        empty="No such task."
      />
    </>
  );
}

function TaskDetails({ batchId, task }: { batchId: string; task: Task }) {
  const path = `${ROOT}/${batchId}`;
  const { number, runId, checkRunId } = task;
  const title = (
    <>
      <Link to={["batches", batchId]}>Batch</Link>
      <span class="faint">/</span> <Name text={task.id ?? `Task ${number}`} /> <Badge word={task.status} />
    </>
  );
  const facts = {
    Task: task.title && <CodeName text={task.title} />,
    Attempt: task.attempt,
    "Exit code": task.exitCode,
    "The check's exit code": task.checkExitCode,
    Took: duration(task),
    "Collected files": task.collectedFiles,
    Fork: (task.kept || task.status === "running") && task.environmentId && environmentLink(task.environmentId),
  };
  return (
    <>
      <Heading title={title}>
        {!!task.collectedFiles && (
          <Action work={() => download(`${path}/tasks/${number}/files`, `task-${number}.tar.zst`)}>
            Download the collected files
          </Action>
        )}
        <button onClick={() => (task.finishedAt ? askToRetry : askToCancel)(path, [number])}>
          {task.finishedAt ? "Retry" : "Cancel the task"}
        </button>
      </Heading>
      <Problem failure={task.error} />
      <Facts of={facts} />
      {runId && <RunOutput id={runId} title="Output" />}
      {checkRunId && <RunOutput id={checkRunId} title="The check's output" />}
      {runId && (
        <Live source={runId} load={() => get<Run>(`/v1/runs/${runId}`)}>
          {(run) => <RunChanges run={run} />}
        </Live>
      )}
    </>
  );
}

/** A task's number takes the place of a tab. */
export function BatchPage({ id, tab: number }: PageProps) {
  const path = `${ROOT}/${id}`;
  return number ? (
    <Live key="task" source={number} load={() => get<Task>(`${path}/tasks/${number}`)}>
      {(task) => <TaskDetails batchId={id} task={task} />}
    </Live>
  ) : (
    <Live key="batch" source={id} load={() => get<Batch>(path)}>
      {(batch) => (
        <>
          <BatchSummary batch={batch} />
          <Tasks batchId={id} />
        </>
      )}
    </Live>
  );
}
