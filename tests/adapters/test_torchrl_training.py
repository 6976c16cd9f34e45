"""TorchRL's own collectors, losses and trainers, on the buffer."""

import importlib

import pytest
import torch

from tests.helpers import stats_of, until

pytestmark = pytest.mark.system


@pytest.fixture
def table(client):
    return client.replay("t", capacity=100_000, alpha=0.6)


@pytest.fixture
def windows(rl, client):
    """Its windows are longer than the collectors' batches, so there are none unless trajectories go on."""
    return rl.ReplayBuffer(client.replay("windows", capacity=100_000, length=6), timeout=0)


@pytest.fixture
def collect(rl):
    """Makes a collector, and shuts it down."""
    made = []

    def collect(kind, *arguments, **options):
        made.append(getattr(rl.collectors, kind)(*arguments, **options))
        return made[-1]

    yield collect
    for collector in made:
        collector.shutdown()


@pytest.mark.parametrize(
    "options",
    [{}, {"extend_buffer": False}, {"split_trajs": True}, {"trajs_per_batch": 1}, {"init_random_frames": 20}],
    ids=lambda options: next(iter(options), "plain"),
)
def test_a_collector_fills_it(rl, collect, windows, options):
    for _ in collect(
        "Collector", rl.two_clocks, rl.dqn()[0], frames_per_batch=8, total_frames=56, replay_buffer=windows, **options
    ):
        pass
    assert windows.write_count == len(windows) == (52 if "trajs_per_batch" in options else 56)
    assert len(rl.starts(windows)) == 4 * 8  # Four episodes of 13 steps have ended.


def test_workers_in_step_have_written_when_their_collector_yields(rl, collect, windows):
    options = {"frames_per_batch": 16, "total_frames": 112, "replay_buffer": windows, "init_random_frames": 32}
    collector = collect("MultiSyncCollector", [rl.two_clocks] * 2, rl.dqn()[0], **options)
    assert [windows.write_count for _ in collector] == list(range(16, 113, 16))
    assert len(rl.starts(windows)) == 8 * 8


def test_batches_that_alternate_between_workers_keep_their_trajectories(rl, collect, windows):
    for batch in collect("MultiAsyncCollector", [rl.Clock] * 2, rl.dqn()[0], frames_per_batch=4, total_frames=120):
        windows.extend(batch)
    assert len(windows) == 120 and len(rl.starts(windows)) >= 7 * 8


@pytest.mark.parametrize("kind", ["Collector", "MultiAsyncCollector"])
def test_a_started_collector_fills_it_in_the_background(rl, collect, windows, kind):
    envs = rl.Clock if kind == "Collector" else [rl.Clock] * 2
    collector = collect(kind, envs, rl.dqn()[0], frames_per_batch=4, replay_buffer=windows, init_random_frames=8)
    collector.start()
    until(lambda: collector.getattr_rb("write_count") >= 100)
    collector.async_shutdown()
    assert len(rl.starts(windows)) >= 6 * 8


@pytest.mark.parametrize("length", [None, 4])
def test_a_loss_learns_from_it(rl, client, length):
    buffer = rl.ReplayBuffer(table := client.replay("t", capacity=100, alpha=0.6, length=length), batch_size=16)
    policy, loss, _ = rl.dqn()
    buffer.extend(rl.Clock().rollout(40, policy, break_when_any_done=False))
    optimizer, losses = torch.optim.Adam(loss.parameters(), 0.05), []
    for _, batch in zip(range(60), buffer, strict=False):
        losses.append(loss(batch)["loss"])
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
        buffer.update_tensordict_priority(batch)
    assert sum(losses[-10:]) < sum(losses[:10]) / 2
    assert table.sample(100).weights.min() < 0.9


@pytest.mark.parametrize("form", ["torch", "memmap", "checkpoint"])
def test_a_trainers_file_holds_the_steps(rl, client, collect, tmp_path, monkeypatch, form):
    checkpoint = pytest.importorskip("torchrl.checkpoint").Checkpoint if form == "checkpoint" else None
    monkeypatch.setenv("CKPT_BACKEND", "torch" if checkpoint else form)

    def trainer_on(name):
        policy, loss, _ = rl.dqn()
        trainer = rl.trainers.Trainer(
            collector=collect("Collector", rl.two_clocks, policy, frames_per_batch=10, total_frames=30),
            loss_module=loss,
            optimizer=torch.optim.SGD(loss.parameters(), 0.01),
            save_trainer_file=tmp_path / "trainer",
            total_frames=30,
            frame_skip=1,
            optim_steps_per_batch=2,
            progress_bar=False,
            **({"checkpoint": checkpoint()} if checkpoint else {}),
        )
        buffer = rl.ReplayBuffer(client.replay(name, capacity=20, alpha=0.6))
        rl.trainers.ReplayBufferTrainer(buffer, batch_size=8).register(trainer)
        return trainer, buffer

    trainer_on("first")[0].train()
    trainer, buffer = trainer_on("second")
    trainer.load_from_file(tmp_path / "trainer")
    assert (trainer.collected_frames, buffer.write_count, len(buffer)) == (30, 30, 20)
    assert buffer.sample(100)["priority_weight"].min() < 1


@pytest.mark.parametrize("is_async", [False, True], ids=["in turn", "async"])
@pytest.mark.parametrize("algorithm", ["DQN", "SAC"])
def test_an_algorithms_trainer_trains_on_it(rl, collect, table, algorithm, is_async):
    policy, loss, updater = getattr(rl, algorithm.lower())()
    env = rl.Clock() if algorithm == "DQN" else rl.envs.GymEnv("Pendulum-v1")
    buffer, before = rl.ReplayBuffer(table, batch_size=8), [weight.clone() for weight in policy.parameters()]
    trainer = getattr(importlib.import_module("torchrl.trainers.algorithms"), f"{algorithm}Trainer")(
        collector=collect("Collector", env, policy, frames_per_batch=20, replay_buffer=buffer if is_async else None),
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        target_net_updater=updater,
        replay_buffer=buffer,
        async_collection=is_async,
        total_frames=1 << 30,
        frame_skip=1,
        optim_steps_per_batch=3,
        progress_bar=False,
        enable_logging=False,
    )
    trainer.register_op("post_steps", trainer.request_stop)
    trainer.train()
    assert buffer.write_count >= 20 and stats_of(table)["samples"] == 24 and stats_of(table)["updates"] > 0
    assert not any(map(torch.equal, before, policy.parameters()))
