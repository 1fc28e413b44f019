CREATE FUNCTION public.redeliver_outbox_commit() RETURNS trigger
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_tidscan TO 'on'
    AS $_$ BEGIN
    EXECUTE 'UPDATE ONLY ' || CAST(TG_RELID AS regclass) || ' SET seq = DEFAULT WHERE ctid = $1' USING NEW.ctid;
    IF TG_NARGS = 0 THEN
        PERFORM pg_notify('redeliver_outbox', '');
    ELSE
        PERFORM pg_notify('redeliver_outbox_' || left(encode(sha256(convert_to(NEW.outbox, 'UTF8')), 'hex'), 16), '');
    END IF;
    RETURN NULL;
END $_$;
CREATE TABLE public.redeliver_inbox (
    digest character varying(64) NOT NULL,
    format smallint NOT NULL,
    source text,
    subscription text,
    key text NOT NULL,
    expires_at bigint NOT NULL
);
CREATE TABLE public.redeliver_named_outbox (
    seq bigint NOT NULL,
    format smallint NOT NULL,
    destination text NOT NULL,
    message_id text NOT NULL,
    key text,
    body bytea NOT NULL,
    fields text NOT NULL,
    created_at bigint NOT NULL,
    refusals integer NOT NULL,
    retry_at bigint,
    set_aside_at bigint,
    error text,
    outbox text NOT NULL
);
CREATE SEQUENCE public.redeliver_named_outbox_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.redeliver_named_outbox_seq_seq OWNED BY public.redeliver_named_outbox.seq;
CREATE TABLE public.redeliver_outbox (
    seq bigint NOT NULL,
    format smallint NOT NULL,
    destination text NOT NULL,
    message_id text NOT NULL,
    key text,
    body bytea NOT NULL,
    fields text NOT NULL,
    created_at bigint NOT NULL,
    refusals integer NOT NULL,
    retry_at bigint,
    set_aside_at bigint,
    error text
);
CREATE SEQUENCE public.redeliver_outbox_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.redeliver_outbox_seq_seq OWNED BY public.redeliver_outbox.seq;
CREATE TABLE public.redeliver_relay (
    token character varying(32) NOT NULL,
    outbox text NOT NULL,
    number bigint NOT NULL,
    broker text NOT NULL,
    place text NOT NULL,
    expires_at bigint NOT NULL
);
CREATE TABLE public.shop_charge (
    name text
);
ALTER TABLE ONLY public.redeliver_named_outbox ALTER COLUMN seq SET DEFAULT nextval('public.redeliver_named_outbox_seq_seq'::regclass);
ALTER TABLE ONLY public.redeliver_outbox ALTER COLUMN seq SET DEFAULT nextval('public.redeliver_outbox_seq_seq'::regclass);
INSERT INTO public.redeliver_inbox (digest, format, source, subscription, key, expires_at) VALUES ('1f40a83f64e131abe754129b3ee28b6dbdb63ad1fc4c2b372cca4d90e59b5b74', 2, 'payments', 'billing', 'id-seen
292e96b6 tests.effects.shops.AlchemyShop.once.<locals>.plain', 4952326349220);
INSERT INTO public.redeliver_inbox (digest, format, source, subscription, key, expires_at) VALUES ('646c1dd4adbf0b52c6f91adfd14adbb5d947e54ac0ff862fb6d617db51986e7c', 2, 'payments', NULL, '["\u00e9", "7"]
c27aa508 tests.effects.shops.AlchemyShop.once.<locals>.plain', 4952326349224);
INSERT INTO public.redeliver_inbox (digest, format, source, subscription, key, expires_at) VALUES ('3128d8860300c4fd2a6608d17fa069040218b0c7b6e871875bcf96b1163ec64d', 2, 'payments', NULL, 'id-shipped
f773d237,5e187edf,8be1a025 tests.effects.test_inbox_identity.ship', 4952326349229);
INSERT INTO public.redeliver_inbox (digest, format, source, subscription, key, expires_at) VALUES ('f8907f6ab7fac28e3555fd9f5ad31451734c4568800178ee362c35a0389c14a0', 2, 'payments', NULL, 'id-shipped
f773d237,5e187edf tests.effects.test_inbox_identity.pack', 4952326349229);
INSERT INTO public.redeliver_named_outbox (seq, format, destination, message_id, key, body, fields, created_at, refusals, retry_at, set_aside_at, error, outbox) VALUES (3, 1, 'events', 'e7ed7042d272b602c1b2ba2b059b9b9a', 'k', '\x6669727374', '{}', 1798726349237, 0, NULL, NULL, NULL, 'audit');
INSERT INTO public.redeliver_named_outbox (seq, format, destination, message_id, key, body, fields, created_at, refusals, retry_at, set_aside_at, error, outbox) VALUES (4, 1, 'events', '6d6b926f9f07fcc3f1674cdb31153570', 'k', '\x7365636f6e64', '{}', 1798726349241, 0, NULL, NULL, NULL, 'audit');
INSERT INTO public.redeliver_outbox (seq, format, destination, message_id, key, body, fields, created_at, refusals, retry_at, set_aside_at, error) VALUES (8, 1, 'events', '297c3ad6adb435e002167a52058033ef', 'k', '\x626568696e64206974', '{}', 1798726349258, 0, NULL, NULL, NULL);
INSERT INTO public.redeliver_outbox (seq, format, destination, message_id, key, body, fields, created_at, refusals, retry_at, set_aside_at, error) VALUES (4, 1, 'events', '211f2229a68d5661e2e688e39be3b389', NULL, '\x736574206173696465', '{}', 1798726349249, 0, NULL, 1798726349302, 'MessageTooLarge: too large');
INSERT INTO public.redeliver_outbox (seq, format, destination, message_id, key, body, fields, created_at, refusals, retry_at, set_aside_at, error) VALUES (7, 1, 'events', '09f0e3788b42f0349443482f7d2492a3', 'k', '\x72656675736564', '{}', 1798726349257, 1, 1798726349554, NULL, 'PublishError: full');
INSERT INTO public.redeliver_outbox (seq, format, destination, message_id, key, body, fields, created_at, refusals, retry_at, set_aside_at, error) VALUES (10, 1, 'events', '2d8cd632db88ff0a8d97188bf477063a', NULL, '\x706c61696e', '{}', 1798726349419, 0, NULL, NULL, NULL);
INSERT INTO public.redeliver_outbox (seq, format, destination, message_id, key, body, fields, created_at, refusals, retry_at, set_aside_at, error) VALUES (12, 1, 'events', '17c46a79cb477fa95d1411caf1476fde', NULL, '\x64656c61796564', '{"delay": 0.05}', 1798726349423, 0, NULL, NULL, NULL);
INSERT INTO public.redeliver_outbox (seq, format, destination, message_id, key, body, fields, created_at, refusals, retry_at, set_aside_at, error) VALUES (14, 1, 'events', 'full', 'é', '\x00ff', '{"headers": {"h": "\u00e9"}, "content_type": "a/b", "properties": {"priority": 3, "timestamp": "2026-01-01T00:00:00+00:00"}}', 1798726349426, 0, NULL, NULL, NULL);
INSERT INTO public.redeliver_relay (token, outbox, number, broker, place, expires_at) VALUES ('d42f275350ae45f8ac017e0db3e65756', 'public', 1, 'gatekeeper://', '{"scheme": "gatekeeper", "ports": {"localhost": [0], "127.0.0.1": [0]}, "parts": {"path": "0"}, "tls": ""}', 0);
INSERT INTO public.shop_charge (name) VALUES ('seen');
INSERT INTO public.shop_charge (name) VALUES ('seen by its key');
SELECT pg_catalog.setval('public.redeliver_named_outbox_seq_seq', 4, true);
SELECT pg_catalog.setval('public.redeliver_outbox_seq_seq', 14, true);
ALTER TABLE ONLY public.redeliver_inbox
    ADD CONSTRAINT redeliver_inbox_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY public.redeliver_named_outbox
    ADD CONSTRAINT redeliver_named_outbox_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.redeliver_outbox
    ADD CONSTRAINT redeliver_outbox_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.redeliver_relay
    ADD CONSTRAINT redeliver_relay_number UNIQUE (outbox, number);
ALTER TABLE ONLY public.redeliver_relay
    ADD CONSTRAINT redeliver_relay_pkey PRIMARY KEY (token);
CREATE INDEX redeliver_inbox_expiry ON public.redeliver_inbox USING btree (expires_at);
CREATE INDEX redeliver_named_keyed ON public.redeliver_named_outbox USING btree (outbox, key, seq) WHERE ((key IS NOT NULL) AND (set_aside_at IS NULL));
CREATE INDEX redeliver_named_keyless ON public.redeliver_named_outbox USING btree (outbox, destination, seq) WHERE ((key IS NULL) AND (set_aside_at IS NULL));
CREATE INDEX redeliver_named_order ON public.redeliver_named_outbox USING btree (outbox, seq);
CREATE INDEX redeliver_named_routed ON public.redeliver_named_outbox USING btree (outbox, destination, key) WHERE ((key IS NOT NULL) AND (set_aside_at IS NULL));
CREATE INDEX redeliver_named_waiting ON public.redeliver_named_outbox USING btree (outbox, key) WHERE (retry_at IS NOT NULL);
CREATE INDEX redeliver_outbox_keyed ON public.redeliver_outbox USING btree (key, seq) WHERE ((key IS NOT NULL) AND (set_aside_at IS NULL));
CREATE INDEX redeliver_outbox_keyless ON public.redeliver_outbox USING btree (destination, seq) WHERE ((key IS NULL) AND (set_aside_at IS NULL));
CREATE INDEX redeliver_outbox_routed ON public.redeliver_outbox USING btree (destination, key) WHERE ((key IS NOT NULL) AND (set_aside_at IS NULL));
CREATE INDEX redeliver_outbox_waiting ON public.redeliver_outbox USING btree (key) WHERE (retry_at IS NOT NULL);
CREATE CONSTRAINT TRIGGER redeliver_outbox_commit AFTER INSERT ON public.redeliver_named_outbox DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION public.redeliver_outbox_commit('named');
CREATE CONSTRAINT TRIGGER redeliver_outbox_commit AFTER INSERT ON public.redeliver_outbox DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION public.redeliver_outbox_commit();
