ALTER TABLE environments
    -- The defaults of its Runs, processes and terminals.
    ADD COLUMN env jsonb NOT NULL DEFAULT '{}',
    ADD COLUMN default_user text,
    -- The lifetime that was last set, and when it ends.
    ADD COLUMN ttl_seconds integer,
    ADD COLUMN expires_at timestamptz,
    -- A second id, for the host names of the Environment's ports. Host names cannot hold capital letters.
    ADD COLUMN host_id text NOT NULL UNIQUE DEFAULT replace(gen_random_uuid()::text, '-', '');
CREATE INDEX environments_to_expire ON environments (expires_at) WHERE expires_at IS NOT NULL;

ALTER TABLE sandboxes
    -- Whether a container had processes, or their output, in its memory when it last paused.
    ADD COLUMN paused_with_processes boolean NOT NULL DEFAULT false;

ALTER TABLE runs
    -- Kept only until the Run ends.
    ADD COLUMN stdin text;

CREATE TABLE processes (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    environment_id text NOT NULL REFERENCES environments ON DELETE CASCADE,
    name text,
    -- The version of `spec`.
    format smallint NOT NULL DEFAULT 1,
    spec jsonb NOT NULL,
    -- Sealed, and kept only while the process may yet be started.
    secret_env bytea,
    keep_awake boolean NOT NULL,
    -- Whether it is started again after it was lost.
    restart boolean NOT NULL,
    -- `starting`, `running`, `exited` or `lost`. Clients do not see a process that is `starting`.
    status text NOT NULL,
    pid integer,
    exit_code integer,
    error jsonb,
    created_at timestamptz NOT NULL DEFAULT now(),
    started_at timestamptz,
    finished_at timestamptz
);
CREATE INDEX processes_of_environment ON processes (environment_id, seq);

-- The processes that run, or will: they count against the limit, and hold their names.
CREATE VIEW active_processes AS
SELECT id, seq, environment_id, name, keep_awake, restart, status, error FROM processes
WHERE status IN ('starting', 'running') OR (status = 'lost' AND restart);
CREATE INDEX processes_active ON processes (environment_id)
WHERE status IN ('starting', 'running') OR (status = 'lost' AND restart);

CREATE FUNCTION is_kept_awake(sandbox sandboxes) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (
        SELECT FROM active_processes WHERE environment_id = sandbox.owner_id AND keep_awake AND status = 'running'
    )
$$;
