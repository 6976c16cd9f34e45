"""Many actors add to one replay table, and a learner reads it. See docs/recipes/dqn.md."""

import multiprocessing

import numpy as np

import tensorbroker as tb

ACTORS, STEPS = 4, 500


def act(index, replay, store):
    rng = np.random.default_rng(index)
    for _ in range(STEPS):
        obs = rng.random((1, 8), np.float32)
        replay.insert({"obs": obs, "reward": obs.sum(axis=1)})  # returns at once; steps that pile up travel together
    replay.flush()
    store.add("steps", STEPS)


def main():
    with tb.serve() as broker, tb.connect(broker.address) as client:
        replay, store = client.replay("experience", capacity=100_000, min_size=100), client.store()
        actors = [multiprocessing.Process(target=act, args=(index, replay, store)) for index in range(ACTORS)]
        for actor in actors:
            actor.start()

        weights = np.zeros(8, np.float32)
        with replay.batches(64, timeout=60) as batches:
            for _ in range(300):
                batch = next(batches).data
                weights -= 0.5 * (batch["obs"] @ weights - batch["reward"]) @ batch["obs"] / 64

        for actor in actors:
            actor.join()
        assert len(replay) == store["steps"] == ACTORS * STEPS
        assert np.allclose(weights, 1, atol=0.01)
        print(f"{ACTORS} actors added {len(replay):,} steps, and the learner fitted their rewards")


if __name__ == "__main__":
    main()
