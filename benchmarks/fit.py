"""How well `fit` predicts real architectures, beside MemTracker under FakeTensorMode.

Each model trains for four steps with AdamW. `fit` sees runs at small sizes, MemTracker runs the
large size on fake tensors, and torch.profiler measures a real run of it.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers as hf
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

import opscope
from opscope.analysis.fit import Question, fit
from opscope.api.loading import load_trace

SMALL = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = SMALL | {"intermediate_size": 256}
TEXT = ENCODER | {"vocab_size": 2000, "max_position_embeddings": 1024}


def tokens(batch, length):
    ids = torch.randint(3, 1000, (batch, length))
    return {"input_ids": ids, "labels": ids}


def images(batch, side):
    return {"pixel_values": torch.randn(batch, 3, side, side), "labels": torch.zeros(batch).long()}


def speech(batch):
    return {"input_features": torch.randn(batch, 80, 200), "labels": tokens(batch, 16)["labels"]}


BATCH, LENGTH, SIDE = ([2, 4, 8], 64), ([16, 24, 32, 48], 768), ([32, 64, 96, 128], 384)
CASES = {
    "GPT-2, length": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, vocab_size=2000)),
        lambda size: tokens(2, size),
        LENGTH,
    ),
    "Llama, length": (
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, num_key_value_heads=2)),
        lambda size: tokens(2, size),
        LENGTH,
    ),
    "Qwen3, batch": (
        lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**TEXT, num_key_value_heads=2, head_dim=32)),
        lambda size: tokens(size, 32),
        BATCH,
    ),
    "Mixtral, batch": (
        lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_key_value_heads=2)),
        lambda size: tokens(size, 64),
        BATCH,
    ),
    "BERT, length": (
        lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)),
        lambda size: tokens(2, size),
        LENGTH,
    ),
    "T5, length": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=2000,
                d_model=128,
                d_ff=256,
                num_layers=2,
                num_heads=2,
                decoder_start_token_id=0,
            )
        ),
        lambda size: tokens(2, size),
        ([16, 24, 32, 48], 512),
    ),
    "Whisper, batch": (
        lambda: hf.WhisperForConditionalGeneration(
            hf.WhisperConfig(
                d_model=96,
                encoder_layers=2,
                decoder_layers=2,
                encoder_ffn_dim=256,
                decoder_ffn_dim=256,
                max_source_positions=100,
            )
        ),
        speech,
        ([2, 3, 4], 32),
    ),
    "ViT, batch": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**ENCODER, image_size=96)),
        lambda size: images(size, 96),
        BATCH,
    ),
    "ResNet, image side": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64, 96, 128], depths=[1] * 4)
        ),
        lambda size: images(4, size),
        SIDE,
    ),
    "ConvNeXt, image side": (
        lambda: hf.ConvNextForImageClassification(
            hf.ConvNextConfig(hidden_sizes=[16, 32, 64, 128], depths=[1] * 4)
        ),
        lambda size: images(4, size),
        SIDE,
    ),
    "Swin, batch": (
        lambda: hf.SwinForImageClassification(
            hf.SwinConfig(image_size=56, embed_dim=24, depths=[2, 2], num_heads=[2, 4])
        ),
        lambda size: images(size, 56),
        BATCH,
    ),
}


def train(build, batch, size, tracker=None):
    model = build().train()
    optimizer = torch.optim.AdamW(model.parameters())
    if tracker:
        tracker.track_external(model, optimizer)
    for _ in range(4):
        model(**batch(size)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if tracker:
            tracker.reset_mod_stats()


def measured(build, batch, size, folder):
    with torch.profiler.profile(profile_memory=True) as profile:
        train(build, batch, size)
    profile.export_chrome_trace(str(folder / "trace.json"))
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    events = sorted((e for e in events if e.get("name") == "[memory]"), key=lambda e: e["ts"])
    levels = [event["args"]["Total Allocated"] for event in events]
    return max(levels) - levels[0] + events[0]["args"]["Bytes"]


def fitted(build, batch, sizes, target, folder):
    for size in sizes:
        with opscope.record(folder / str(size)):
            train(build, batch, size)
    answer = fit({size: load_trace(folder / str(size)) for size in sizes}, Question(at=[target]))
    return answer.predictions[-1].peak_allocated_bytes


def tracked(build, batch, size):
    with FakeTensorMode(allow_non_fake_inputs=True), MemTracker() as tracker:
        train(build, batch, size, tracker)
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def error(estimate, truth, *arguments):
    try:
        return f"{estimate(*arguments) / truth - 1:+.2%}"
    except Exception as failure:
        print(f"{type(failure).__name__}: {failure}"[:400], file=sys.stderr)
        return "refused" if isinstance(failure, opscope.OpscopeError) else "raised"


def main():
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    print("| Model and size | Run at | Predicted at | Peak | `fit` | MemTracker |")
    print("|---|---|---|---|---|---|")
    for name, (build, batch, (sizes, target)) in CASES.items():
        if sys.argv[1:] and name.partition(",")[0] not in sys.argv[1:]:
            continue
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            ours = (build, batch, sizes, target, Path(scratch))
            truth = measured(build, batch, target, Path(scratch))
            errors = error(fitted, truth, *ours), error(tracked, truth, build, batch, target)
        row = name, ", ".join(map(str, sizes)), target, f"{truth / 2**20:.0f} MiB", *errors
        print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
