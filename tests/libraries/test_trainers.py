"""Healthy jobs under a trainer library get no alarm, and the advice that they get holds."""

import runpy
from pathlib import Path

import pytest
from support import cli, report, run_program, write_program

pytestmark = pytest.mark.libraries

HUGGING_FACE = """
    import torch, transformers

    transformers.set_seed(0)
    raw = torch.rand(64, 64, 512)
    tokens = (raw.mean(-1) * 1000).long()
    data = [{"input_ids": row, "labels": row} for row in tokens]
    config = transformers.GPT2Config(
        vocab_size=1000, n_positions=64, n_embd=32, n_layer=2, n_head=2,
        bos_token_id=0, eos_token_id=0,
    )
    arguments = transformers.TrainingArguments(
        "out", max_steps=12, per_device_train_batch_size=8, gradient_accumulation_steps=2,
        eval_strategy="steps", eval_steps=4, save_steps=4, logging_strategy="no", report_to=[],
        load_best_model_at_end=True, disable_tqdm=True, use_cpu=True,
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:16])
    print("result", trainer.train().training_loss)
"""

LIGHTNING = """
    import lightning, torch
    from torch.nn import functional as F

    class Tagger(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(2000, 16), torch.nn.Linear(16, 2000)

        def training_step(self, tokens):
            logits = self.head(self.embed(tokens)).flatten(0, 1)
            scaled = logits / 2
            loss = F.cross_entropy(scaled, tokens.flatten(), label_smoothing=0.1)
            if self.global_step % 1000 == 999:
                self.log("spread", scaled.std())
            self.log("loss", loss, on_epoch=True)
            return loss

        def validation_step(self, tokens):
            logits = self.head(self.embed(tokens))
            self.log("accuracy", (logits.argmax(-1) == tokens).float().mean())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.seed_everything(0)
    raw = torch.rand(32, 64, 1024)
    tokens = (raw[..., 0] * 2000).long()
    loader = torch.utils.data.DataLoader(tokens, 8)
    trainer = lightning.Trainer(max_epochs=4, accelerator="cpu", enable_progress_bar=False)
    trainer.fit(Tagger(), loader, loader)
    print("result", trainer.callback_metrics["loss"].item())
"""


def result(done):
    (line,) = [line for line in done.stdout.splitlines() if line.startswith("result")]
    return line


@pytest.mark.parametrize("source", [HUGGING_FACE, LIGHTNING], ids=["hugging_face", "lightning"])
def test_no_alarm_and_advice_that_holds(tmp_path, source):
    edited = runpy.run_path(str(Path(__file__).parents[1] / "waste" / "follow.py"))["edited"]
    script = write_program(tmp_path, source)
    done = cli("run", "-q", "-o", "before", script, cwd=tmp_path, timeout=900)
    before = report(tmp_path / "before")
    assert {finding["severity"] for finding in before["findings"]} == {"advice"}

    advice = before["findings"][0]
    assert [edit["code"] for edit in advice["edits"]] == ["del raw"]
    script.write_text(edited(script.read_text(), advice["edits"]))
    again = cli("run", "-q", "-o", "after", script, cwd=tmp_path, timeout=900)
    assert result(again) == result(done)
    peaks = [
        r["devices"]["cpu"]["peak_allocated_bytes"] for r in (before, report(tmp_path / "after"))
    ]
    assert peaks[0] - peaks[1] == pytest.approx(advice["bytes"], rel=0.03)


def test_advice_works_around_a_region_that_inductor_compiled(tmp_path):
    source = """
        import torch
        square = torch.compile(lambda x: (x * x).sum())
        raw = torch.rand(1024, 256)
        scale = raw.mean()
        table = torch.rand(1024, 256)
        table.sum()
        for step in range(3):
            torch.ones(2048, 256).sum()
            print(square(table) * scale)
    """
    recording, _ = run_program(tmp_path, source, "-q", timeout=900)
    found = [(each["remedy"], each["bytes"]) for each in report(recording)["findings"]]
    assert found == [("After line 4, add `del raw`.", 2**20)]
