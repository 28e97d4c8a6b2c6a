-- The deployment that takes over this one's data folder. While it is set, this deployment's server must not run.
ALTER TABLE deployments ADD COLUMN handed_to text;
CREATE INDEX deployments_handed_over ON deployments (id) WHERE handed_to IS NOT NULL AND status = 'live';
