-- A limit that is null is not set.
ALTER TABLE accounts
    ADD COLUMN limit_sandboxes integer,
    ADD COLUMN limit_memory_mib bigint,
    ADD COLUMN limit_cpus integer,
    ADD COLUMN limit_stored_bytes bigint,
    ADD COLUMN limit_requests_per_second integer,
    -- When a scheduler last compared the stored bytes with their limit.
    ADD COLUMN storage_checked_at timestamptz NOT NULL DEFAULT 'epoch';

ALTER TABLE sandboxes
    -- What of its account's allowance the sandbox is waiting for. It means nothing unless a job waits too.
    ADD COLUMN held_back_by text;
CREATE INDEX sandboxes_of_account ON sandboxes (account_id);
CREATE INDEX sandboxes_in_memory ON sandboxes (account_id) WHERE worker_id IS NOT NULL AND state <> 'hibernated';
CREATE INDEX sandboxes_by_idleness ON sandboxes (state, active_at) WHERE worker_id IS NOT NULL;

-- The memory of the worker's guests at its last heartbeat, for metrics.
ALTER TABLE workers ADD COLUMN reported_used_mib bigint NOT NULL DEFAULT 0;

-- How many requests the API processes have reserved for an account in one second.
CREATE UNLOGGED TABLE request_counts (
    account_id text PRIMARY KEY,
    second timestamptz NOT NULL,
    reserved integer NOT NULL
);

-- What counts against the limit on sandboxes. A fork or a deployment that is still to make one counts too.
CREATE FUNCTION count_sandboxes(account text) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT (SELECT count(*) FROM sandboxes WHERE account_id = account AND deleted_at IS NULL) + (
        SELECT count(*) + coalesce(sum(jsonb_array_length(work #> '{e2b,sandbox,siblings}')), 0)
        FROM jobs j JOIN sandboxes s ON s.id = j.sandbox_id
        WHERE j.account_id = account AND finished_at IS NULL AND (kind = 'fork' OR kind = 'deploy' AND profile = 'app')
    )
$$;

-- What counts against the limit on stored bytes: checkpoints, the records of Runs, and the account's own images.
CREATE FUNCTION count_stored_bytes(account text) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT (SELECT coalesce(sum(stored_bytes + run_bytes), 0) FROM sandboxes WHERE account_id = account) + (
        SELECT coalesce(sum(bytes), 0) FROM images WHERE digest IN (
            SELECT digest FROM image_names WHERE account_id = account
            EXCEPT SELECT digest FROM image_names WHERE account_id IS NULL
        )
    )
$$;
