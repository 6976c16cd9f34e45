import json
import os
import signal
import subprocess
import sys
from subprocess import PIPE

import numpy as np
import psutil
import pytest

from tensorbroker.cli.bench.data import Stacks
from tensorbroker.cli.bench.plan import LoadPlan
from tensorbroker.cli.bench.report import Reading, summarize
from tensorbroker.cli.bench.roles import Measurements
from tests.helpers import until


@pytest.fixture
def client(connect, broker):
    return connect(broker.address)


@pytest.fixture
def bench(broker):
    started = []

    def start(flags, *more):
        command = [sys.executable, "-m", "tensorbroker", "bench", "--connect", broker.address, *flags.split(), *more]
        started.append(subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True, start_new_session=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def tables(client):
    return [table for kinds in client.stats()["namespaces"].values() for table in kinds["replay"].values()]


def test_reports_every_part_of_the_load_and_leaves_other_data_alone(bench, client):
    client.store()["mine"] = 1
    before = client.stats()["broker"]["bytes"]
    run = bench("--connections 3 --rate 2000 --seconds 1 --capacity 50 --batches 5 --weights-mb 0.5 --json")
    report = json.loads(run.communicate()[0])
    assert run.returncode == report["lost"] == 0
    assert 0 < report["inserts"]["sent"] == report["inserts"]["counted"] <= 2000
    assert 0 < 512 * report["batches"]["taken"] == report["priorities"]["counted"] <= 5 * 512
    assert report["weights"]["loaded"] == report["plan"]["processes"]
    assert list(report["inserts"]["ms"]) == list(report["batches"]["ms"]) == ["p50", "p90", "p99", "max"]
    assert report["broker"]["cores"] > 0 and report["broker"]["rss_full"] > 0
    assert client.store()["mine"] == 1
    assert client.stats()["broker"]["bytes"] == before


def test_plays_recorded_frames_and_reports_as_text(bench, tmp_path):
    np.save(tmp_path / "recording.npy", np.zeros((10, 8, 8, 3), np.float16))
    run = bench("--connections 1 --rate 500 --seconds 0.5 --data", tmp_path / "recording.npy")
    output, errors = run.communicate()
    assert (run.returncode, errors) == (0, "")
    assert "acknowledged" in output and "batches" not in output


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
@pytest.mark.system
def test_an_interrupt_leaves_no_data_and_no_process(bench, client, stop):
    run = bench("--connections 2 --rate 1000 --seconds 600 --data frames --batches 1 --weights-mb 0.1")
    until(lambda: any(table["inserts"] for table in tables(client)))
    workers = {peer["pid"] for peer in client.stats()["clients"] if peer["name"].startswith("bench ")}
    (os.killpg if stop == signal.SIGINT else os.kill)(run.pid, stop)  # a terminal signals the whole group
    assert "Traceback" not in run.communicate()[1]
    assert workers and not any(map(psutil.pid_exists, workers))
    assert not tables(client) and client.stats()["broker"]["bytes"] == 0


@pytest.mark.parametrize(("flags", "reason"), [("--data no.npy", "cannot be read"), (f"--capacity {10**12}", "bytes")])
def test_a_load_that_cannot_run_is_a_one_line_error(bench, flags, reason):
    run = bench(flags)
    (line,) = run.communicate()[1].splitlines()
    assert run.returncode == 1 and reason in line


def test_frames_overlap_between_steps_but_never_repeat_between_passes_or_actors():
    recording = np.zeros((5, 4, 4), np.uint8)
    batches = [source.take(10) for source in (Stacks(recording, 0, 2), Stacks(recording, 1, 2)) for _ in range(2)]
    assert np.array_equal(batches[0]["next_obs"][-3:], batches[1]["obs"][:3])
    assert len({frame.tobytes() for batch in batches for frame in batch["obs"][:, 0]}) == 40


def test_writes_that_the_broker_did_not_count_are_lost():
    plan = LoadPlan(
        connections=1, rate=100, seconds=1, data="small", insert_size=50, capacity=99, batches=1, weights_mb=0
    )
    table = {"size": 50, "inserts": 50, "updates": 500, "skipped_updates": 10}
    readings = [Reading(at, {"cpu_seconds": 0, "rss_bytes": 1}, table) for at in (0, 1)]
    assert summarize(plan, Measurements(inserts=[0.1, 0.1], batches=[0.1]), readings)["lost"] == 50 + 2
