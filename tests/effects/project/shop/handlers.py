import json

import redeliver
from redeliver_django import once, publish
from shop.models import Charge

app = redeliver.App()


@app.listen("payments", decode=json.loads)
@once
def charge(message):
    Charge.objects.create(name=message.value)
    publish("charged", message.body)
