import os
import re
from pathlib import Path

import pytest

from tests.helpers import posix_only, start_python

pytestmark = [posix_only, pytest.mark.timeout(600)]


def chaos(tmp_path, *options):
    environment = {**os.environ, "TMPDIR": str(tmp_path)} if len(str(tmp_path)) < 70 else None  # it holds a socket
    with start_python("-m", "tests.chaos", *options, cwd=Path(__file__).parents[2], env=environment) as process:
        stdout, stderr = process.communicate()
    return process.returncode, stdout + stderr


def test_a_short_run_meets_every_kind_of_fault_and_loses_nothing(tmp_path):
    code, output = chaos(tmp_path, "--kills", 4, "--seed", 1)
    assert code == 0, output
    assert "4 broker kills" in output
    faults = "cuts", "stalls", "broker pauses", "worker pauses", "producer kills", "consumer kills"
    for count in *faults, "kills while starting", "lost acknowledgements", "items delivered", "versions loaded":
        assert re.search(rf"\d {count}", output), output


@pytest.mark.parametrize(
    ("sabotage", "verdict"), [("deduplication", "applied twice"), ("receipts", "applied twice"), ("journal", "lost")]
)
@pytest.mark.system
def test_a_broker_that_is_broken_on_purpose_fails_the_run(tmp_path, sabotage, verdict):
    code, output = chaos(tmp_path, "--kills", 1, "--sabotage", sabotage)
    assert code == 1, output
    assert f"\n  {verdict}: " in output, output


@pytest.mark.system
def test_backups_taken_under_load_start_and_hold_every_acknowledged_write(tmp_path):
    code, output = chaos(tmp_path, "--backups", 2)
    assert code == 0, output
    for count in "backups", "writes during backups", "rows found in backups":
        assert re.search(rf" [1-9][\d,]* {count}", output), output


@pytest.mark.system
def test_a_backup_that_is_broken_on_purpose_fails_the_run(tmp_path):
    code, output = chaos(tmp_path, "--backups", 1, "--sabotage", "snapshots")
    assert code == 1, output
    assert "\n  lost: backup of " in output, output


@pytest.mark.system
def test_a_short_run_of_everything_together_meets_a_restore_and_a_reset(tmp_path):
    code, output = chaos(tmp_path, "--scenario", "combined", "--kills", 3, "--seed", 1)
    assert code == 0, output
    for count in "broker kills", "relay kills", "restores", "resets", "version numbers used again":
        assert re.search(rf"\d {count}", output), output


@pytest.mark.system
@pytest.mark.parametrize(
    ("sabotage", "verdict"), [("frames", "torn"), ("reset", "outlived a reset"), ("removals", "outlived a reset")]
)
def test_a_broker_that_is_broken_on_purpose_fails_the_run_of_everything_together(tmp_path, sabotage, verdict):
    code, output = chaos(tmp_path, "--scenario", "combined", "--kills", 3, "--sabotage", sabotage)
    assert code == 1, output
    assert f"\n  {verdict}: " in output, output
