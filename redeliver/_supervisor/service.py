"""What one process of `redeliver run` hosts: the targets that were named, with the flags applied."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import attrs

from redeliver import App, Broker, ConfigurationError, Event, Health, Listener, Worker
from redeliver._client.lifespans import between
from redeliver._letters.text import source_name
from redeliver._supervisor.assignment import Assignment
from redeliver._supervisor.frameworks import set_up_frameworks
from redeliver._supervisor.loading import load
from redeliver._worker.settings import WorkerSettings


@runtime_checkable
class Relay(Protocol):
    """An outbox's relay. The core knows only its shape."""

    @property
    def name(self) -> str: ...
    def __enter__(self) -> object: ...
    def __exit__(self, *exception: Any) -> None: ...
    def health(self) -> Health: ...
    def metrics(self) -> Mapping[str, float]: ...


class Service:
    """Making one imports the user's modules and finds the mistakes that need no broker."""

    def __init__(self, assignment: Assignment) -> None:
        set_up_frameworks()
        target = load(assignment.target, wanted="an App, a Listener or a function", example="handle")
        self._app = target if isinstance(target, App) else None
        self._listener: Listener | None = None
        self._relays = {name: _relay_maker(name) for name in assignment.relays}
        flags = {**assignment.settings, **{name: _function(hook) for name, hook in assignment.hooks.items()}}
        sources: list[WorkerSettings] = []
        if self._app is not None:
            sources = _of_app(self._app, assignment, flags)
        elif _makes_relay(target) and not (assignment.sources and callable(target)):
            if assignment.sources or flags or assignment.versions:
                raise ConfigurationError(
                    f"{assignment.target} is a relay, which takes neither --source nor a worker's flags; "
                    "leave them out, or name an App or a listener first"
                )
            self._relays[assignment.target] = _relay_maker(assignment.target)
        elif not callable(target):
            raise ConfigurationError(
                f"{assignment.target} is a {type(target).__name__}; name a Listener or a function, an App or an outbox"
            )
        elif not assignment.sources:
            raise ConfigurationError(f"{assignment.target} is not an App, so say what it reads with --source NAME")
        else:
            self._listener = target if isinstance(target, Listener) else Listener(target)
            sources = [WorkerSettings(source=source, **flags) for source in assignment.sources]
        self.own = sources
        """As the code and the flags have them, before the policy file."""

        self.sources = [_under_file(each, assignment) for each in sources]
        self.known_sources = list(dict.fromkeys(each.source for each in (self._app.sources if self._app else sources)))

    def relays(self, broker: Broker) -> list[Relay]:
        made = {name: make(broker) for name, make in self._relays.items()}
        for name, relay in made.items():
            if not isinstance(relay, Relay):
                raise ConfigurationError(f"{name} gave a {type(relay).__name__}; it must return outbox.relay(broker)")
        return list(made.values())

    def worker(self, broker: Broker, on_start: Callable[[], None]) -> Worker | None:
        """`on_start` is called inside the lifespan, before the first handler. Relays alone have no worker."""
        if self._app is not None:
            return self._app._workers_with(broker, self.sources, on_start)
        if self._listener is not None:
            lifespan = functools.partial(between, contextlib.nullcontext, None, on_start)
            return broker._worker([(each, self._listener) for each in self.sources], lifespan)
        return None


def _of_app(app: App, assignment: Assignment, flags: dict[str, Any]) -> list[WorkerSettings]:
    if not app.sources:
        raise ConfigurationError(f"{assignment.target} has no listeners; import the modules that call its listen()")
    if "batch" in flags:
        raise ConfigurationError(
            "--batch-size and --batch-wait would change what an App's handlers get; pass batch=Batch(...) to listen()"
        )
    subscription = flags.pop("subscription", None)
    offered = [own for own in app.sources if subscription in (None, own.subscription)]
    unknown = [
        source_name(name, subscription) for name in assignment.sources if all(own.source != name for own in offered)
    ]
    if unknown or not offered:
        known = ", ".join(source_name(own.source, own.subscription) for own in app.sources)
        asked = ", ".join(unknown) or f"any source with the subscription {subscription}"
        raise ConfigurationError(f"{assignment.target} does not read {asked}; it reads {known}")
    return [_overridden(own, flags) for own in offered if not assignment.sources or own.source in assignment.sources]


def _overridden(own: WorkerSettings, flags: Mapping[str, Any]) -> WorkerSettings:
    """A flag replaces the listener's value, but never takes away its hooks or its tuned breaker."""
    changes = {**flags, "on_event": _both(own.on_event, flags.get("on_event"))}
    changes["breaker"] = own.breaker or flags.get("breaker")
    if (first := own.redact) is not None and (second := flags.get("redact")) is not None:
        changes["redact"] = lambda text: second(first(text))
    try:
        return attrs.evolve(own, **changes)
    except ConfigurationError as error:
        raise ConfigurationError(f"the flags do not fit the listener of {own.source}: {error}") from None


def _under_file(own: WorkerSettings, assignment: Assignment) -> WorkerSettings:
    policy = assignment.versions[0].file.policy_for(own.source) if assignment.versions else None
    return attrs.evolve(own, policy=policy or own.policy)


def _both(
    first: Callable[[Event], object] | None, second: Callable[[Event], object] | None
) -> Callable[[Event], object] | None:
    if first is None or second is None:
        return second if first is None else first

    def both(event: Event) -> None:
        try:
            first(event)
        finally:
            second(event)

    return both


def _function(name: str) -> Any:
    found = load(name, wanted="a function", example="handle")
    if not callable(found):
        raise ConfigurationError(f"{name} is a {type(found).__name__}; name a function")
    if inspect.iscoroutinefunction(found):  # Joined to an app's own hook, it would never be awaited.
        raise ConfigurationError(f"{name} is an `async def`; name a plain function")
    return found


def _makes_relay(target: object) -> bool:
    """A handler must never be called with a broker, so a function is told by its parameter's name."""
    try:
        parameters: Sequence[str] = list(inspect.signature(getattr(target, "relay", target)).parameters)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return parameters[:1] == ["broker"]


def _relay_maker(name: str) -> Callable[[Broker], Any]:
    target = load(name, wanted="an outbox", example="outbox")
    if not _makes_relay(target):
        raise ConfigurationError(
            f"{name} is not an outbox, or a function of `broker` that returns a relay; "
            "only the first target can be an App or a listener"
        )
    return getattr(target, "relay", target)  # type: ignore[no-any-return]
