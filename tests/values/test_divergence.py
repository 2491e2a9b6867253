"""`diff` names the line where two runs' values part, and never blames rounding."""

import json
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest
from support import cli_here, python

PROGRAMS = Path(__file__).with_name("programs.py")

# The comment on the line to blame, the cause, and the step.
DIVERGENT = {
    "learning_rate": ("update", "scalar", 0),
    "late_schedule": ("update", "scalar", 3),
    "seed": ("seed", "random", 0),
    "one_more_draw": ("forward", "random", 3),
    "one_wrong_label": ("one_wrong_label", "input", 4),
    "swapped_columns": ("swapped_columns", "input", None),
    "other_checkpoint": ("other_checkpoint", "weights", 0),
    "shifted_slice": ("shifted_slice", "scalar", None),
    "unrepeatable_operator": ("unrepeatable_operator", "nondeterminism", None),
    "forgot_eval": ("forgot_eval", "operator", None),
    "forgot_zero_grad": ("forgot_zero_grad", "operator", 1),
    "sum_for_mean": ("sum_for_mean", "operator", None),
    "small_epsilon": ("small_epsilon", "scalar", None),
    "resumed_without_optimizer": ("update", "operator", 0),
    "wrong_scale": ("wrong_scale", "operator", 0),
    "rescaled_input_under_autocast": ("rescaled_input_under_autocast", "input", None),
    "autocast_and_learning_rate": ("update", "scalar", 0),
    "shuffled": ("shuffled", "random", ANY),
    "from_a_worker": ("from_a_worker", "input", None),
    "written_by_numpy": ("written_by_numpy", "input", None),
    "view_for_transpose": ("view_for_transpose", "scalar", None),
    "broadcast_target": ("broadcast_target", "operator", None),
    "slight_weight_decay": ("update", "operator", 0),
    "overflow": ("overflow", "operator", None),
    "narrow_positions": ("narrow_positions", "operator", None),
    "deep_port": ("deep_port", "operator", ANY),
    "other_row_of_a_table": ("other_row_of_a_table", "scalar", ANY),
    "mean_of_unequal_parts": ("mean_of_unequal_parts", "operator", 0),
    "parts_not_scaled": ("parts_not_scaled", "operator", 0),
    "batch_norm_of_parts": ("batch_norm_of_parts", "operator", 0),
    "same_prediction": ("same_prediction", "operator", None),
    "reversed_channels": ("reversed_channels", "input", None),
    "heads_not_transposed": ("heads_not_transposed", "operator", None),
    "diluted_by_a_residual": ("diluted_by_a_residual", "operator", None),
    "half_checkpoint": ("loaded", "weights", 3),
    "narrow_total": ("narrow_total", "operator", ANY),
    "clipped_before_unscaling": ("clipped_before_unscaling", "operator", 0),
    "bias_in_each_shard": ("bias_in_each_shard", "operator", None),
    "frozen_layer": ("update", "operator", 0),
}
IDENTICAL = [
    *("equal", "extra_evaluation", "reordered", "overwritten_initialisation", "uninitialised"),
    *("reloads_half_way", "resumed", "resumed_with_a_total", "unused_loader_seed"),
    *("nearest_by_another_distance", "loaded_by_threads"),
]
ROUNDED = [
    *("fused_attention", "autocast", "through_bfloat16", "double_precision", "threads"),
    *("micro_batches", "merged_adapter", "other_mask_value", "channels_last", "scaled_loss"),
    *("bias_before_batch_norm", "lowest_of_each_type"),
]


@pytest.fixture(scope="module")
def diff(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    python(PROGRAMS, *DIVERGENT, *IDENTICAL, *ROUNDED, cwd=folder, timeout=600)

    def run(name, *options, status=0, sides="ab"):
        paths = (folder / f"{name}.{side}" for side in sides)
        output = cli_here("diff", *paths, *options, status=status).stdout
        return json.loads(output) if "--json" in options else " ".join(output.split())

    return run


@pytest.mark.parametrize("name", DIVERGENT)
def test_a_real_change_is_named(diff, name):
    comment, cause, step = DIVERGENT[name]
    found = diff(name, "--json", "--fail-on", "divergence", status=1)["divergence"]
    line = PROGRAMS.read_text().splitlines()[found["location"]["line"] - 1]
    assert (line.rpartition("# ")[2], found["cause"], found["step"]) == (comment, cause, step)
    assert diff(name, "--json", sides="ba")["divergence"]["cause"] == cause


@pytest.mark.parametrize("name", IDENTICAL)
@pytest.mark.parametrize("sides", ["ab", "ba"])
def test_the_same_results_agree_to_the_bit(diff, name, sides):
    result = diff(name, "--json", "--exact", sides=sides)
    assert result["divergence"] is None
    assert result["values"]["compared"] >= 5


@pytest.mark.parametrize("name", ROUNDED)
@pytest.mark.parametrize("sides", ["ab", "ba"])
def test_rounding_is_named_only_when_asked_for(diff, name, sides):
    assert diff(name, "--json", sides=sides)["divergence"] is None
    assert diff(name, "--json", "--exact", sides=sides)["divergence"]


def test_the_order_in_which_threads_load_does_not_matter(diff):
    assert diff("loaded_by_threads", "--json")["values"]["differing"] == 0


def test_the_terminal_leads_with_the_verdict(diff):
    assert "The values are the same" in diff("equal", "--fail-on", "divergence")
    assert "only by rounding" in diff("fused_attention")
    assert "have other sizes in A and B" in diff("micro_batches")
    assert "are 3 later" in diff("resumed")
    shown = diff("late_schedule")
    assert "diverge in step 3: an argument differs" in shown
    assert "alpha is -0.1 in A and -0.01 in B" in shown
    assert shown.index("optimizer.step()") < shown.index("By step") < shown.index("Peak on")
    assert "in torch/optim/sgd.py:" in shown and "alpha=-lr" in shown
    assert "Aligned" not in shown and "Aligned" in diff("late_schedule", "--full")
    assert "manual_seed" in diff("seed") and "manual_seed" not in shown


def test_the_page_has_the_verdict_and_the_plots(diff, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    diff("late_schedule", "--html", tmp_path / "diff.html")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=["--no-sandbox"]).new_page()
        page.goto((tmp_path / "diff.html").as_uri())
        card = page.get_by_role("region", name="Values")
        assert "diverge in step 3" in card.inner_text()
        bars = card.locator("figure").first.locator(".columns span").all()
        heights = [bar.bounding_box()["height"] for bar in bars]
    assert max(heights[:3]) < 2 < 20 < min(heights[3:])


def test_two_steps_can_be_chosen(diff):
    assert diff("late_schedule", "--json", "--steps", "2,2")["divergence"] is None
    assert diff("late_schedule", "--json", "--steps", "3,3")["divergence"]["cause"] == "scalar"


def test_without_values_nothing_is_claimed():
    recording = Path(__file__).parents[1] / "log" / "recordings" / "v1"
    assert "divergence" not in json.loads(cli_here("diff", recording, recording, "--json").stdout)
    refusal = cli_here("diff", recording, recording, "--fail-on", "divergence", status=2)
    assert "--values" in refusal.stderr
