ALTER TABLE runs
    -- Output that is longer than the `output` column is in parts in the store, and these are the offsets at
    -- which they end. What follows the last part is in `output_tail`.
    ADD COLUMN output_parts bigint[] NOT NULL DEFAULT '{}',
    ADD COLUMN output_tail bytea NOT NULL DEFAULT '',
    -- Whether the Run printed more than is kept, or may yet.
    ADD COLUMN output_incomplete boolean NOT NULL DEFAULT false,
    -- Why there is no patch, though `diff` lists the changes.
    ADD COLUMN patch_error text,
    -- The length of `diff` as JSON, so that a list can be cut to size without reading it.
    ADD COLUMN diff_bytes bigint NOT NULL DEFAULT 0;

-- Output that was stored whole is one part.
UPDATE runs SET
    output_parts = CASE WHEN output_bytes > octet_length(output) THEN ARRAY[output_bytes] ELSE '{}' END,
    output_incomplete = output_bytes >= 64 << 20
        OR (truncated AND output_bytes <= octet_length(output))
        OR (status IN ('running', 'interrupted') AND started_at IS NOT NULL AND diff IS NULL AND output_bytes = 0),
    patch_error = CASE WHEN diff -> 'truncated' = 'true' AND patch_bytes = 0
        THEN 'The patch was over its limit of 64 MiB.' END,
    diff_bytes = coalesce(octet_length(diff::text), 0);
