"""Drafts: guesses at a sequence's next tokens, which one step checks together. They are made only while they pay."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, cycle, islice
from operator import mul
from weakref import WeakKeyDictionary

from torch import Tensor

from awq.engine.model import Decoder
from awq.engine.runner import SHORT_PIECE, Runner
from awq.engine.sampler import choose, logits_for
from awq.engine.sequence import Piece, TokenSequence
from awq.engine.transfer import Download
from awq.engine.weights import MoEWeights

MAX_DRAFT = SHORT_PIECE - 1
# A step's time is taken to be that of reading the weights, plus a share for each token, which grows with its keys.
TOKENS_A_READ = {"cuda": 64, "cpu": 2}  # so many tokens cost as much as reading the weights
EXPERT_TOKENS_A_READ = {"cuda": 8, "cpu": 1}  # in a mixture, where more tokens wake more experts
KEYS_A_TOKEN = 1024  # and attending to so many keys costs as much as a token
WAIT = {"cuda": 0.2, "cpu": 0.05}  # as a share of a step: the host can't run ahead of drafts, and must clear this gain

MATCH_LENGTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
MOST_DOUBT, LEAST_DOUBT, FIRST_DOUBT = 64.0, 1.0, 3.0

Reserve = Callable[[TokenSequence, int], bool]  # `Scheduler.reserve`


class Drafter:
    """Chooses how long each sequence's draft should be, from the chance that each of its tokens stands."""

    step_cost = 0.0  # of drafting one more token, as a share of a step

    def __init__(self, target: Decoder, max_draft: int) -> None:
        is_mixture = any(isinstance(layer.mlp, MoEWeights) for layer in target.weights.layers)
        self._read_cost = (EXPERT_TOKENS_A_READ if is_mixture else TOKENS_A_READ)[target.device.type]
        self._wait, self.max_draft = WAIT[target.device.type], min(max_draft, MAX_DRAFT)
        self.drafted = self.accepted = 0

    def lengths(self, sequences: Sequence[TokenSequence]) -> dict[TokenSequence, int]:
        """The drafts' lengths that give the most tokens in a given time. An unread token isn't matched."""
        if len(sequences) > TOKENS_A_READ["cuda"] or any(each.cached < len(each.tokens) - 1 for each in sequences):
            return {}
        costs = {sequence: 1 + len(sequence.tokens) / KEYS_A_TOKEN for sequence in sequences}
        tokens, time = float(len(sequences)), self._read_cost + sum(costs.values())
        plain_time, lengths, longest = time, dict[TokenSequence, int](), 0
        for chance, sequence in sorted(self._prospects(sequences), key=lambda each: each[0], reverse=True):
            length = lengths.get(sequence, 0) + 1
            cost = costs[sequence] + (self.step_cost * plain_time if length > longest else 0)
            if chance / cost < tokens / time or sum(lengths.values()) == TOKENS_A_READ["cuda"]:
                break
            tokens, time, lengths[sequence], longest = tokens + chance, time + cost, length, max(length, longest)
        return lengths if tokens / time > (1 + self._wait) * len(sequences) / plain_time else {}

    def drafts(self, sequences: Sequence[TokenSequence], reserve: Reserve) -> dict[TokenSequence, list[int]]:
        """For sequences that have no token unread."""
        lengths = {each: count for each, count in self.lengths(sequences).items() if reserve(each, each.length + count)}
        return self._guess(lengths) if lengths else {}

    def learn(self, sequence: TokenSequence, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted

    def _prospects(self, sequences: Sequence[TokenSequence]) -> Iterable[tuple[float, TokenSequence]]:
        """For each token that could be drafted, the chance that it stands with all before it."""
        for sequence in sequences:
            room = min(self.max_draft, min(sequence.limit - 1, sequence.span) - sequence.length)
            if room > 0 and sequence.constraint is None:  # each draft would need a mask of its own
                yield from ((chance, sequence) for chance in accumulate(self._chances(sequence, room), mul))

    def _chances(self, sequence: TokenSequence, most: int) -> Iterable[float]:
        """For each token of a draft, the chance that it stands if all before it do."""
        raise NotImplementedError

    def _guess(self, lengths: dict[TokenSequence, int]) -> dict[TokenSequence, list[int]]:
        raise NotImplementedError


class _Search:
    """A sequence's tokens as the characters of a string, which Python searches fast."""

    def __init__(self) -> None:
        self.text, self.doubt = "", FIRST_DOUBT
        self.matched = self.follower = 0  # how much of the text's end was found earlier, and what follows it there

    def update(self, tokens: list[int]) -> None:
        if len(tokens) > len(self.text):
            self.text += "".join(map(chr, tokens[len(self.text) :]))
            self.matched, end = 0, len(self.text) - 1
            for length in MATCH_LENGTHS:  # a longer match can't end later than the last one
                if (start := self.text.rfind(self.text[-length:], 0, end)) < 0:
                    break
                self.matched, self.follower = length, (end := start + length)


class PromptLookup(Drafter):
    """Guesses that a text goes on as it did where its last tokens stood before.

    After a match of m tokens, the next is taken to stand with a chance of m / (m + doubt). A sequence's doubt grows
    with each draft that fails early, so free prose soon has no drafts, while a long quotation still gets some.
    """

    def __init__(self, target: Decoder, max_draft: int = MAX_DRAFT) -> None:
        super().__init__(target, max_draft)
        self._searches: WeakKeyDictionary[TokenSequence, _Search] = WeakKeyDictionary()

    def learn(self, sequence: TokenSequence, drafted: int, accepted: int) -> None:
        super().learn(sequence, drafted, accepted)
        search = self._searches[sequence]
        change = 0.85**accepted * (1 if accepted == drafted else 1.8)
        search.doubt = min(max(search.doubt * change, LEAST_DOUBT), MOST_DOUBT)

    def _chances(self, sequence: TokenSequence, most: int) -> Iterable[float]:
        search = self._searches.get(sequence) or self._searches.setdefault(sequence, _Search())
        search.update(sequence.tokens)
        count = most if search.matched else 0
        return (matched / (matched + search.doubt) for matched in range(search.matched, search.matched + count))

    def _guess(self, lengths: dict[TokenSequence, int]) -> dict[TokenSequence, list[int]]:
        # A draft that reaches the text's end goes on by quoting itself.
        sources = {each: cycle(each.tokens[self._searches[each].follower :][:count]) for each, count in lengths.items()}
        return {sequence: list(islice(source, lengths[sequence])) for sequence, source in sources.items()}


class DraftModel(Drafter):
    """Guesses with a small model. It samples with the target's own noise, so the two agree as often as they can.

    Its cache has the target's pages, and every step also runs through its `runner`.
    """

    def __init__(self, target: Decoder, runner: Runner, latest: Tensor, max_draft: int = MAX_DRAFT) -> None:
        super().__init__(target, max_draft)
        self.runner, self._latest = runner, latest
        self.step_cost = 0.05 + _work(runner.decoder) / _work(target)
        self._records: WeakKeyDictionary[TokenSequence, tuple[float, float]] = WeakKeyDictionary()

    def learn(self, sequence: TokenSequence, drafted: int, accepted: int) -> None:
        super().learn(sequence, drafted, accepted)
        hits, misses = self._records[sequence]
        self._records[sequence] = hits + accepted, misses + (accepted < drafted)

    def _chances(self, sequence: TokenSequence, most: int) -> Iterable[float]:
        hits, misses = self._records.get(sequence, (0.0, 0.0))
        self._records[sequence] = 0.97 * hits, 0.97 * misses  # the record fades, so a poor one gets another try
        return [(hits + 4) / (hits + misses + 5)] * most

    def _guess(self, lengths: dict[TokenSequence, int]) -> dict[TokenSequence, list[int]]:
        decoder, downloads = self.runner.decoder, []
        sequences = sorted(lengths, key=lengths.__getitem__, reverse=True)  # so that each keeps its row
        for depth in range(lengths[sequences[0]]):
            pieces = [
                Piece(sequence, sequence.cached + depth, [~row] if depth else sequence.tokens[-1:], 1)
                for row, sequence in enumerate(sequences)
                if depth < lengths[sequence]
            ]
            hidden, texts = self.runner.run(pieces, [1] * len(pieces))
            downloads.append(Download(choose(logits_for(decoder, hidden, pieces), pieces, texts, {}, self._latest)))
        steps = [download.lists()[0] for download in downloads]
        return {each: [max(step[row], 0) for step in steps[: lengths[each]]] for row, each in enumerate(sequences)}


def _work(decoder: Decoder) -> float:
    """Roughly in proportion to the time of a step. On a GPU, each layer takes a while however small it is."""
    hidden, vocabulary = decoder.architecture.hidden_size, decoder.architecture.vocabulary
    least = 3000 if decoder.device.type == "cuda" else 0
    return len(decoder.weights.layers) * 12 * max(hidden, least) ** 2 + 2 * vocabulary * hidden
