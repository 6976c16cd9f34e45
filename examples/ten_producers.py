"""Ten producers feed one learner, on a GPU if there is one. See docs/gpu.md."""

import multiprocessing

import numpy as np

import tensorbroker as tb

PRODUCERS, ITEMS, BATCH = 10, 16, 8


def produce(address, index):
    rng = np.random.default_rng(index)
    obs = np.empty((32, 4), np.float32)
    with tb.connect(address, shm=False) as client:  # the socket alone, as from another host
        queue = client.queue("rollouts")
        for _ in range(ITEMS):
            rng.standard_normal(dtype=np.float32, out=obs)  # `put` has copied it, so it is ours to fill again
            queue.put({"obs": obs, "target": obs.sum(axis=1, keepdims=True), "producer": index})
        if client.store().add("producers done", 1) == PRODUCERS:
            client.finish()


def learn(queue):
    import torch  # only the learner needs it

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, senders = torch.nn.DataParallel(torch.nn.Linear(4, 1).to(device)), []
    with queue.batches(BATCH, device=device, timeout=60) as batches:
        for batch in batches:
            model.zero_grad()
            loss = torch.nn.functional.mse_loss(model(batch["obs"]), batch["target"])
            loss.backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.25 * parameter.grad
            senders += batch["producer"].tolist()
    return loss.item(), senders


def main():
    with tb.serve() as broker, tb.connect(broker.address) as client:
        queue = client.queue("rollouts", capacity=4 * BATCH)
        producers = [multiprocessing.Process(target=produce, args=(broker.address, n)) for n in range(PRODUCERS)]
        for producer in producers:
            producer.start()
        loss, senders = learn(queue)
        for producer in producers:
            producer.join()
        assert np.bincount(senders).tolist() == [ITEMS] * PRODUCERS
        assert loss < 1e-4
        print(f"the learner trained once on each of {len(senders)} items, down to a loss of {loss:.1e}")


if __name__ == "__main__":
    main()
