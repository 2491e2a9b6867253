"""Three CPU workloads, from the most to the least operators a second. Each gives its step."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

Step = Callable[[], object]


def tiny(device: str = "cpu") -> Step:
    """A thousand elementwise operators on 64 floats."""
    shift, scale = torch.randn(64, device=device), torch.rand(64, device=device)

    def step() -> None:
        value = shift
        for _ in range(250):
            value = (value * scale + shift).relu()
            value.sub_(scale)

    return step


def train() -> Step:
    """An AdamW step of a transformer with 4 layers of width 128, on 4 x 64 tokens."""
    block = nn.TransformerEncoderLayer(128, nhead=4, dim_feedforward=512, batch_first=True)
    encoder = nn.TransformerEncoder(block, 4, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(1000, 128), encoder, nn.Linear(128, 1000))
    optimizer = torch.optim.AdamW(model.parameters())
    inputs, labels = torch.randint(1000, (4, 64)), torch.randint(1000, (4 * 64,))

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs).view(-1, 1000), labels).backward()
        optimizer.step()

    return step


def decode() -> Step:
    """Sixteen greedy tokens from a GPT-2 with 4 layers of width 128, with its KV cache."""
    from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 128, "n_layer": 4, "n_head": 4, "n_positions": 64, "vocab_size": 1000}
    model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)).eval()
    prompt = torch.randint(1000, (1, 8))

    @torch.no_grad()
    def step() -> None:
        latest, cache = prompt, DynamicCache()
        for _ in range(16):
            latest = model(latest, cache, use_cache=True).logits[:, -1:].argmax(-1)

    return step


WORKLOADS = {"tiny": tiny, "train": train, "decode": decode}
