"""Finding a model's blocks, and the linear layers in them."""

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from awq.errors import InputError
from awq.hf.tree import replace, set_parameter


def unsupported(model: nn.Module, reason: str) -> InputError:
    return InputError(
        f"awq can't quantize {type(model).__name__}: {reason}. "
        "It takes models of text that pass their hidden states through a list of blocks, one after the other."
    )


def find_blocks(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The blocks by name, in order: the list of modules nearest to the token embedding. Works on a skeleton too.

    So in a vision-language model they are the language part's, even if the vision tower is larger. A model with an
    encoder and a decoder has the blocks of both.
    """
    try:
        embedding = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        embedding = None
    scope = next((name for name, module in model.named_modules() if module is embedding), None)
    if scope is None or not isinstance(getattr(embedding, "weight", None), Tensor):
        raise unsupported(model, "it has no single embedding of tokens")
    halves = [name for name, _ in model.named_modules() if name.removeprefix("model.") in ("encoder", "decoder")]
    if model.config.is_encoder_decoder and halves:
        return {name: block for half in sorted(halves, reverse=True) for name, block in _blocks_in(model, half).items()}
    while scope:
        if blocks := _blocks_in(model, scope := scope.rpartition(".")[0]):
            return blocks
    raise unsupported(model, "it has no list of blocks")


def _blocks_in(model: nn.Module, scope: str) -> dict[str, nn.Module]:
    modules = model.get_submodule(scope).named_modules(prefix=scope)
    lists = {name: module for name, module in modules if isinstance(module, nn.ModuleList) and module}
    prefix = max(lists, key=lambda name: _rank(name, lists[name]), default="")
    return {f"{prefix}.{index}": block for index, block in enumerate(lists.get(prefix, ()))}


def _rank(name: str, modules: nn.ModuleList) -> tuple[bool, int, int]:
    """Blocks before lists of single layers or norms, then the nearest, then the largest."""
    sizes = [parameter.numel() for parameter in modules.parameters()]
    return any(list(module.children()) for module in modules), -name.count("."), sum(sizes)


def linear_layers(block: nn.Module) -> dict[str, nn.Linear]:
    return {name: module for name, module in block.named_modules() if isinstance(module, nn.Linear)}


def with_linear_layers(block: nn.Module) -> nn.Module:
    """In place, turn each `Conv1D`, which is a linear layer stored transposed, into an `nn.Linear`."""
    for name, layer in list(block.named_modules()):
        if isinstance(layer, Conv1D):
            inputs, outputs = layer.weight.shape
            replace(block, name, nn.Linear(inputs, outputs, device="meta"))
            set_parameter(block, f"{name}.weight", layer.weight.detach().T.contiguous())
            replace(block, f"{name}.bias", layer.bias)
    return block
