"""SB3's saved buffers keep the table's data, and no saved file holds a key."""

import base64
import io
import json
import pickle
import zipfile

import pytest

import tensorbroker as tb
from tensorbroker.net.keys import ClientKey
from tensorbroker.server.auth import Keyring

pytestmark = pytest.mark.system


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.pkl"


@pytest.mark.parametrize(("observations", "n_steps"), [("dict", 1), ("box", 3)])
def test_a_saved_buffer_loads_into_the_table_of_the_loading_model(kit, client, path, observations, n_steps):
    with tb.serve() as broker:
        model = kit.model(
            kit.environments(observations, count=2), buffer={"address": broker.address, "n_steps": n_steps}
        )
        own = kit.mirror(model)
        model.learn(40).save_replay_buffer(path)
    later = kit.model(kit.environments(observations), buffer={"name": "later", "n_steps": n_steps})
    later.load_replay_buffer(path)
    assert len(client.replay("later")) == 40
    assert kit.drawn(later.replay_buffer) == kit.drawn(own)
    assert later.learn(5).replay_buffer.size() == 45


def test_a_load_takes_the_place_of_what_the_table_holds(kit, caplog, path):
    model = kit.model(buffer_size=30).learn(40)
    model.save_replay_buffer(path)
    saved = kit.drawn(model.replay_buffer)
    for loader in model.learn(7), model, kit.model(buffer_size=30):
        loader.load_replay_buffer(path)
        assert kit.drawn(loader.replay_buffer) == saved
        assert (loader.replay_buffer.size(), loader.replay_buffer.pos) == (30, 10)
    assert caplog.messages == ["replay 'experience' loses its 30 transitions to those of a saved buffer"] * 3


def test_a_load_and_a_reset_keep_the_tables_own_settings(kit, client, path):
    len(table := client.replay("experience", capacity=30, seed=3))
    model = kit.model(buffer_size=30).learn(10)
    model.save_replay_buffer(path)
    model.load_replay_buffer(path)
    model.replay_buffer.reset()
    assert (client.replay(table.name).settings["seed"], model.learn(5).replay_buffer.size()) == (3, 5)


def test_a_model_with_its_own_buffer_gets_the_files_transitions_or_an_error(kit, path):
    model = kit.model().learn(10)
    model.save_replay_buffer(path)
    plain = type(model)(model.policy_class, model.get_env(), buffer_size=10)
    with pytest.raises(tb.Invalid, match="replay_buffer_class="):
        plain.load_replay_buffer(path)
    model.replay_buffer.reset()
    plain.load_replay_buffer(path)
    assert plain.replay_buffer.size() == 10


def test_a_smaller_buffer_keeps_the_newest(kit, path):
    model, small = kit.model(), kit.model(buffer={"name": "small"}, buffer_size=10)
    model.buffer_size = 10
    own = kit.mirror(model)
    model.learn(25).save_replay_buffer(path)
    small.load_replay_buffer(path)
    assert kit.drawn(small.replay_buffer) == kit.drawn(own)


def test_an_empty_buffer_is_saved_and_loaded_through_a_file_object(kit):
    model, file = kit.model(), io.BytesIO()
    model.save_replay_buffer(file)
    file.seek(0)
    model.learn(5).load_replay_buffer(file)
    assert model.replay_buffer.size() == 0


def test_plain_unpickling_fills_only_an_empty_table(kit, client, caplog):
    model = kit.model().learn(10)
    saved = pickle.dumps(model.replay_buffer)
    assert model.learn(5).replay_buffer.size() == pickle.loads(saved).size() == 15
    assert "are not added" in caplog.text
    client.reset()
    again = pickle.dumps(pickle.loads(saved))
    assert pickle.loads(again).size() == pickle.loads(again).size() == 10


def test_a_model_without_our_buffer_gets_one_from_the_file(kit, client, path):
    kit.model().learn(10).save_replay_buffer(path)
    client.reset()
    model = kit.model(replay_buffer_class=None)
    model.load_replay_buffer(path)
    assert model.learn(5).replay_buffer.size() == len(client.replay("experience")) == 15


@pytest.mark.parametrize("cause", ["other spaces", "damaged", "newer release", "finished"])
def test_a_load_that_is_refused_leaves_the_table(kit, client, monkeypatch, path, cause):
    other = kit.model(kit.environments("discrete" if cause == "other spaces" else "box"), buffer={"name": "other"})
    with monkeypatch.context() as patch:
        patch.setattr("tensorbroker.sb3._FORMAT", 2 if cause == "newer release" else 1)
        other.learn(20).save_replay_buffer(path)
    model = kit.model().learn(5)
    assert model.replay_buffer.size() == 5
    if cause == "damaged":
        path.write_bytes(path.read_bytes().replace(b"tensorbroker table", b"tensorbroker cable"))
    if cause == "finished":
        client.finish()
    with pytest.raises(tb.Error, match=cause):
        model.load_replay_buffer(path)
    assert model.replay_buffer.size() == 5


def test_a_buffer_is_saved_after_finish_has_refused_its_last_step(kit, client):
    buffer = kit.numbered()
    kit.add(buffer, range(10))
    assert buffer.size() == 10
    client.finish()
    kit.add(buffer, [10])
    saved = pickle.dumps(buffer)
    client.reset()
    assert pickle.loads(saved).size() == 10


def test_the_checkpoint_callback_saves_the_buffer(kit, tmp_path):
    from stable_baselines3.common.callbacks import CheckpointCallback

    model = kit.model(learning_starts=5).learn(12, CheckpointCallback(10, tmp_path, save_replay_buffer=True))
    model.load_replay_buffer(tmp_path / "rl_model_replay_buffer_10_steps.pkl")
    assert model.replay_buffer.size() == 9  # SB3 calls back before it stores the step.


def test_a_saved_model_loads_and_predicts_without_connecting(kit, monkeypatch, tmp_path):
    kit.model().learn(5).save(tmp_path / "model", include=["replay_buffer"])
    kit.model(buffer={"name": "other"}).learn(5).save(tmp_path / "plain")
    monkeypatch.setattr(tb, "connect", None)
    for name in "model", "plain":
        model = kit.SAC.load(tmp_path / name)
        assert isinstance(model.replay_buffer, kit.ReplayBuffer)
        assert model.predict(kit.SPACES["box"].sample())[0].shape == (3,)


def test_no_key_gets_into_a_saved_file(kit, monkeypatch, tmp_path, path):
    (keyring := Keyring(tmp_path / "keys")).create()
    key = keyring.path / "client.key"
    monkeypatch.setenv("TENSORBROKER_KEY", str(key))
    with tb.serve(keys=keyring.path) as broker, tb.connect(broker.address) as client:
        model = kit.model(buffer={"address": broker.address}, learning_starts=0).learn(5)
        model.save(tmp_path / "model", include=["replay_buffer"])
        model.save_replay_buffer(path)
        handle = pickle.dumps(client.replay("experience"))
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        files = [path.read_bytes(), *map(archive.read, archive.namelist())]
        entries = [entry for entry in json.loads(archive.read("data")).values() if isinstance(entry, dict)]
    files += [base64.b64decode(entry.get(":serialized:", "")) for entry in entries]
    secrets = [part.encode() for part in ClientKey.read(key).pair]
    assert all(secret in handle for secret in secrets), "this is how a key would show"
    assert not [secret for secret in [*secrets, bytes(key)] for file in files if secret in file]
