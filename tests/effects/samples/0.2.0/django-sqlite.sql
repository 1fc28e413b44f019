CREATE TABLE "django_migrations" ("id" integer NOT NULL PRIMARY KEY AUTOINCREMENT, "app" varchar(255) NOT NULL, "name" varchar(255) NOT NULL, "applied" datetime NOT NULL);
INSERT INTO "django_migrations" VALUES(1,'redeliver_django','0001_initial','2026-12-31 14:12:31.022350');
INSERT INTO "django_migrations" VALUES(2,'redeliver_django','0002_named_outboxes','2026-12-31 14:12:31.042958');
INSERT INTO "django_migrations" VALUES(3,'shop','0001_initial','2026-12-31 14:12:31.047569');
CREATE TABLE "redeliver_inbox" ("digest" varchar(64) NOT NULL PRIMARY KEY, "format" smallint NOT NULL, "source" text NULL, "subscription" text NULL, "key" text NOT NULL, "expires_at" bigint NOT NULL);
INSERT INTO "redeliver_inbox" VALUES('1f40a83f64e131abe754129b3ee28b6dbdb63ad1fc4c2b372cca4d90e59b5b74',2,'payments','billing','id-seen
292e96b6 tests.effects.shops.DjangoShop.once.<locals>.<lambda>',4952326351057);
INSERT INTO "redeliver_inbox" VALUES('646c1dd4adbf0b52c6f91adfd14adbb5d947e54ac0ff862fb6d617db51986e7c',2,'payments',NULL,'["\u00e9", "7"]
c27aa508 tests.effects.shops.DjangoShop.once.<locals>.<lambda>',4952326351060);
INSERT INTO "redeliver_inbox" VALUES('f8907f6ab7fac28e3555fd9f5ad31451734c4568800178ee362c35a0389c14a0',2,'payments',NULL,'id-shipped
f773d237,0504a47c tests.effects.test_inbox_identity.pack',4952326351065);
INSERT INTO "redeliver_inbox" VALUES('3128d8860300c4fd2a6608d17fa069040218b0c7b6e871875bcf96b1163ec64d',2,'payments',NULL,'id-shipped
f773d237,0504a47c,8be1a025 tests.effects.test_inbox_identity.ship',4952326351065);
CREATE TABLE "redeliver_named_outbox" ("seq" integer NOT NULL PRIMARY KEY AUTOINCREMENT, "format" smallint NOT NULL, "destination" text NOT NULL, "message_id" text NOT NULL, "key" text NULL, "body" BLOB NOT NULL, "fields" text NOT NULL, "created_at" bigint NOT NULL, "refusals" integer NOT NULL, "retry_at" bigint NULL, "set_aside_at" bigint NULL, "error" text NULL, "outbox" text NOT NULL);
INSERT INTO "redeliver_named_outbox" VALUES(1,1,'events','61464f2f14f95cd018935e95766da6dc','k',X'6669727374','{}',1798726351070,0,NULL,NULL,NULL,'audit');
INSERT INTO "redeliver_named_outbox" VALUES(2,1,'events','ca1caea8ce9054e4c68f9f18c50c0425','k',X'7365636F6E64','{}',1798726351071,0,NULL,NULL,NULL,'audit');
CREATE TABLE "redeliver_outbox" ("seq" integer NOT NULL PRIMARY KEY AUTOINCREMENT, "format" smallint NOT NULL, "destination" text NOT NULL, "message_id" text NOT NULL, "key" text NULL, "body" BLOB NOT NULL, "fields" text NOT NULL, "created_at" bigint NOT NULL, "refusals" integer NOT NULL, "retry_at" bigint NULL, "set_aside_at" bigint NULL, "error" text NULL);
INSERT INTO "redeliver_outbox" VALUES(2,1,'events','cebf5003c3b61a12270c1c94004bfe45',NULL,X'736574206173696465','{}',1798726351074,0,NULL,1798726351091,'MessageTooLarge: too large');
INSERT INTO "redeliver_outbox" VALUES(3,1,'events','c75425270ee87167360fed3210d3bc0f','k',X'72656675736564','{}',1798726351076,1,1798726351343,NULL,'PublishError: full');
INSERT INTO "redeliver_outbox" VALUES(4,1,'events','71c7c849e6c1078442778c2be1176d5c','k',X'626568696E64206974','{}',1798726351077,0,NULL,NULL,NULL);
INSERT INTO "redeliver_outbox" VALUES(5,1,'events','9186ba222e5838287af761d31c7f0bfe',NULL,X'706C61696E','{}',1798726351200,0,NULL,NULL,NULL);
INSERT INTO "redeliver_outbox" VALUES(6,1,'events','07e4047681bea4c7fca1c834c9a51381',NULL,X'64656C61796564','{"delay": 0.05}',1798726351203,0,NULL,NULL,NULL);
INSERT INTO "redeliver_outbox" VALUES(7,1,'events','full','é',X'00FF','{"headers": {"h": "\u00e9"}, "content_type": "a/b", "properties": {"priority": 3, "timestamp": "2026-01-01T00:00:00+00:00"}}',1798726351206,0,NULL,NULL,NULL);
CREATE TABLE "redeliver_relay" ("token" varchar(32) NOT NULL PRIMARY KEY, "outbox" text NOT NULL, "number" bigint NOT NULL, "broker" text NOT NULL, "place" text NOT NULL, "expires_at" bigint NOT NULL, CONSTRAINT "redeliver_relay_number" UNIQUE ("outbox", "number"));
INSERT INTO "redeliver_relay" VALUES('6f2c9155faad46a9ab4c94c27b3b406d','main',1,'gatekeeper://','{"scheme": "gatekeeper", "ports": {"127.0.0.1": [0], "localhost": [0]}, "parts": {"path": "0"}, "tls": ""}',0);
CREATE TABLE "shop_charge" ("id" integer NOT NULL PRIMARY KEY AUTOINCREMENT, "name" text NOT NULL);
INSERT INTO "shop_charge" VALUES(1,'seen');
INSERT INTO "shop_charge" VALUES(2,'seen by its key');
CREATE INDEX "redeliver_inbox_expiry" ON "redeliver_inbox" ("expires_at");
CREATE INDEX "redeliver_outbox_waiting" ON "redeliver_outbox" ("key") WHERE "retry_at" IS NOT NULL;
CREATE INDEX "redeliver_named_order" ON "redeliver_named_outbox" ("outbox", "seq");
CREATE INDEX "redeliver_named_waiting" ON "redeliver_named_outbox" ("outbox", "key") WHERE "retry_at" IS NOT NULL;
CREATE INDEX "redeliver_named_keyed" ON "redeliver_named_outbox" ("outbox", "key", "seq") WHERE ("key" IS NOT NULL AND "set_aside_at" IS NULL);
CREATE INDEX "redeliver_named_routed" ON "redeliver_named_outbox" ("outbox", "destination", "key") WHERE ("key" IS NOT NULL AND "set_aside_at" IS NULL);
CREATE INDEX "redeliver_named_keyless" ON "redeliver_named_outbox" ("outbox", "destination", "seq") WHERE ("key" IS NULL AND "set_aside_at" IS NULL);
CREATE INDEX "redeliver_outbox_keyed" ON "redeliver_outbox" ("key", "seq") WHERE ("key" IS NOT NULL AND "set_aside_at" IS NULL);
CREATE INDEX "redeliver_outbox_routed" ON "redeliver_outbox" ("destination", "key") WHERE ("key" IS NOT NULL AND "set_aside_at" IS NULL);
CREATE INDEX "redeliver_outbox_keyless" ON "redeliver_outbox" ("destination", "seq") WHERE ("key" IS NULL AND "set_aside_at" IS NULL);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('django_migrations',3);
INSERT INTO "sqlite_sequence" VALUES('shop_charge',4);
INSERT INTO "sqlite_sequence" VALUES('redeliver_named_outbox',2);
INSERT INTO "sqlite_sequence" VALUES('redeliver_outbox',7);
