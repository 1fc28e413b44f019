"""The inbox, the outbox and the relay under the fixtures that teams use."""

import asyncio
import contextlib
import secrets
import threading

import pytest
from sqlalchemy import StaticPool, create_engine, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import scoped_session, sessionmaker

import redeliver
from redeliver.testing import VirtualClock
from redeliver_sqlalchemy import Inbox, Outbox, metadata
from redeliver_sqlalchemy.testing import published

CHARGE, CHARGES = text("INSERT INTO charges VALUES (:name)"), text("SELECT name FROM charges ORDER BY name")
THRICE = redeliver.RedeliveryPolicy(delays=["1m", "1h"])


def create_tables(engine):
    with engine.begin() as connection:
        metadata.create_all(connection)
        connection.execute(text("CREATE TABLE charges (name text)"))


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.broker("postgres"))])
def engine(request, tmp_path):
    with contextlib.ExitStack() as stack:
        url = f"sqlite:///{tmp_path}/shop.db"
        if request.param == "postgres":
            server, name = request.getfixturevalue("broker_url").replace(":", "+psycopg:", 1), secrets.token_hex(4)
            stack.callback((admin := create_engine(server, isolation_level="AUTOCOMMIT")).dispose)
            connection = stack.enter_context(admin.connect())
            connection.execute(text(f"CREATE DATABASE team_{name}"))
            stack.callback(connection.execute, text(f"DROP DATABASE team_{name} WITH (FORCE)"))
            url = f"{server.rpartition('/')[0]}/team_{name}"
        stack.callback((engine := create_engine(url)).dispose)
        create_tables(engine)
        yield engine


def check_a_shop(sessions, clock, broker):
    """With the relay in its lifespan."""
    inbox, outbox = Inbox(sessions), Outbox(sessions)
    app = redeliver.App(policy=THRICE, lifespan=lambda: outbox.relay(app.broker))

    @app.listen("placed", timeout="30s")
    @inbox.once
    def charge(message, session):
        session.execute(CHARGE, {"name": message.id})
        outbox.publish(session, "paid", message.id)
        if message.id == "poison" or message.attempt == 1:
            raise KeyError

    for identity in ("good", "poison", "good"):
        broker.publish("placed", "", id=identity)
    clock.run(broker.workers(app))
    with sessions() as session:
        assert session.scalars(CHARGES).all() == ["good"]
    assert [(letter.message.id, letter.attempts) for letter in broker.dead_letters("placed")] == [("poison", 3)]
    assert (published(outbox), broker.stats("paid").ready) == ([], 1)


@pytest.mark.parametrize("mode", ["conditional_savepoint", "create_savepoint", "rollback_only"])
def test_a_rolled_back_test_sees_what_production_would_and_leaves_nothing(engine, clock, broker, mode):
    with engine.connect() as connection:
        connection.begin()
        check_a_shop(sessionmaker(connection, join_transaction_mode=mode), clock, broker)
    with engine.connect() as connection:
        assert connection.scalars(text("SELECT digest FROM redeliver_inbox")).all() == []


def test_a_connection_that_commits_each_statement_is_still_refused(engine, clock, broker):
    """Nobody would commit a transaction that we began on it."""
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.execute(CHARGE, {"name": "before"})
        broker.publish("q", "")
        clock.run(broker.worker("q", Inbox(sessionmaker(connection)).once(lambda message, session: None)))
        connection.execute(CHARGE, {"name": "later"})
    assert ["AUTOCOMMIT" in letter.error_message for letter in broker.dead_letters("q")] == [True]
    with engine.connect() as connection:
        assert connection.scalars(CHARGES).all() == ["before", "later"]


@pytest.mark.parametrize("settings", [{}, {"poolclass": StaticPool}])
def test_a_database_in_memory(clock, broker, settings):
    create_tables(engine := create_engine("sqlite://", **settings))
    check_a_shop(sessionmaker(engine), clock, broker)
    engine.dispose()


def test_an_async_app_in_a_rolled_back_test(engine, clock, broker):
    async def run_test(sessions):
        inbox, outbox = Inbox(sessions), Outbox(sessions)

        async def give_up(letter):
            async with sessions.begin() as session:
                await session.execute(CHARGE, {"name": "given up"})

        app = redeliver.App(policy=THRICE, on_dead_letter=give_up)

        @app.listen("placed", timeout="30s")
        @inbox.once
        async def charge(message, session):
            await session.execute(CHARGE, {"name": message.id})
            if message.id == "poison":
                raise KeyError

        async with sessions.begin() as session:
            for identity in ("good", "poison", "good"):
                outbox.publish(session, "placed", "", id=identity)
            assert len(await published(session)) == 3
        assert [message.id for message in await published(outbox)] == ["good", "poison", "good"]
        await clock.arun(broker.workers(app), outbox.relay(broker))
        async with sessions() as session:
            assert (await session.scalars(CHARGES)).all() == ["given up", "good"]
        async with outbox.relay(broker), sessions.begin() as session:
            outbox.publish(session, "later", "")
        assert (await published(sessions), broker.stats("later").ready) == ([], 1)

    async def main():
        driver = "sqlite+aiosqlite" if engine.name == "sqlite" else "postgresql+asyncpg"
        async_engine = create_async_engine(engine.url.set(drivername=driver))
        async with async_engine.connect() as connection:
            await connection.begin()
            await run_test(async_sessionmaker(connection))
        await async_engine.dispose()

    asyncio.run(main())


def test_the_clock_takes_over_from_a_relays_thread_and_keeps_a_delay(engine, clock, broker):
    sessions, came = sessionmaker(engine), threading.Event()
    outbox, times = Outbox(sessions), []
    with outbox.relay(broker):
        with sessions.begin() as session, broker.worker("background", lambda message: came.set()):
            outbox.publish(session, "background", "")
            session.commit()
            assert came.wait(60)
        with sessions.begin() as session:
            outbox.publish(session, "q", "", delay="1h")
        clock.run(broker.worker("q", lambda message: times.append(clock.elapsed)))
    assert times == [3600]


def test_published_takes_each_way_to_the_database(engine):
    sessions = sessionmaker(engine, autoflush=False)
    outbox, mail, scoped = Outbox(sessions), Outbox(sessions, name="mail"), scoped_session(sessions)
    outbox.publish(scoped, "a", "1")
    outbox.publish(scoped, "b", "2")
    mail.publish(scoped, "a", "3")

    def bodies(*arguments, **keywords):
        return [message.body for message in published(*arguments, **keywords)]

    assert bodies(scoped) == [b"1", b"2"]
    scoped.commit()
    assert bodies(outbox, "b") == bodies(sessions, destination="b") == [b"2"]
    assert bodies(mail) == bodies(sessions, outbox="mail") == [b"3"]


def test_mistakes_are_named(clock, broker):
    outboxes = [Outbox(sessionmaker(create_engine("sqlite://")), name="twice") for _ in range(2)]
    with pytest.raises(redeliver.ConfigurationError, match="has 2 sessionmakers"):
        published(outbox="twice")
    with pytest.raises(redeliver.ConfigurationError, match="destination="):
        published("orders")
    with pytest.raises(redeliver.ConfigurationError, match="this_clock"):
        VirtualClock().run(outboxes[0].relay(broker))
    with pytest.raises(redeliver.ConfigurationError, match=r"clock.run\(relay\)"):
        outboxes[0].relay(broker).run()
