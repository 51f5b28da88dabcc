"""The engine's answers as transformers gives them: at each step a token for every row, or padding after its end."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from awq.engine.generation import Engine
from awq.engine.mirror.arguments import GenerateCall
from awq.errors import AWQError


def run_in_lockstep(engine: Engine, call: GenerateCall) -> tuple[list[list[int]], bool]:
    """Runs the call, whose rows are the engine's ids. Returns each step's tokens, and whether the context cut any."""
    requests, text, steps = call.requests, call.input_ids, list[list[int]]()
    rows, stop_tokens, most = range(len(requests)), requests[0].stop_tokens, requests[0].max_new_tokens
    ahead: list[deque[int]] = [deque() for _ in rows]  # tokens that wait for the other rows'
    going, stopped, was_cut = set(rows), set[int](), False  # a row that has stopped goes on if there is no padding
    first_full = engine.context - call.longest  # after so many steps
    while len(stopped) < len(rows) and len(steps) < most:
        while not all(ahead[row] for row in going):
            for update in engine.step():
                if update.error:
                    raise AWQError(update.error)
                ahead[update.id] += update.tokens
        steps.append(tokens := [ahead[row].popleft() if row in going else call.filler for row in rows])
        ended = set() if stop_tokens.isdisjoint(tokens) else {row for row in going if tokens[row] in stop_tokens}
        try:
            if call.streamer is not None:
                call.streamer.put(torch.tensor(tokens, device="cpu"))
            if call.stopping_criteria:
                text = torch.cat([text, torch.tensor(tokens, device=text.device)[:, None]], dim=1)
                ended |= going & _meeting(call.stopping_criteria, text)
        except BaseException:  # the caller's own code, between two steps, so the engine stays sound
            engine.abort(*going)
            raise
        stopped |= ended
        if call.pad_token is None:
            ended = set()
        if first_full <= len(steps) < most:
            full = {row for row in going if len(requests[row].prompt) + len(steps) == engine.context}
            was_cut, stopped, ended = was_cut or bool(full - stopped), stopped | full, ended | full
        going -= ended
        engine.abort(*ended)
    engine.abort(*going)
    return steps, was_cut


def _meeting(criteria: Sequence[Callable[..., Any]], text: Tensor) -> set[int]:
    """The rows that meet any of the stopping criteria."""
    verdicts = (torch.as_tensor(criterion(text, None)).expand(len(text)).tolist() for criterion in criteria)
    return {row for each in verdicts for row, verdict in enumerate(each) if verdict}
