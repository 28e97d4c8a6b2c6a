-- Jobs in format 2. A finished job has a typed outcome, and each surface of the API makes its own status and
-- envelope from that. A Run's outcome is only its id. `work` is the same as in format 1.
ALTER TABLE jobs RENAME COLUMN result TO outcome;

-- The outcome is edited as text, because a command's output can hold a NUL, which jsonb refuses.
UPDATE jobs j SET format = 2, outcome = CASE
    WHEN j.finished_at IS NULL THEN NULL
    WHEN j.kind = 'run' THEN '{"run":"' || (j.work ->> 'id') || '"}'
    ELSE '{"' || CASE
        WHEN j.kind IN ('command', 'commit', 'checkpoint', 'import') THEN j.kind
        WHEN j.kind IN ('write', 'delete_file') THEN 'file'
        WHEN j.kind = 'delete' THEN 'deleted'
        WHEN s.profile = 'environment' THEN 'environment'
        WHEN s.profile = 'production' THEN 'deployment'
        WHEN j.kind = 'serve' THEN 'preview'
        ELSE 'app'
    END || '":' || CASE
        WHEN s.profile = 'environment' THEN substr(left(j.outcome, -1), length('{"data":') + 1)
        ELSE j.outcome
    END || '}'
END
FROM sandboxes s WHERE s.id = j.sandbox_id;

ALTER TABLE jobs
    DROP COLUMN http_status,
    ALTER COLUMN format SET DEFAULT 2,
    -- The job of an image belongs to no sandbox, and its `owner_id` is the image's name.
    ALTER COLUMN sandbox_id DROP NOT NULL;

-- Workers hear of a sandbox's jobs by notification and by polling. The queue's messages were only hints.
DELETE FROM apalis.jobs;

-- Whether a token reaches a sandbox. `confined_to` is the Project or App that the token is confined to, if any.
CREATE FUNCTION in_scope(sandbox sandboxes, account text, confined_to text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT sandbox.account_id = account
        AND (confined_to IS NULL OR confined_to IN (sandbox.owner_id, sandbox.project_id, sandbox.app_id))
$$;
