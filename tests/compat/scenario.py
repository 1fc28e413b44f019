"""What every sample holds: a message that is ready, a retry that waits, and a dead letter."""

import contextlib
import os
from datetime import UTC, datetime, timedelta
from unittest import mock

import attrs

import redeliver
from benchmarks.speed.contestants._lambda_poller import Poller, aws_environment, sqs_client
from redeliver._message.records import PastFailure
from redeliver_lambda import sqs_handler
from tests.waiting import until

SOURCE = "sample-orders"
IN_ORDER = f"{SOURCE}-in-order"
"""In a database, the source whose message waits with a note."""

BODY = b"\x00\xffnot text: "
HEADERS = {"tenant": "café", "priority": "a name that ActiveMQ would obey"}
MESSAGE_FIELDS = ("body", "headers", "key", "id", "content_type", "source", "subscription", "attempt", "last_error")
BREAKER = redeliver.Breaker(window=4)
POLICY_FIELDS = ("initial_delay", "multiplier", "max_attempts", "dead_letter", "max_delay", "jitter", "max_age")


def publish(broker, source, name, **more):
    body = BODY + name.encode()
    broker.publish(source, body, id=name, key=f"key of {name}", headers=HEADERS, content_type="x/sample", **more)


def handle(broker, source, count, *, reject=None, **settings):
    """The first `count` messages and any that come with them, by id."""
    seen = {}

    def note(message):
        seen[message.id] = message
        if message.id == reject:
            raise redeliver.Reject("no")

    with broker.worker(source, note, **settings):
        until(lambda: len(seen) >= count, what=lambda: f"{count} messages, with {list(seen)} so far")
    return seen


@contextlib.contextmanager
def lambda_on(url, queue, listener, **settings):
    """Gives a function that calls a new Lambda handler with what the queue has ready. Its AWS is the moto at `url`."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    no_files = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    with (
        mock.patch.dict(os.environ, others | no_files | aws_environment(url), clear=True),
        contextlib.closing(sqs_client(url)) as sqs,
    ):
        poller, handler = Poller(sqs, queue), sqs_handler(listener, **settings)
        yield lambda: poller.call(handler)


def values():
    """What programs pickle, by name. Add to these, and change none: each release's pickle is compared with them."""
    rule = redeliver.Rule(on=OSError, where={"errno": [2, 13]}, causes=True, max_attempts=1, discard=True)
    message = redeliver.Message(BODY, id="a", headers=HEADERS, properties={"priority": 4})
    failure = PastFailure(attempt=1, at=datetime(2026, 1, 1, tzinfo=UTC), error_type="KeyError", error_message="é")
    letter = redeliver.DeadLetter(message=message, history=(failure,), redrives=2)
    stopped = redeliver.RedriveStopped("they came back")
    stopped.sent, stopped.came_back = 20, (letter,)
    return {
        "policy": redeliver.RedeliveryPolicy(rules=[rule]),
        "decision": redeliver.Decision(action="defer", delay=timedelta(seconds=5), pause=timedelta(seconds=5)),
        "letter": letter,
        "properties": message.properties,
        "event": redeliver.Event(kind="lost", source="q", count=3),
        "health": redeliver.Health(alive=True, discarded=1, paused_sources=("q",)),
        "settings": (redeliver.Breaker(), redeliver.Batch()),
        "refusal": redeliver.PublishError("full", at_fault="destination"),
        "stopped redrive": stopped,
    }


def plain_message(message):
    fields = {name: getattr(message, name) for name in MESSAGE_FIELDS}
    return fields | {"body": message.body.decode("latin-1"), "headers": dict(message.headers)}


def plain_letter(letter):
    fields = attrs.asdict(letter, recurse=False)
    times = {name: fields[name].isoformat() for name in ("first_failed_at", "failed_at")}
    # The release that writes a sample may be older than this field.
    history = [attrs.asdict(each) | {"at": each.at.isoformat()} for each in fields.get("history", ())]
    return fields | times | {"message": plain_message(letter.message)} | ({"history": history} if history else {})


def plain_policy(path, name):
    policy = redeliver.RedeliveryPolicy.load(path, name)
    return [
        {field: str(getattr(each, field)) for field in POLICY_FIELDS}
        | {"waits": [wait.total_seconds() for _, wait in zip(range(8), each.schedule(), strict=False)]}
        for each in (policy, *map(policy.for_rule, policy.rules))
    ]
