"""What other programs can't do with a plan's result. vLLM's part is read from the source of its release 0.36."""

from transformers import PreTrainedModel

from awq.formats.gptq import NOT_SERVED, GptqFormat, is_served
from awq.gguf.description import Description
from awq.quant.choices import COMPRESSED_TENSORS
from awq.quant.packing import WORD_BITS
from awq.quantize.plan import Plan
from awq.quantize.planner import SERVED_EMBEDDING_BITS
from awq.support.messages import alternatives

# The model types whose embedding vLLM builds with the checkpoint's settings. It builds any other dense.
_QUANTIZES_EMBEDDING = {
    *("apertus", "deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "ernie4_5_moe", "exaone4", "gemma3"),
    *("gemma3_text", "gemma3n", "gemma3n_text", "gemma4", "gemma4_text", "glm4_moe_lite", "gpt2", "granite"),
    *("granitemoeshared", "llama", "minimax_m2", "mistral", "nemotron_h", "phi3", "qwen2", "qwen3", "qwen3_moe"),
}


def objections(model: PreTrainedModel, plan: Plan) -> list[str]:
    """Sentences for the user, each with the way out. With a budget, they cover all that it might choose."""
    if isinstance(plan.target, Description):
        return plan.target.warnings
    if isinstance(plan.target, GptqFormat):
        return [] if is_served(plan.recipe.default) else [f"{NOT_SERVED} For vLLM, use --format {COMPRESSED_TENSORS}."]
    found = []
    if (embedding := plan.ends.embedding) is not None:
        kind, bits = model.config.get_text_config().model_type, plan.spec(embedding).bits
        if kind not in _QUANTIZES_EMBEDDING:
            found.append(f"vLLM can't load a quantized embedding in a {kind} model. For vLLM, use --head-bits 16.")
        elif plan.ends.are_tied:
            found.append(
                "vLLM can't load a quantized embedding that is tied to the head, except with awq's plugin. "
                "For vLLM's own kernels, use --head-bits 16."
            )
        elif bits not in SERVED_EMBEDDING_BITS:
            widths = alternatives(SERVED_EMBEDDING_BITS)
            found.append(f"vLLM can't load an embedding of {bits} bits. For vLLM, give --head-bits {widths}.")
    for name, unit in plan.units.items():
        specs = [spec for spec in plan.choices.get(name, [plan.spec(name)]) if spec and name not in plan.ends[:2]]
        sizes = {size for shape in unit.layers.values() for size in shape}
        if any(size * spec.bits % WORD_BITS for spec in specs for size in sizes if spec.bits not in (4, 8)):
            found.append(f"vLLM may not load {name}, whose codes don't fill whole words. For vLLM, use 4 or 8 bits.")
            break
    return found
