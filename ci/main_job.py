"""Runs the main job through the installed `awq` command, with no network: quantize a tiny model, generate, evaluate.

Run it with the Python under test. The conda recipe's test runs it too, so it imports nothing from ci/.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

WORDS = [f"w{number}" for number in range(255)]
# 4-bit rounding of this model gives about a tenth of this. Another model of its shape gives over ten times as much.
MAX_KL = 0.02


def write_model(folder: Path) -> None:
    import tokenizers
    import torch
    import transformers

    vocabulary = {word: number for number, word in enumerate(["<s>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(folder)
    torch.manual_seed(0)
    settings = {
        "vocab_size": len(vocabulary),
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.05,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(settings)).save_pretrained(folder)


def awq(*arguments: object) -> str:
    done = subprocess.run([shutil.which("awq") or "awq", *map(str, arguments)], capture_output=True, encoding="utf-8")
    expect(
        done.returncode == 0, f"`awq {arguments[0]}` ended with status {done.returncode}:\n{done.stdout}{done.stderr}"
    )
    return done.stdout


def expect(condition: object, failure: str) -> None:
    if not condition:
        raise SystemExit(f"error: {failure}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", default="", metavar="X.Y", help="demand a CUDA extension from this toolkit")
    parser.add_argument("--gpu", action="store_true", help="demand that the CUDA kernels run")
    args = parser.parse_args()

    report = json.loads(awq("doctor", "--json"))
    cpu, cuda = report["backends"]["cpu"], report["backends"]["cuda"]
    expect(report["ok"] and cpu["ok"], f"the CPU kernels don't run: {cpu}")
    expect(not args.cuda or (cuda["loaded"] and cuda["toolkit"].startswith(args.cuda)), f"not CUDA {args.cuda}: {cuda}")
    expect(not args.gpu or cuda["ok"], f"the CUDA kernels don't run: {cuda}")

    with tempfile.TemporaryDirectory() as folder:
        model, quantized, text = (Path(folder, name) for name in ("model", "quantized", "text.txt"))
        write_model(model)
        rng = random.Random(0)
        text.write_text("\n".join(" ".join(rng.choices(WORDS, k=80)) for _ in range(32)), encoding="utf-8")
        amount = ["--samples", 16, "--seq-len", 64]
        awq("quantize", model, quantized, "--calib", text, *amount)
        answer = awq("generate", quantized, "--prompt", "w1 w2 w3", "--max-new-tokens", 8).strip()
        kl = json.loads(awq("eval", quantized, "--reference", model, "--text", text, *amount, "--json"))["kl"]
    expect(answer and set(answer.split()) <= set(WORDS), f"the quantized model wrote {answer!r}")
    expect(0 < kl < MAX_KL, f"the quantized model's KL is {kl}, not under {MAX_KL}")
    print(f"The main job ran: awq {report['version']}, Python {sys.version.split()[0]}, KL {kl:.4f}")


if __name__ == "__main__":
    main()
