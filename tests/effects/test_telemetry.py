"""In a process of its own, because OpenTelemetry's providers can be set only once."""

import json
import subprocess
import sys

import pytest

PROGRAM = """
import json, queue, redeliver, sqlalchemy.orm
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from redeliver_sqlalchemy import Outbox, metadata

trace.set_tracer_provider(TracerProvider())
metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
metadata.create_all(engine := sqlalchemy.create_engine("sqlite:///shop.db"))
outbox = Outbox(sessions := sqlalchemy.orm.sessionmaker(engine))

def current():
    return trace.get_current_span().get_span_context().trace_id

written, seen = {}, queue.SimpleQueue()
for name in "abc":
    with trace.get_tracer("web").start_as_current_span("request"), sessions.begin() as session:
        outbox.publish(session, "events", name)
        written[name] = current()
with redeliver.connect("memory://") as broker, outbox.relay(broker):
    with broker.worker("events", lambda message: seen.put((message.body.decode(), current()))):
        handled = dict(seen.get() for _ in written)
(resource,) = reader.get_metrics_data().resource_metrics
points = {metric.name: metric.data.data_points[0] for scope in resource.scope_metrics for metric in scope.metrics}
print(json.dumps([written, handled, {name: point.value for name, point in points.items() if "outbox" in name}]))
"""


@pytest.mark.slow
def test_each_message_continues_its_writers_trace_and_the_gauges_are_set(tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    written, handled, gauges = json.loads(done.stdout)
    assert handled == written
    assert len(set(written.values())) == 3
    assert gauges == {f"redeliver.outbox.{name}": 0 for name in ("backlog", "oldest", "set_aside")}
