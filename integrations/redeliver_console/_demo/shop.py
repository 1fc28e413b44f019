"""The handlers of the demo's shop."""

from __future__ import annotations

import json
import random
import smtplib
import threading
import time
from typing import Any

from redeliver import Message, Reject

PRICES = {"teapot": 2400, "kettle": 3900, "toaster": 4500, "mug": 900}
outage = threading.Event()
"""Set while the demo's past is made. Afterwards the bank and the mail server are well, so a redrive works."""


def charge(message: Message) -> None:
    order = json.loads(message.body)
    if order["card"]["expired"]:
        raise Reject(f"the card ending in {order['card']['last4']} has expired")
    call_bank(sum(map(price, order["items"])))


def price(item: dict[str, Any]) -> int:
    return PRICES[item["sku"]] * int(item["quantity"])


def call_bank(cents: int) -> None:
    if outage.is_set() or random.random() < 0.05:
        raise TimeoutError(f"the bank did not answer in 30s (charging {cents / 100:.2f} EUR)")
    time.sleep(0.05)


def send_receipt(message: Message) -> None:
    if outage.is_set():
        raise smtplib.SMTPServerDisconnected("the mail server closed the connection")
    time.sleep(0.3)


def reserve(message: Message) -> None:
    for item in json.loads(message.body)["items"]:
        if item["quantity"] < 1:
            raise ValueError(f"can't reserve {item['quantity']} of {item['sku']}")
    time.sleep(0 if outage.is_set() else 0.2)


def count(message: Message) -> None:
    time.sleep(0 if outage.is_set() else 0.1)
