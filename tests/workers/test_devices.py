"""The learners on a stand-in for MPS: a CPU that refuses `foreach`, fused optimizers and float64."""

import threading

import pytest
import torch

import tensorbroker as tb
from tensorbroker_workers import algorithms, ddp, devices, envs
from tensorbroker_workers.coordination import Plan
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.evaluation import Evaluator
from tensorbroker_workers.learner_run import LearnerRun
from tensorbroker_workers.networks import Torso
from tests.workers.acting import acting
from tests.workers.commands import LEVER

SETTINGS = {
    "apex": {"width": 4, "min_size": 8, "batch_size": 4},
    "acer": {"width": 4, "replay_ratio": 1},
    "r2d2": {"width": 4, "min_size": 8, "batch_size": 4},
    "dpg": {"width": 4, "min_size": 8, "batch_size": 4},
}


@pytest.fixture
def limited_device(monkeypatch):
    def forward(torso, obs, forward=Torso.forward):
        assert obs.dtype != torch.float64 or threading.current_thread().name == "actor"
        return forward(torso, obs)

    monkeypatch.setattr(devices, "_COMPLETE", ())
    monkeypatch.setattr(Torso, "forward", forward)
    monkeypatch.setattr(torch.nn.utils.clip_grad, "_device_has_foreach_support", lambda _: False)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_learner_updates_and_evaluates_on_a_limited_device(client, limited_device, name):
    class Brief(LearnerRun):
        def step(self, **metrics):
            super().step(**metrics)
            if self.updates == 3:
                raise tb.Finished

    env, algorithm = envs.find(LEVER if name == "dpg" else "tests.workers.toys:Gauge-v0"), algorithms.load(name)
    plan = Plan(name, env.id, SETTINGS[name])
    settings, run = algorithm.settings_of(plan), Brief(client, env, plan, ddp.LearnerGroup(torch.device("cpu")))
    with acting(algorithm.act, client, env, settings):
        run.run_loop(lambda: algorithm.learn(run, settings))
    assert (run.updates, run._state.optimizer.defaults["fused"]) == (3, None)
    assert Evaluator(env, seed=0, target=None).play(run._policy, 2).tolist() == [1, 1]


@pytest.mark.parametrize(("device", "delivered"), [("cuda:1", "cuda:1"), ("mps", "cpu"), ("xpu:1", "cpu")])
def test_only_cuda_is_fed_from_the_prefetch_thread(device, delivered):
    assert devices.delivery_device(torch.device(device)) == torch.device(delivered)


@pytest.mark.parametrize(("device", "backend"), [("cuda", "cpu:gloo,cuda:nccl"), ("xpu", "cpu:gloo,xpu:xccl")])
def test_a_rank_takes_the_gpu_of_its_local_rank_with_that_gpus_backend(monkeypatch, device, backend):
    def refuse(backend, **_):
        raise RuntimeError(backend)

    chosen = []
    monkeypatch.setenv("RANK", "5")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(ddp, "find_device", torch.device)
    monkeypatch.setattr(getattr(torch, device), "set_device", chosen.append)
    monkeypatch.setattr(ddp.dist, "init_process_group", refuse)
    with pytest.raises(Mistake, match=backend), ddp.join(device, ranked=True):
        pass
    assert chosen == [torch.device(device, 1)]


def test_several_learners_refuse_a_device_with_no_collectives(monkeypatch):
    monkeypatch.setattr(ddp, "find_device", torch.device)
    with pytest.raises(Mistake, match="several learners can't use device mps"), ddp.join("mps", ranked=True):
        pass
