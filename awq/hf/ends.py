"""A model's two ends: the embedding of its tokens, and the head that gives its logits."""

from typing import Any, NamedTuple

from torch import nn

FALSELY_TIED = (
    "The config ties the head to the embedding, and their weights differ. "
    "Set tie_word_embeddings to false in config.json."
)


class Ends(NamedTuple):
    """Their names. One that does more than look up or multiply has none."""

    embedding: str | None
    head: str | None
    are_tied: bool

    @property
    def stored(self) -> list[str]:
        """Those that have a weight of their own."""
        return [name for name in (self.embedding, None if self.are_tied else self.head) if name]


NO_ENDS = Ends(None, None, False)


def find_ends(model: Any) -> Ends:
    """The ends of an unquantized model, which may be a skeleton."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = {module: name for name, module in model.named_modules()}
    return Ends(
        names.get(embedding) if is_plain_embedding(embedding) else None,
        names.get(head) if type(head) is nn.Linear else None,
        getattr(head, "weight", None) is getattr(embedding, "weight", False),
    )


def is_plain_embedding(module: nn.Module) -> bool:
    """Whether it only looks rows up, and multiplies them by `embedding_scale`."""
    return type(module) is nn.Embedding or type(module).__name__.endswith("ScaledWordEmbedding")


def embedding_width(model: Any) -> int:
    return model.get_input_embeddings().get_parameter("weight").shape[-1]


def embedding_scale(embedding: nn.Module) -> float:
    return float(getattr(embedding, "embed_scale", 1.0))


def untie(model: nn.Module) -> None:
    """Stop transformers from tying the ends again, which it does by their dense weights."""
    for module in model.modules():
        if hasattr(module, "tie_weights"):
            vars(module).update(_tied_weights_keys=None, all_tied_weights_keys={}, tie_weights=_tie_nothing)


def _tie_nothing(*args: Any, **kwargs: Any) -> None:
    pass
