-- `seq` columns give the order of acceptance, and serve as list cursors.

-- One row: which store belongs to this database.
CREATE TABLE installation (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    store_id text NOT NULL
);

CREATE TABLE accounts (
    id text PRIMARY KEY,
    name text NOT NULL UNIQUE,
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE tokens (
    id text PRIMARY KEY,
    account_id text NOT NULL REFERENCES accounts,
    name text NOT NULL,
    -- BLAKE3 of the token. Tokens are random, so a slow hash would add nothing.
    hash bytea NOT NULL UNIQUE,
    operator boolean NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE images (
    digest text PRIMARY KEY,
    bytes bigint NOT NULL,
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
    driver text NOT NULL,
    isolation text NOT NULL,
    status text NOT NULL,
    cpus integer NOT NULL,
    memory_mib integer NOT NULL,
    lease interval NOT NULL,
    heartbeat_at timestamptz NOT NULL DEFAULT now()
);

-- Whatever changes a sandbox or its jobs locks this row first.
CREATE TABLE sandboxes (
    id text PRIMARY KEY,
    account_id text NOT NULL REFERENCES accounts,
    -- The App or Environment.
    owner_id text NOT NULL,
    profile text NOT NULL,
    isolation text NOT NULL,
    image_name text NOT NULL,
    image_digest text NOT NULL REFERENCES images,
    cpus integer NOT NULL,
    memory_mib integer NOT NULL,
    disk_mib integer NOT NULL,
    state text NOT NULL DEFAULT 'stopped',
    error jsonb,
    worker_id text REFERENCES workers,
    -- The worker most likely to have the checkpoint cached.
    last_worker_id text,
    epoch bigint NOT NULL DEFAULT 0,
    checkpoint_id text,
    manifest text,
    -- Whether user code may have written since that checkpoint.
    unsaved boolean NOT NULL DEFAULT false,
    -- The digest of the memory image on the worker's disk, until that is consumed or void.
    memory_image text,
    revision bigint NOT NULL DEFAULT 0,
    cold_restarts integer NOT NULL DEFAULT 0,
    active_at timestamptz NOT NULL DEFAULT now(),
    deleted_at timestamptz
);
CREATE INDEX sandboxes_placed ON sandboxes (worker_id) WHERE worker_id IS NOT NULL;

-- The workers that take sandboxes, each with the memory that its guests leave.
CREATE VIEW live_workers AS
SELECT id, isolation, memory_mib - (
    SELECT coalesce(sum(memory_mib), 0) FROM sandboxes WHERE worker_id = w.id AND state <> 'hibernated'
) AS free_mib
FROM workers w WHERE status = 'ready' AND heartbeat_at + lease > now();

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
    recovery boolean NOT NULL,
    status text NOT NULL DEFAULT 'queued',
    cancel_requested boolean NOT NULL DEFAULT false,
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
CREATE INDEX jobs_of_account ON jobs (account_id, seq);
CREATE INDEX jobs_of_owner ON jobs (owner_id, seq);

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

CREATE TABLE packs (
    id text PRIMARY KEY,
    account_id text NOT NULL REFERENCES accounts,
    sandbox_id text NOT NULL,
    bytes bigint NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE checkpoints (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    sandbox_id text NOT NULL REFERENCES sandboxes,
    kind text NOT NULL,
    name text,
    run_id text,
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

CREATE TABLE environments (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    account_id text NOT NULL REFERENCES accounts,
    sandbox_id text NOT NULL UNIQUE REFERENCES sandboxes,
    name text NOT NULL,
    labels jsonb NOT NULL,
    labels_revision integer NOT NULL DEFAULT 0,
    network_policy jsonb NOT NULL DEFAULT '{"mode": "allow-all", "domainExceptions": []}',
    initial_checkpoint_id text,
    initial_error text,
    forked_from jsonb,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX environments_of_account ON environments (account_id, seq);

CREATE TABLE runs (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    environment_id text NOT NULL REFERENCES environments ON DELETE CASCADE,
    job_id text NOT NULL,
    command text NOT NULL,
    status text NOT NULL DEFAULT 'queued',
    exit_code integer,
    output bytea NOT NULL DEFAULT '',
    truncated boolean NOT NULL DEFAULT false,
    diff jsonb,
    checkpoint_id text,
    revision bigint,
    error jsonb,
    created_at timestamptz NOT NULL DEFAULT now(),
    started_at timestamptz,
    finished_at timestamptz
);
CREATE INDEX runs_of_environment ON runs (environment_id, seq);
