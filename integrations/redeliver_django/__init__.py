"""An inbox and an outbox for Django, so that a message's effects happen once. See docs/effects.md."""

from redeliver_django._inbox import once
from redeliver_django._outbox import publish, relay

__all__ = ["once", "publish", "relay"]
