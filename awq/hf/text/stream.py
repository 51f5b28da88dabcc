"""An answer's tokens as text, one at a time and in whole characters."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

CONTEXT = 4  # tokens of a prompt, which decide how its continuation is spaced


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    added = (token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special)
    return frozenset([*added, *tokenizer.all_special_ids])


class Detokenizer:
    """The `hidden` tokens give no text. The text continues that of the tokens `before` it.

    It isn't tokenizers' DecodeStream (0.22 and 0.23): with byte fallback that raises on every token after a stray byte
    that follows a printed one, it can't flush a text that ends within a character, and it needs a Rust tokenizer.
    """

    def __init__(self, tokenizer: Any, hidden: Collection[int], before: Sequence[int] = ()) -> None:
        slow = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._decode = partial(
            tokenizer.backend_tokenizer.decode if tokenizer.is_fast else slow, skip_special_tokens=False
        )
        self._hidden = hidden
        # The tokens of the last piece, which decide how the rest are spaced, and then the rest.
        self._tokens = [token for token in before[-CONTEXT:] if token not in hidden]
        self._written = len(self._tokens)

    def add(self, token: int) -> str:
        """The text that is now certain."""
        if token in self._hidden:
            return ""
        self._tokens.append(token)
        if not (piece := self.rest()) or piece.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._tokens = self._tokens[self._written :]
        self._written = len(self._tokens)
        return piece

    def rest(self) -> str:
        """What `add` has held back."""
        return str(self._decode(self._tokens)[len(self._decode(self._tokens[: self._written])) :])
