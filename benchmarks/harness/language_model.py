"""A transformer of 250 million parameters, which are 501 MB in bfloat16, and the ways in which its weights change."""

from typing import NamedTuple

import torch
import xxhash
from torch import nn

State = dict[str, torch.Tensor]


class Size(NamedTuple):
    words: int
    width: int
    layers: int


FULL, QUICK = Size(30_000, 1024, 15), Size(8_000, 128, 8)


class LanguageModel(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        layer = size.width, 16, 4 * size.width, 0.0
        self.embed = nn.Embedding(size.words, size.width)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(*layer, norm_first=True) for _ in range(size.layers)))
        self.norm, self.head = nn.LayerNorm(size.width), nn.Linear(size.width, size.words, bias=False)
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)

    def loss(self, tokens: torch.Tensor) -> torch.Tensor:
        """That of predicting each next token. Time is the first axis."""
        hidden, mask = self.embed(tokens[:-1]), nn.Transformer.generate_square_subsequent_mask(len(tokens) - 1)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(self.norm(hidden)).flatten(0, 1), tokens[1:].flatten())


def zeros(size: Size) -> State:
    """The model's state in bfloat16, with all its pages resident."""
    with torch.device("meta"):
        state = LanguageModel(size).state_dict()
    return {name: torch.zeros(tensor.shape, dtype=torch.bfloat16) for name, tensor in state.items()}


def drawn(size: Size) -> State:
    return {name: tensor.normal_(std=0.02) for name, tensor in zeros(size).items()}


def nudge(state: State, share: float) -> None:
    """Moves a share of the elements, chosen at random, to a neighbouring float, as a small optimizer step does."""
    for tensor in state.values():
        bits = tensor.view(torch.int16).view(-1)
        if share == 1:
            bits ^= 1
            continue
        gaps = torch.empty(int(2 * share * len(bits)) + 10, dtype=torch.int64).geometric_(share).cumsum(0) - 1
        places = gaps[gaps < len(bits)]
        bits[places] += torch.randint(2, places.shape, dtype=torch.int16) * 2 - 1


def bytes_of(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())


def checksum(state: State) -> int:
    digest = xxhash.xxh3_64()
    for name in sorted(state):
        digest.update(state[name].view(torch.int16).numpy().data)
    return digest.intdigest()
