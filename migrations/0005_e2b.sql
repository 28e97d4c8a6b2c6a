ALTER TABLE sandboxes
    -- `awake` or `paused`, if a client decides when the sandbox pauses. Null if idleness decides.
    ADD COLUMN requested_state text;

CREATE OR REPLACE FUNCTION is_kept_awake(sandbox sandboxes) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT sandbox.requested_state IS NOT DISTINCT FROM 'awake' OR EXISTS (
        SELECT FROM active_processes WHERE environment_id = sandbox.owner_id AND keep_awake AND status = 'running'
    )
$$;

ALTER TABLE environments
    -- The address ranges that are allowed and denied, beside the domains in `network_policy`.
    ADD COLUMN address_rules jsonb NOT NULL DEFAULT '{"allowed": [], "denied": []}';

ALTER TABLE processes
    -- A program with its arguments and variables, to run in place of the command in `spec`. Sealed, and kept
    -- only until the process has started. `format` covers this column too.
    ADD COLUMN program bytea;

ALTER TABLE runs
    ADD COLUMN separate_streams boolean NOT NULL DEFAULT false,
    -- The offsets at which the output changes from standard output to standard error, or back.
    ADD COLUMN stream_switches integer[] NOT NULL DEFAULT '{}';

-- The Environments that are E2B sandboxes. A sandbox's E2B id is its Environment's `host_id`.
CREATE TABLE e2b_sandboxes (
    environment_id text PRIMARY KEY REFERENCES environments ON DELETE CASCADE,
    -- The job that made or first started the sandbox. One fork job can make several.
    job_id text NOT NULL,
    template_id text NOT NULL,
    metadata jsonb NOT NULL,
    -- `kill`, `pause` or `stop`.
    on_timeout text NOT NULL,
    auto_resume boolean NOT NULL,
    is_public boolean NOT NULL,
    host_mask text,
    -- The variables of its processes, and the headers for its outbound requests. Both are sealed for the
    -- account, so that a fork can copy them.
    sealed_env bytea NOT NULL,
    sealed_headers bytea NOT NULL,
    -- The timeout that was last set, and whether it is still to begin.
    timeout_seconds integer NOT NULL,
    is_starting boolean NOT NULL DEFAULT true,
    -- Whether a client has ever been given the sandbox, and so may have work in it.
    has_started boolean NOT NULL DEFAULT false,
    retention_seconds bigint,
    started_at timestamptz NOT NULL DEFAULT now(),
    paused_at timestamptz,
    -- When the timeout ends or, for a paused sandbox, the retention.
    ends_at timestamptz
);
CREATE INDEX e2b_sandboxes_of_job ON e2b_sandboxes (job_id);
CREATE INDEX e2b_sandboxes_to_end ON e2b_sandboxes (ends_at) WHERE ends_at IS NOT NULL;

-- The API tokens that have been given a sandbox's access token and traffic token.
CREATE TABLE e2b_grants (
    environment_id text NOT NULL REFERENCES e2b_sandboxes ON DELETE CASCADE,
    token_id text NOT NULL REFERENCES tokens ON DELETE CASCADE,
    PRIMARY KEY (environment_id, token_id)
);
CREATE INDEX e2b_grants_of_token ON e2b_grants (token_id);

-- The Environments that are E2B snapshots. The snapshot's files are the Environment's initial checkpoint.
CREATE TABLE e2b_snapshots (
    environment_id text PRIMARY KEY REFERENCES environments ON DELETE CASCADE,
    name text,
    -- The E2B id of the sandbox that it was taken of.
    source_id text NOT NULL,
    sealed_env bytea NOT NULL
);
CREATE INDEX e2b_snapshots_by_name ON e2b_snapshots (name);

-- The last hour of measurements. They are not worth a write to the log, so a crash of Postgres drops them.
CREATE UNLOGGED TABLE usage_samples (
    sandbox_id text NOT NULL,
    at timestamptz NOT NULL DEFAULT now(),
    cpu_percent double precision NOT NULL,
    memory_bytes bigint NOT NULL,
    cache_bytes bigint NOT NULL,
    disk_bytes bigint NOT NULL
);
CREATE INDEX usage_samples_of_sandbox ON usage_samples (sandbox_id, at);
CREATE INDEX usage_samples_by_age ON usage_samples (at);
