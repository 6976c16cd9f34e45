import itertools
import os
import re
import signal
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from benchmarks import messages, store, throughput, windows
from benchmarks.__main__ import BENCHMARKS, main
from benchmarks.harness import peers, release, workloads
from benchmarks.harness.figures import Effort, Headline, Row

pytestmark = pytest.mark.system


def run(*arguments):
    handler = signal.getsignal(signal.SIGTERM)
    try:
        return CliRunner().invoke(main, arguments, env={"TENSORBROKER_COMPILED": None})  # which it then restores
    finally:
        signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize(
    ("name", "targets"),
    (
        {"handover": 2, "scaling": 3 if release.why_missing() else 4, "memory": 3, "pixels": 4, "load": 5}
        | {"growth": 10, "huge": 4, "relays": 2, "stalls": 9, "release": 4, "inference": 0}
        | {"sequences": 6, "feed": 0, "sb3": 3, "deltas": 4, "large-model": 4}
    ).items(),
)
def test_a_benchmark_without_peers_measures_all_its_targets(name, targets):
    result = run("--quick", name)
    assert result.exit_code == 0, result.output
    if "Skipped: " in result.output:
        pytest.skip(result.output.partition("Skipped: ")[2].splitlines()[0])
    assert result.output.count("| not judged |") == targets


def test_without_the_history_only_the_rows_against_the_release_are_skipped(monkeypatch):
    monkeypatch.setattr(release, "why_missing", lambda: "this tree is not a git clone")
    result = run("--quick", "release", "scaling")
    assert result.exit_code == 0, result.output
    assert result.output.count("this tree is not a git clone.") == 2
    assert result.output.count("| not judged |") == 3
    assert "over the release's" not in result.output


def test_the_release_is_what_its_rows_run():
    """The release has no `max_wait`, so it alone fails on a workload that needs it."""
    if reason := release.why_missing():
        pytest.skip(reason)
    with pytest.raises(RuntimeError, match="unexpected keyword argument 'max_wait'"):
        peers.measure("released shm", "inference", 0.05, 0, offline=False)
    assert peers.measure("shm", "inference", 0.05, 0, offline=False)["actions"] > 0


def test_neighbouring_items_differ_in_their_reward():
    rewards = workloads.stacked(workloads.queue_items("items"))["reward"]
    assert len(set(rewards)) == len(rewards) > workloads.QUEUE_BATCH


def fake_rates(monkeypatch, figures, rates):
    """Every system has a rate of 1 for each figure, unless `rates` gives it another."""

    def alternate(systems, workload, seconds, runs):
        return [{system: dict.fromkeys(figures, rates.get(system, 1)) for system in systems}] * runs

    monkeypatch.setattr(peers, "alternate", alternate)
    monkeypatch.setattr(workloads, "recording", lambda game: None)
    monkeypatch.setattr(release, "why_missing", lambda: None)
    monkeypatch.setattr("shutil.which", lambda name: name)


@pytest.mark.parametrize("ratio", [0.5, 1, 1.75, 3, 5])
def test_small_messages_are_judged_against_the_fastest_peer(monkeypatch, ratio):
    figures = "stream", "write", "read", "changed read", "put", "pop"
    fake_rates(monkeypatch, figures, {"shm": ratio, "tcp": ratio, "faster-fifo": 0.5})
    targets = {"items": [1.5, 2], "rollouts": [1.5], "calls": [0.6, 0.6, None, 5, None], "release": [2] * 4}
    assert {name: [row.met for row in BENCHMARKS[name](Effort(3, False))] for name in messages.TARGETS} == {
        name: [target and ratio >= target for target in each] for name, each in targets.items()
    }


@pytest.mark.parametrize("ratio", [1.9, 2, 4, 6, 8, 15])
def test_windows_are_judged_against_reverb_over_tcp_and_torchrl_on_one_host(monkeypatch, ratio):
    fake_rates(monkeypatch, ["insert", "sample"], {"tcp": ratio, "shm": 100 * ratio, "SliceSampler": 100})
    rows = {name: list(BENCHMARKS[name](Effort(3, False))) for name in windows.TARGETS}
    assert {name: [(row.target, row.met, row.headline) for row in each] for name, each in rows.items()} == {
        name: [(f"at least {target}x", ratio >= target, None) for target in each]
        for name, each in {"windows": [15, 6, 2], "films": [6, 4, 8]}.items()
    }


@pytest.mark.parametrize(("variant", "workload"), [("shm", "windows"), ("tcp", "films")])
def test_our_side_of_a_comparison_adds_steps_and_samples_windows(variant, workload):
    if workload == "films":
        workloads.recording("pong")
    rates = peers.measure(variant, workload, 0.05, 0, offline=False)
    assert min(rates["insert"], rates["sample"]) > 0


def test_no_pass_of_a_film_repeats_the_frames_of_the_last():
    steps = itertools.islice(workloads.play("films"), 0, 2 * workloads.EPISODE, workloads.EPISODE)
    first, again = (step["obs"].copy() for step in steps)
    assert (first[0] != again[0]).any()
    assert (first[1:] == again[1:]).all()


@pytest.mark.parametrize("ratio", [0.9, 1.1])
def test_the_store_must_win_with_many_values_and_with_large_ones(monkeypatch, ratio):
    calls = [f"{call}, {many}" for many in ("singly", "100 at a time") for call in ("writes", "reads")]
    fake_rates(monkeypatch, [f"{size} {call}" for size in ("64 B", "1 MB") for call in calls], {"shm": ratio})
    rows = list(store.run(Effort(3, False)))
    assert [row.met for row in rows] == [None] * 2 + [ratio > 1] * 6
    assert [index for index, row in enumerate(rows) if "cached" in row.figure] == [1, 3]


@pytest.mark.parametrize(("met", "code", "word"), [(True, 0, "met"), (False, 1, "**missed**")])
def test_a_miss_sets_the_exit_code(monkeypatch, met, code, word):
    monkeypatch.setitem(BENCHMARKS, "memory", lambda effort: [Row("size", "2 B", "1 B", met), Row("time", "1 s")])
    result = run("memory")
    assert result.exit_code == code
    assert f"| size | 2 B | 1 B | {word} |" in result.output


def test_figures_are_those_of_a_plain_install(monkeypatch):
    monkeypatch.setitem(BENCHMARKS, "memory", lambda effort: [Row("compiled", os.environ["TENSORBROKER_COMPILED"])])
    assert "| compiled | 0 |" in run("memory").output


def documented_headlines():
    """The rows of the first table in the docs' section on throughput."""
    page = (Path(__file__).parents[1] / "docs/benchmarks.md").read_text("utf-8")
    table = re.search(r"(?:^\|.*\n)+", page.partition("\n## Throughput\n")[2], re.MULTILINE)[0]
    return {line.split("|")[1].strip() for line in table.splitlines()[2:]}


@pytest.mark.parametrize("ratio", [0.99, 1.25, 2, 3.5, 9, 30])
def test_every_target_is_judged_against_the_fastest_peer_and_the_documented_rows_are_charted(monkeypatch, ratio):
    def alternate(systems, workload, seconds, runs):
        """Gives the figures that this workload measures. Ours are `ratio` times those of the fastest peer."""
        figures = {"video": ["stream"], "six": ["weights"], "large": ["weights"]}.get(workload, ["insert", "sample"])
        rates = dict.fromkeys(("tcp", "shm", "fast"), ratio) | {"Reverb": 0.5, "torch.multiprocessing": 0.5}
        return [{system: dict.fromkeys(figures, rates.get(system, 1)) for system in systems}] * runs

    monkeypatch.setattr(throughput.peers, "alternate", alternate)
    monkeypatch.setattr(throughput.workloads, "recording", lambda game: None)
    monkeypatch.setattr(throughput, "_can_run", lambda target: True)
    rows = {
        row.figure.replace(" weights", ""): row
        for name in throughput.TARGETS
        for row in BENCHMARKS[name](Effort(runs=3, quick=False))
    }
    targets = [target for each in throughput.TARGETS.values() for target in each if target.ratio]
    assert {row.figure: (row.target, row.met) for row in rows.values() if row.target} == {
        target.title: (f"at least {target.ratio:g}x", ratio >= target.ratio) for target in targets
    }
    assert {title for title, row in rows.items() if row.headline} == documented_headlines()


def test_the_chart_puts_each_median_on_its_side_of_the_peer(monkeypatch, tmp_path):
    headlines = Headline("<ahead>", ["A & B"], [1, 60, 70]), Headline("behind", ["C"], [0.4, 0.5, 9])
    monkeypatch.setitem(BENCHMARKS, "six", lambda effort: [Row("", "", headline=each) for each in (*headlines, None)])
    assert run("six", "--chart", str(tmp_path / "chart.svg")).exit_code == 0
    chart = ElementTree.parse(tmp_path / "chart.svg")
    words = " ".join(text.text for text in chart.findall("{*}text")).replace("\N{MULTIPLICATION SIGN}", "x")
    assert "<ahead> A & B 60x behind C 0.5x" in words
    ahead, behind = (int(dot.get("cx")) for dot in chart.findall("{*}circle"))
    assert behind < int(chart.find("{*}path[@opacity='0.8']").get("d")[1:].split()[0]) < ahead


@pytest.mark.parametrize(
    ("name", "file", "cause"), [("memory", "c.svg", "needs some of"), ("six", "no/c.svg", "folder")]
)
def test_a_chart_that_cannot_be_drawn_is_refused_before_the_run(tmp_path, name, file, cause):
    result = run(name, "--chart", str(tmp_path / file))
    assert (result.exit_code, "##" in result.output) == (2, False)
    assert cause in result.output
