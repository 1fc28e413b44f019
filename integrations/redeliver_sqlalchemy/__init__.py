"""An inbox and an outbox for SQLAlchemy, so that a message's effects happen once. See docs/effects.md."""

from redeliver_sqlalchemy._inbox import Inbox
from redeliver_sqlalchemy._outbox import Outbox
from redeliver_sqlalchemy._tables import metadata

__all__ = ["Inbox", "Outbox", "metadata"]
