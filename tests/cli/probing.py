"""Starts `redeliver run --http`, and asks it."""

import http.client
import re
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families

from tests.cli.support import wait_until


class Probed:
    def __init__(self, cli, *arguments, **environment):
        self.run = cli.start("run", *arguments, "--http", "127.0.0.1:0", **environment)
        self.run.wait_for("serving /live")
        self.port = int(re.search(r"http://127\.0\.0\.1:(\d+)", self.run.output)[1])

    def get(self, path):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def wait_for(self, path, status, text=""):
        def answers():
            answer = self.get(path)
            return answer[0] == status and text in answer[1]

        wait_until(answers, lambda: f"{status} {text!r}, not {self.get(path)}, after:\n{self.run.output}")

    def families(self):
        return list(text_string_to_metric_families(self.get("/metrics")[1]))

    def samples(self):
        return [sample for family in self.families() for sample in family.samples]

    def value(self, name, **labels):
        """The sum of the samples that match, or None if there are none."""
        values = [s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items()]
        return sum(values) if values else None

    def wait_for_value(self, value, name, **labels):
        wait_until(
            lambda: self.value(name, **labels) == value,
            lambda: f"{name}{labels} to be {value}, not {self.value(name, **labels)}, after:\n{self.run.output}",
        )
