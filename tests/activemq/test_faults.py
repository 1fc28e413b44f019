"""A refusal says whether the message or its destination is at fault."""

import contextlib
import json
import logging
import re

import pytest

import testbed
from redeliver import PublishError, PublishUnknown
from redeliver.adapter import Outgoing, Route
from redeliver_activemq import ActiveMQAdapter
from tests.activemq.servers import Admin, url_of


def faults(url, queue, messages, **settings):
    with contextlib.closing(ActiveMQAdapter(url, **settings)) as adapter:
        results = adapter.send(queue, messages)
    return [result and (type(result), result.at_fault) for result in results]


def orders(count, size=20_000, headers=()):
    return [Outgoing(bytes(size), dict(headers), str(number)) for number in range(count)]


@pytest.mark.broker("activemq")
def test_a_full_queue_on_classic_blocks_and_then_refuses(tuned, name):
    results = faults(tuned.url, f"full.{name}", orders(8))
    assert results.count(None) in (3, 4)  # Four if the broker is busy.
    assert (results[:2], set(results)) == ([None, None], {None, (PublishError, "destination")})
    assert faults(tuned.url, f"full.{name}", orders(1), timeout=0.3) == [(PublishUnknown, "destination")]


@pytest.mark.broker("activemq")
def test_a_copy_that_the_user_may_not_send(tuned, name):
    with contextlib.closing(ActiveMQAdapter(url_of(tuned, "plain"))) as adapter:
        results = adapter.send_dead_letters(Route(source=name, dead_letter=f"closed.{name}"), orders(2))
    assert [result.at_fault for result in results] == ["destination"] * 2


@pytest.mark.broker("artemis")
@pytest.mark.parametrize("headers", [{}, {"note": "x" * 20_000}])
def test_a_full_address_on_artemis(headers, secured, admin, name):
    admin.ask(
        "broker", "addAddressSettings", name, json.dumps({"addressFullMessagePolicy": "FAIL", "maxSizeMessages": 2})
    )
    assert {fault and fault[1] for fault in faults(secured.url, name, orders(6, headers=headers))} - {None} == {
        "destination"
    }


@pytest.mark.broker("artemis")
def test_headers_that_artemis_cannot_store(secured, name):
    messages = [*orders(1, 1), *orders(1, 1, {"note": "x" * 60_000}), *orders(1, 1)]
    blamed = [fault == (PublishError, "message") for fault in faults(secured.url, name, messages)]
    assert blamed == [False, True, False]


@pytest.mark.broker("artemis")
def test_a_management_call_that_fails_is_logged_once(broker, name, caplog):
    with caplog.at_level(logging.INFO, "redeliver"):
        assert broker._adapter._management.attribute(name, "messageCount") is None
        for _ in range(2):
            assert broker._adapter._management.broker_call("createDivert", "{}") is None
    told = [said.partition(":")[0] for said in caplog.messages if "createDivert" in said or "messageCount" in said]
    assert told == ["Artemis's management failed at createDivert"]


@pytest.mark.everywhere
@pytest.mark.broker("artemis")
def test_what_a_full_disk_hides_on_artemis_is_asked_for_again(name, foreign_at, wait_for):
    """It refuses management requests too, which must not pass for a missing permission."""
    route = Route(source=name, dead_letter=f"DLQ.{name}")

    def limit_disk(percent):
        server.kill()
        config = server.home / "broker.xml"
        config.write_text(re.sub(r"(?<=<max-disk-usage>)-?\d+", str(percent), config.read_text()))
        server.restart()

    with testbed.start("artemis", xml="<disk-scan-period>100</disk-scan-period>") as server:
        admin = Admin(lambda: foreign_at(server.url))
        admin.queue(name, f"{name}-address")
        limit_disk(0)
        wait_for(lambda: faults(server.url, f"{name}-other", orders(1)) != [None])
        with contextlib.closing(ActiveMQAdapter(server.url)) as adapter:
            adapter.declare(route)
            refusals = [*adapter.send(name, orders(1)), *adapter.send_retries(route, orders(1))]
            assert [refusal.at_fault for refusal in refusals] == ["destination"] * 2
            assert adapter._gauge.read(name, artemis=True) is None
            limit_disk(-1)
            assert [*adapter.send(name, orders(1)), *adapter.send_retries(route, orders(1))] == [None] * 2
            assert admin.length(name) == 2
            assert adapter._gauge.read(name, artemis=True).ready == 2
