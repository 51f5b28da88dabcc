"""The scheduler under seeded traffic. A stand-in cache holds, in each slot, the whole text that its key came from."""

import random
from collections import Counter

import pytest

from awq.engine.request import Request
from awq.engine.scheduler import Scheduler
from awq.engine.sequence import TokenSequence
from awq.ops.kv_cache import PAGE_SLOTS

CONTEXT, SHORT_SPAN = 400, 200


def span_of(length):
    return SHORT_SPAN if length <= SHORT_SPAN else CONTEXT


def scheduler_of(pages, max_sequences=8, chunk_tokens=100):
    scheduler = Scheduler(max_sequences, chunk_tokens, span_of, lambda: None)
    scheduler.pool.grow_to(pages)
    return scheduler


class Simulation:
    """Steps as the engine's are: with or without running ahead, and with drafts that are right or wrong."""

    def __init__(self, scheduler, rng):
        self.scheduler, self.rng = scheduler, rng
        self.cache, self.unread, self.ended, self.computed = {}, [], [], 0

    def add(self, prompt, count, adapter=None):
        self.scheduler.waiting.append(sequence := TokenSequence(0, Request(prompt, count, adapter=adapter), CONTEXT))
        return sequence

    def step(self, runs_ahead=False, drafts=False):
        if drafts or not runs_ahead or any(piece.samples > 1 for piece, _ in self.unread):
            self.read()
        guesses = {each: self.guess(each) for each in self.scheduler.running if drafts}
        pieces = self.scheduler.schedule(guesses)
        latest = [tokens[0] for _, tokens in self.unread]
        texts = [
            each.sequence.tokens[: each.start] + [t if t >= 0 else latest[~t] for t in each.tokens] for each in pieces
        ]
        self.write_and_attend(pieces, texts)
        self.read()
        for piece, text in zip(pieces, texts, strict=True):
            if piece.samples:
                piece.sequence.unread, ends = len(self.unread), range(len(text) - piece.samples + 1, len(text) + 1)
                self.unread.append((piece, [following(text[:end]) for end in ends]))
        self.check_pages()
        return pieces

    def guess(self, sequence):
        count = min(self.rng.randrange(5), min(sequence.limit - 1, sequence.span) - sequence.length)
        if sequence.cached + 1 < sequence.length or not self.scheduler.reserve(sequence, sequence.length + count):
            return []
        text = list(sequence.tokens)
        for _ in range(count):
            text.append(following(text) if self.rng.random() < 0.7 else 9)
        return text[sequence.length :]

    def write_and_attend(self, pieces, texts):
        written, wanted = [], []
        for piece, text in zip(pieces, texts, strict=True):
            sequence = piece.sequence
            assert sequence.span == span_of(sequence.length)
            keys = [hash((sequence.request.adapter, sequence.span))]
            for token in text:
                keys.append(hash((keys[-1], token)))
            slots = [sequence.pages[i // PAGE_SLOTS] * PAGE_SLOTS + i % PAGE_SLOTS for i in range(len(text))]
            wanted += zip(slots, keys[1:], strict=True)
            written += wanted[-len(piece.tokens) :]
        assert len(dict(written)) == len(written)
        self.cache.update(written)
        self.computed += len(written)
        assert all(self.cache[slot] == key for slot, key in wanted)

    def read(self):
        for piece, tokens in self.unread:
            sequence, count = piece.sequence, 1
            if not sequence.is_done:
                while count < len(tokens) and tokens[count - 1] == piece.tokens[count]:
                    count += 1
                sequence.unread, sequence.cached = None, sequence.cached + count - 1
                if sequence.extend(tokens[:count], None).finish:
                    self.scheduler.remove(sequence)
                    self.ended.append(sequence)
        self.unread = []

    def check_pages(self):
        pool, scheduler = self.scheduler.pool, self.scheduler
        users = Counter(page for sequence in scheduler.running for page in sequence.pages)
        assert users == {page: count for page, count in enumerate(pool._users) if count}
        assert sorted([*users, *pool._empty, *pool._kept]) == list(range(pool.size))
        assert not any(sequence.pages for sequence in scheduler.waiting)
        assert len(scheduler.running) <= scheduler.max_sequences

    def drain(self):
        for _ in range(5000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.step(runs_ahead=True)
        pytest.fail("The scheduler made no progress.")


def following(text):
    return hash(tuple(text[-3:])) % 2


@pytest.mark.parametrize("seed", range(12))
def test_no_page_is_leaked_or_shared_wrongly(seed):
    rng = random.Random(seed)
    scheduler = scheduler_of(rng.choice([7, 12, 40]), rng.choice([2, 8]), rng.choice([17, 100, 1000]))
    simulation, added, aborted = Simulation(scheduler, rng), [], []
    texts = [[rng.randrange(9) for _ in range(350)] for _ in range(2)]
    for _ in range(200):
        if rng.random() < 0.12:
            base = rng.choice(texts + [sequence.tokens for sequence in simulation.ended[-2:]])
            prompt = base[: rng.choice([1, 60, 64, 65, 128, 190, 330])] + [7] * rng.randrange(3)
            added += [
                simulation.add(prompt, rng.choice([1, 5, 40]), rng.choice([None, "a"]))
                for _ in range(rng.randint(1, 3))
            ]
        if rng.random() < 0.05 and (alive := [*scheduler.running, *scheduler.waiting]):
            aborted.append(rng.choice(alive))
            scheduler.remove(aborted[-1])
        pieces = simulation.step(runs_ahead=seed % 2 == 0, drafts=rng.random() < 0.2)
        assert (
            sum(len(each.tokens) for each in pieces if each.samples <= 1 < len(each.tokens)) <= scheduler.chunk_tokens
        )
    simulation.drain()
    assert scheduler.pool.free == scheduler.pool.size
    assert Counter(simulation.ended + aborted) == Counter(added)
    for sequence in simulation.ended:
        answer = range(sequence.prompt_length, sequence.limit)
        assert sequence.tokens[sequence.prompt_length :] == [following(sequence.tokens[:end]) for end in answer]


def test_copies_of_a_prompt_share_its_pages_from_their_first_step():
    simulation = Simulation(scheduler_of(20, chunk_tokens=500), random.Random(0))
    copies = [simulation.add([3] * 130, 2) for _ in range(3)]
    assert [len(piece.tokens) for piece in simulation.step()] == [130, 2, 2]
    assert [sequence.reused for sequence in copies] == [0, 128, 128]


def test_the_latest_gives_way_and_resumes_from_the_pages_that_are_left():
    simulation = Simulation(scheduler_of(5, chunk_tokens=500), random.Random(0))
    first, second = simulation.add([3] * 120, 20), simulation.add([4] * 120, 20)
    simulation.drain()
    assert (simulation.ended, simulation.scheduler.preemptions) == ([first, second], 1)
    assert simulation.computed == 2 * 139


def test_a_long_prompt_holds_up_no_one_who_is_decoding():
    simulation = Simulation(scheduler_of(20, chunk_tokens=50), random.Random(0))
    simulation.add([3] * 10, 20), simulation.add([4] * 160, 1)
    assert [[len(piece.tokens) for piece in simulation.step()] for _ in range(4)] == [
        [10, 40],
        [1, 49],
        [1, 49],
        [1, 22],
    ]
