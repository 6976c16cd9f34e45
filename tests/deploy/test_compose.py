"""The Compose file, as Compose reads it, with each service run in a stand-in for its container."""

import json
import os

import pytest

from tests.deploy.helpers import DEPLOY, command_line, instruction, needs, run
from tests.workers.commands import CORRIDOR, result

pytestmark = [pytest.mark.system, pytest.mark.timeout(400), needs("docker-compose")]


def services(**variables):
    command = "docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--format", "json"
    return json.loads(run(*command, env={"PATH": os.environ["PATH"], **variables}))["services"]


def start(site, host, service, command=None):
    mounts = {path: (site.volume(), False) for path in service["tmpfs"]}
    for volume in service["volumes"]:
        source = volume["source"] if volume["type"] == "bind" else site.volume(volume["source"])
        mounts[volume["target"]] = source, volume.get("read_only", False)
    if command is None and "build" in service:
        command = command_line(service["build"]["target"], service["entrypoint"], service["command"])
    return site.start(host, command or ["prometheus", *service["command"]], service.get("environment", {}), mounts)


def test_ports_are_published_on_loopback_only():
    published = [port for service in services().values() for port in service.get("ports", [])]
    assert {(port["host_ip"], port["target"]) for port in published} == {("127.0.0.1", 5557), ("127.0.0.1", 9090)}


@needs("bwrap")
def test_a_second_start_keeps_the_keys_and_the_token(site):
    def secrets():
        start(site, site.host(), services()["secrets"]).succeeds()
        return [(site.volume(volume) / name).read_text() for volume, name in files]

    files = ("broker-keys", "broker.key"), ("client-key", "client.key"), ("http-token", "token")
    assert secrets() == secrets()


@needs("bwrap", "prometheus")
def test_the_services_train_an_agent_while_prometheus_watches(site):
    compose = services(ENV_ID=CORRIDOR)
    start(site, site.host(), compose["secrets"]).succeeds()
    token = (site.volume("http-token") / "token").read_text().strip()

    hub, watcher = site.host("broker"), site.host()
    http = f"{hub.ip}:5557"
    health = instruction("broker", "HEALTHCHECK")
    assert start(site, hub, compose["broker"], health).popen.wait() != 0
    start(site, hub, compose["broker"]).expect("serving on")
    start(site, hub, compose["broker"], health).succeeds()
    assert site.get(http, "/metrics")[0] == 401

    prometheus = start(site, watcher, compose["prometheus"])
    actors = [start(site, site.host(), compose["actor"]) for _ in range(compose["actor"]["deploy"]["replicas"])]
    for actor in actors:
        actor.expect("Waiting for a learner")

    def transports():
        return [client["transport"] for client in site.json(http, "/stats", token)["clients"] if client["waiting"]]

    actors[0].wait_until(lambda: len(transports()) == len(actors))
    assert set(transports()) == {"shm"}

    for worker in start(site, site.host(), compose["learner"]), *actors:
        worker.succeeds()
    assert result(site.volume("runs") / "latest")["stopped"] == "target"

    def query(expression):
        found = site.json(f"{watcher.ip}:9090", f"/api/v1/query?query={expression}")["data"]["result"]
        return [float(series["value"][1]) for series in found]

    (table,) = site.json(http, "/stats", token)["namespaces"]["default"]["replay"].values()
    prometheus.expect("Server is ready")
    prometheus.wait_until(lambda: query("tensorbroker_replay_inserts_total") == [table["inserts"]])
    assert query("up%7Bjob=%22tensorbroker%22%7D") == [1]
    assert site.json(f"{watcher.ip}:9090", "/api/v1/rules")["data"]["groups"][0]["rules"]
