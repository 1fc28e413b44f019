import json

import pytest

import redeliver

SHOP = """
import redeliver

print("importing")
app = redeliver.App(policy=redeliver.RedeliveryPolicy(max_attempts=1, dead_letter="graveyard"))
app.listen("orders", subscription="billing")(print)
app.listen("refunds")(print)
empty = redeliver.App()
"""


@pytest.fixture
def shop(cli):
    (cli.directory / "shop.py").write_text(SHOP)
    policy = redeliver.RedeliveryPolicy(dead_letter="graveyard")
    cli.restore([{"id": "a"}], subscription="billing", policy=policy)
    return "--app", "shop:app"


def test_every_source_is_found_and_counted(cli):
    cli.restore([{"id": "a"}, {"id": "b"}], subscription="billing")
    with redeliver.connect(cli.url) as broker:
        broker.declare("refunds")
        broker.publish_many("refunds", [b"1", b"2", b"3"])
        broker.publish("refunds", b"later", delay="1h")
    rows = [
        {"source": "orders", "subscription": "billing", "ready": 0, "in_flight": 0, "waiting": 0, "dead": 2},
        {"source": "refunds", "subscription": None, "ready": 3, "in_flight": 0, "waiting": 1, "dead": 0},
    ]
    assert cli.json("status", "--max-dead", "2") == {"sources": rows}
    assert cli.json("status", "orders") == {"sources": rows[:1]}
    result = cli.run("status", "--max-dead", "1")
    assert result.stdout.splitlines()[2].split() == ["refunds", "-", "3", "0", "1", "0"]
    assert (result.returncode, "orders (subscription billing) has 2 dead letters" in result.stderr) == (1, True)


def test_an_unknown_count_is_never_zero_and_fails_the_threshold(cli, faulty):
    cli.restore([{"id": "a"}])
    blind = faulty("can't count")
    assert cli.ok("status", "orders", **blind).splitlines()[1].split()[2:] == ["unknown"] * 4
    result = cli.run("status", "orders", "--max-dead", "100", "--json", **blind)
    assert (result.returncode, json.loads(result.stdout)["sources"][0]["dead"]) == (1, None)
    assert "can't list its sources" in cli.mistake("status", **blind)


def test_a_mistyped_source_or_broker_fails(cli):
    cli.restore([{"id": "a"}])
    result = cli.run("status", "orders", "ordres")
    assert (result.returncode, "did you mean orders?" in result.stderr) == (1, True)
    assert cli.run("status", "--max-dead", "0", "--broker", "memory://").returncode == 1


def test_an_app_gives_the_sources_subscriptions_and_policies(cli, shop):
    rows = cli.json("status", *shop)["sources"]
    assert [(row["source"], row["subscription"]) for row in rows] == [("orders", "billing"), ("refunds", None)]
    assert rows[0]["dead"] == 1
    assert cli.json("dlq", "list", "orders", *shop)["count"] == 1
    assert "it reads orders (subscription billing), refunds" in cli.run("dlq", "list", "ordres", *shop).stderr
    assert "has no listeners" in cli.run("status", "--app", "shop:empty").stderr
    assert "takes a redeliver.App" in cli.run("status", "--app", "os:getenv").stderr


def test_an_app_may_import_django_models(cli, shop):
    (cli.directory / "settings.py").write_text('INSTALLED_APPS = ["django.contrib.contenttypes"]')
    (cli.directory / "shop.py").write_text(f"import django.contrib.contenttypes.models\n{SHOP}")
    assert cli.json("dlq", "list", "orders", *shop, DJANGO_SETTINGS_MODULE="settings")["count"] == 1


def test_doctor_checks_the_settings_of_an_apps_own_sources(cli, shop, faulty):
    result = cli.run("doctor", *shop, **faulty("expires letters"))
    assert result.returncode == 1
    assert "orders (subscription billing): graveyard keeps a day" in result.stdout
