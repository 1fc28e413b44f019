"""The web console: counts, dead letters and their repair, for people with no terminal."""

from redeliver_console._console import Console

__all__ = ["Console"]
