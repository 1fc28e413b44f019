import json
import runpy
import sqlite3
import subprocess
import sys
from contextlib import closing

from fastapi.testclient import TestClient

from tests.cli.support import Cli, wait_until
from tests.docs.manual import ROOT

EXAMPLES = ROOT / "examples"


def test_a_transfer_is_booked_once():
    result = subprocess.run([sys.executable, EXAMPLES / "ledger.py"], capture_output=True, text=True, timeout=60)
    assert result.stdout.splitlines() == [
        "attempt 1 failed, leaving {}: the fraud check did not answer",
        "transfer-1 is posted: {'cash': -95000, 'rent': 95000}",
        "transfer-1 came again, and transfer-2 is posted: {'cash': -96200, 'food': 1200, 'rent': 95000}",
    ], result.stderr


DYING = """
import json, os, pathlib, ledger, redeliver

def die_once(place):
    if not os.path.exists(place):
        open(place, "w").close()
        os.kill(os.getpid(), 9)

def handle(message):
    ledger.post(message)
    die_once("between the commit and the ack")
    print("completed", flush=True)

ledger.open_ledger(pathlib.Path("ledger.db"))
ledger.approve = lambda message: die_once("between the legs")
listener = redeliver.Listener(handle, decode=json.loads)
"""


def test_a_transfer_is_booked_once_although_the_process_dies_before_and_after_the_commit(tmp_path):
    (tmp_path / "dying.py").write_text(DYING)
    (tmp_path / "ledger.py").write_text((EXAMPLES / "ledger.py").read_text())
    with Cli(tmp_path) as cli:
        cli.ok("send", "transfers", json.dumps({"from": "cash", "to": "rent", "cents": 5}), "--id", "t1")
        worker = cli.start("run", "dying:listener", "--source", "transfers")
        worker.wait_for("completed")
        assert worker.stop() == 0
        assert worker.output.count("restarting") == 2
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as ledger:
        assert sorted(ledger.execute("SELECT account, cents FROM entries")) == [("cash", -5), ("rent", 5)]
        assert list(ledger.execute("SELECT body FROM redeliver_outbox")) == [(b"t1",)]


def test_the_fastapi_service(tmp_path, monkeypatch):
    monkeypatch.setenv("REDELIVER_BROKER", f"sqlite:///{tmp_path / 'orders.db'}")
    app = runpy.run_path(str(EXAMPLES / "fastapi_service.py"))["app"]
    with TestClient(app) as client:
        wait_until(lambda: client.get("/ready").status_code == 200, "readiness")
        for card in ("valid", "slow", "expired"):
            assert client.post("/orders", json={"id": card, "card": card, "cents": 25}).status_code == 202
        for card in ("valid", "slow"):
            wait_until(lambda card=card: client.get(f"/orders/{card}").json() == {"cents": 25}, f"the {card} card")
        dead = wait_until(lambda: client.get("/dead-letters").json(), "the dead letter")
        assert dead == [{"id": "expired", "reason": "rejected", "error": "the card has expired"}]
        assert client.get("/orders/expired").status_code == 404
        assert client.get("/live").status_code == 200
    assert not app.state.worker.health().alive
