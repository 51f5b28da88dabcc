"""One step, from its pieces to the sequences' updates. Its three parts let the host work while the device does."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from awq.engine.request import Logprobs, Update
from awq.engine.runner import Runner
from awq.engine.sampler import SCORED_AT_ONCE, Scoring, choose, logits_for
from awq.engine.sequence import Piece, TokenSequence
from awq.engine.transfer import Download, upload
from awq.errors import InputError
from awq.ops.sampling.rows import NO_TOKEN


class Step:
    """Making one queues the model's pass, which needs none of the last step's tokens on the host."""

    def __init__(self, runner: Runner, pieces: Sequence[Piece]) -> None:
        self.pieces, self._decoder = pieces, runner.decoder
        self.has_drafts = any(piece.samples > 1 for piece in pieces)
        self._prompt_scorings: dict[TokenSequence, list[Scoring]] = {}
        self._failures: dict[TokenSequence, str] = {}
        self._tokens: Download | None = None
        self._scoring: Scoring | None = None

        outputs = [len(piece.tokens) if _scores_prompt(piece) else piece.samples for piece in pieces]
        hidden, self._texts = runner.run(pieces, outputs)
        if any(map(_scores_prompt, pieces)):
            hidden = torch.cat([self._score_prompt(*each) for each in zip(pieces, hidden.split(outputs), strict=True)])
        self._logits = logits_for(self._decoder, hidden, pieces) if len(hidden) else None

    def sample(self, out: Tensor) -> None:
        """Queues the sampler. A grammar's mask follows from its last token, so the last step must have been read."""
        if (logits := self._logits) is None:
            return
        sampled = [piece for piece in self.pieces if piece.samples]
        tokens = choose(logits, self.pieces, self._texts, self._masks(sampled), out)
        self._tokens, self._logits, row = Download(tokens), None, 0
        if counts := [count for piece in sampled if (count := piece.sequence.request.logprobs) is not None]:
            self._scoring = Scoring(logits, tokens, max(counts))
        for piece in sampled:
            piece.sequence.unread, row = row, row + piece.samples

    def read(self) -> Iterator[tuple[Piece, Update]]:
        """Waits for the tokens, and adds them to their sequences.

        A draft stands if it is the very token that was sampled in its place. So drafts change no text, only its speed.
        """
        tokens = self._tokens.lists()[0] if self._tokens else []
        logprobs = self._scoring.rows() if self._scoring else []
        for piece in self.pieces:
            sequence, row, count = piece.sequence, piece.sequence.unread, 1
            if sequence.prompt_logprobs is not None:
                scorings = self._prompt_scorings.get(sequence, [])
                sequence.prompt_logprobs[piece.start :] = [each for scoring in scorings for each in scoring.rows()]
            if row is None or sequence.is_done:
                continue
            sequence.unread = None
            while count < piece.samples and tokens[row + count - 1] == piece.tokens[count]:
                count += 1
            sequence.cached += count - 1
            yield piece, self._update(sequence, tokens[row : row + count], logprobs[row : row + count])

    def _update(self, sequence: TokenSequence, tokens: list[int], logprobs: list[Logprobs]) -> Update:
        if sequence in self._failures:
            return sequence.failure(self._failures[sequence])
        if tokens[-1] == NO_TOKEN:
            return sequence.failure(no_token_message(sequence, self._decoder.dtype))
        if (count := sequence.request.logprobs) is None:
            return sequence.extend(tokens, None)
        return sequence.extend(tokens, [Logprobs(own, likeliest[:count]) for own, likeliest in logprobs])

    def _masks(self, pieces: Sequence[Piece]) -> dict[TokenSequence, bytes]:
        masks = {}
        for sequence in (piece.sequence for piece in pieces):
            if sequence.constraint is not None and not sequence.is_done:
                try:
                    masks[sequence] = sequence.constraint.mask()
                except InputError as error:
                    self._failures[sequence] = str(error)
        return masks

    def _score_prompt(self, piece: Piece, hidden: Tensor) -> Tensor:
        """Takes the head's input for a piece's outputs, and returns the part that is sampled from."""
        sequence, start, tokens, samples = piece
        if _scores_prompt(piece):
            following = upload([sequence.request.prompt[start + 1 : start + 1 + len(tokens)]], hidden.device)
            parts = zip(hidden[: len(following)].split(SCORED_AT_ONCE), following.split(SCORED_AT_ONCE), strict=True)
            count = sequence.request.logprobs or 0
            self._prompt_scorings[sequence] = [Scoring(self._decoder.logits(x), ids, count) for x, ids in parts]
        return hidden[len(hidden) - samples :]


def no_token_message(sequence: TokenSequence, dtype: torch.dtype) -> str:
    if sequence.constraint is not None:
        return "No token that the grammar allows can be chosen. Loosen the grammar, or drop the other limits on tokens."
    return f"The model's logits aren't finite in {dtype}. Load it in bfloat16 or float32."


def _scores_prompt(piece: Piece) -> bool:
    return piece.sequence.prompt_logprobs is not None and piece.start < piece.sequence.prompt_length - 1
