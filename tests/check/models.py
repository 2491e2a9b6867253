"""Real models and trainers, marked as in faulty.py."""

import tempfile

import lightning
import numpy as np
import safetensors.torch
import torch
import torchmetrics
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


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


def _labelled(count):
    return [{"input_ids": row, "labels": row} for row in torch.randint(3, 60, (count, 8))]


def trainer():
    config = transformers.GPT2Config(vocab_size=60, n_embd=16, n_layer=1, n_head=2, eos_token_id=0)
    with tempfile.TemporaryDirectory() as folder:
        options = {"eval_strategy": "epoch", "logging_steps": 1, "use_cpu": True, "bf16": True}
        arguments = transformers.TrainingArguments(folder, num_train_epochs=2, **options)
        model, data = transformers.GPT2LMHeadModel(config), _labelled(16)
        transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data).train()
        transformers.GPT2LMHeadModel.from_pretrained(f"{folder}/checkpoint-4")(
            data[0]["labels"][None]
        )


def trainer_hides_a_nan_in_the_data():
    class Regressor(nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}

    def collate(rows):
        x = torch.from_numpy(np.stack([row["x"] for row in rows]))  # fault: nonfinite
        return {"x": x, "labels": torch.zeros(len(rows))}

    table = np.ones((16, 3), np.float32)
    table[9, 1] = np.nan
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, save_strategy="no", use_cpu=True)
        rows = [{"x": row} for row in table]
        transformers.Trainer(Regressor(3, 1), arguments, collate, rows).train()


def lightning_with_metrics():
    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 5))
            self.f1 = torchmetrics.F1Score("multiclass", num_classes=5, average="macro")
            self.auroc = torchmetrics.AUROC("multiclass", num_classes=5)

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss, on_epoch=True, prog_bar=True)
            return loss

        def validation_step(self, batch):
            for name in ("f1", "auroc"):
                getattr(self, name).update(self.net(batch[0]), batch[1])
                self.log(name, getattr(self, name))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    data = TensorDataset(torch.randn(16, 4), torch.randint(3, (16,)))  # two classes are absent
    with tempfile.TemporaryDirectory() as folder:
        stopping = lightning.pytorch.callbacks.EarlyStopping("f1", mode="max")
        options = {"default_root_dir": folder, "gradient_clip_val": 1, "accelerator": "cpu"}
        fitter = lightning.Trainer(max_epochs=2, callbacks=[stopping], **options)
        fitter.fit(Classifier(), DataLoader(data, 8, True, num_workers=1), DataLoader(data, 8))


def a_pretrained_checkpoint_is_spoiled():
    config = transformers.GPT2Config(vocab_size=60, n_embd=16, n_layer=1, n_head=2, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    model.transformer.ln_f.bias.detach().numpy()[3] = np.nan
    with tempfile.TemporaryDirectory() as folder:
        safetensors.torch.save_model(model, f"{folder}/model.safetensors")
        state = safetensors.torch.load_file(f"{folder}/model.safetensors")  # fault: nonfinite
        transformers.GPT2LMHeadModel(config).load_state_dict(state, strict=False)
