ALTER TABLE tokens
    ADD COLUMN expires_at timestamptz,
    ADD COLUMN last_used_at timestamptz,
    -- The token that made it, which may be gone by now. Null if an operator's command did.
    ADD COLUMN created_by text;

CREATE TABLE audit_entries (
    seq bigint GENERATED ALWAYS AS IDENTITY,
    account_id text NOT NULL,
    -- Both are null for an operator's command.
    token_id text,
    token_name text,
    action text NOT NULL,
    -- What the path names, and what the request made or changed.
    target_id text,
    resource_id text,
    job_id text,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (account_id, seq)
);
CREATE INDEX audit_entries_of_token ON audit_entries (token_id, seq);
CREATE INDEX audit_entries_of_target ON audit_entries (target_id, created_at) WHERE target_id IS NOT NULL;
CREATE INDEX audit_entries_of_resource ON audit_entries (resource_id) WHERE resource_id IS NOT NULL;
CREATE INDEX audit_entries_by_age ON audit_entries (created_at);
