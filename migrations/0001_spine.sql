-- `seq` columns give the order of acceptance, and serve as list cursors.

-- One row: which store belongs to this database.
CREATE TABLE installation (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    store_id text NOT NULL,
    -- Which copy of it, unless it is the first.
    store_copy text,
    collected_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE master_key (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    fingerprint bytea NOT NULL
);

CREATE TABLE accounts (
    id text PRIMARY KEY,
    name text NOT NULL UNIQUE,
    -- Both null for an account that is not metered.
    price_per_running_hour numeric,
    price_per_gib_month numeric,
    balance numeric NOT NULL DEFAULT 0,
    -- When one of its sandboxes last got a worker.
    served_at timestamptz NOT NULL DEFAULT 'epoch',
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE projects (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    account_id text NOT NULL REFERENCES accounts,
    name text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX projects_of_account ON projects (account_id, seq);

CREATE TABLE tokens (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    account_id text NOT NULL REFERENCES accounts,
    -- The Project or App that it is confined to.
    within text,
    name text NOT NULL,
    -- BLAKE3 of the token. Tokens are random, so a slow hash would add nothing.
    hash bytea NOT NULL UNIQUE,
    operator boolean NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX tokens_within ON tokens (within) WHERE within IS NOT NULL;

CREATE TABLE templates (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    description text NOT NULL,
    digest text NOT NULL
);

CREATE TABLE images (
    digest text PRIMARY KEY,
    bytes bigint NOT NULL,
    -- When an upload of it last began, or the collector last found it in use.
    needed_at timestamptz NOT NULL DEFAULT now(),
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE image_names (
    name text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    digest text NOT NULL REFERENCES images
);

CREATE TABLE workers (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    hostname text NOT NULL,
    pid integer NOT NULL,
    -- The host, its boot and the folder of the one process that may act under this id.
    home text NOT NULL,
    -- Where the API calls it.
    address text NOT NULL,
    driver text NOT NULL,
    isolation text NOT NULL,
    status text NOT NULL,
    cpus integer NOT NULL,
    memory_mib integer NOT NULL,
    -- Beyond its reserve.
    spare_disk_mib bigint NOT NULL,
    -- Whether an operator has asked it to give up its sandboxes, and when their commands are ended for that.
    drain boolean NOT NULL DEFAULT false,
    drain_deadline timestamptz,
    -- Whether its process is ending or has ended.
    leaving boolean NOT NULL DEFAULT false,
    lease interval NOT NULL,
    heartbeat_at timestamptz NOT NULL DEFAULT now()
);

-- Whatever changes a sandbox or its jobs locks this row first.
CREATE TABLE sandboxes (
    id text PRIMARY KEY,
    account_id text NOT NULL REFERENCES accounts,
    -- The App, deployment or Environment.
    owner_id text NOT NULL UNIQUE,
    project_id text,
    -- The App that it is a deployment of.
    app_id text,
    template_digest text,
    profile text NOT NULL,
    isolation text NOT NULL,
    image_name text NOT NULL,
    -- Null once it is deleted.
    image_digest text REFERENCES images,
    cpus integer NOT NULL,
    memory_mib integer NOT NULL,
    disk_mib integer NOT NULL,
    state text NOT NULL DEFAULT 'stopped',
    error jsonb,
    -- In a row.
    start_failures integer NOT NULL DEFAULT 0,
    worker_id text REFERENCES workers,
    -- The worker most likely to have the checkpoint cached.
    last_worker_id text,
    epoch bigint NOT NULL DEFAULT 0,
    -- When the epoch last rose.
    moved_at timestamptz NOT NULL DEFAULT now(),
    checkpoint_id text,
    manifest text,
    -- Whether user code may have written since that checkpoint.
    unsaved boolean NOT NULL DEFAULT false,
    -- The digest of the memory image on the worker's disk, until that is consumed or void.
    memory_image text,
    revision bigint NOT NULL DEFAULT 0,
    cold_restarts integer NOT NULL DEFAULT 0,
    -- Whether its policy or credentials have changed since its worker took them.
    rules_changed boolean NOT NULL DEFAULT false,
    -- The public name under which the present guest's server was started.
    server_host text,
    -- Until then, a terminal's use keeps it from pausing.
    awake_until timestamptz NOT NULL DEFAULT 'epoch',
    active_at timestamptz NOT NULL DEFAULT now(),
    -- Use that is not in the ledger yet, when the last entry was made, and when the next is due.
    running_since timestamptz,
    ran interval NOT NULL DEFAULT '0',
    stored_bytes bigint NOT NULL DEFAULT 0,
    metered_at timestamptz NOT NULL DEFAULT now(),
    meter_at timestamptz,
    deleted_at timestamptz,
    -- Whether it is deleted, and its Runs' objects may still be in the store.
    purging boolean NOT NULL DEFAULT false
);
CREATE INDEX sandboxes_of_project ON sandboxes (project_id) WHERE project_id IS NOT NULL;
CREATE INDEX sandboxes_of_app ON sandboxes (app_id) WHERE app_id IS NOT NULL AND deleted_at IS NULL;
CREATE INDEX sandboxes_to_meter ON sandboxes (meter_at) WHERE profile = 'environment';
CREATE INDEX sandboxes_of_image ON sandboxes (image_digest);
CREATE INDEX sandboxes_deleted ON sandboxes (deleted_at) WHERE deleted_at IS NOT NULL;
CREATE INDEX sandboxes_to_purge ON sandboxes (id) WHERE purging;
CREATE INDEX sandboxes_placed ON sandboxes (worker_id) WHERE worker_id IS NOT NULL;

-- Each worker with what its guests take. `load` is the share of its memory, plus that of four
-- running vCPUs for each of its CPUs.
CREATE VIEW worker_loads AS
SELECT w.*, used.*, memory_mib - used_mib AS free_mib, used_mib::float8 / memory_mib + used_cpus / (4.0 * cpus) AS load
FROM workers w, LATERAL (
    SELECT count(*) AS sandboxes, coalesce(sum(memory_mib), 0) AS used_mib,
           coalesce(sum(cpus) FILTER (WHERE state <> 'paused'), 0) AS used_cpus
    FROM sandboxes WHERE worker_id = w.id AND state <> 'hibernated'
) used;

CREATE VIEW live_workers AS SELECT * FROM worker_loads WHERE status = 'ready' AND heartbeat_at + lease > now();

CREATE VIEW account_shares AS
SELECT account_id, sum(memory_mib) AS held_mib FROM sandboxes
WHERE worker_id IS NOT NULL AND state <> 'hibernated' GROUP BY account_id;

CREATE TABLE jobs (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    sandbox_id text NOT NULL REFERENCES sandboxes,
    account_id text NOT NULL,
    owner_id text NOT NULL,
    kind text NOT NULL,
    -- The version of `work` and `result`.
    format smallint NOT NULL DEFAULT 1,
    work jsonb NOT NULL,
    ahead boolean NOT NULL,
    immediate boolean NOT NULL,
    status text NOT NULL DEFAULT 'queued',
    cancel_requested boolean NOT NULL DEFAULT false,
    -- Whether it was the deadline of a drain that asked.
    overdue boolean NOT NULL DEFAULT false,
    worker_id text,
    attempts integer NOT NULL DEFAULT 0,
    http_status integer,
    -- JSON, but as text: jsonb refuses the NUL that output may hold.
    result text,
    error jsonb,
    created_at timestamptz NOT NULL DEFAULT now(),
    started_at timestamptz,
    finished_at timestamptz
);
CREATE INDEX jobs_open ON jobs (sandbox_id) WHERE finished_at IS NULL;
CREATE INDEX jobs_of_sandbox ON jobs (sandbox_id, finished_at);
CREATE INDEX jobs_of_account ON jobs (account_id, seq);
CREATE INDEX jobs_of_owner ON jobs (owner_id, seq);

-- The last hour of the queue. See `core/src/queue.rs`.
CREATE TABLE queue_samples (
    at timestamptz PRIMARY KEY,
    running integer NOT NULL,
    for_worker jsonb NOT NULL,
    for_sandbox jsonb NOT NULL
);

CREATE TABLE idempotency_keys (
    scope text NOT NULL,
    key text NOT NULL,
    fingerprint bytea NOT NULL,
    job_id text,
    resource_id text,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (scope, key)
);

CREATE TABLE events (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    sandbox_id text NOT NULL REFERENCES sandboxes,
    kind text NOT NULL,
    reason text NOT NULL,
    message text,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX events_of_sandbox ON events (sandbox_id, seq);

-- The packs and manifests in the store. See `core/src/garbage.rs`.
CREATE TABLE objects (
    path text PRIMARY KEY,
    account_id text NOT NULL REFERENCES accounts,
    -- Null if no checkpoint ever had it.
    sandbox_id text,
    bytes bigint NOT NULL,
    condemned_at timestamptz
);
CREATE INDEX objects_of_account ON objects (account_id);

CREATE TABLE checkpoints (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    sandbox_id text NOT NULL REFERENCES sandboxes,
    kind text NOT NULL,
    name text,
    run_id text,
    -- The checkpoint that was current before it, which may be gone by now. For a fork's first, its source's.
    parent_id text,
    revision bigint NOT NULL,
    manifest text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX checkpoints_of_sandbox ON checkpoints (sandbox_id, seq);

CREATE TABLE apps (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    account_id text NOT NULL REFERENCES accounts,
    sandbox_id text NOT NULL UNIQUE REFERENCES sandboxes,
    name text NOT NULL,
    slug text NOT NULL UNIQUE,
    template text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX apps_of_account ON apps (account_id, seq);

CREATE TABLE commits (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    app_id text NOT NULL REFERENCES apps ON DELETE CASCADE,
    commit_sha text NOT NULL,
    message text NOT NULL,
    created_by text NOT NULL,
    -- The backup that holds the commit.
    checkpoint_id text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (app_id, commit_sha)
);
CREATE INDEX commits_by_backup ON commits (checkpoint_id);

CREATE TABLE deployments (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    app_id text NOT NULL REFERENCES apps ON DELETE CASCADE,
    commit_id text,
    commit_sha text,
    status text NOT NULL DEFAULT 'building',
    error jsonb,
    -- Set from its build until some time after it last had traffic.
    sandbox_id text,
    retire_at timestamptz,
    published_at timestamptz,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX deployments_of_app ON deployments (app_id, seq);
CREATE UNIQUE INDEX deployments_current ON deployments (app_id, status) WHERE status IN ('building', 'live');
CREATE INDEX deployments_to_retire ON deployments (retire_at) WHERE sandbox_id IS NOT NULL;

CREATE TABLE logs (
    app_id text NOT NULL REFERENCES apps ON DELETE CASCADE,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    source text NOT NULL,
    deployment_id text,
    text text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (app_id, seq)
);

-- Here and below, a sealed value is in the format of `core/src/master_key.rs`.
CREATE TABLE secrets (
    sandbox_id text NOT NULL REFERENCES apps (sandbox_id) ON DELETE CASCADE,
    name text NOT NULL,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    value bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (sandbox_id, name)
);

CREATE TABLE environments (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    account_id text NOT NULL REFERENCES accounts,
    sandbox_id text NOT NULL UNIQUE REFERENCES sandboxes,
    name text NOT NULL,
    labels jsonb NOT NULL,
    labels_revision integer NOT NULL DEFAULT 0,
    network_policy jsonb NOT NULL,
    harness jsonb,
    repository jsonb,
    initial_checkpoint_id text,
    initial_error text,
    forked_from jsonb,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX environments_of_account ON environments (account_id, seq);
CREATE INDEX environments_by_name ON environments (account_id, name);

CREATE TABLE runs (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    environment_id text NOT NULL REFERENCES environments ON DELETE CASCADE,
    job_id text NOT NULL,
    session_id text,
    command text,
    prompt text,
    -- Sealed, and kept only until the Run ends.
    secret_env bytea,
    status text NOT NULL DEFAULT 'queued',
    exit_code integer,
    output bytea NOT NULL DEFAULT '',
    truncated boolean NOT NULL DEFAULT false,
    -- `output` and `patch` hold the first 64 KiB. If these are larger, the store has the whole.
    output_bytes bigint NOT NULL DEFAULT 0,
    patch_bytes bigint NOT NULL DEFAULT 0,
    patch bytea NOT NULL DEFAULT '',
    diff jsonb,
    checkpoint_id text,
    revision bigint,
    error jsonb,
    created_at timestamptz NOT NULL DEFAULT now(),
    started_at timestamptz,
    finished_at timestamptz
);
CREATE INDEX runs_of_environment ON runs (environment_id, seq);

CREATE TABLE sessions (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    environment_id text NOT NULL REFERENCES environments ON DELETE CASCADE,
    name text,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX sessions_of_environment ON sessions (environment_id, seq);

-- Egress credentials and MCP servers.
CREATE TABLE connections (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    environment_id text NOT NULL REFERENCES environments ON DELETE CASCADE,
    kind text NOT NULL,
    name text NOT NULL,
    settings jsonb NOT NULL,
    secret_names text[] NOT NULL,
    sealed bytea,
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (environment_id, kind, name)
);

CREATE TABLE usage (
    sandbox_id text NOT NULL REFERENCES sandboxes,
    hour timestamptz NOT NULL,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    running_seconds double precision NOT NULL,
    stored_bytes bigint NOT NULL,
    stored_byte_hours double precision NOT NULL,
    cost numeric NOT NULL,
    PRIMARY KEY (sandbox_id, hour)
);
