ALTER TABLE accounts
    ADD COLUMN price_per_cpu_hour numeric NOT NULL DEFAULT 0,
    ADD COLUMN price_per_memory_gib_hour numeric NOT NULL DEFAULT 0,
    -- Whether the prices also apply to Apps and their deployments.
    ADD COLUMN prices_apps boolean NOT NULL DEFAULT false;

-- The usage of each hour. Unlike `usage`, these rows outlive their sandboxes.
CREATE TABLE usage_totals (
    account_id text NOT NULL REFERENCES accounts,
    hour timestamptz NOT NULL,
    -- Empty for a sandbox in no Project.
    project_id text NOT NULL,
    -- `environment`, `app` or `build`.
    kind text NOT NULL,
    running_seconds double precision NOT NULL,
    cpu_seconds double precision NOT NULL,
    memory_gib_seconds double precision NOT NULL,
    stored_byte_hours double precision NOT NULL,
    cost numeric NOT NULL,
    PRIMARY KEY (account_id, hour, project_id, kind)
);

INSERT INTO usage_totals
SELECT account_id, hour, coalesce(project_id, ''), profile, sum(running_seconds), sum(running_seconds * cpus),
    sum(running_seconds * memory_mib / 1024), sum(stored_byte_hours), sum(cost)
FROM usage JOIN sandboxes s ON s.id = sandbox_id GROUP BY 1, 2, 3, 4;

-- The metering of Apps begins now.
UPDATE sandboxes SET ran = '0', metered_at = now(), meter_at = now(),
    running_since = CASE WHEN running_since IS NOT NULL THEN now() END
WHERE profile IN ('app', 'production');
DROP INDEX sandboxes_to_meter;
CREATE INDEX sandboxes_to_meter ON sandboxes (meter_at) WHERE meter_at IS NOT NULL;

ALTER TABLE sandboxes
    -- Whether a read has woken the sandbox while its account had no credit.
    ADD COLUMN woken_without_credit boolean NOT NULL DEFAULT false;
CREATE INDEX sandboxes_woken_without_credit ON sandboxes (id) WHERE woken_without_credit AND state = 'running';
