"""The loss on a trained model. Random weights have no outliers and no structure, so they hide a weaker solver."""

from support.checkpoints import needing_from_hub

from awq import AutoAWQForCausalLM
from awq.evaluate import evaluate
from awq.quantize.calibration import BUILT_IN_TEXT

MODEL = "HuggingFaceTB/SmolLM2-135M"
BLOCKS = (0, 1, 11, 12, 28, 29)  # of 30, to save time
MEASURED_KL = 0.021
MARGIN = 1.15


def test_the_default_method_loses_no_more_than_it_did(tmp_path):
    with needing_from_hub(MODEL):
        model = AutoAWQForCausalLM.from_pretrained(MODEL)
    whole = [f"layers.{block}" for block in range(30) if block not in BLOCKS]
    model.quantize(max_calib_samples=32, max_calib_seq_len=64, modules_to_not_convert=whole, device="cpu")
    model.save_quantized(tmp_path)
    kl = evaluate(tmp_path, MODEL, BUILT_IN_TEXT, samples=4, seq_len=256, device="cpu").kl
    assert MEASURED_KL / MARGIN**2 < kl < MEASURED_KL * MARGIN  # after a real gain, lower MEASURED_KL
