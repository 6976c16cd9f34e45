"""The `py` blocks of the page on SB3 run."""

import signal

import pytest

from tests.helpers import PATIENCE, posix_only, start_python, until
from tests.test_docs import FENCED, ROOT

pytestmark = pytest.mark.system


def blocks(*, of_actors):
    """The blocks of the section on actors, or all the others."""
    before, _, rest = (ROOT / "docs/sb3.md").read_text("utf-8").partition("\n## Adding actors\n")
    actors, _, after = rest.partition("\n## ")
    return [block["code"] for block in FENCED.finditer(actors if of_actors else before + after)]


def test_the_blocks_of_the_page_run(kit, client, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(of_actors=False)), {})
    assert (len(client.replay("pendulum")), len(client.replay("resumed"))) == (120, 170)


@posix_only
def test_ten_lines_add_two_actors_that_follow_the_learner(kit, client, namespace, tmp_path):
    def following():
        assert process.poll() is None, process.stderr.read()
        clients = client.stats(namespace=namespace)["clients"]
        writers = {each["pid"] for each in clients if each["items_in"] > 150 and not each["items_out"]}
        return writers if len(writers) == 2 else None

    source = blocks(of_actors=True)[0]
    assert source.count("# new\n") == 10
    (script := tmp_path / "train.py").write_text(source)
    with start_python(script, cwd=tmp_path) as process:
        try:
            actors = until(following)  # An actor passes 150 steps only by loading three versions.
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=PATIENCE)  # The actors hold the pipes until they have ended too.
    assert process.pid not in actors
    assert client.weights("policy").subscribe().latest().version >= 3


@pytest.mark.parametrize("algorithm", ["DQN", "SAC", "TD3"])
def test_an_actor_takes_the_learners_policy_and_statistics(kit, client, algorithm):
    exec(blocks(of_actors=True)[1], variables := {})
    actions = "discrete" if algorithm == "DQN" else "box"
    learner, actor = (kit.model(kit.environments("box", actions, normalize=True), algorithm, seed=n) for n in (0, 1))
    actor.env.training = False
    client.weights("policy").publish(variables["shared"](learner.learn(20)))
    client.weights("policy").subscribe().load_into(variables["shared"](actor), wait=True)
    obs = kit.SPACES["box"].sample()
    assert (actor.env.normalize_obs(obs) == learner.env.normalize_obs(obs)).all()
    assert (actor.policy.parameters_to_vector() == learner.policy.parameters_to_vector()).all()
