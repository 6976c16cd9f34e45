"""`train --ray`, on a real cluster."""

import json
import os
import re
import signal
import stat
import sys

import pytest

from tensorbroker_workers.checkpoint import Checkpoint
from tensorbroker_workers.options import LearnerOptions
from tests.helpers import until
from tests.workers.commands import CORRIDOR, CUE, PROGRAM, result
from tests.workers.events import scalars
from tests.workers.own_folder import FLAGS, fill
from tests.workers.ray_cluster import NODES, two_nodes

pytestmark = [pytest.mark.system, pytest.mark.timeout(400)]

BROKER = "tensorbroker.cli.child"  # or a relay
STATS = """
import json, sys, tensorbroker as tb
print(json.dumps([tb.connect(address, key=sys.argv[1]).stats() for address in sys.argv[2:]]))
"""
STORED = f"""
import ray
from ray._private import internal_api
ray.init("{NODES[0]}:6379")
state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
def ever_stored():
    return internal_api.get_memory_info_reply(state).store_stats.cumulative_created_bytes
before, control = ever_stored(), ray.put(bytes(200_000))
print(before, ever_stored())
"""


@pytest.fixture(scope="module")
def _nodes():
    with two_nodes() as cluster:
        yield cluster


@pytest.fixture
def cluster(_nodes):
    """However a test's run ends, it must leave no process, key or file on any node."""
    yield _nodes
    until(lambda: not _nodes.processes() and not _nodes.folders())


def endless(cluster, out, *arguments):
    return cluster.train("apex", "--env", CORRIDOR, "--target", 2, "--set", "width=16", "--out", out, *arguments)


def brokers(cluster, train):
    key = next(cluster.root.glob("*/tensorbroker-run-*/keys/broker.key")).with_name("client.key")
    return json.loads(cluster.python("-c", STATS, key, *re.findall(r"tcp://[\d.]+:\d+", train.output)))


def stored_bytes(cluster):
    """All that has ever entered the cluster's object stores."""
    before, after = map(int, cluster.python("-c", STORED).split())
    assert after - before >= 200_000, "the counter does not count"
    return before, after


def test_a_run_on_two_nodes_with_shards_outlives_an_actor_and_stops_at_ctrl_c(cluster, tmp_path):
    _, stored = stored_bytes(cluster)
    with endless(cluster, tmp_path, "--shards", 2, "--actors", 2) as train:
        train.wait_until(lambda: (tmp_path / "checkpoint.npz").exists() and cluster.processes("actor-1"))
        train.wait_until(lambda: cluster.processes("actor-0"))
        hosts = set(re.findall(r"actor-\d is on (\S+)", train.output))
        assert len(cluster.processes(BROKER)) == 2 + len(hosts)  # a relay on each
        assert all(any(folder.parent.name == ip for folder in cluster.folders()) for ip in NODES)
        for folder in cluster.folders():
            assert stat.S_IMODE(folder.stat().st_mode) == 0o700
            assert {stat.S_IMODE(key.stat().st_mode) for key in folder.rglob("*.key")} == {0o600}

        def reporting():
            return brokers(cluster, train)[0]["namespaces"]["default"]["store"]["actors"]["size"]

        train.wait_until(lambda: reporting() == 2)
        cluster.processes("actor-1")[0].kill()
        train.wait_until(lambda: "Restarting actor-1: actor-1 died with signal 9" in train.output)
        train.wait_until(lambda: reporting() == 3)  # the new one plays too
        for shard in brokers(cluster, train):
            table = shard["namespaces"]["default"]["replay"]["experience"]
            assert min(table["inserts"], table["samples"]) > 500
        assert (
            stored_bytes(cluster)[0] - stored < 500
        )  # a few bytes for each Ray worker, and less than one for each item

        os.killpg(train.process.pid, signal.SIGINT)
        assert train.wait() == 130, train.output
        assert not cluster.folders()
        assert "Traceback" not in train.output
        assert f"Results are in {tmp_path}\n" in train.output
    assert result(tmp_path)["stopped"] == "interrupted"


def test_a_run_reaches_its_target_and_resumes_from_the_files_that_came_back(cluster, tmp_path):
    with cluster.train("acer", "--env", CORRIDOR, "--actors", 3, "--out", tmp_path) as train:
        assert train.wait() == 0, train.output
        assert set(re.findall(r"actor-\d is on (\S+)", train.output)) == set(NODES)
    first = result(tmp_path)
    assert (first["stopped"], first["eval_return"]) == ("target", 1)
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")

    with cluster.train(
        "acer", "--env", CORRIDOR, "--actors", 1, "--out", tmp_path, "--resume", "--seconds", 0.1
    ) as train:
        assert train.wait() == 0, train.output
    assert result(tmp_path)["curve"] == first["curve"]
    assert Checkpoint.load(tmp_path / "resume.npz").progress["now"]["seconds"] > first["seconds"]


def test_r2d2_streams_its_steps_through_a_relay_and_to_a_second_shard(cluster, tmp_path):
    with cluster.train("r2d2", "--env", CUE, "--actors", 2, "--shards", 2, "--out", tmp_path) as train:
        assert train.wait() == 0, train.output
    assert (result(tmp_path)["stopped"], result(tmp_path)["eval_return"]) == ("target", 1)


def test_dpg_runs_the_modules_of_the_current_folder_and_its_events_come_back(cluster, tmp_path):
    pytest.importorskip("tensorboard")
    fill(tmp_path)
    with cluster.train("dpg", *FLAGS, "--actors", 1, "--out", "run", "--tensorboard", "board", cwd=tmp_path) as train:
        assert train.wait() == 0, train.output
    summary = result(tmp_path / "run")
    assert (summary["stopped"], summary["eval_return"], summary["actor_return"]) == ("target", 7, 7)
    assert scalars(tmp_path / "board")["return/saved_policy"] == [(summary["env_steps"], 7)]


def test_a_dead_relay_and_a_dead_ray_worker_are_replaced_and_a_killed_command_leaves_nothing(cluster, tmp_path):
    with endless(cluster, tmp_path, "--actors", 1) as train:
        train.wait_until(lambda: cluster.processes("actor-0"))
        max(cluster.processes(BROKER), key=lambda child: child.create_time()).kill()
        train.wait_until(lambda: "Restarting actor-0: the relay on" in train.output)
        train.wait_until(lambda: train.output.count("actor-0 is on") == 2 and cluster.processes("actor-0"))
        cluster.processes("actor-0")[0].parent().kill()
        train.wait_until(lambda: "Restarting actor-0: Ray lost actor-0" in train.output)
        train.wait_until(lambda: train.output.count("actor-0 is on") == 3)
        train.wait_until((tmp_path / "checkpoint.npz").exists)
        assert cluster.folders()
        train.process.kill()


def test_a_dead_broker_ends_the_run(cluster, tmp_path):
    with endless(cluster, tmp_path, "--actors", 1) as train:
        train.wait_until(lambda: cluster.processes("actor-0"))
        min(cluster.processes(BROKER), key=lambda child: child.create_time()).kill()
        assert train.wait() == 3
        assert train.output.endswith("Error: broker-0 died\n")


def test_a_mistake_on_a_node_is_one_line_and_spares_earlier_results(cluster, tmp_path):
    (tmp_path / "result.json").write_text("earlier")
    with endless(cluster, tmp_path, "--actors", 1, "--set", "gamma=2") as train:
        assert train.wait() == 2
        assert "Error: gamma must be between 0 and 1, not 2.0" in train.output.splitlines()
        assert "Traceback" not in train.output
    assert (tmp_path / "result.json").read_text() == "earlier"


@pytest.mark.parametrize(
    ("address", "code", "message"),
    [
        ("127.0.0.1:9", 3, "can't reach the Ray cluster at 127.0.0.1:9: Connection refused"),
        ("head", 2, "--ray takes HOST:PORT or auto, not 'head'"),
    ],
)
def test_a_cluster_out_of_reach_is_one_line(cluster, tmp_path, address, code, message):
    arguments = "train", "apex", "--env", CORRIDOR, "--out", tmp_path, "--ray", address
    with cluster.start(PROGRAM, *arguments, home="driver") as train:
        assert (train.wait(), train.output) == (code, f"Error: {message}\n")


def test_a_port_that_is_not_rays_is_one_line(cluster, tmp_path):
    web = sys.executable, "-u", "-m", "http.server", 8265, "--bind", "127.0.0.1", "--directory", tmp_path
    arguments = "train", "apex", "--env", CORRIDOR, "--out", tmp_path, "--ray", "127.0.0.1:8265"
    with cluster.start(*web, home="driver") as server:
        server.wait_until(lambda: server.output)
        with cluster.start(PROGRAM, *arguments, home="driver") as train:
            assert train.wait() == 3
            assert train.output.endswith("something else answers there; Ray's port is 6379 by default\n")


@pytest.mark.parametrize(("asked", "given", "gpus"), [("cpu", "cpu", 0), ("cuda:1", "cuda", 1), ("xpu", "xpu", 1)])
def test_a_learner_on_a_gpu_reserves_one_and_uses_the_one_that_it_gets(tmp_path, asked, given, gpus):
    pytest.importorskip("ray")
    from tensorbroker_workers.ray.driver import _with_gpus

    options, count = _with_gpus(LearnerOptions(algorithm="apex", env=CORRIDOR, seed=0, out=tmp_path, device=asked))
    assert (options.device, count) == (given, gpus)
