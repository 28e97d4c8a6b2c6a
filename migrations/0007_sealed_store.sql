-- Each master key that is accepted, with the root key sealed under it. See `core/src/db/master_key.rs`.
CREATE TABLE master_keys (
    fingerprint bytea PRIMARY KEY,
    wrapped_root_key bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);

-- The key of each account's objects in the store, sealed under the root key.
CREATE TABLE account_keys (
    account_id text PRIMARY KEY REFERENCES accounts,
    wrapped_key bytea NOT NULL
);

-- Whether the store may still have objects in format 1, which is not encrypted.
ALTER TABLE installation ADD COLUMN has_plain_objects boolean NOT NULL DEFAULT true;
ALTER TABLE installation ALTER COLUMN has_plain_objects SET DEFAULT false;

ALTER TABLE objects
    ADD COLUMN is_sealed boolean NOT NULL DEFAULT false,
    -- Set for an object that replaces a pack. Checkpoints still name the original pack, and offsets in it. The
    -- arrays say for each blob that was kept where it began in the original, and where it ends in this object.
    ADD COLUMN original_path text,
    ADD COLUMN original_offsets integer[],
    ADD COLUMN blob_ends integer[];
ALTER TABLE objects ALTER COLUMN is_sealed SET DEFAULT true;
CREATE INDEX objects_by_original ON objects (original_path) WHERE original_path IS NOT NULL;

-- What the output and patches of Runs take in the store.
ALTER TABLE runs ADD COLUMN stored_bytes bigint NOT NULL DEFAULT 0;
ALTER TABLE sandboxes ADD COLUMN run_bytes bigint NOT NULL DEFAULT 0;
CREATE INDEX runs_by_end ON runs (finished_at) WHERE finished_at IS NOT NULL;
