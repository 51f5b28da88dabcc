"""The speed of servers over HTTP: one client program sends each of them the same requests."""

import asyncio
import gc
import json
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy
import torch

from awq.bench import servers
from awq.bench.generate import SAMPLING, require_length
from awq.bench.report import Report
from awq.bench.shapes import FIRST_WORD, ModelShape
from awq.bench.spec import OURS
from awq.errors import AWQError
from awq.support.extras import require

SPREAD = 7 / 8  # lengths are uniform, within this share of their mean
CACHE_MARGIN = 1.25  # over what all clients hold at the ends of average answers
WARM_UP_TOKENS = 8
CHATS, TURN_TOKENS = 3, 32  # the second turn adds an answer and a message of this length


@dataclass(frozen=True)
class ClientLoad:
    shape: ModelShape
    clients: Sequence[int]
    requests: int  # of each client
    prompt: int  # mean tokens
    new_tokens: int
    chat: int  # tokens in its first turn
    sample: bool


class Answered(NamedTuple):
    first_token: float  # seconds
    whole: float
    tokens: int
    text: str


def run(load: ClientLoad, device: torch.device, peers: Sequence[str]) -> Iterator[Report]:
    require("aiohttp", "This benchmark")
    for peer in peers:
        servers.check_peer(peer, load.shape, device)
    clients, mean = max(load.clients), load.prompt + load.new_tokens
    longest = max(2 * mean, load.chat + 8 * TURN_TOKENS)
    cache_tokens = max(int(CACHE_MARGIN * clients * mean), 4 * longest)
    with TemporaryDirectory() as name:
        servers.save_models(load.shape, Path(name), device, servers.LLAMA_CPP in peers)
        gc.collect()
        torch.cuda.empty_cache()
        for provider in (OURS, *peers):
            with servers.serving(provider, load.shape, Path(name), clients, longest, cache_tokens) as address:
                for count in load.clients:
                    yield {"provider": provider, "clients": count} | asyncio.run(_under_load(address, load, count))
                if load.chat:
                    yield {"provider": provider, "clients": 1} | asyncio.run(_turns(address, load))


async def _under_load(address: str, load: ClientLoad, clients: int) -> Report:
    """Each client sends its next request as soon as it has its last answer."""
    chance = random.Random(clients)

    def length(mean: int) -> int:
        return round(chance.uniform(1 - SPREAD, 1 + SPREAD) * mean)

    def body(new_tokens: int) -> dict[str, Any]:
        prompt = chance.choices(range(FIRST_WORD, load.shape.vocabulary), k=length(load.prompt))
        return {"prompt": prompt, "max_tokens": new_tokens, **(SAMPLING if load.sample else {"temperature": 0})}

    async def client(bodies: Iterator[dict[str, Any]]) -> list[Answered]:
        return [await _ask(session, "/v1/completions", each) for each in bodies]

    async with _session(address) as session:
        await asyncio.gather(*(client(iter([body(WARM_UP_TOKENS)])) for _ in range(clients)))
        queue = iter([body(length(load.new_tokens)) for _ in range(clients * load.requests)])
        start = time.perf_counter()
        answers = [answer for own in await asyncio.gather(*(client(queue) for _ in range(clients))) for answer in own]
        seconds = time.perf_counter() - start
    median, worst = numpy.percentile([1e3 * answer.first_token for answer in answers], [50, 99]).tolist()
    return {
        "tokens_per_second": sum(answer.tokens for answer in answers) / seconds,
        "first_token_ms": median,
        "first_token_p99_ms": worst,
        "ms_per_token": statistics.median(
            1e3 * (each.whole - each.first_token) / max(each.tokens - 1, 1) for each in answers
        ),
    }


async def _turns(address: str, load: ClientLoad) -> Report:
    """The times to the first token of a long chat, and of its next turn."""
    chance, words, times = random.Random(0), load.shape.words()[FIRST_WORD:], []

    def message(tokens: int) -> dict[str, str]:
        return {"role": "user", "content": " ".join(chance.choices(words, k=tokens))}

    async with _session(address) as session:
        for _ in range(1 + CHATS):  # the first warms up
            messages = [message(load.chat)]
            body = {"messages": messages, "max_tokens": TURN_TOKENS, "temperature": 0}
            first = await _ask(session, "/v1/chat/completions", body)
            messages += [{"role": "assistant", "content": first.text}, message(TURN_TOKENS)]
            times.append((first.first_token, (await _ask(session, "/v1/chat/completions", body)).first_token))
    first_turn, second_turn = (1e3 * statistics.median(each) for each in zip(*times[1:], strict=True))
    return {"first_turn_ms": first_turn, "second_turn_ms": second_turn}


def _session(address: str) -> Any:
    import aiohttp

    connector = aiohttp.TCPConnector(limit=0, force_close=True)  # a server may close a connection that it finds idle
    return aiohttp.ClientSession(address, connector=connector, timeout=aiohttp.ClientTimeout())


async def _ask(session: Any, path: str, body: dict[str, Any]) -> Answered:
    """The events are only read at the end, so that the client keeps up with any server."""
    fixed = {"model": servers.NAME, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    start, first, received = time.perf_counter(), 0.0, bytearray()
    async with session.post(path, json=body | fixed) as response:
        async for data in response.content.iter_any():
            received += data
            if not first and any(map(_text_of, _events(received))):  # some servers first send an empty chunk
                first = time.perf_counter() - start
        whole = time.perf_counter() - start
        if response.status != 200 or b'"error"' in received:
            raise AWQError(
                f"A request failed with the status {response.status}: {received[-300:].decode(errors='replace')}"
            )
    events = _events(received if "messages" in body else received[received.rfind(b"data: {") :])
    require_length(events[-1]["usage"]["completion_tokens"], body["max_tokens"])
    return Answered(first or whole, whole, body["max_tokens"], "".join(map(_text_of, events)))


def _events(received: bytearray) -> list[dict[str, Any]]:
    return [json.loads(event[6:]) for event in received.split(b"\n\n")[:-1] if event.startswith(b"data: {")]


def _text_of(event: dict[str, Any]) -> str:
    return "".join(each.get("text") or each.get("delta", {}).get("content") or "" for each in event.get("choices", ()))
