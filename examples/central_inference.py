"""Actors hold no model, and one process answers them all in batches. See docs/queues.md."""

import multiprocessing

import numpy as np

import tensorbroker as tb

ACTORS, STEPS = 4, 1000


def act(actor, requests, actions, totals):
    rng, steps = np.random.default_rng(), 0
    try:
        while True:
            obs = rng.random(8, np.float32)
            requests.put({"actor": actor, "obs": obs})  # Once this has returned, an answer will come.
            action = actions.wait(str(actor), timeout=60)
            del actions[str(actor)]  # Otherwise the next `wait` would return this action again.
            assert action == obs.argmax()
            steps += 1
    except tb.Finished:
        totals.add("steps", steps)


def answer(requests, actions):
    policy, sizes = np.eye(8, dtype=np.float32), []
    with requests.batches(ACTORS, max_wait=0.002, prefetch=0, timeout=60) as batches:
        for batch in batches:
            chosen = (batch["obs"] @ policy).argmax(axis=1).tolist()
            actions.set_many(dict(zip(map(str, batch["actor"]), chosen, strict=True)))
            sizes.append(len(chosen))
            if sum(sizes) >= STEPS:
                requests.finish()  # The loop goes on until it has answered what the queue holds.
    return sizes


def main():
    with tb.serve() as broker, tb.connect(broker.address) as client:
        requests = client.queue("requests", capacity=4 * ACTORS)
        actions, totals = client.store("actions"), client.store("totals")
        actors = [
            multiprocessing.Process(target=act, args=(index, requests, actions, totals)) for index in range(ACTORS)
        ]
        for actor in actors:
            actor.start()
        sizes = answer(requests, actions)
        for actor in actors:
            actor.join()
        assert [actor.exitcode for actor in actors] == [0] * ACTORS
        assert totals["steps"] == sum(sizes) >= STEPS
        print(f"{ACTORS} actors took {sum(sizes):,} steps, answered in batches of {np.mean(sizes):.1f} on average")


if __name__ == "__main__":
    main()
