"""The outbox: a message is a row of the transaction that publishes it."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, TypeAlias, Unpack, overload

from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, registry, scoped_session

from _redeliver_effects import rows
from _redeliver_effects.relay import Relay
from redeliver import Broker, ConfigurationError
from redeliver_sqlalchemy import _tables
from redeliver_sqlalchemy._database import open_database
from redeliver_sqlalchemy._sessions import Sessions, bind_of, check_sessions

_Plain: TypeAlias = Session | scoped_session[Any]
_Async: TypeAlias = AsyncSession | async_scoped_session[Any]


class _Row:
    """Adding an object does no I/O, so one method serves plain and async sessions."""


registry(metadata=_tables.metadata).map_imperatively(_Row, _tables.outbox)


class _Id(str):
    """A message's id. Async code may await it or not: the message is in the session either way."""

    __slots__ = ()

    def __await__(self) -> Generator[Any, None, str]:
        yield from ()
        return str(self)


class Outbox:
    """Publishes messages if, and only if, a transaction commits."""

    def __init__(self, sessions: Sessions) -> None:
        check_sessions(sessions, "Outbox")
        self._sessions = sessions

    @overload
    def publish(
        self, session: _Plain, destination: str, body: bytes | str, **keywords: Unpack[rows.Keywords]
    ) -> str: ...

    @overload
    def publish(
        self, session: _Async, destination: str, body: bytes | str, **keywords: Unpack[rows.Keywords]
    ) -> _Id: ...

    def publish(
        self, session: _Plain | _Async, destination: str, body: bytes | str, **keywords: Unpack[rows.Keywords]
    ) -> str:
        """Check a message, add it to the session, and return its id. The keywords are those of `Broker.publish`."""
        plain = _plain(session)
        bind_of(plain, _tables.outbox)
        columns = rows.pack(destination, body, keywords)
        row = _Row()
        for name, value in columns.items():
            setattr(row, name, value)
        plain.add(row)
        identity: str = columns["message_id"]
        return _Id(identity) if isinstance(session, AsyncSession | async_scoped_session) else identity

    def relay(self, broker: Broker) -> Relay:
        """A relay from this outbox to the broker, which has not started yet."""
        return Relay(open_database(bind_of(_plain(self._sessions()), _tables.outbox).engine), broker)


def _plain(session: object) -> Session:
    if isinstance(session, scoped_session | async_scoped_session):
        session = session()
    if isinstance(session, AsyncSession):
        return session.sync_session
    if isinstance(session, Session):
        return session
    raise ConfigurationError(
        f"the first argument must be the session that will commit, not a {type(session).__name__}; "
        "write outbox.publish(session, destination, body)"
    )
