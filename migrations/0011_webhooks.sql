-- The events of a whole account. Unlike `events`, these rows outlive their sandboxes.
CREATE TABLE account_events (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    account_id text NOT NULL,
    type text NOT NULL,
    -- The App, Environment or build.
    resource_id text NOT NULL,
    project_id text,
    data jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX account_events_of_account ON account_events (account_id, seq);
CREATE INDEX account_events_by_age ON account_events (created_at);

CREATE TABLE webhooks (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    account_id text NOT NULL REFERENCES accounts,
    url text NOT NULL,
    -- Empty for all types.
    event_types text[] NOT NULL,
    sealed_secret bytea NOT NULL,
    created_by text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX webhooks_of_account ON webhooks (account_id, seq);

-- `webhook_id` has no foreign key, so that deleting a webhook never fails the transaction of an event.
CREATE TABLE webhook_deliveries (
    seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    webhook_id text NOT NULL,
    event_id text NOT NULL REFERENCES account_events ON DELETE CASCADE,
    -- `pending`, `delivered` or `failed`.
    status text NOT NULL DEFAULT 'pending',
    -- Rises with each task that is queued for the delivery. Only the task of the present round may act.
    round integer NOT NULL DEFAULT 0,
    next_attempt_at timestamptz DEFAULT now(),
    attempts jsonb NOT NULL DEFAULT '[]',
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX webhook_deliveries_of_webhook ON webhook_deliveries (webhook_id, seq);
CREATE INDEX webhook_deliveries_of_event ON webhook_deliveries (event_id);
CREATE INDEX webhook_deliveries_pending ON webhook_deliveries (next_attempt_at) WHERE status = 'pending';
