"""Divergence on a transformers model, and under torch.compile."""

import json

import pytest
from support import cli_here, line_of, python, write_program

pytestmark = pytest.mark.libraries

PROGRAM = """
    import opscope, torch
    from transformers import LlamaConfig, LlamaForCausalLM

    def llama(attention, change=lambda model: None, dtype=torch.float32, compiled=False, **options):
        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=200, hidden_size=64, intermediate_size=128, num_hidden_layers=3,
            num_attention_heads=4, num_key_value_heads=2, attn_implementation=attention, **options
        )
        model = LlamaForCausalLM(config).to(dtype)
        change(model)
        optimizer = torch.optim.AdamW(model.parameters())
        forward = torch.compile(model) if compiled else model
        for _ in range(8):
            tokens = torch.randint(200, (4, 24))
            loss = forward(tokens, labels=tokens).loss  # forward
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()

    def other_activation(model):
        model.model.layers[1].mlp.act_fn = torch.nn.GELU()

    RUNS = {
        "eager": lambda: llama("eager"),
        "sdpa": lambda: llama("sdpa"),
        "bfloat16": lambda: llama("sdpa", dtype=torch.bfloat16),
        "activation": lambda: llama("sdpa", other_activation),
        "epsilon": lambda: llama("sdpa", rms_norm_eps=1e-5),
        "compiled": lambda: llama("sdpa", compiled=True),
        "compiled activation": lambda: llama("sdpa", other_activation, compiled=True),
    }
    for name, run in RUNS.items():
        with opscope.record(name, values=True):
            run()
"""


@pytest.fixture(scope="module")
def divergence(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    python(write_program(folder, PROGRAM), cwd=folder, timeout=1200)
    return lambda name: json.loads(
        cli_here("diff", folder / "eager", folder / name, "--json").stdout
    )["divergence"]


@pytest.mark.parametrize("name", ["sdpa", "bfloat16", "compiled"])
def test_rounding_alone(divergence, name):
    assert divergence(name) is None


@pytest.mark.parametrize(
    ("name", "cause", "module"),
    [
        ("activation", "operator", "model.model.layers.1.mlp.act_fn"),
        ("epsilon", "scalar", "model.model.layers.0.input_layernorm"),
    ],
)
def test_a_planted_change_is_named(divergence, name, cause, module):
    found = divergence(name)
    assert (found["cause"], found["module"], found["step"]) == (cause, module, 0)
    assert found["location"]["line"] == line_of(PROGRAM, "# forward")


def test_a_change_inside_compiled_code_is_found_in_its_step(divergence):
    found = divergence("compiled activation")
    assert (found["cause"], found["step"]) == ("operator", 0)
