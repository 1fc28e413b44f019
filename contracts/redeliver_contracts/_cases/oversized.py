"""The error, or the message itself, leaves no room for a dead letter."""

import random
from contextlib import suppress

import pytest

from redeliver import Message, MessageTooLarge, PublishError
from redeliver_contracts._behaviour import waits
from redeliver_contracts._guarantees import INTACT
from redeliver_contracts._rig import Rig

_LARGEST_TRIED = 32 * 2**20


class _Unprintable(Exception):
    def __str__(self) -> str:
        raise RuntimeError("no text for you")


class Oversized:
    def test_any_error_fits_a_retry_and_a_dead_letter(self, rig: Rig) -> None:
        errors = {
            "huge": ValueError("start " + "x" * 5_000_000),
            "huge-when-escaped": ValueError("start " + '\\:\n"😀' * 200_000),
            "nuls": ValueError("start \0 end"),
            "surrogates": ValueError("start \udc80 end"),
            "unprintable": _Unprintable(),
        }

        def throw(message: Message) -> None:
            raise errors[str(message.id)]

        queue = rig.queue(waits(0))
        queue.publish_all(errors)
        run = queue.start(throw)
        guarantee = "the dead letter is written whatever the error, which is cut to fit"
        run.expect_ended(errors, guarantee)
        for letter in queue.expect_letters(list(errors), guarantee):
            rig.equal((letter.attempts, letter.message.body), (2, b"body"), guarantee)
            if letter.message.id != "unprintable":
                rig.check(str(letter.error_message).startswith("start"), guarantee, [letter.error_message])

    def test_a_body_just_under_the_limit_is_retried_and_dead_lettered(self, rig: Rig) -> None:
        def throw(message: Message) -> None:
            raise ValueError("x" * 100_000)

        limit = min(rig.capabilities.max_message_size, _LARGEST_TRIED)
        queue = rig.queue(waits(0)).through(rig.tap(max_message_size=limit))
        noise = random.Random(0).randbytes(limit)
        for margin in (2**power for power in range(7, 16)):
            with suppress(MessageTooLarge):
                queue.publish("large", noise[:-margin])
                break
        else:
            rig.fail("a message within max_message_size is accepted", f"a body of {limit - margin} bytes was refused")
        guarantee = "a message that could be published can be retried and dead-lettered"
        run = queue.start(throw)
        run.expect_ended(["large"], guarantee)
        (letter,) = queue.expect_letters(["large"], guarantee)
        rig.equal(letter.attempts, 2, guarantee)
        rig.check(letter.message.body == noise[:-margin], INTACT, f"another body, of {len(letter.message.body)} bytes")

    def test_an_oversized_message_is_refused_and_harms_nothing(self, rig: Rig) -> None:
        queue = rig.queue()
        with pytest.raises(MessageTooLarge):
            queue.publish("too-large", bytes(rig.capabilities.max_message_size + 1))
        with pytest.raises(MessageTooLarge):
            queue.publish("too-large", headers={"big": "x" * (rig.capabilities.max_header_size + 1)})
        queue.expect_empty("a refused message is not delivered")

    def test_headers_up_to_the_declared_limits_are_carried(self, rig: Rig) -> None:
        limits = rig.capabilities
        room = min(limits.max_headers_size, limits.max_message_size // 2, 2**18) - 2048 - 200
        size = min(limits.max_header_size, room - 10)
        sent = {
            "poison-longest": {f"app_{number}": "x" * size for number in range(min(room // (size + 10), 400))},
            "poison-most": {f"app_{number}": "x" for number in range(min(room // 10, 400))},
        }
        guarantee = "headers within max_header_size and max_headers_size are carried, retried and dead-lettered"
        queue = rig.queue(waits(0))
        for id, headers in sent.items():
            try:
                queue.publish(id, headers=headers)
            except PublishError as error:
                rig.fail(guarantee, f"{len(headers)} headers of {len(headers['app_0'])} bytes gave {error!r}")
        queue.start().expect_ended(sent, guarantee)
        for letter in queue.expect_letters(list(sent), guarantee):
            got = dict(letter.message.headers)
            seen = (
                f"{letter.message.id} has {len(got)} headers, of up to {max(map(len, got.values()), default=0)} bytes"
            )
            rig.check(got == sent[letter.message.id], guarantee, seen)

    def test_the_longest_id_and_key_are_carried(self, rig: Rig) -> None:
        queue = rig.queue(waits(0))
        id, key = "flaky " + "é" * 124, "注 " * min(256, rig.capabilities.max_header_size // 4)
        queue.publish(id, key=key)
        run = queue.start()
        run.expect_ended([id], "an id of 255 bytes and a key of 1,024 are carried, whatever the broker's fields take")
        rig.equal([call.message.key for call in run.calls], [key, key], INTACT)
