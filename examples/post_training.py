"""Asynchronous post-training of a tiny language model, with its weights sent as deltas.

The model is first taught to repeat four digits, in order or in reverse as a coin falls. It is then rewarded only for
reversing them. See docs/recipes/on-policy.md.
"""

import contextlib
import itertools
import multiprocessing

import torch
from torch import nn

import tensorbroker as tb

DIGITS, LENGTH, WIDTH = 10, 4, 64
WORKERS, GROUP, GROUPS_IN_A_BATCH, UPDATES, MAX_LAG, CLIP = 2, 8, 4, 150, 4, 0.2


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(DIGITS, WIDTH), nn.Parameter(torch.randn(2 * LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, DIGITS)

    def forward(self, tokens):
        """The logits of each next token."""
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return self.head(self.layers(self.embed(tokens) + self.places[: tokens.shape[1]], mask, is_causal=True))

    def log_probs(self, tokens):
        """Those of the completion's tokens."""
        logits = self(tokens[:, :-1])[:, LENGTH - 1 :]
        return logits.log_softmax(-1).gather(-1, tokens[:, LENGTH:, None])[..., 0]

    @torch.no_grad()
    def complete(self, tokens):
        for _ in range(LENGTH):
            tokens = torch.cat([tokens, self(tokens)[:, -1].softmax(-1).multinomial(1)], dim=1)
        return tokens


def prompts(count):
    return torch.randint(DIGITS, (count, LENGTH))


def rewards(tokens):
    return (tokens[:, LENGTH:] == tokens[:, :LENGTH].flip(1)).all(dim=1).float()


def pretrain(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _ in range(300):
        asked = prompts(64)
        answers = torch.where(torch.rand(64, 1) < 0.5, asked, asked.flip(1))
        optimizer.zero_grad()
        (-model.log_probs(torch.cat([asked, answers], dim=1)).mean()).backward()
        optimizer.step()


@torch.no_grad()
def roll_out(address, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = LanguageModel()
    # A worker on the broker's host would map each version whole. With shm=False it stands for one on another host.
    with tb.connect(address, shm=False) as client, contextlib.suppress(tb.Finished):
        groups, subscriber = client.queue("groups"), client.weights("policy").subscribe()
        subscriber.load_into(model, wait=True)
        while True:
            subscriber.load_into(model)
            tokens = model.complete(prompts(1).expand(GROUP, -1))
            group = {"tokens": tokens, "log_probs": model.log_probs(tokens), "rewards": rewards(tokens)}
            groups.put(group, version=subscriber.version)


def learn(client, model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    groups = client.queue("groups", capacity=2 * GROUPS_IN_A_BATCH, weights="policy", max_lag=MAX_LAG)
    weights = client.weights("policy")
    weights.publish(model, cast="bfloat16", delta=True)
    with groups.batches(GROUPS_IN_A_BATCH, prefetch=0, timeout=60) as batches:
        for batch in itertools.islice(batches, UPDATES):
            # Each completion is measured against the others of its group, so no critic is needed.
            advantage = (batch["rewards"] - batch["rewards"].mean(dim=1, keepdim=True)).reshape(-1, 1)
            ratio = (model.log_probs(batch["tokens"].flatten(0, 1)) - batch["log_probs"].flatten(0, 1)).exp()
            optimizer.zero_grad()
            (-torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()).backward()
            optimizer.step()
            weights.publish(model, cast="bfloat16", delta=True)
    client.finish()  # The workers' next call raises tb.Finished.


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, asked = LanguageModel(), prompts(1000)
    with tb.serve() as broker, tb.connect(broker.address, shm=False) as client:
        context = multiprocessing.get_context("spawn")
        workers = [context.Process(target=roll_out, args=(broker.address, n), daemon=True) for n in range(WORKERS)]
        for worker in workers:
            worker.start()
        pretrain(model)
        before = rewards(model.complete(asked)).mean()
        learn(client, model)
        for worker in workers:
            worker.join()
            assert worker.exitcode == 0
        stats = client.stats()["namespaces"]["default"]["weights"]["policy"]
    after, size = rewards(model.complete(asked)).mean(), 2 * sum(each.numel() for each in model.parameters())
    saved = stats["saved_bytes"] / (size * (stats["publishes"] + stats["fetches"] + stats["pushes"]))
    print(
        f"it reversed {before:.0%} of the prompts before, and {after:.0%} after; deltas saved {saved:.0%} of the bytes"
    )
    assert after > before + 0.2 and saved > 0.5


if __name__ == "__main__":
    main()
