// The fields of the API's objects that the console reads. `/openapi.json` describes them all.

export type Variables = Record<string, string>;

export interface Failure {
  code: string;
  message: string;
  detail?: string | null;
}

export interface Timed {
  createdAt: string;
  startedAt: string | null;
  finishedAt: string | null;
}

export interface Me {
  account_name: string;
  operator: boolean;
  app_id: string | null;
  project_id: string | null;
  token_id: string;
}

export interface Environment {
  id: string;
  name: string;
  status: string;
  image: string;
  isolation: string;
  user: string | null;
  env: Variables;
  labels: Variables;
  harness: { command?: string; preset?: string } | null;
  networkPolicy: { mode: string; domainExceptions: string[] };
  resources: { cpus: number; memoryMiB: number; diskMiB: number };
  runtime: { state: string; error: Failure | null };
  platform: {
    workspaceRevision: number;
    initialCheckpointError: string | null;
    forkedFrom: { environmentId: string } | null;
    repository: { url: string } | null;
  };
  currentSnapshotId: string | null;
  parentSnapshotId: string | null;
  createdAt: string;
}

export interface Checkpoint {
  id: string;
  kind: string;
  name: string | null;
  memory: boolean;
  parentId: string | null;
  runId: string | null;
  createdAt: string;
}

export interface Run extends Timed {
  id: string;
  environmentId: string;
  jobId: string;
  sessionId: string | null;
  command: string | null;
  prompt: string | null;
  status: string;
  exitCode: number | null;
  error: Failure | null;
  diff: { files: { path: string; change: string }[]; truncated: boolean } | null;
  checkpoint: { snapshotId: string | null; status: string };
}

export interface Process extends Timed {
  id: string;
  name: string | null;
  command: string;
  status: string;
  exitCode: number | null;
  restart: boolean;
  pty: boolean;
  error: Failure | null;
}

export interface App {
  id: string;
  name: string;
  slug: string;
  template: string;
  url: string;
  sandbox_status: string;
  sandbox_error: Failure | null;
  production: Deployment | null;
  created_at: string;
}

export interface Deployment {
  id: string;
  commit_sha: string | null;
  status: string;
  error: Failure | null;
  created_at: string;
}

/** The result of a command in an App. */
export interface Command {
  status: string;
  exit_code: number | null;
  output: string;
  truncated: boolean;
  error: Failure | null;
}

export interface Job extends Timed {
  id: string;
  kind: string;
  status: string;
  appId: string | null;
  environmentId: string | null;
  workerId: string | null;
  runId?: string;
  waitingFor: string | null;
  attempts: number;
  error: Failure | null;
  result: unknown;
}

export interface Batch {
  id: string;
  name: string | null;
  status: string;
  base: string;
  snapshotId: string | null;
  recipe: { command: string | null; check: string | null };
  options: { parallel: number };
  /** The number of tasks in each status. */
  tasks: Record<string, number>;
  error: Failure | null;
  createdAt: string;
}

export interface Task extends Omit<Timed, "createdAt"> {
  number: number;
  id: string | null;
  title: string;
  status: string;
  attempt: number;
  environmentId: string | null;
  kept: boolean;
  runId: string | null;
  exitCode: number | null;
  checkRunId: string | null;
  checkExitCode: number | null;
  changedFiles: number | null;
  collectedFiles: number | null;
  error: Failure | null;
}
