-- When the last collection of the account's garbage began.
ALTER TABLE accounts ADD COLUMN collected_at timestamptz NOT NULL DEFAULT 'epoch';

-- With these, a collection reads only the rows that are due.
CREATE INDEX jobs_by_end ON jobs (finished_at) WHERE finished_at IS NOT NULL;
CREATE INDEX idempotency_keys_by_age ON idempotency_keys (created_at);
CREATE INDEX objects_condemned ON objects (condemned_at) WHERE condemned_at IS NOT NULL;

-- True once a collection has found the event past its retention, and has kept it as one of the sandbox's newest.
ALTER TABLE events ADD COLUMN is_kept boolean NOT NULL DEFAULT false;
CREATE INDEX events_by_age ON events (created_at) WHERE NOT is_kept;
