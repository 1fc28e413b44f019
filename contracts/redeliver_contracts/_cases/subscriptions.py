"""Two subscriptions get one message, and one of them fails it."""

from redeliver_contracts._behaviour import fail, numbered, succeed, waits
from redeliver_contracts._guarantees import DEAD_LETTERED, DELIVERED
from redeliver_contracts._rig import Rig


class Subscriptions:
    def test_only_the_failing_subscription_sees_the_retries(self, rig: Rig) -> None:
        billing, audit, mail = rig.subscriptions(waits(0.05, 0), "billing", "audit", "mail")
        billing.publish("flaky")
        failing, content, recovering = billing.start(fail), audit.start(succeed), mail.start()
        guarantee = "each subscription has its own copy, its own retries and its own count"
        for run in (failing, content, recovering):
            run.expect_ended(["flaky"], guarantee)
        # The sentinel takes the retries' way behind them.
        billing.publish("sentinel")
        for run in (failing, content, recovering):
            run.expect_ended(["sentinel"], guarantee)
        rig.equal(
            [run.attempts("flaky") for run in (failing, content, recovering)], [[1, 2, 3], [1], [1, 2]], guarantee
        )
        letters = billing.expect_letters(["flaky", "sentinel"], DEAD_LETTERED)
        rig.equal(letters[0].message.subscription, "billing", "a dead letter names its subscription")
        audit.expect_letters([], "each subscription has its own dead letters")

    def test_a_redrive_reaches_only_the_subscription_that_failed(self, rig: Rig) -> None:
        billing, audit = rig.subscriptions(waits(), "billing", "audit")
        bystander = audit.start(succeed)
        billing.bury(["poison"])
        billing.expect_letters(["poison"])
        guarantee = "a redriven letter returns to the subscription that failed it, and to no other"
        rig.equal(billing.dead_letters().redrive(), 1, guarantee)
        billing.start(succeed).expect_ended(["poison"], guarantee)
        billing.publish("sentinel")
        bystander.expect_ended(["poison", "sentinel"], DELIVERED)
        rig.equal(bystander.attempts("poison"), [1], guarantee)

    def test_workers_of_one_subscription_compete_and_a_delayed_message_reaches_all(self, rig: Rig) -> None:
        billing, audit = rig.subscriptions(waits(0), "billing", "audit")
        pair = [billing.through(rig.connect()).start() for _ in range(2)]
        ids = numbered("healthy", 8)
        billing.publish_all(ids)
        billing.publish("delayed", delay=0.1)
        guarantee = "each subscription gets each message once, however many workers it has, and whenever they start"
        audit.start().expect_ended([*ids, "delayed"], guarantee)
        rig.wait(lambda: len({*pair[0].ids("handled"), *pair[1].ids("handled")}) == 9, guarantee, lambda: "too few")
        pair[0].expect_no_duplicates(pair[1], guarantee=guarantee)
