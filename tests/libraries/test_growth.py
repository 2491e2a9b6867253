"""Growth under other libraries' loops, each with its healthy twin."""

import textwrap
from importlib.util import find_spec

import pytest
from support import line_of, python, write_program

import opscope

pytestmark = pytest.mark.libraries

TRAINER = """
    import tempfile
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    def main(bug):
        config = GPT2Config(
            vocab_size=2000, n_positions=32, n_embd=32, n_layer=2, n_head=2,
            bos_token_id=0, eos_token_id=0,
        )
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2000, (96, 32))]
        arguments = TrainingArguments(
            tempfile.mkdtemp(dir="."), max_steps=14, per_device_train_batch_size=4,
            per_device_eval_batch_size=4, gradient_accumulation_steps=2, eval_strategy="steps",
            eval_steps=7, save_steps=7, logging_steps=2, report_to=[], use_cpu=True,
            disable_tqdm=True,
        )
        trainer = Trainer(
            GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data,
            compute_metrics=lambda result: {"mean": float(result.predictions.mean())},
            preprocess_logits_for_metrics=None if bug else lambda logits, _: logits.argmax(-1),
        )
        trainer.train()  # edit
"""

METRIC = """
    from torchmetrics.classification import MulticlassAUROC

    def main(bug):
        model, auroc = nn.Linear(16, 50), MulticlassAUROC(num_classes=50)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(5):
            for _ in range(8):
                labels = torch.randint(50, (256,))
                logits = model(torch.randn(256, 16))
                nn.functional.cross_entropy(logits, labels).backward()
                optimizer.step()
                optimizer.zero_grad()
                auroc.update(logits.detach(), labels)  # edit
            print(auroc.compute())
            if not bug:
                auroc.reset()
"""

LIGHTNING = """
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, bug):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 4))
            self.outs, self.checked, self.bug = [], [], bug

        def training_step(self, x, index):
            hidden = self.net[0](x)
            self.outs.append(hidden.detach())  # edit
            loss = self.net[1:](hidden).pow(2).mean()
            self.log("loss", loss, on_epoch=True)
            return loss

        def on_train_epoch_end(self):
            self.log("spread", torch.cat(self.outs).std())
            if not self.bug:
                self.outs.clear()

        def validation_step(self, x, index):
            self.checked.append(self.net(x))

        def on_validation_epoch_end(self):
            self.log("checked", torch.cat(self.checked).std())
            self.checked.clear()

        def predict_step(self, x, index):
            return self.net(x)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def main(bug):
        loader = torch.utils.data.DataLoader(torch.randn(640, 32), batch_size=64)
        trainer = lightning.Trainer(
            max_epochs=4, accelerator="cpu", logger=False, enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Task(bug), loader, loader)
        print(torch.cat(trainer.predict(trainer.lightning_module, loader)).mean())
"""

GENERATION = """
    from transformers import LlamaConfig, LlamaForCausalLM

    def main(bug):
        config = LlamaConfig(
            vocab_size=4000, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
            num_attention_heads=2, eos_token_id=None, pad_token_id=0,
        )
        model = LlamaForCausalLM(config).eval()
        prompt = torch.randint(1, 4000, (4, 8))
        model.generate(prompt, max_new_tokens=16, do_sample=True)
        model.generate(prompt, max_new_tokens=12, num_beams=3)
        result = model.generate(
            prompt, max_new_tokens=16, output_scores=True, output_hidden_states=True,
            return_dict_in_generate=True,
        )
        print(result.sequences.shape)
"""

RECORD = """
import gc, sys, torch, opscope
from torch import nn
for name in sys.argv[1:]:
    gc.collect()
    with opscope.record(name):
        main(bug=name == "bug")
"""


def skip_without(library):
    if not find_spec(library):
        pytest.skip(f"needs {library}")


def findings(folder, source, *names):
    """For each run, all but the advice on waste."""
    program = textwrap.dedent(source) + RECORD
    python(write_program(folder, program), *names, cwd=folder, timeout=900)
    reports = [opscope.load(folder / name).report() for name in names]
    return [
        [f for f in r.findings if f.severity != "advice" or f.kind == "growth"] for r in reports
    ]


@pytest.mark.parametrize(
    ("library", "source", "holder", "bytes_per_step", "remedy"),
    [
        ("transformers", TRAINER, "all_preds", 4 * 32 * 2000 * 4, "preprocess_logits_for_metrics"),
        ("torchmetrics", METRIC, "auroc.preds[*]", 256 * 50 * 4, "reset()"),
        ("lightning", LIGHTNING, "self.outs[*]", 64 * 256 * 4, "clear it"),
    ],
    ids=["trainer", "metric", "lightning"],
)
def test_the_growth_is_named_and_its_remedy_ends_it(
    tmp_path, library, source, holder, bytes_per_step, remedy
):
    skip_without(library)
    healthy, (finding,) = findings(tmp_path, source, "healthy", "bug")
    assert healthy == []
    assert (finding.kind, finding.location.line) == ("growth", line_of(source, "# edit"))
    assert holder in finding.holder
    assert finding.bytes_per_step == pytest.approx(bytes_per_step, rel=0.1)
    assert remedy in finding.remedy


def test_generation_gets_no_warning(tmp_path):
    skip_without("transformers")
    (found,) = findings(tmp_path, GENERATION, "healthy")
    assert [finding for finding in found if finding.severity != "advice"] == []
