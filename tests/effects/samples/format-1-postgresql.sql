CREATE TABLE redeliver_inbox (
    digest VARCHAR(64) NOT NULL,
    format SMALLINT NOT NULL,
    source TEXT,
    subscription TEXT,
    key TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (digest)
);
CREATE INDEX redeliver_inbox_expiry ON redeliver_inbox (expires_at);
CREATE TABLE redeliver_outbox (
    seq BIGSERIAL NOT NULL,
    format SMALLINT NOT NULL,
    destination TEXT NOT NULL,
    message_id TEXT NOT NULL,
    key TEXT,
    body BYTEA NOT NULL,
    fields TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    refusals INTEGER NOT NULL,
    retry_at BIGINT,
    set_aside_at BIGINT,
    error TEXT,
    PRIMARY KEY (seq)
);
CREATE INDEX redeliver_outbox_waiting ON redeliver_outbox (key) WHERE retry_at IS NOT NULL;
CREATE OR REPLACE FUNCTION redeliver_outbox_commit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'UPDATE ' || CAST(TG_RELID AS regclass) || ' SET seq = DEFAULT WHERE seq = $1' USING NEW.seq; PERFORM pg_notify('redeliver_outbox', ''); RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER redeliver_outbox_commit AFTER INSERT ON redeliver_outbox DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION redeliver_outbox_commit();
INSERT INTO redeliver_inbox (digest, format, source, subscription, key, expires_at)
VALUES ('1f40a83f64e131abe754129b3ee28b6dbdb63ad1fc4c2b372cca4d90e59b5b74', 1, 'payments', 'billing', 'id-seen', 4951813068745);
INSERT INTO redeliver_inbox (digest, format, source, subscription, key, expires_at)
VALUES ('646c1dd4adbf0b52c6f91adfd14adbb5d947e54ac0ff862fb6d617db51986e7c', 1, 'payments', NULL, '["\u00e9", "7"]', 4951813068763);
INSERT INTO redeliver_outbox (format, destination, message_id, key, body, fields, created_at, refusals, retry_at, set_aside_at, error)
VALUES (1, 'events', 'b6d95c914f314a058c5ce02e4afef7de', NULL, '\x706c61696e', '{}', 1798213068769, 0, NULL, NULL, NULL);
INSERT INTO redeliver_outbox (format, destination, message_id, key, body, fields, created_at, refusals, retry_at, set_aside_at, error)
VALUES (1, 'events', 'aside', NULL, '\x736574206173696465', '{}', 1798213068783, 0, NULL, 1798213068783, 'MessageTooLarge: too large');
INSERT INTO redeliver_outbox (format, destination, message_id, key, body, fields, created_at, refusals, retry_at, set_aside_at, error)
VALUES (1, 'events', 'full', 'k', '\x00ff', '{"headers": {"h": "\u00e9"}, "content_type": "a/b", "properties": {"priority": 3, "timestamp": "2026-01-01T00:00:00+00:00"}, "delay": 0.01, "trace": {"traceparent": "00-83b83d3c0e5dfd70505ebcb7468bf5e3-62c508406a464533-03"}}', 1798213068801, 0, NULL, NULL, NULL);
