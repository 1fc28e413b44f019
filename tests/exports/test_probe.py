"""The broker-driven mode starts only on a broker that applies the policy and keeps the dead letter."""

import time
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import attrs
import pytest

import redeliver
from redeliver import AuthenticationError, ConfigurationError, PolicyError, RedeliveryPolicy
from redeliver_activemq import ActiveMQOptions
from redeliver_activemq._connection import Connection
from redeliver_activemq.export import classic_xml
from tests.exports.support import Stomp, parse, start_classic, wait_until

pytestmark = pytest.mark.broker("activemq")

# Waits of hours, so that a probe which sat one out would never end.
POLICY = RedeliveryPolicy(initial_delay="1h", multiplier=2, max_delay="5h", max_attempts=6)
ACCEPTED = {
    "hours": POLICY,
    "default": RedeliveryPolicy(),
    "once": RedeliveryPolicy(max_attempts=1),
    "twice": RedeliveryPolicy(max_attempts=2),
    "fractions": RedeliveryPolicy(multiplier=1.15, max_attempts=30),
    "endless": RedeliveryPolicy(max_attempts=2**31 - 1),
    "fixed-name": attrs.evolve(POLICY, dead_letter="failed"),
    "a&b'é": POLICY,
}


def setting(tag, **attributes):
    def change(root):
        for node in root.iter(tag):
            node.attrib.update(attributes)

    return change


def without(tag):
    def change(root):
        for parent in root.findall(f".//{tag}/.."):
            for node in parent.findall(tag):
                parent.remove(node)

    return change


def discarding(root):
    for holder in root.iter("deadLetterStrategy"):
        holder[:] = [ElementTree.Element("discarding")]


REFUSED = {
    "no-entry": (without("redeliveryPolicy"), "no retry after attempt 1"),
    "first-wait": (setting("redeliveryPolicy", initialRedeliveryDelay="1000"), "1000 ms after attempt 1.* 3600000 ms"),
    "multiplier": (setting("redeliveryPolicy", backOffMultiplier="3"), "10800000 ms after attempt 2"),
    "no-cap": (setting("redeliveryPolicy", maximumRedeliveryDelay="-1"), "57600000 ms after attempt 5"),
    "spread": (setting("redeliveryPolicy", useCollisionAvoidance="true"), "ms after attempt [23]"),
    "fewer": (setting("redeliveryPolicy", maximumRedeliveries="4"), "no retry after attempt 5"),
    "more": (setting("redeliveryPolicy", maximumRedeliveries="6"), "retries after attempt 6"),
    "no-strategy": (without("policyEntry"), "drop.*processNonPersistent"),
    "persistent-only": (setting("sharedDeadLetterStrategy", processNonPersistent="false"), "processNonPersistent"),
    "discarding": (discarding, "drop"),
    "elsewhere": (setting("queue", physicalName="ActiveMQ.DLQ"), r"to ActiveMQ\.DLQ"),
}


def declare(url, source, policy=POLICY):
    with redeliver.connect(url) as broker:
        broker.declare(source, policy=policy, options=ActiveMQOptions(mode="broker"))


def litter(server, source):
    probe = f"redeliver.probe.{source}"
    with Stomp(server) as client:
        queues = (probe, f"DLQ.{probe}", f"{probe}.dead", source, f"DLQ.{source}", "failed", "ActiveMQ.DLQ")
        messages = [*client.scheduled(), *(message for name in queues for message in client.browse(name))]
    return [message for message in messages if "name" not in message]


@pytest.fixture(scope="class")
def classic():
    roots = [parse(classic_xml(policy, source)) for source, policy in ACCEPTED.items()]
    for source, (change, _) in REFUSED.items():
        roots.append(parse(classic_xml(POLICY, source)))
        change(roots[-1])
    with start_classic("activemq", *roots) as server:
        yield server


class TestQueuesOfOneBroker:
    @pytest.mark.parametrize("source", ACCEPTED)
    def test_the_export_is_accepted_and_no_message_is_left(self, classic, source):
        declare(classic.url, source, ACCEPTED[source])
        assert litter(classic, source) == []

    @pytest.mark.parametrize("source", REFUSED)
    def test_a_difference_is_refused_with_cause_and_cure_and_no_message_is_left(self, classic, source):
        with pytest.raises(ConfigurationError, match=f"{REFUSED[source][1]}.*redeliver export activemq"):
            declare(classic.url, source)
        assert litter(classic, source) == []

    def test_users_messages_are_neither_taken_nor_charged(self, classic):
        with Stomp(classic) as client:
            for queue in ("elsewhere", "DLQ.elsewhere", "ActiveMQ.DLQ", "hours"):
                client.send(f"/queue/{queue}", "waiting")
            client.send("/queue/hours", "due with the probe's", AMQ_SCHEDULED_DELAY=3_600_000)
            declare(classic.url, "hours")
            with pytest.raises(ConfigurationError):
                declare(classic.url, "elsewhere")

            assert [job["name"] for job in client.scheduled()] == ["due with the probe's"]
            for queue in ("elsewhere", "DLQ.elsewhere", "ActiveMQ.DLQ", "hours"):
                assert [(m["name"], m.get("redelivered")) for m in client.browse(queue)] == [("waiting", None)]

    def test_workers_can_start_together(self, classic):
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda _: declare(classic.url, "default", ACCEPTED["default"]), range(6)))
        assert litter(classic, "default") == []

    def test_what_a_killed_probe_left_is_cleared_by_a_later_one(self, classic):
        queues = ("redeliver.probe.hours", "DLQ.redeliver.probe.hours")
        with Stomp(classic) as client:
            for queue in queues:
                client.send(f"/queue/{queue}", "old", redeliverProbe="a", timestamp=int(time.time() - 3600) * 1000)
                client.send(f"/queue/{queue}", "in use", redeliverProbe="b")
            declare(classic.url, "hours")
            assert [[m["name"] for m in client.browse(queue)] for queue in queues] == [["in use"], ["in use"]]

    def test_a_probe_so_slow_that_the_retry_is_back_still_reads_its_wait(self, classic, monkeypatch):
        request = Connection.request

        def dawdle(connection, command, headers):
            request(connection, command, headers)
            if command == "NACK":
                wait_until(lambda: all("name" in job for job in client.scheduled()))

        with Stomp(classic) as client:
            monkeypatch.setattr(Connection, "request", dawdle)
            declare(classic.url, "twice", ACCEPTED["twice"])
        assert litter(classic, "twice") == []

    def test_a_policy_that_no_plugin_can_apply_is_refused(self, classic):
        with pytest.raises(PolicyError, match=r"^delays "):
            declare(classic.url, "hours", RedeliveryPolicy(delays=[1, 2]))


def test_a_stock_broker_is_refused():
    with start_classic("activemq") as server:
        with pytest.raises(ConfigurationError, match=r"no retry after attempt 1.*redeliveryPlugin"):
            declare(server.url, "orders")
        with pytest.raises(ConfigurationError, match="processNonPersistent"):
            declare(server.url, "orders", RedeliveryPolicy(max_attempts=1))
        assert litter(server, "orders") == []


def test_a_plugin_that_discards_after_the_last_attempt_is_refused():
    root = parse(classic_xml(POLICY, "orders"))
    setting("redeliveryPlugin", sendToDlqIfMaxRetriesExceeded="false")(root)
    with start_classic("activemq", root) as server, pytest.raises(ConfigurationError, match="sendToDlqIfMaxRetries"):
        declare(server.url, "orders")


def test_wildcards_written_by_hand_are_accepted_and_an_export_overrides_them():
    by_hand = """<broker><destinationPolicy><policyMap><policyEntries><policyEntry queue=">"><deadLetterStrategy>
      <individualDeadLetterStrategy queuePrefix="DLQ." processNonPersistent="true"/>
    </deadLetterStrategy></policyEntry></policyEntries></policyMap></destinationPolicy>
    <plugins><redeliveryPlugin><redeliveryPolicyMap><redeliveryPolicyMap><redeliveryPolicyEntries>
      <redeliveryPolicy queue=">" maximumRedeliveries="3" useExponentialBackOff="true"/>
    </redeliveryPolicyEntries></redeliveryPolicyMap></redeliveryPolicyMap></redeliveryPlugin></plugins></broker>"""
    own = attrs.evolve(POLICY, dead_letter="failed")
    with start_classic("activemq", parse(by_hand), parse(classic_xml(own, "payments"))) as server:
        declare(server.url, "orders", RedeliveryPolicy())
        declare(server.url, "payments", own)
        with pytest.raises(ConfigurationError, match="1000 ms after attempt 1"):
            declare(server.url, "orders")
        assert litter(server, "orders") == []


def test_the_documented_permissions_are_enough_and_a_missing_one_is_named():
    both = 'read="full,limited" write="full,limited" admin="full,limited"'
    entries = [
        *(f'queue="{name}" {both}' for name in ("orders", "DLQ.orders", "redeliver.probe.>", "DLQ.redeliver.probe.>")),
        f'topic="ActiveMQ.Advisory.>" {both}',
        'topic="ActiveMQ.Scheduler.Management" write="full" admin="full"',
    ]
    security = f"""<simpleAuthenticationPlugin><users>
        <authenticationUser username="full" password="secret" groups="full"/>
        <authenticationUser username="limited" password="secret" groups="limited"/>
      </users></simpleAuthenticationPlugin>
      <authorizationPlugin><map><authorizationMap><authorizationEntries>
        {"".join(f"<authorizationEntry {entry}/>" for entry in entries)}
      </authorizationEntries></authorizationMap></map></authorizationPlugin>"""
    with start_classic("activemq", parse(classic_xml(POLICY, "orders")), plugins=security) as server:
        full, limited = (server.url.replace("//", f"//{user}:secret@") for user in ("full", "limited"))
        declare(full, "orders")
        with pytest.raises(AuthenticationError, match=r"probe needs .*ActiveMQ\.Scheduler\.Management"):
            declare(limited, "orders")
        # Not being allowed to look in ActiveMQ.DLQ must not hide the real cause.
        with pytest.raises(ConfigurationError, match="3600000 ms after attempt 1"):
            declare(full, "orders", RedeliveryPolicy())
