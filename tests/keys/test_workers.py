"""The rows of `actor` and `learner` in test_table.py, tried in one run."""

import pytest

from tests.keys.test_table import COMMANDS, Row
from tests.workers.commands import CORRIDOR, command, result

pytestmark = pytest.mark.system


def test_only_a_key_that_may_write_in_the_namespace_runs_a_role(direct, owner, namespace, tmp_path):
    """The actor of each key that may write feeds the learner of the other."""

    def role(name, key, *flags):
        where = "--connect", direct.address, "--namespace", namespace, "--key", direct.key(key)
        return command(name, "apex", "--env", CORRIDOR, *where, *flags)

    def outcome(process, key):
        if process.wait() == 0:
            return "yes"
        assert f"key '{key}' is" in process.output and "Traceback" not in process.output, process.output
        return "no"

    actors, learners = {}, {}
    for learner_key, actor_key, refused in ("ours", "full", "reader"), ("full", "ours", "theirs"):
        with role("learner", learner_key, "--target", -1000, "--out", tmp_path / learner_key) as learner:
            learner.wait_until(lambda: "plan" in owner.store("run"))
            with role("actor", refused) as actor, role("learner", refused, "--out", tmp_path / refused) as other:
                actors[refused], learners[refused] = outcome(actor, refused), outcome(other, refused)
            with role("actor", actor_key) as actor:
                actors[actor_key], learners[learner_key] = outcome(actor, actor_key), outcome(learner, learner_key)
        assert result(tmp_path / learner_key)["stopped"] == "target"
        owner.reset()
    assert (Row(**actors), Row(**learners)) == (COMMANDS["actor"][0], COMMANDS["learner"][0])
