-- A batch runs each of its tasks in a fork. See `core/src/batches`.
CREATE TABLE batches (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    account_id text NOT NULL REFERENCES accounts,
    project_id text,
    name text,
    -- The Environment of the tasks that name none.
    base_id text NOT NULL,
    -- What all tasks have in common. Format 1, like `batch_tasks.spec`: a new field needs a default.
    recipe jsonb NOT NULL,
    parallel integer NOT NULL DEFAULT 4,
    keep boolean NOT NULL DEFAULT false,
    timeout_seconds integer NOT NULL DEFAULT 600,
    lend_credentials boolean NOT NULL DEFAULT false,
    retry_interrupted boolean NOT NULL DEFAULT false,
    secret_names text[] NOT NULL DEFAULT '{}',
    -- Sealed, and kept only until the batch has finished.
    secret_env bytea,
    paused boolean NOT NULL DEFAULT false,
    -- Why berm has paused the batch.
    error jsonb,
    -- Only the apalis task with this number advances the batch.
    round integer NOT NULL DEFAULT 0,
    -- The highest `batch_tasks.finish_seq` that was given out.
    last_finish_seq bigint NOT NULL DEFAULT 0,
    created_at timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz
);
CREATE INDEX batches_of_account ON batches (account_id, seq);

-- The Environments that a batch forks.
CREATE TABLE batch_bases (
    batch_id text NOT NULL REFERENCES batches ON DELETE CASCADE,
    environment_id text NOT NULL,
    -- At most one of these three is set: the job that takes the checkpoint, the checkpoint, or the job's error.
    job_id text,
    checkpoint_id text,
    error jsonb,
    PRIMARY KEY (batch_id, environment_id)
);
CREATE INDEX batch_bases_being_saved ON batch_bases (batch_id) WHERE job_id IS NOT NULL;
CREATE INDEX batch_bases_by_checkpoint ON batch_bases (checkpoint_id);

CREATE TABLE batch_tasks (
    batch_id text NOT NULL REFERENCES batches ON DELETE CASCADE,
    number integer NOT NULL,
    id text,
    base_id text NOT NULL,
    -- The start of the command or the prompt.
    title text NOT NULL,
    spec jsonb NOT NULL,
    status text NOT NULL DEFAULT 'queued',
    attempt integer NOT NULL DEFAULT 1,
    -- How often berm has retried the task by itself, since a client last did.
    automatic_retries integer NOT NULL DEFAULT 0,
    -- The rest describes the present attempt.
    environment_id text,
    run_id text,
    check_run_id text,
    exit_code integer,
    check_exit_code integer,
    changed_files integer,
    collected_files integer,
    kept boolean NOT NULL DEFAULT false,
    error jsonb,
    -- Rises in the order in which the batch's tasks end.
    finish_seq bigint,
    started_at timestamptz,
    finished_at timestamptz,
    PRIMARY KEY (batch_id, number),
    UNIQUE (batch_id, id)
);
CREATE INDEX batch_tasks_queued ON batch_tasks (batch_id, number) WHERE status = 'queued';
CREATE INDEX batch_tasks_running ON batch_tasks (batch_id) WHERE status = 'running';
CREATE INDEX batch_tasks_by_end ON batch_tasks (batch_id, finish_seq) WHERE finish_seq IS NOT NULL;

ALTER TABLE runs
    DROP CONSTRAINT runs_environment_id_fkey,
    -- True while the Run is the result of a batch's task. Any other Run is deleted with its Environment.
    ADD COLUMN outlives_environment boolean NOT NULL DEFAULT false,
    -- True if the Run took no checkpoint, because its Environment was about to be deleted.
    ADD COLUMN skipped_checkpoint boolean NOT NULL DEFAULT false,
    -- The number of files in the archive that was collected after a task's Run.
    ADD COLUMN collected_files integer,
    -- Why some result of a task's Run could not be stored.
    ADD COLUMN loss text;

-- The Environment whose egress credentials this one uses too.
ALTER TABLE environments ADD COLUMN lender_id text;
CREATE INDEX environments_by_lender ON environments (lender_id) WHERE lender_id IS NOT NULL;
