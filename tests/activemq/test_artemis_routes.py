"""On Artemis an address stands before each queue, and a confirmed message need not reach the queue."""

import contextlib
import json
import subprocess
import sys
import time

import pytest

from redeliver import PublishError, RedeliveryPolicy
from redeliver.adapter import Outgoing, Route
from redeliver_activemq import ActiveMQAdapter
from redeliver_activemq._names import STAGING, parse
from tests.waiting import until

pytestmark = pytest.mark.broker("artemis")

RETRIES = "redeliver.retries."
THRICE = RedeliveryPolicy(delays=[0.2, 0.2])
ONCE = RedeliveryPolicy(max_attempts=1)
USERS = pytest.mark.parametrize("user", ["admin", "plain"])
SLOW = pytest.mark.everywhere
PLAIN_IS_SLOW = pytest.mark.parametrize("user", ["admin", pytest.param("plain", marks=SLOW), "confined"])


@pytest.fixture
def server(secured):
    return secured


@pytest.fixture
def broker_url(secured_url):
    return secured_url


def forbid_sends(admin, address):
    admin.ask("broker", "addSecuritySettings", address, "nobody", *["users"] * 9)


def auto_create(admin, address, **more):
    """Gives the name of the queue that Artemis makes for the messages that it gives up."""
    settings = {"deadLetterAddress": f"{address}-dead", "deadLetterQueuePrefix": "D.", **more}
    admin.ask("broker", "addAddressSettings", address, json.dumps(settings | {"autoCreateDeadLetterResources": True}))
    return f"D.{address}"


@pytest.fixture
def send_amounts(server, jms):
    """JMS messages whose property `amount` is the int 500."""
    return lambda queue, count=1: jms(server, "send", queue, *["amount"] * count, login="?user=ann&password=secret")


@pytest.fixture
def whole_cycle(broker, wait_for):
    """The message on the queue fails three times, is redriven while its worker runs, and is then handled."""

    def run(queue, **settings):
        attempts, times = [], []

        def handle(message):
            attempts.append(message.attempt)
            times.append(time.time())
            if len(attempts) <= 3:
                raise ValueError("no")

        letters = broker.dead_letters(queue, **settings)
        with broker.worker(queue, handle, policy=THRICE, **settings) as worker:
            wait_for(lambda: worker.health().dead_lettered == 1)
            assert letters.redrive() == 1
            wait_for(lambda: worker.health().handled == 1)
        assert attempts == [1, 2, 3, 1]
        assert times[1] - times[0] >= 0.2

    return run


@PLAIN_IS_SLOW
def test_copies_reach_a_queue_on_an_address_of_another_name(admin, name, foreign, whole_cycle, user):
    admin.queue(name, f"{name}-address")
    foreign.send(name, b"order", {"destination": f"{name}-address::{name}"})
    with pytest.raises(PublishError, match="`manage`") if user == "confined" else contextlib.nullcontext():
        whole_cycle(name)
    assert (admin.length(name), admin.length(f"DLQ.{name}")) == (0, user == "confined")


def test_a_publish_reaches_a_queue_on_an_address_of_another_name(admin, broker, name):
    admin.queue(name, f"{name}-address")
    broker.publish(name, b"order")
    assert admin.length(name) == 1


@pytest.mark.parametrize("user", ["plain"])
def test_a_publish_that_would_reach_no_queue_is_refused(admin, broker, name):
    admin.queue(name, f"{name}-address")
    for _ in range(2):
        with pytest.raises(PublishError, match="`manage`") as raised:
            broker.publish(name, b"order")
        assert (raised.value.at_fault, raised.value.confirmed) == ("destination", ())
    admin.ask("broker", "destroyQueue", name)
    broker.publish(name, b"order")
    assert until(lambda: admin.added(name)) == 1


@pytest.mark.parametrize("user", ["plain"])
@pytest.mark.parametrize("target", ["{}", "{}-other"])
def test_finding_that_out_sends_nothing_and_refuses_no_address_that_leads_somewhere(
    target, admin, broker, name, caplog
):
    if target == "{}":
        admin.filtered(name, "kind = 'order'")
    else:
        admin.queue(name, f"{name}-address")
        admin.divert(name, f"{name}-other", exclusive=True)
    broker.publish(name, b"order", headers={"kind": "order"})
    until(lambda: admin.added(target.format(name)))  # The count may follow the receipt.
    assert (admin.added(target.format(name)), [said for said in caplog.messages if name in said]) == (1, [])


@pytest.mark.parametrize("user", ["admin", *(pytest.param(each, marks=SLOW) for each in ("plain", "confined"))])
@pytest.mark.parametrize("address", ["{}", "{}.#"])
def test_no_other_queue_on_the_address_gets_a_copy(address, admin, name, foreign, whole_cycle):
    admin.queue(name)
    foreign.send(name, b"order")
    admin.queue(f"{name}-neighbour", address.format(name))
    foreign.connection.attach(parse(f"{name}-neighbour")._replace(address=address.format(name), anycast=True), -1)
    whole_cycle(name)
    assert admin.added(f"{name}-neighbour") == 0


@PLAIN_IS_SLOW
def test_copies_pass_a_filter_on_a_typed_property(admin, name, send_amounts, whole_cycle, user, broker):
    admin.filtered(name, "amount > 100")
    send_amounts(name)
    if user != "confined":
        whole_cycle(name)
        assert (admin.length(name), admin.length(f"DLQ.{name}")) == (0, 0)
    else:
        with pytest.raises(PublishError, match="`manage`"):
            whole_cycle(name)
        assert [letter.attempts for letter in broker.dead_letters(name)] == [3]


@pytest.mark.parametrize("user", ["confined"])
@SLOW
def test_a_typed_property_on_a_queue_with_no_filter_needs_no_permission(admin, name, send_amounts, whole_cycle):
    send_amounts(name)
    whole_cycle(name)
    assert (admin.length(name), admin.length(f"DLQ.{name}")) == (0, 0)


@pytest.mark.parametrize("user", ["plain", "confined"])
def test_waiting_retries_hold_up_no_others(broker, name, wait_for):
    broker.publish_many(name, [b"order"] * 40 + [b"healthy"])

    def handle(message):
        if message.body != b"healthy":
            raise ValueError("no")

    with broker.worker(name, handle, policy=RedeliveryPolicy(delays=["1h"]), prefetch=2) as worker:
        wait_for(lambda: worker.health().handled == 1)


@pytest.mark.parametrize("user", ["plain"])
@pytest.mark.parametrize("address", ["{}", "{}-address"])
def test_a_letter_that_names_no_address_is_redriven_only_if_it_arrives(address, admin, broker, name):
    admin.queue(name, address.format(name))
    broker.publish_many(f"DLQ.{name}", [b"one", b"two"])
    with contextlib.suppress(PublishError):
        broker.dead_letters(name).redrive(include_foreign=True)
    assert (admin.length(name), admin.length(f"DLQ.{name}")) == ((2, 0) if address == "{}" else (0, 2))


@pytest.mark.parametrize(
    ("user", "exclusive"),
    [("admin", False), ("admin", True), ("plain", False), pytest.param("plain", True, marks=SLOW)],
)
def test_a_divert_gets_no_retry_and_no_redrive(exclusive, admin, name, foreign, whole_cycle):
    admin.queue(name)
    foreign.send(name, b"order")
    admin.divert(name, f"{name}-other", exclusive=exclusive)
    whole_cycle(name)
    assert admin.added(f"{name}-other") == 0


@pytest.mark.parametrize(("user", "denied"), [("confined", None), ("plain", "send")])
def test_nor_a_retry_of_a_worker_that_may_not_use_its_retry_queue(denied, admin, broker, name, fail_all, caplog):
    if denied:
        forbid_sends(admin, RETRIES + name)
    broker.publish_many(name, [b"one", b"two"])
    admin.divert(name, f"{name}-other")
    assert sorted(message.attempt for message in fail_all(broker, name, 2)) == [1, 1, 2, 2]
    assert admin.added(f"{name}-other") == 0
    assert sum("wait unacked" in said and RETRIES + name in said for said in caplog.messages) == 1


@pytest.mark.parametrize("user", ["plain"])
@pytest.mark.parametrize("obstacle", ["address", *(pytest.param(n, marks=SLOW) for n in ("filter", "divert", "purge"))])
def test_no_retry_is_sent_to_a_retry_queue_that_it_would_not_reach(obstacle, admin, broker, name, wait_for, caplog):
    broker.publish(name, b"order")
    if obstacle == "address":
        admin.queue(RETRIES + name, f"{name}-address")
    elif obstacle == "filter":
        admin.filtered(RETRIES + name, "amount > 100")
    elif obstacle == "purge":
        admin.queue(RETRIES + name, **{"purge-on-no-consumers": True})
    else:
        admin.divert(f"#.{name}", f"{name}-other", exclusive=True)
    with broker.worker(name, lambda message: 1 / (message.attempt - 1), policy=THRICE) as worker:
        wait_for(lambda: worker.health().handled or not admin.length(name))
        wait_for(lambda: worker.health().handled, patience=10)
    assert any("wait unacked" in said and RETRIES + name in said for said in caplog.messages)


@pytest.mark.parametrize("user", ["plain"])
def test_lost_connections_make_no_letter_of_a_copy(broker, name, foreign, wait_for):
    foreign.send(RETRIES + name, b"retry")
    route, adapter = Route(source=name, dead_letter=f"DLQ.{name}"), broker._adapter
    adapter.declare(route)
    for losses in range(4):
        with contextlib.closing(adapter.consume(route, 1)) as consumer:
            [delivery] = wait_for(lambda: consumer.receive(1, 0.05))
            consumer._connection.request("BEGIN", {"transaction": "its acks are in"})
            consumer._connection.abandon()
        assert delivery.redeliveries == min(losses, 1)


@pytest.mark.parametrize("user", ["plain"])
def test_an_operator_who_may_not_use_the_retry_queue_redrives_to_the_source(admin, broker, name, fail_all):
    broker.publish_many(name, [b"one", b"two"])
    fail_all(broker, name, 2, policy=ONCE)
    admin.queue(f"{name}-neighbour", name)
    forbid_sends(admin, RETRIES + name)
    assert broker.dead_letters(name).redrive() == admin.length(name) == 2


@pytest.mark.parametrize("user", ["plain"])
def test_the_broker_holds_the_count_and_the_delay_for_a_worker_on_another_host(broker, name, wait_for, tmp_path):
    calls, policy = [], RedeliveryPolicy(delays=["1h"])
    broker.publish(name, b"order")
    with broker.worker(name, lambda message: 1 / 0, policy=policy, state_dir=tmp_path / "one") as worker:
        wait_for(lambda: worker.health().retried)
    broker.publish(name, b"fresh")
    with broker.worker(name, calls.append, policy=policy, state_dir=tmp_path / "two"):
        wait_for(lambda: calls)
    assert [message.body for message in calls] == [b"fresh"]


@USERS
def test_an_empty_body_of_ours_is_not_taken_for_an_object(broker, name, fail_all, user):
    broker.publish(name, b"")
    assert [message.attempt for message in fail_all(broker, name, 1)] == [1, 2]
    if user == "admin":  # The other's listing is the same, and slow.
        assert broker.dead_letters(name).redrive() == 1


@pytest.mark.parametrize("when", ["before", pytest.param("after", marks=SLOW)])
def test_a_worker_with_management_takes_what_one_without_has_left(when, broker, name, foreign, wait_for):
    if when == "before":
        foreign.send(RETRIES + name, b"retry")
        assert broker.stats(name).ready == 1
        assert [source for source in broker._adapter.sources() if name in source[0]] == [(name, None)]
    with broker.worker(name, lambda message: None) as worker:
        if when == "after":
            wait_for(lambda: worker.health().ready)
            foreign.send(RETRIES + name, b"retry")
        wait_for(lambda: worker.health().handled == 1)


def test_retries_that_a_worker_may_not_take_are_a_stall(admin, broker_url, name, foreign):
    foreign.send(RETRIES + name, b"retry")
    admin.ask("broker", "addSecuritySettings", RETRIES + name, *["nobody"] * 7)
    route = Route(source=name, dead_letter=f"DLQ.{name}")
    with contextlib.closing(ActiveMQAdapter(broker_url)) as adapter:
        adapter.declare(route)
        with contextlib.closing(adapter.consume(route, 1)) as consumer:
            assert RETRIES + name in consumer.backlog().held_back


@pytest.mark.parametrize("user", ["admin", pytest.param("plain", marks=SLOW)])
def test_a_divert_on_a_topic_gets_a_message_once(admin, broker, name, whole_cycle):
    broker.declare(f"/topic/{name}", subscription="billing")
    admin.divert(name, f"{name}-other")
    broker.publish(f"/topic/{name}", b"order")
    whole_cycle(f"/topic/{name}", subscription="billing")
    assert admin.added(f"{name}-other") == 1


@pytest.mark.everywhere
def test_the_broker_holds_a_retry_that_passed_a_divert_across_a_restart(admin, server, broker, name, wait_for):
    broker.publish(name, b"order")
    admin.divert(name, f"{name}-other")
    with broker.worker(name, lambda message: 1 / 0, policy=RedeliveryPolicy(delays=["1h"])) as worker:
        wait_for(lambda: worker.health().retried == 1)
    server.kill()
    server.restart()
    assert (broker.stats(name).waiting, admin.length(f"{name}-other")) == (1, 0)


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_divert_may_copy_dead_letters_but_not_take_them(exclusive, admin, broker, name, fail_all):
    admin.divert(f"DLQ.{name}", f"{name}-alerts", exclusive=exclusive)
    broker.publish(name, b"order")
    fail_all(broker, name, 1, policy=ONCE)
    assert [letter.message.body for letter in broker.dead_letters(name)] == [b"order"]
    assert admin.added(f"{name}-alerts") == (0 if exclusive else 1)


def test_a_dead_letter_queue_that_the_broker_made_takes_our_letters_too(admin, broker, name, whole_cycle):
    """`auto-create-dead-letter-resources` makes this queue, under the name that is our default too."""
    made = {"address": f"{name}-dead", "routing-type": "MULTICAST"}
    admin.filtered(f"DLQ.{name}", f"_AMQ_ORIG_ADDRESS = '{name}'", **made)
    broker.publish(name, b"order")
    whole_cycle(name)


@pytest.mark.parametrize("user", ["plain"])
@pytest.mark.parametrize(
    "queue", [{"address": "elsewhere"}, pytest.param({"filter-string": "amount > 100"}, marks=SLOW)]
)
def test_a_message_stays_if_its_letter_would_reach_no_queue(queue, admin, broker, name, wait_for):
    admin.queue(f"DLQ.{name}", **queue)
    broker.publish(name, b"order")
    events = []
    with broker.worker(name, lambda message: 1 / 0, policy=ONCE, on_event=events.append):
        wait_for(lambda: {"dead_letter", "copy_failed"} & {event.kind for event in events})
    assert (admin.length(name), admin.length(f"DLQ.{name}")) == (1, 0)


@pytest.mark.parametrize("user", ["plain"])
def test_another_client_may_consume_the_dead_letters(broker, name, foreign, fail_all):
    foreign.connection.attach(parse(f"DLQ.{name}"), -1)
    broker.publish_many(name, [b"one", b"two"])
    fail_all(broker, name, 2, policy=ONCE)


def test_a_redrive_to_a_disabled_queue_keeps_the_letter(admin, broker, name, fail_all):
    broker.publish(name, b"order")
    fail_all(broker, name, 1, policy=ONCE)
    admin.ask(f"queue.{name}", "disable")
    with pytest.raises(PublishError, match="disabled"):
        broker.dead_letters(name).redrive()
    assert admin.length(f"DLQ.{name}") == 1


def test_a_redrive_to_another_source_passes_its_filter(admin, broker, name, fail_all):
    admin.filtered(f"{name}-large", "amount > 100", address=f"{name}-address")
    broker.publish(name, b"order")
    fail_all(broker, name, 1, policy=ONCE)
    assert broker.dead_letters(name).redrive(to=f"{name}-large") == 1
    assert admin.length(f"{name}-large") == 1


@USERS
def test_the_check_says_what_stands_before_the_queue(admin, broker_url, name, user):
    admin.filtered(name, "amount > 100", address=f"{name}-address")
    admin.divert(f"{name}-address", f"{name}-other")
    with contextlib.closing(ActiveMQAdapter(broker_url)) as adapter:
        said = " ".join(finding.detail for finding in adapter.check(Route(source=name, dead_letter=f"DLQ.{name}")))
    assert "nothing drops" not in said
    for fact in ("amount > 100", f"divert-{name}-other") if user == "admin" else ("filter", "divert"):
        assert fact in said


def test_the_check_reads_the_settings_of_the_queues_own_address(admin, broker_url, name):
    admin.queue(name, f"{name}-address")
    admin.ask("broker", "addAddressSettings", f"{name}-address", '{"addressFullMessagePolicy": "DROP"}')
    with contextlib.closing(ActiveMQAdapter(broker_url)) as adapter:
        findings = adapter.check(Route(source=name, dead_letter=f"DLQ.{name}"))
    assert [finding.check for finding in findings if finding.status == "failed"] == ["when full"]


def test_a_listing_takes_only_its_own_from_a_multicast_queue_of_the_brokers(admin, broker, name, foreign):
    """Artemis ignores a selector there."""
    admin.queue(f"{name}-all", f"{name}-dead", **{"routing-type": "MULTICAST"})
    admin.ask("broker", "addAddressSettings", name, json.dumps({"deadLetterAddress": f"{name}-dead"}))
    foreign.send(f"/topic/{name}-dead", b"not ours")
    broker.publish(name, b"order")
    assert admin.ask(f"queue.{name}", "sendMessagesToDeadLetterAddress", "") == 1
    letters = broker.dead_letters(name)
    assert ([letter.message.body for letter in letters], letters.truncated) == ([b"order"], None)


@USERS
@pytest.mark.parametrize("subscription", [None, "billing"])
def test_a_retry_that_artemis_gives_up_reaches_the_queue_that_it_makes_for_it(
    subscription, admin, broker, name, wait_for
):
    """That queue's filter asks for the address, and a send to `address::queue` gives the message another."""
    source, queue = (f"/topic/{name}", f"Consumer.billing.{name}") if subscription else (name, name)
    made = {queue: auto_create(admin, name), RETRIES + queue: auto_create(admin, RETRIES + queue)}
    admin.queue(RETRIES + queue)
    policy = RedeliveryPolicy(delays=["1h"])
    with broker.worker(source, lambda message: 1 / 0, subscription=subscription, policy=policy) as worker:
        broker.publish(source, b"order")
        wait_for(lambda: worker.health().retried == 1)
    [holder] = wait_for(lambda: [each for each in made if admin.ask(f"queue.{each}", "getScheduledCount")])
    admin.ask(f"queue.{holder}", "deliverScheduledMessages", "")
    wait_for(lambda: admin.ask(f"queue.{holder}", "sendMessagesToDeadLetterAddress", ""))
    assert admin.length(made[holder]) == 1


def test_what_artemis_moves_out_of_the_retry_queue_is_a_letter_of_the_source(admin, broker, name, foreign):
    auto_create(admin, RETRIES + name)
    foreign.send(RETRIES + name, b"retry")
    assert admin.ask(f"queue.{RETRIES}{name}", "sendMessagesToDeadLetterAddress", "") == 1
    assert broker.dead_letters(name).redrive() == admin.length(name) == 1


@pytest.mark.parametrize("subscription", [None, "billing"])
def test_one_declare_with_management_keeps_what_was_sent_to_the_queue_alone(subscription, admin, broker, name, foreign):
    auto_create(admin, name)
    source, queue = (f"/topic/{name}", f"Consumer.billing.{name}") if subscription else (name, name)
    broker.declare(source, subscription=subscription)
    foreign.send(source, b"copy", {"destination": f"{name}::{queue}"})
    foreign.send(source, b"original")
    assert admin.ask(f"queue.{queue}", "sendMessagesToDeadLetterAddress", "") == 2
    letters = broker.dead_letters(source, subscription=subscription)
    assert sorted(letter.message.body for letter in letters) == [b"copy", b"original"]


def run_worker(url, queue, state_dir, script):
    """The script gets `work`, which runs a worker until its process ends with status 9."""
    start = (
        "import os, sys, threading, redeliver\n"
        "def work(handler, **settings):\n"
        "    with redeliver.connect(sys.argv[1]).worker(sys.argv[2], handler, state_dir=sys.argv[3], **settings):\n"
        "        threading.Event().wait()\n"
    )
    assert subprocess.run([sys.executable, "-c", start + script, url, queue, state_dir], timeout=90).returncode == 9


@pytest.mark.parametrize("user", ["plain"])
@pytest.mark.parametrize("copy", ["retry", pytest.param("keyed redrive", marks=SLOW)])
def test_crashes_drop_no_copy_whatever_the_broker_does_with_those_that_it_gives_up(
    copy, admin, broker, broker_url, name, fail_all, wait_for
):
    """The queue that Artemis would make for the source has the name of our dead letters, and the other has none."""
    auto_create(admin, name, deadLetterQueuePrefix="DLQ.", maxDeliveryAttempts=3)
    nowhere = {"deadLetterAddress": f"{name}-nowhere", "maxDeliveryAttempts": 3}
    admin.ask("broker", "addAddressSettings", RETRIES + name, json.dumps(nowhere))
    broker.publish(name, b"order", key="42", headers={"kind": "caf\u00e9 \U0001f600"})
    if copy == "keyed redrive":
        fail_all(broker, name, 1, policy=ONCE, ordered=True)
        assert broker.dead_letters(name).redrive() == 1
    route, seen = Route(source=name, dead_letter=f"DLQ.{name}"), []
    with contextlib.closing(ActiveMQAdapter(broker_url)) as adapter:
        adapter.declare(route)
        if copy == "retry":
            with contextlib.closing(adapter.consume(route, 1)) as consumer:
                [first] = wait_for(lambda: consumer.receive(1, 1))
                retry = Outgoing(first.body, first.headers, "1", key=first.key, original=first)
                assert adapter.send_retries(route, [retry]) == [None]
                consumer.ack([first])

    def crash():
        with contextlib.closing(ActiveMQAdapter(broker_url)) as restarted:
            consumer = restarted.consume(route, 1)
            seen.extend(
                wait_for(lambda: consumer.receive(1, 0.05) or (admin.length(f"DLQ.{name}") and [None]), patience=20)
            )
            consumer._connection.request("BEGIN", {"transaction": "its acks are in"})
            consumer._connection.abandon()
        return seen[-1] is None

    wait_for(crash)
    assert [delivery.redeliveries for delivery in seen[:-1]] == list(range(10))
    assert all((each.key, each.headers) == ("42", seen[0].headers) for each in seen[:-1])
    letters = broker.dead_letters(name)
    assert [(letter.message.body, letter.reason) for letter in letters] == [(b"order", "crashed")]
    assert letters.redrive() == admin.length(RETRIES + name) == 1


@pytest.mark.parametrize("user", ["plain"])
def test_a_retry_that_kills_its_workers_is_found(broker, broker_url, name, wait_for, tmp_path):
    broker.publish(name, b"order", key="42")
    script = (
        "def handle(message):\n"
        "    assert (message.attempt, message.key) == (2, '42')\n"
        "    os._exit(9)\n"
        "work(handle, policy=redeliver.RedeliveryPolicy(delays=[0.1]), max_crashes=1)"
    )
    run_worker(broker_url, name, tmp_path, script)
    with broker.worker(name, lambda message: None, state_dir=tmp_path, max_crashes=1) as worker:
        wait_for(lambda: worker.health().dead_lettered or worker.health().handled)
        assert not worker.health().handled


def test_a_worker_that_is_killed_before_it_moves_a_copy_loses_and_repeats_nothing(
    admin, broker, broker_url, name, whole_cycle, tmp_path
):
    admin.queue(name, f"{name}-address")
    broker.publish(name, b"order")
    script = (
        "from redeliver_activemq._management import Management\n"
        "Management.call = lambda *arguments: os._exit(9)\n"
        "work(lambda message: 1 / 0, policy=redeliver.RedeliveryPolicy(delays=[0.2]))"
    )
    run_worker(broker_url, name, tmp_path, script)
    assert admin.ask(f"queue.{STAGING}", "getMessageCount") >= 1
    whole_cycle(name)
    assert (admin.added(name), admin.length(name), admin.length(f"DLQ.{name}")) == (4, 0, 0)


@pytest.mark.parametrize("user", ["confined"])
def test_a_retry_that_waits_in_the_worker_keeps_its_count_across_a_restart(admin, broker, name, foreign, wait_for):
    admin.queue(name, f"{name}-address")
    foreign.send(name, b"order", {"destination": f"{name}-address::{name}"})
    calls = []

    def handle(message):
        calls.append((message.attempt, time.time()))
        raise ValueError("no")

    policy = RedeliveryPolicy(delays=[2])
    with broker.worker(name, handle, policy=policy) as worker:
        wait_for(lambda: worker.health().retried)
    with broker.worker(name, handle, policy=policy):
        wait_for(lambda: admin.length(f"DLQ.{name}"))
    assert [attempt for attempt, _ in calls] == [1, 2]
    assert calls[1][1] - calls[0][1] >= 2


@USERS
def test_a_worker_that_cannot_see_addresses_is_warned_once(broker, name, user, caplog):
    for queue in (name, name, f"{name}-other"):
        broker.declare(queue)
    assert sum("`manage`" in message for message in caplog.messages) == (user == "plain"), caplog.messages


@pytest.mark.parametrize("case", ["new", "taken", "takes all"])
def test_a_dead_letter_queue_that_takes_the_name_of_the_brokers_loses_nothing(case, admin, broker, name, caplog):
    def failures():
        findings = broker._adapter.check(Route(source=name, dead_letter=f"DLQ.{name}"))
        return [finding.check for finding in findings if finding.status == "failed"]

    address = "DLQ" if case == "takes all" else f"{name}-dead"
    settings = {"deadLetterAddress": address, "autoCreateDeadLetterResources": True}
    admin.ask("broker", "addAddressSettings", name, json.dumps(settings))
    if case == "taken":
        admin.queue(f"DLQ.{name}")
    before = failures()
    broker.declare(name)
    broker.publish(name, b"order")
    assert admin.ask(f"queue.{name}", "sendMessagesToDeadLetterAddress", "") == 1
    letters = broker.dead_letters(name)
    assert [letter.message.body for letter in letters] == [b"order"]
    assert (before, failures()) == (["crashes"] * (case != "takes all"), [])
    assert not [said for said in caplog.messages if name in said]
    assert letters.redrive() == admin.length(name) == 1
