"""Ways to read a broker's monitoring."""

import http.client
import json
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import PATIENCE, until

HOSTILE = [
    "<script>alert(1)</script>",
    'a "quoted" \\ name\\',
    'x"} 1\ntensorbroker_forged 1\n# HELP',
    "\x1b[31mred\x1b]0;title\x07",
    "[bold red]markup[/] %s {0}",
    "çödé 🙂 \u202e",
]


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def fetch(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=PATIENCE)
    try:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return Answer(response.status, dict(response.headers), response.read())
    finally:
        connection.close()


def scrape(url):
    answer = fetch(url, "/metrics")
    assert answer.status == 200
    return [sample for family in text_string_to_metric_families(answer.body.decode()) for sample in family.samples]


def value_of(samples, metric, **labels):
    (found,) = (s for s in samples if s.name == f"tensorbroker_{metric}" and s.labels.items() >= labels.items())
    return found.value


def diagnosed(client, namespace, code, saying="", meanwhile=lambda: None):
    """Waits for a finding, and returns it."""

    def look():
        meanwhile()
        findings = client.stats(namespace=namespace)["diagnosis"]
        return next((found for found in findings if found["code"] == code and saying in found["message"]), None)

    return until(look)


def codes(client, namespace):
    """Of the findings about a namespace, leaving out those about the broker that other tests share."""
    return [found["code"] for found in client.stats(namespace=namespace)["diagnosis"] if found["namespace"]]
