"""What it costs to be watched.

1,000 real clients are connected, each subscribed to weights. Four of them, in four processes, insert small transitions
as fast as the broker takes them. Spells of 5 s alternate with and without a process that fetches both `/metrics` and
`/stats` once a second, and times the latter from connecting to the last byte.
"""

import functools
import http.client
import json
import statistics
import time
from collections.abc import Iterator

import numpy as np

import tensorbroker as tb
from benchmarks.harness import workloads as w
from benchmarks.harness.figures import Effort, Row
from benchmarks.harness.timing import Loop, processes, results
from tensorbroker._posix import raise_descriptor_limit
from tensorbroker.cli.bench.plan import paced

_PROCESSES = 4
_TARGET_LOSS, _TARGET_SECONDS = 0.03, 0.1


class Actors:
    """One process's clients. All have inserted, and the last goes on."""

    def __init__(self, address: str, count: int) -> None:
        raise_descriptor_limit()
        clients = [tb.connect(address) for _ in range(count)]
        self._actors = [(client.replay("table"), client.weights("policy").subscribe()) for client in clients]
        batch, priorities = w.batches("small")[0], w.priorities(w.INSERT_SIZE)
        for replay, subscriber in self._actors:
            subscriber.latest()
            replay.insert(batch, priorities)
            replay.flush()
        self._loop = Loop(functools.partial(replay.insert, batch, priorities), w.INSERT_SIZE, replay.flush)

    def insert(self, seconds: float) -> float:
        return self._loop.rate(seconds)


class Scraper:
    def __init__(self, url: str, clients: int) -> None:
        self._address, self._clients = url.removeprefix("http://"), clients
        self._get("/metrics")

    def scrape(self, seconds: float) -> list[float]:
        latencies = []
        for _ in paced(time.monotonic(), seconds, min(1, seconds), phase=0.5):
            self._get("/metrics")
            start = time.perf_counter()
            body = self._get("/stats")
            latencies.append(time.perf_counter() - start)
            if (connected := json.loads(body)["broker"]["clients"]) < self._clients:
                raise RuntimeError(f"only {connected:,} of {self._clients:,} clients are connected")
        return latencies

    def _get(self, path: str) -> bytes:
        connection = http.client.HTTPConnection(self._address, timeout=30)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"{path} answered {response.status}")
            return response.read()
        finally:
            connection.close()


def run(effort: Effort) -> Iterator[Row]:
    clients, seconds, pairs = effort.pick((1000, 5, 2 * effort.runs), quick=(20, 0.3, 1))
    losses, rates, latencies = [], [], []
    with tb.serve() as broker, tb.connect(broker.address) as client:
        len(client.replay("table", capacity=100_000, alpha=w.ALPHA))
        client.weights("policy").publish(np.ones(1000, np.float32))
        with (
            processes([functools.partial(Actors, broker.address, clients // _PROCESSES)] * _PROCESSES) as actors,
            processes([functools.partial(Scraper, broker.http, clients)]) as scraper,
        ):

            def spell(watched: bool) -> float:
                scraping = scraper("scrape", seconds) if watched else []
                rate: float = sum(results(actors("insert", seconds)))
                latencies.extend(latency for found in results(scraping) for latency in found)
                return rate

            spell(False)
            for pair in range(pairs):
                rate = {watched: spell(watched) for watched in (pair % 2 == 0, pair % 2 == 1)}
                rates.append(rate[False])
                losses.append(1 - rate[True] / rate[False])
    loss = statistics.median(losses)
    yield Row(
        f"inserts lost to a scrape each second, {clients:,} clients",
        f"{loss:.1%} ({min(losses):.1%} to {max(losses):.1%}) of {statistics.median(rates):,.0f}/s",
        f"under {_TARGET_LOSS:.0%}",
        loss < _TARGET_LOSS,
    )
    yield Row(
        "/stats meanwhile",
        f"median {statistics.median(latencies) * 1000:.0f} ms, slowest {max(latencies) * 1000:.0f} ms",
        f"within {_TARGET_SECONDS * 1000:.0f} ms",
        max(latencies) <= _TARGET_SECONDS,
    )
