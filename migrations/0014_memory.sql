-- A guest's memory is now kept in the store, so a hibernated sandbox needs no worker.

-- A memory image on a worker's disk belongs to an older guest agent, and cannot be loaded. The worker finds the
-- sandbox paused and without a guest, and records a cold restart.
UPDATE sandboxes SET state = 'paused' WHERE state = 'hibernated';

ALTER TABLE sandboxes
    DROP COLUMN memory_image,
    -- The memory that was stored last. A hibernated sandbox resumes from it. For a guest that has resumed, it is
    -- the base of the next.
    ADD COLUMN memory jsonb;
CREATE INDEX sandboxes_hibernated ON sandboxes (active_at)
WHERE state = 'hibernated' AND requested_state IS DISTINCT FROM 'paused';

ALTER TABLE checkpoints
    -- Both are set for a checkpoint that has memory.
    ADD COLUMN memory jsonb,
    ADD COLUMN processes jsonb;

-- For an object that a hibernation has stored, the manifest of that hibernation's RAM. Such an object is not billed.
-- This is cleared once a checkpoint needs the object.
ALTER TABLE objects ADD COLUMN free_for text;

-- Sealed. What a worker needs to go on with a Run that was moved. Kept only until the Run ends.
ALTER TABLE runs ADD COLUMN handover bytea;

-- Which stored memory the worker can load. Null if it can load none.
ALTER TABLE workers ADD COLUMN platform text;

-- Every sandbox that has a worker now counts against the worker and the account.
DROP INDEX sandboxes_in_memory;
CREATE INDEX sandboxes_in_memory ON sandboxes (account_id) WHERE worker_id IS NOT NULL;
DROP VIEW live_workers, worker_loads, account_shares;

-- Each worker with what its guests take. `load` is the share of its memory, plus that of four
-- running vCPUs for each of its CPUs.
CREATE VIEW worker_loads AS
SELECT w.*, used.*, memory_mib - used_mib AS free_mib, used_mib::float8 / memory_mib + used_cpus / (4.0 * cpus) AS load
FROM workers w, LATERAL (
    SELECT count(*) AS sandboxes, coalesce(sum(memory_mib), 0) AS used_mib,
           coalesce(sum(cpus) FILTER (WHERE state <> 'paused'), 0) AS used_cpus
    FROM sandboxes WHERE worker_id = w.id
) used;

CREATE VIEW live_workers AS SELECT * FROM worker_loads WHERE status = 'ready' AND heartbeat_at + lease > now();

CREATE VIEW account_shares AS
SELECT account_id, sum(memory_mib) AS held_mib FROM sandboxes WHERE worker_id IS NOT NULL GROUP BY account_id;

-- A sandbox of a template, saved once the template's start command was ready. New sandboxes begin as its copies.
CREATE TABLE warm_starts (
    build_id text PRIMARY KEY REFERENCES builds ON DELETE CASCADE,
    account_id text NOT NULL REFERENCES accounts,
    -- As in `checkpoints`.
    manifest text NOT NULL,
    memory jsonb NOT NULL,
    processes jsonb NOT NULL
);
CREATE INDEX warm_starts_of_account ON warm_starts (account_id);
