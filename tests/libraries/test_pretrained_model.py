"""An unchanged fine-tuning script, on a real pretrained model."""

import pytest
from huggingface_hub import snapshot_download
from support import report, run_program

MODEL = "distilbert/distilgpt2"
PARAMETER_BYTES = 81_912_576 * 4

FINETUNE = f"""
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    model = AutoModelForCausalLM.from_pretrained("{MODEL}")
    data = [dict.fromkeys(["input_ids", "labels"], list(range(i, i + 16))) for i in range(5)]
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=1, max_steps=5, save_strategy="no", use_cpu=True
    )
    Trainer(model=model, args=arguments, train_dataset=data).train()
"""


@pytest.mark.libraries
def test_trainer_fine_tunes_distilgpt2(tmp_path):
    try:
        snapshot_download(MODEL, allow_patterns=["*config.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")
    result = report(run_program(tmp_path, FINETUNE, cwd=tmp_path)[0])
    cpu = result["devices"]["cpu"]
    assert result["counts"]["steps"] == 5
    assert cpu["by_category"]["parameter"] == PARAMETER_BYTES
    assert cpu["by_category"]["optimizer_state"] == pytest.approx(2 * PARAMETER_BYTES, rel=1e-4)
    assert next(iter(cpu["by_module"])) == "model.transformer.wte"
    assert cpu["by_line"][0]["file"].endswith("program.py")
    assert [f for f in result["findings"] if f["severity"] != "advice"] == []
