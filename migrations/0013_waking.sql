-- Lets the scheduler find the hibernated sandboxes that should be awake, without reading all the others.
ALTER TABLE sandboxes ADD COLUMN hibernated_while_kept_awake boolean NOT NULL DEFAULT false;
CREATE INDEX sandboxes_to_wake ON sandboxes (id)
WHERE state = 'hibernated' AND (hibernated_while_kept_awake OR requested_state = 'awake');
