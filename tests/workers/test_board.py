"""`--tensorboard`."""

import sys

import pytest
from click.testing import CliRunner

from tensorbroker_workers import cli
from tensorbroker_workers.board import Board
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.progress import Point
from tests.workers.commands import MADE, command, result
from tests.workers.events import scalars


def test_a_missing_package_stops_the_learner_before_it_touches_anything(monkeypatch, tmp_path, shared_broker):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    monkeypatch.delitem(sys.modules, "torch.utils.tensorboard", raising=False)
    (tmp_path / "result.json").write_text("earlier")
    flags = "--connect", shared_broker.address, "--out", str(tmp_path), "--tensorboard", str(tmp_path / "board")
    outcome = CliRunner().invoke(cli.learner, ["apex", "--env", "CartPole-v1", *flags])
    assert (outcome.exit_code, outcome.output.endswith("pip install tensorboard\n")) == (2, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.system
def test_a_directory_that_cannot_be_written_is_refused(tmp_path):
    pytest.importorskip("tensorboard")
    (tmp_path / "file").touch()
    with pytest.raises(Mistake, match="can't write to"):
        Board(tmp_path / "file")


@pytest.mark.system
def test_resuming_drops_the_points_that_came_after_the_checkpoint(tmp_path):
    pytest.importorskip("tensorboard")
    board = Board(tmp_path)
    for origin, steps in (0, [10, 20, 30]), (20, [25]):
        with board.writing(Point(env_steps=origin)):
            for step in steps:
                board.add(step, {"x": 1.0})
    assert [step for step, _ in scalars(tmp_path)["x"]] == [10, 20, 25]


@pytest.mark.system
def test_the_events_of_a_run_and_its_continuation_match_the_results(tmp_path):
    pytest.importorskip("tensorboard")
    flags = "--env", MADE, "--actors", 1, "--target", 1, "--out", tmp_path, "--tensorboard", tmp_path
    for more in (), ("--resume", "--target", 2, "--seconds", 4):
        with command("train", "apex", *flags, *more) as train:
            assert train.wait() == 0, train.output
    summary, written = result(tmp_path), scalars(tmp_path)
    assert written["return/evaluation"] == [(point["env_steps"], 1) for point in summary["curve"]]
    assert written["run/updates"][-1] == (summary["env_steps"], summary["updates"])
    assert written["learner/loss"][-1][1] == pytest.approx(summary["metrics"]["loss"])
    assert len(written["return/saved_policy"]) == 2
    assert {"return/actors", "learner/q", "run/env_steps_per_second"} < set(written)
