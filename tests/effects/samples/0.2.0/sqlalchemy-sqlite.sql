CREATE TABLE redeliver_inbox (
	digest VARCHAR(64) NOT NULL, 
	format SMALLINT NOT NULL, 
	source TEXT, 
	subscription TEXT, 
	"key" TEXT NOT NULL, 
	expires_at BIGINT NOT NULL, 
	PRIMARY KEY (digest)
);
INSERT INTO "redeliver_inbox" VALUES('1f40a83f64e131abe754129b3ee28b6dbdb63ad1fc4c2b372cca4d90e59b5b74',2,'payments','billing','id-seen
292e96b6 tests.effects.shops.AlchemyShop.once.<locals>.plain',4952326347735);
INSERT INTO "redeliver_inbox" VALUES('646c1dd4adbf0b52c6f91adfd14adbb5d947e54ac0ff862fb6d617db51986e7c',2,'payments',NULL,'["\u00e9", "7"]
c27aa508 tests.effects.shops.AlchemyShop.once.<locals>.plain',4952326347738);
INSERT INTO "redeliver_inbox" VALUES('f8907f6ab7fac28e3555fd9f5ad31451734c4568800178ee362c35a0389c14a0',2,'payments',NULL,'id-shipped
f773d237,5e187edf tests.effects.test_inbox_identity.pack',4952326347744);
INSERT INTO "redeliver_inbox" VALUES('3128d8860300c4fd2a6608d17fa069040218b0c7b6e871875bcf96b1163ec64d',2,'payments',NULL,'id-shipped
f773d237,5e187edf,8be1a025 tests.effects.test_inbox_identity.ship',4952326347744);
CREATE TABLE redeliver_named_outbox (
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
	error TEXT, 
	outbox TEXT NOT NULL
);
INSERT INTO "redeliver_named_outbox" VALUES(1,1,'events','ee102a22874edf2b0c4ad2cc30e7704e','k',X'6669727374','{}',1798726347748,0,NULL,NULL,NULL,'audit');
INSERT INTO "redeliver_named_outbox" VALUES(2,1,'events','b51048f47dc97a3f3c46973aa6649e88','k',X'7365636F6E64','{}',1798726347750,0,NULL,NULL,NULL,'audit');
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
INSERT INTO "redeliver_outbox" VALUES(2,1,'events','cd210a4f96720c9dfb8aeaff11103278',NULL,X'736574206173696465','{}',1798726347755,0,NULL,1798726347779,'MessageTooLarge: too large');
INSERT INTO "redeliver_outbox" VALUES(3,1,'events','2e36448e14f02377823f14a49028e80e','k',X'72656675736564','{}',1798726347759,1,1798726348031,NULL,'PublishError: full');
INSERT INTO "redeliver_outbox" VALUES(4,1,'events','da84f2be58554b149ebb9f417cced390','k',X'626568696E64206974','{}',1798726347759,0,NULL,NULL,NULL);
INSERT INTO "redeliver_outbox" VALUES(5,1,'events','3cb14df6da55e53bedca15c629c18227',NULL,X'706C61696E','{}',1798726347890,0,NULL,NULL,NULL);
INSERT INTO "redeliver_outbox" VALUES(6,1,'events','990969079b6da907456e5a245ac7b24b',NULL,X'64656C61796564','{"delay": 0.05}',1798726347897,0,NULL,NULL,NULL);
INSERT INTO "redeliver_outbox" VALUES(7,1,'events','full','é',X'00FF','{"headers": {"h": "\u00e9"}, "content_type": "a/b", "properties": {"priority": 3, "timestamp": "2026-01-01T00:00:00+00:00"}}',1798726347899,0,NULL,NULL,NULL);
CREATE TABLE redeliver_relay (
	token VARCHAR(32) NOT NULL, 
	outbox TEXT NOT NULL, 
	number BIGINT NOT NULL, 
	broker TEXT NOT NULL, 
	place TEXT NOT NULL, 
	expires_at BIGINT NOT NULL, 
	PRIMARY KEY (token), 
	CONSTRAINT redeliver_relay_number UNIQUE (outbox, number)
);
INSERT INTO "redeliver_relay" VALUES('eb82c02018e34be0bb6a9de562f879e5','main',1,'gatekeeper://','{"scheme": "gatekeeper", "ports": {"127.0.0.1": [0], "localhost": [0]}, "parts": {"path": "0"}, "tls": ""}',0);
CREATE TABLE shop_charge (name text);
INSERT INTO "shop_charge" VALUES('seen');
INSERT INTO "shop_charge" VALUES('seen by its key');
CREATE INDEX redeliver_inbox_expiry ON redeliver_inbox (expires_at);
CREATE INDEX redeliver_outbox_keyless ON redeliver_outbox (destination, seq) WHERE key IS NULL AND set_aside_at IS NULL;
CREATE INDEX redeliver_outbox_keyed ON redeliver_outbox ("key", seq) WHERE key IS NOT NULL AND set_aside_at IS NULL;
CREATE INDEX redeliver_outbox_routed ON redeliver_outbox (destination, "key") WHERE key IS NOT NULL AND set_aside_at IS NULL;
CREATE INDEX redeliver_outbox_waiting ON redeliver_outbox ("key") WHERE retry_at IS NOT NULL;
CREATE INDEX redeliver_named_order ON redeliver_named_outbox (outbox, seq);
CREATE INDEX redeliver_named_keyless ON redeliver_named_outbox (outbox, destination, seq) WHERE key IS NULL AND set_aside_at IS NULL;
CREATE INDEX redeliver_named_waiting ON redeliver_named_outbox (outbox, "key") WHERE retry_at IS NOT NULL;
CREATE INDEX redeliver_named_routed ON redeliver_named_outbox (outbox, destination, "key") WHERE key IS NOT NULL AND set_aside_at IS NULL;
CREATE INDEX redeliver_named_keyed ON redeliver_named_outbox (outbox, "key", seq) WHERE key IS NOT NULL AND set_aside_at IS NULL;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('redeliver_named_outbox',2);
INSERT INTO "sqlite_sequence" VALUES('redeliver_outbox',7);
