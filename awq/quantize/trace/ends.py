"""Whether a model uses its embedding and its head as quantized ones could be used."""

from awq.errors import InputError
from awq.hf.ends import FALSELY_TIED, Ends, find_ends
from awq.quantize.trace.chain import BlockChain
from awq.quantize.trace.visits import watching_weights


def refused_ends(chain: BlockChain, ends: Ends) -> dict[str, str]:
    """Those of the `ends` that must stay unquantized, with the reason. The chain must be able to run."""
    names = [name for name in ends[:2] if name]
    if not names:
        return {}
    if ends.are_tied and not find_ends(chain.model).are_tied:
        raise InputError(FALSELY_TIED)
    with watching_weights(chain.model, names) as read_directly:
        chain.pass_around_blocks()
    refused = dict.fromkeys(read_directly, "the model reads its weight directly")
    if ends.embedding and chain.has_two_stacks:
        refused[ends.embedding] = "the model has an encoder and a decoder"
    if ends.head and not chain.gives_logits:
        refused[ends.head] = "its input doesn't follow from the last block alone"
    if ends.are_tied and refused:
        return dict.fromkeys(names, "it is tied to a module that is skipped") | refused
    return refused
