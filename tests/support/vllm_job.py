"""Runs in a process of its own: answers prompts with vLLM, and writes the tokens and all their log-probabilities."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest


def methods(model):
    return sorted({type(module.quant_method).__name__ for module in model.modules() if hasattr(module, "quant_method")})


def addresses(model):
    return {name: weight.data_ptr() for name, weight in model.named_parameters() if weight.numel()}


def main(prompts, tokens, result, adapter=None, reload=None, **options):
    llm = LLM(max_logprobs=-1, **options)
    before = llm.apply_model(addresses)
    if reload is not None:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": reload})
    answers = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=-1, detokenize=False),
        lora_request=adapter and LoRARequest("adapter", 1, adapter),
    )
    outputs = [answer.outputs[0] for answer in answers]
    found = {
        "tokens": [list(output.token_ids) for output in outputs],
        "logprobs": [[[step[n].logprob for n in sorted(step)] for step in output.logprobs] for output in outputs],
        "methods": llm.apply_model(methods)[0],
        "has_moved": llm.apply_model(addresses) != before,
        "has_awq": "awq" in sys.modules,
    }
    Path(result).write_text(json.dumps(found))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
