// An Environment's checkpoints, and those of its forks, as one tree.

import { get, list } from "../../api";
import type { Checkpoint, Environment, Run } from "../../types";
import { Empty } from "../../ui/layout";
import { Live } from "../../ui/live";
import { Badge, CodeName, Link, Name, Time } from "../../ui/text";
import { Tree, type TreeNode } from "../../ui/tree";
import { type LabelledCheckpoint, askToFork, askToRollBack } from "./checkpoints";

/** This many Environments are drawn with their checkpoints. Each further fork is a single row. */
const MAX_OPENED = 12;
const MAX_LISTED = 300;

const KINDS: Record<string, string> = {
  initial: "Created",
  run: "After a Run",
  manual: "Checkpoint",
  rollback: "Before a rollback",
  fork: "Saved for a fork",
  auto: "Saved automatically",
};

interface Family {
  environment: Environment;
  /** Oldest first, like the forks. Empty if the family was not opened. */
  checkpoints: LabelledCheckpoint[];
  forks: Family[];
  hasMore: boolean;
}

/** By the ids of Runs. A Run's command never changes, and its record can be large. */
const knownCommands = new Map<string, string>();

async function withLabel(checkpoint: Checkpoint): Promise<LabelledCheckpoint> {
  const { runId, name, kind } = checkpoint;
  if (runId && !knownCommands.has(runId)) {
    const run = await get<Run>(`/v1/runs/${runId}`);
    knownCommands.set(runId, (run.command ?? run.prompt ?? "").slice(0, 300));
  }
  return { ...checkpoint, label: name ?? knownCommands.get(runId ?? "") ?? KINDS[kind] };
}

const unopened = (environment: Environment): Family => ({ environment, checkpoints: [], forks: [], hasMore: false });

async function open(family: Family) {
  const { id } = family.environment;
  const [checkpoints, forks] = await Promise.all([
    list<Checkpoint>(`/v1/environments/${id}/checkpoints`, MAX_LISTED),
    list<Environment>("/v1/environments", MAX_LISTED, { forkedFrom: id }),
  ]);
  family.checkpoints = await Promise.all(checkpoints.rows.reverse().map(withLabel));
  family.forks = forks.rows.reverse().map(unopened);
  family.hasMore = Boolean(checkpoints.next ?? forks.next);
}

/** Opens the nearest relatives first. */
async function load(id: string) {
  const families = [unopened(await get<Environment>(`/v1/environments/${id}`))];
  for (let index = 0; index < Math.min(MAX_OPENED, families.length); index++) {
    await open(families[index]);
    families.push(...families[index].forks);
  }
  return families[0];
}

const historyLink = ({ id, name }: Environment) => (
  <Link to={["environments", id, "history"]}>
    <b>
      <Name text={name} />
    </b>
  </Link>
);

function nodeOf(environment: Environment, checkpoint: LabelledCheckpoint, isRoot: boolean): TreeNode {
  const { id, kind, runId, label } = checkpoint;
  const isCurrent = id === environment.currentSnapshotId;
  const isFirst = kind === "initial";
  const remark = isFirst && environment.platform.forkedFrom ? "Forked" : KINDS[kind];
  const runLink = runId && (
    <Link to={["runs", runId]}>
      <CodeName text={label} />
    </Link>
  );
  const content = (
    <>
      <div title={id}>
        {isFirst ? historyLink(environment) : (runLink ?? <Name text={label} />)}
        <small>
          {isCurrent && isRoot && <Badge word="current" />} <Time at={checkpoint.createdAt} />
          {checkpoint.memory && " · with memory"}
          {(isFirst || remark !== label) && ` · ${remark}`}
        </small>
      </div>
      <button onClick={() => askToFork(environment, checkpoint)}>Fork</button>
      <button onClick={() => askToRollBack(environment, checkpoint)}>Roll back</button>
    </>
  );
  return { id, content, style: `${isFirst ? "start" : ""} ${isCurrent ? "current" : ""}`, branches: [] };
}

function treeOf({ environment, checkpoints, forks }: Family, isRoot: boolean): TreeNode {
  if (checkpoints.length === 0) {
    const content = (
      <div>
        {historyLink(environment)}
        <small>
          <Time at={environment.createdAt} /> · Forked
        </small>
      </div>
    );
    return { id: environment.id, content, style: "start", branches: [] };
  }
  const nodes = checkpoints.map((checkpoint) => nodeOf(environment, checkpoint, isRoot));
  /** If the parent has expired, the newest checkpoint before the child stands in for it. */
  function parentOf(parentId: string | null, createdAt: string) {
    const isEarlier = (checkpoint: Checkpoint) => Date.parse(checkpoint.createdAt) < Date.parse(createdAt);
    return nodes.find((node) => node.id === parentId) ?? nodes[Math.max(0, checkpoints.findLastIndex(isEarlier))];
  }
  for (let index = 1; index < checkpoints.length; index++) {
    const parent = parentOf(checkpoints[index].parentId, checkpoints[index].createdAt);
    // The line that a rollback has left becomes a branch.
    if (parent.next) parent.branches.push(parent.next);
    parent.next = nodes[index];
  }
  for (const fork of forks) {
    parentOf(fork.environment.parentSnapshotId, fork.environment.createdAt).branches.push(treeOf(fork, false));
  }
  return nodes[0];
}

export const History = ({ environmentId }: { environmentId: string }) => (
  <Live source={environmentId} load={() => load(environmentId)} seconds={4}>
    {(family) => (
      <>
        {family.checkpoints.length > 0 ? <Tree root={treeOf(family, true)} /> : <Empty>No checkpoint yet.</Empty>}
        {family.hasMore && <p class="faint">Only the newest {MAX_LISTED} checkpoints and forks are drawn.</p>}
      </>
    )}
  </Live>
);
