"""TCP alone is enough. On Linux the other platforms are imitated; on those, the same tour runs for real."""

import os
import sys
from pathlib import Path

import pytest

from tests.helpers import PATIENCE, run_script, start_python

HERE = Path(__file__).parent

pytestmark = pytest.mark.system


def pretending(platform):
    if platform == sys.platform:
        return os.environ
    if sys.platform != "linux":
        pytest.skip("only Linux imitates the others")
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PRETEND_PLATFORM": platform, "PYTHONPATH": path}


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_replay_queues_store_weights_journal_and_daemon_work_without_linux_calls(platform, tmp_path):
    with start_python(HERE / "tour.py", cwd=tmp_path, env=pretending(platform)) as tour:
        errors = tour.communicate(timeout=2 * PATIENCE)[1]
    assert tour.returncode == 0, errors
    log = (tmp_path / "b.log").read_text("utf-8").splitlines()
    assert log[-1].endswith("stopped")
    assert [line for line in log if " INFO " not in line and "shared memory is unavailable" not in line] == []
    assert not list(tmp_path.glob("b.pid*"))


def test_the_imitation_of_windows_lacks_what_windows_lacks(tmp_path):
    script = """
        import os, pytest
        assert not hasattr(os, "fork") and not hasattr(os, "writev")
        with pytest.raises(ImportError):
            import fcntl
        with open("file", "w"), pytest.raises(PermissionError):
            os.remove("file")
        os.remove("file")
    """
    run_script(script, cwd=tmp_path, env=pretending("win32"))
