CREATE TABLE redeliver_inbox (
    digest VARCHAR(64) NOT NULL,
    format SMALLINT NOT NULL,
    source TEXT,
    subscription TEXT,
    "key" TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (digest)
);
CREATE INDEX redeliver_inbox_expiry ON redeliver_inbox (expires_at);
CREATE TABLE redeliver_outbox (
    seq INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    format SMALLINT NOT NULL,
    destination TEXT NOT NULL,
    message_id TEXT NOT NULL,
    "key" TEXT,
    body BLOB NOT NULL,
    fields TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    refusals INTEGER NOT NULL,
    retry_at BIGINT,
    set_aside_at BIGINT,
    error TEXT
);
CREATE INDEX redeliver_outbox_waiting ON redeliver_outbox ("key") WHERE retry_at IS NOT NULL;
INSERT INTO redeliver_inbox (digest, format, source, subscription, key, expires_at)
VALUES ('1f40a83f64e131abe754129b3ee28b6dbdb63ad1fc4c2b372cca4d90e59b5b74', 1, 'payments', 'billing', 'id-seen', 4951813068155);
INSERT INTO redeliver_inbox (digest, format, source, subscription, key, expires_at)
VALUES ('646c1dd4adbf0b52c6f91adfd14adbb5d947e54ac0ff862fb6d617db51986e7c', 1, 'payments', NULL, '["\u00e9", "7"]', 4951813068172);
INSERT INTO redeliver_outbox (format, destination, message_id, key, body, fields, created_at, refusals, retry_at, set_aside_at, error)
VALUES (1, 'events', '7b2720f924244538b582f40e49781108', NULL, X'706c61696e', '{}', 1798213068210, 0, NULL, NULL, NULL);
INSERT INTO redeliver_outbox (format, destination, message_id, key, body, fields, created_at, refusals, retry_at, set_aside_at, error)
VALUES (1, 'events', 'aside', NULL, X'736574206173696465', '{}', 1798213068225, 0, NULL, 1798213068225, 'MessageTooLarge: too large');
INSERT INTO redeliver_outbox (format, destination, message_id, key, body, fields, created_at, refusals, retry_at, set_aside_at, error)
VALUES (1, 'events', 'full', 'k', X'00ff', '{"headers": {"h": "\u00e9"}, "content_type": "a/b", "properties": {"priority": 3, "timestamp": "2026-01-01T00:00:00+00:00"}, "delay": 0.01, "trace": {"traceparent": "00-9b6002e7aa9060dd65d857e3304e2c0f-b0efb1c1c5d2cbbb-03"}}', 1798213068238, 0, NULL, NULL, NULL);
