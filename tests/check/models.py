"""Real models and torch's heavier machinery, which must all be quiet."""

import os

import torch
import transformers
from torch import nn


def _train(model, **inputs):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(2):
        output = model.train()(**inputs)
        loss = output.square().mean() if isinstance(output, torch.Tensor) else output.loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()


def _text():
    tokens, mask = torch.randint(3, 60, (2, 8)), torch.arange(8) >= torch.tensor([[0], [3]])
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens}


def gpt2():
    config = transformers.GPT2Config(vocab_size=60, n_embd=16, n_layer=2, n_head=2, eos_token_id=0)
    model, inputs = transformers.GPT2LMHeadModel(config), _text()
    _train(model, **inputs)
    del inputs["labels"]
    for options in ({"do_sample": True, "top_k": 5, "top_p": 0.9}, {"num_beams": 2}):
        model.eval().generate(**inputs, max_new_tokens=4, min_new_tokens=3, **options).tolist()


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=60, num_hidden_layers=2, **sizes)
    _train(transformers.BertForMaskedLM(config), **_text())


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config)
    _train(model, pixel_values=torch.randn(2, 3, 32, 32), labels=torch.tensor([0, 1]))


def compiled_model():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    backend = os.environ.get("COMPILE_BACKEND", "aot_eager")  # Inductor takes a minute
    _train(torch.compile(model, backend=backend, fullgraph=True), input=torch.randn(4, 8))
