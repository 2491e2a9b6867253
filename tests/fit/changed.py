"""Record training programs, then really make each change and measure it with torch.profiler."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from programs import profiled_peak
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import opscope


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Handwritten(nn.Module):
    def __init__(self, width, vocabulary):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.layers = nn.ModuleList(Layer(width) for _ in range(6))
        self.recomputes = False

    def hidden(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)
        return x

    def forward(self, tokens):
        logits = self.head(self.hidden(tokens))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    def checkpoint(self):
        self.recomputes = True


class Library(nn.Module):
    def __init__(self, width, vocabulary):
        super().__init__()
        config = transformers.GPTNeoXConfig(
            vocab_size=vocabulary,
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=6,
            num_attention_heads=2,
            use_cache=False,
        )
        self.model = transformers.GPTNeoXForCausalLM(config).train()

    layers = property(lambda self: self.model.base_model.layers)
    head = property(lambda self: self.model.get_output_embeddings())

    def hidden(self, tokens):
        return self.model.base_model(tokens).last_hidden_state

    def forward(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def checkpoint(self):
        self.model.gradient_checkpointing_enable()


def chunked(model, tokens):
    def loss(rows, labels):
        return nn.functional.cross_entropy(model.head(rows).float(), labels)

    chunks = zip(
        model.hidden(tokens).flatten(0, 1).chunk(8), tokens.flatten().chunk(8), strict=True
    )
    return sum(checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks)


def train(kind, shape, changes=()):
    width, vocabulary, batch, summed = SHAPES[shape]
    model = kind(width, vocabulary)
    if "checkpoint" in changes:
        model.checkpoint()
    if "bfloat16" in changes:
        model.to(torch.bfloat16)
    for module in (*model.layers, model) if "shard" in changes else ():
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), fused="optimizer" in changes)
    parts = 4 if "accumulate" in changes else 1
    for _ in range(2):
        for _ in range(parts):
            total = 0
            for _ in range(summed):
                tokens = torch.randint(vocabulary, (batch // parts, 32))
                loss = chunked(model, tokens) if "chunked_loss" in changes else model(tokens)
                if "backward_each" in changes:
                    loss.backward()
                total = total + loss
            if "backward_each" not in changes:
                total.backward()
        optimizer.step()
        optimizer.zero_grad()


# The width, the vocabulary, the batch, and how many batches have their losses summed.
SHAPES = {
    "deep": (32, 120, 16, 1),
    "wordy": (16, 3001, 16, 1),
    "summed": (32, 120, 4, 4),
    "wide": (96, 120, 1, 1),
    "embeddings": (64, 12001, 1, 1),
}
TRIALS = [
    *(("deep", change) for change in ("checkpoint", "accumulate", "bfloat16")),
    ("deep", "checkpoint+accumulate"),
    ("wordy", "chunked_loss"),
    ("summed", "backward_each"),
    ("embeddings", "optimizer"),
    ("wide", "shard"),
]

if __name__ == "__main__":
    folder, peaks = Path(sys.argv[1]), {}
    for kind in (Handwritten, Library):
        for shape in SHAPES:
            with opscope.record(folder / f"{kind.__name__}-{shape}"):
                train(kind, shape)
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    for kind in (Handwritten, Library):
        for shape, change in TRIALS:
            peaks[f"{kind.__name__}-{shape}-{change}"] = profiled_peak(
                lambda changes, kind=kind, shape=shape: train(kind, shape, changes),
                change.split("+"),
                folder / "profile.json",
            )
    print(json.dumps(peaks))
