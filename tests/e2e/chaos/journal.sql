-- Notes each write to a sandbox's rows, with its maker and the worker that held the sandbox then.
-- All such writes hold the sandbox's lock, so `seq` is their true order.
CREATE TABLE journal (
    seq bigserial,
    tx bigint DEFAULT txid_current(),
    writer text DEFAULT current_setting('application_name'),
    owner text,
    holder text,
    source text,
    -- A job's status, or an event's kind.
    what text,
    id text
);

CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE fields jsonb := to_jsonb(NEW);
BEGIN
    INSERT INTO journal (owner, holder, source, what, id)
    SELECT owner_id, worker_id, TG_TABLE_NAME, coalesce(fields ->> 'status', fields ->> 'kind'), NEW.id
    FROM sandboxes WHERE id = coalesce(fields ->> 'sandbox_id', NEW.id);
    RETURN NEW;
END $$;

CREATE TRIGGER note BEFORE UPDATE ON sandboxes FOR EACH ROW
    WHEN (current_setting('application_name') LIKE 'worker-%') EXECUTE FUNCTION note();
CREATE TRIGGER note BEFORE UPDATE ON jobs FOR EACH ROW WHEN (OLD.status <> NEW.status) EXECUTE FUNCTION note();
CREATE TRIGGER note BEFORE INSERT ON events FOR EACH ROW EXECUTE FUNCTION note();
CREATE TRIGGER note BEFORE INSERT ON checkpoints FOR EACH ROW EXECUTE FUNCTION note();
