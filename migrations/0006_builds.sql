-- The checkpoint after one step of a build. It is the step's cache entry, and a built image is one of them.
CREATE TABLE layers (
    id text PRIMARY KEY,
    account_id text NOT NULL REFERENCES accounts,
    build_id text NOT NULL,
    -- A hash of the step and of the layer before it. A build without the cache adds a layer with the same key.
    key text NOT NULL,
    -- The image that the volume was written on top of.
    image_digest text NOT NULL REFERENCES images,
    manifest text NOT NULL,
    disk_mib integer NOT NULL,
    -- What this step and the steps before it have stored.
    bytes bigint NOT NULL,
    -- The image's variables and whether it has a shell, as the guest has reported them.
    variables jsonb NOT NULL,
    has_shell boolean NOT NULL,
    -- The worker that made the layer, and so is likely to have it cached.
    worker_id text,
    used_at timestamptz NOT NULL DEFAULT now(),
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX layers_by_key ON layers (account_id, key);
CREATE INDEX layers_by_manifest ON layers (account_id, manifest);
CREATE INDEX layers_of_image ON layers (image_digest);

CREATE TABLE builds (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    -- The build's id in E2B's protocol.
    uuid text NOT NULL UNIQUE DEFAULT gen_random_uuid(),
    account_id text NOT NULL REFERENCES accounts,
    -- The names that the image gets. They differ only in their tags, and `template` is what comes before the tag.
    names text[] NOT NULL,
    template text NOT NULL,
    cpus integer NOT NULL,
    memory_mib integer NOT NULL,
    disk_mib integer NOT NULL,
    status text NOT NULL DEFAULT 'waiting',
    error jsonb,
    -- The step that was last begun.
    step text,
    job_id text UNIQUE,
    -- The attempt at the job that may run steps. This fences an API process that has lost the job.
    attempt integer NOT NULL DEFAULT 0,
    sandbox_id text,
    -- The last step that was given to the sandbox. A later attempt waits for its job, and does not repeat it.
    step_job_id text,
    step_key text,
    log_lines bigint NOT NULL DEFAULT 0,
    log_bytes bigint NOT NULL DEFAULT 0,
    -- The result. `format` is that of `config`, here and in the other tables.
    layer_id text REFERENCES layers ON DELETE SET NULL,
    format smallint NOT NULL DEFAULT 1,
    config jsonb,
    created_at timestamptz NOT NULL DEFAULT now(),
    started_at timestamptz,
    finished_at timestamptz
);
CREATE INDEX builds_of_account ON builds (account_id, seq);
CREATE INDEX builds_of_template ON builds (account_id, template, seq);
CREATE INDEX builds_of_layer ON builds (layer_id);

CREATE TABLE build_logs (
    build_id text NOT NULL REFERENCES builds ON DELETE CASCADE,
    -- Counts from 0.
    number bigint NOT NULL,
    text text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (build_id, number)
);

ALTER TABLE image_names
    DROP CONSTRAINT image_names_pkey,
    ADD PRIMARY KEY (seq),
    -- Null for an image that all accounts share.
    ADD COLUMN account_id text REFERENCES accounts,
    ADD COLUMN config jsonb NOT NULL DEFAULT '{}',
    -- Both are set for a built image.
    ADD COLUMN layer_id text REFERENCES layers,
    ADD COLUMN build_id text REFERENCES builds;
CREATE UNIQUE INDEX image_names_by_name ON image_names (name, coalesce(account_id, ''));
CREATE INDEX image_names_of_account ON image_names (account_id, seq);
CREATE INDEX image_names_of_layer ON image_names (layer_id);
CREATE INDEX image_names_of_build ON image_names (build_id);

-- The uploads that builds and imports read. Each is the object `scratch/<id>`.
CREATE TABLE scratch_files (
    id text PRIMARY KEY,
    account_id text NOT NULL REFERENCES accounts,
    -- Null once the file is given up. The scheduler then deletes the object and the row.
    name text,
    is_complete boolean NOT NULL DEFAULT false,
    bytes bigint NOT NULL,
    used_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX scratch_files_by_name ON scratch_files (account_id, name);

CREATE INDEX image_jobs_open ON jobs (account_id, seq) WHERE sandbox_id IS NULL AND finished_at IS NULL;

-- Whether an unfinished build or import reads the file.
CREATE FUNCTION is_needed(file scratch_files) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (
        SELECT FROM jobs WHERE account_id = file.account_id AND sandbox_id IS NULL AND finished_at IS NULL
            AND work -> 'scratch_files' ? file.name
    )
$$;

ALTER TABLE sandboxes
    -- For a sandbox from a built image, the checkpoint that its volume starts as.
    ADD COLUMN image_manifest text,
    -- An Environment's working folder, if that is not /workspace.
    ADD COLUMN workspace text;
CREATE INDEX sandboxes_from_built_images ON sandboxes (account_id) WHERE image_manifest IS NOT NULL;
CREATE INDEX sandboxes_of_builds ON sandboxes (id) WHERE profile = 'build' AND deleted_at IS NULL;
DROP INDEX sandboxes_to_meter;
CREATE INDEX sandboxes_to_meter ON sandboxes (meter_at) WHERE profile IN ('environment', 'build');

ALTER TABLE environments
    ADD COLUMN image_config jsonb NOT NULL DEFAULT '{}',
    -- The login for `repository`. Sealed, and kept only until the initialization has ended.
    ADD COLUMN repository_login bytea;
