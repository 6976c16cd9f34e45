"""Clips of 15 MB, and batches of them, stream between processes. See docs/shared-memory.md."""

import multiprocessing

import numpy as np

import tensorbroker as tb

CLIP = np.broadcast_to(np.float32(0), (25, 224, 224, 3))  # only its shape and dtype matter
CLIPS, BATCH, CAPACITY = 24, 2, 4


def produce(client, queue):
    for index in range(CLIPS):
        with queue.reserve(like=CLIP) as clip:
            clip[...] = index  # a decoder would write here
    client.finish()


def main():
    with tb.serve() as broker, tb.connect(broker.address) as client:
        queue, seen = client.queue("clips", capacity=CAPACITY), []
        producer = multiprocessing.Process(target=produce, args=(client, queue))
        producer.start()

        for _ in range(CLIPS // 2):  # one at a time, in the memory that the producer filled
            with queue.get(timeout=60) as clip:
                seen.append((clip.min(), clip.max()))
        with queue.batches(BATCH, timeout=60) as batches:
            for batch in batches:  # stacked, in a recycled buffer
                assert batch.shape == (BATCH, *CLIP.shape)
                seen += [(clip.min(), clip.max()) for clip in batch]

        producer.join()
        segments = client.stats()["broker"]["shm"]["created"]
        assert seen == [(index, index) for index in range(CLIPS)]
        assert segments <= CLIPS // 2
        print(f"{CLIPS} clips of {CLIP.nbytes / 1e6:.0f} MB passed through {segments} shared segments")


if __name__ == "__main__":
    main()
