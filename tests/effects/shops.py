"""One small shop on each library. A handler gets a `till`, which acts inside the current transaction."""

import asyncio
import contextlib
import copy
import functools
import inspect
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sqlalchemy
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker
from sqlalchemy.util import await_only

from redeliver_sqlalchemy import Inbox, Outbox, metadata

SAMPLES = Path(__file__).with_name("samples")


WITHOUT_PREPARED_STATEMENTS = {
    "postgresql+psycopg": {"prepare_threshold": None},
    "postgresql+psycopg_async": {"prepare_threshold": None},
    "postgresql+psycopg2": {},
    "postgresql+asyncpg": {
        "statement_cache_size": 0,
        "prepared_statement_cache_size": 0,
        "prepared_statement_name_func": lambda: f"__asyncpg_{uuid.uuid4()}__",
    },
}


def engine_for(url, driver=None, make=sqlalchemy.create_engine, **options):
    on_sqlite = url.startswith("sqlite")
    driver = driver or ("sqlite" if on_sqlite else "postgresql+psycopg")
    patience = {"timeout": 60} if on_sqlite else {}
    return make(sqlalchemy.make_url(url).set(drivername=driver), **{"connect_args": patience, **options})


def empty(engine):
    with engine.begin() as connection:
        for table in ("shop_charge", "django_migrations", "alembic_version"):
            connection.exec_driver_sql(f"DROP TABLE IF EXISTS {table}")
    metadata.drop_all(engine)
    if engine.dialect.name == "postgresql":
        with engine.begin() as connection:  # A test may have dropped the table by itself.
            connection.exec_driver_sql("DROP FUNCTION IF EXISTS redeliver_outbox_commit")


class Shop:
    def __init__(self, url):
        self.url = url
        self.observer = engine_for(url, pool_pre_ping=True)

    def sql(self, statement, **parameters):
        with self.observer.begin() as connection:
            result = connection.execute(sqlalchemy.text(statement), parameters)
            return [tuple(row) for row in result] if result.returns_rows else None

    def count(self, table):
        return self.sql(f"SELECT count(*) FROM {table}")[0][0]

    def charges(self):
        return sorted(name for (name,) in self.sql("SELECT name FROM shop_charge"))

    def restore(self, release):
        """Replace the whole database with the one that a release left."""
        empty(self.observer)
        self.load(f"{release}/{self.library}")

    def load(self, sample):
        with self.observer.begin() as connection:
            script = (SAMPLES / f"{sample}-{connection.dialect.name}.sql").read_text("utf-8")
            for statement in re.split(r";\n(?! |END)", script)[:-1]:  # Not inside a function.
                connection.exec_driver_sql(statement)

    def call(self, handler, given):
        result = handler(given)
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    def publish(self, *bodies, destination="events", **keywords):
        with self.transaction() as till:
            return [till.publish(destination, body, **keywords) for body in bodies]

    @contextlib.contextmanager
    def elsewhere(self, body, **keywords):
        """A transaction on another thread that has written a message, and commits when the block ends."""
        with ThreadPoolExecutor(1) as thread:
            transaction = self.transaction()
            till = thread.submit(transaction.__enter__).result()
            try:
                thread.submit(lambda: (till.publish("events", body, **keywords), till.flush())).result()
                yield
            finally:
                thread.submit(transaction.__exit__, None, None, None).result()

    def read_locks_of_a_publish(self, **keywords):
        """Serializable transactions conflict through these. They outlast a commit while an older transaction runs."""
        self.publish("so that the table is small, and not empty", **keywords)
        self.sql("ANALYZE")
        with self.observer.connect().execution_options(isolation_level="SERIALIZABLE") as older:
            older.exec_driver_sql("SELECT 1")
            with self.transaction() as till:
                till.sql("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
                till.publish("events", "serializable", key="k", **keywords)
            return self.sql("SELECT locktype, relation::regclass::text FROM pg_locks WHERE mode = 'SIReadLock'")

    def kill_connections(self):
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        self.sql(f"SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE {others}")

    def close(self):
        self.observer.dispose()


class AlchemyTill:
    def __init__(self, shop, session, given, wait=lambda function: function()):
        self.publish = lambda *args, outbox=None, **keywords: shop.named(outbox).publish(given, *args, **keywords)
        self.flush, self.savepoint, self.session, self.wait = session.flush, session.begin_nested, session, wait

    def sql(self, statement, **parameters):
        self.session.execute(sqlalchemy.text(statement), parameters)

    def charge(self, name):
        self.sql("INSERT INTO shop_charge (name) VALUES (:name)", name=name)

    def roll_back(self):
        self.session.rollback()


class AlchemyShop(Shop):
    library = "sqlalchemy"

    def __init__(self, url, driver):
        super().__init__(url)
        self.driver, self.is_async = driver, "async" in driver or "aio" in driver
        empty(self.observer)
        metadata.create_all(self.observer)
        self.sql("CREATE TABLE shop_charge (name text)")
        self._open(url)

    @contextlib.contextmanager
    def through(self, url):
        """The same shop at another address, with the driver's settings for a pooler."""
        other = copy.copy(self)
        other._open(url, connect_args=WITHOUT_PREPARED_STATEMENTS[self.driver])
        with contextlib.closing(other):
            yield other

    def _open(self, url, **options):
        if self.is_async:  # With no pool, because each call of a test has a new event loop.
            self.engine = engine_for(url, self.driver, create_async_engine, poolclass=sqlalchemy.NullPool, **options)
            self.sessions = async_sessionmaker(self.engine)
            asyncio.run(self._connect_once())
        else:
            self.engine = engine_for(url, self.driver, **options)
            self.sessions = sessionmaker(self.engine)
        self.outbox = Outbox(self.sessions)

    def named(self, name):
        return self.outbox if name is None else Outbox(self.sessions, name=name)

    def relay(self, broker, outbox=None, **settings):
        return self.named(outbox).relay(broker, **settings)

    def migrate(self):
        metadata.create_all(self.observer)

    async def _connect_once(self):
        """An engine's first connection takes a lock that two event loops can't share."""
        async with self.engine.connect():
            pass

    def once(self, handler, *, key=None, **settings):
        def plain(given, session):
            return handler(given, AlchemyTill(self, session, session))

        async def awaited(given, session):
            def wait(function):
                return await_only(asyncio.to_thread(function))

            return await session.run_sync(lambda inner: handler(given, AlchemyTill(self, inner, session, wait)))

        return Inbox(self.sessions, **settings).once(key=key)(awaited if self.is_async else plain)

    @contextlib.contextmanager
    def transaction(self):
        with sessionmaker(self.observer).begin() as session:
            yield AlchemyTill(self, session, session)

    def close(self):
        if not self.is_async:
            self.engine.dispose()
        super().close()


class DjangoShop(Shop):
    library = "django"
    is_async = False

    def __init__(self, url):
        import django

        import redeliver_django

        super().__init__(url)
        django.setup()
        empty(self.observer)
        self.migrate()
        self._library, self.relay = redeliver_django, redeliver_django.relay

    @contextlib.contextmanager
    def through(self, url):
        from unittest import mock

        from django.db import connections

        with mock.patch.dict(connections.settings["default"], PORT=sqlalchemy.make_url(url).port):
            yield self

    def migrate(self):
        from django.core.management import call_command
        from django.db import connection

        with contextlib.closing(connection):
            call_command("migrate", verbosity=0)

    def once(self, handler, **settings):
        return self._library.once(**settings)(lambda given: handler(given, DjangoTill()))

    @contextlib.contextmanager
    def transaction(self):
        from django.db import connection, transaction

        with contextlib.closing(connection), transaction.atomic():
            yield DjangoTill()

    def close(self):
        from django.db import connections

        connections.close_all()
        super().close()


class DjangoTill:
    def __init__(self):
        from django.db import connection, transaction
        from shop.models import Charge

        import redeliver_django

        self.publish, self.savepoint = redeliver_django.publish, transaction.atomic
        self.roll_back = functools.partial(transaction.set_rollback, True)
        self.charge = lambda name: Charge.objects.create(name=name)
        self.sql = lambda statement: connection.cursor().execute(statement)

    def wait(self, function):
        return function()

    def flush(self):
        pass
